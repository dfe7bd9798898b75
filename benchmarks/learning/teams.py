"""Several agents: cooperation with central critics, and self-play."""

import dataclasses
import json
import shutil
import statistics

from pettingzoo.utils import BaseParallelWrapper

import paceline
from benchmarks.harness.figures import fill, table
from benchmarks.learning import page, runs

SPREAD, SPEAKER = (f"mpe2.simple_{name}_v4:parallel_env" for name in ("spread", "speaker_listener"))


class Muted(BaseParallelWrapper):
    """The speaker always says the same."""

    def step(self, actions):
        return super().step(actions | {"speaker_0": 0})


@dataclasses.dataclass
class Game:
    algorithm: str
    env: str
    steps: int
    episodes: int
    settings: dict = dataclasses.field(default_factory=dict)
    variant: str = ""
    shown: tuple = ("mean_return",)
    seeds: range = range(3)


SELF_PLAY = {"settings": {"self_play": True}, "variant": "self-play", "shown": ("win_rate", "loss_rate")}
TEAMS = [
    Game("mappo", SPREAD, 250_000, 200),
    Game("mappo", SPEAKER, 200_000, 200, shown=("mean_return", "muted_return")),
    Game("qmix", "games:TwoSteps", 10_000, 1, {"epsilon": 1.0}),
    Game("qmix", "games:TwoSteps", 10_000, 1, {"epsilon": 1.0, "mixer": "vdn"}, "VDN"),
    Game("ppo", "pettingzoo/classic/tictactoe-v3", 1_000_000, 1000, **SELF_PLAY, seeds=range(10, 13)),
    Game("ppo", "pettingzoo/classic/connect_four-v3", 1_000_000, 1000, **SELF_PLAY),
]


def kept(game, seed):
    return runs.KEPT / f"team-{TEAMS.index(game)}-{seed}.json"


def missing():
    return [(game, seed) for game in TEAMS for seed in game.seeds if not kept(game, seed).exists()]


def run(job):
    game, seed = job
    out = kept(*job).with_suffix("")
    shutil.rmtree(out, ignore_errors=True)  # of a run that was interrupted
    common = {"seed": seed, "quiet": True, "threads": 1, "steps": game.steps, "eval_episodes": game.episodes}
    scores = paceline.train(game.algorithm, game.env, out=out, **common | game.settings).returns.summary()
    if "muted_return" in game.shown:
        scores["muted_return"] = statistics.fmean(paceline.evaluate_run(out, game.episodes, wrappers=[Muted]))
    kept(*job).write_text(json.dumps(shown := {name: scores[name] for name in game.shown}))
    print(f"{game.algorithm} on {game.env}, seed {seed}: {shown}", flush=True)


def write_page():
    rows = []
    for game in TEAMS:
        name = game.algorithm + f" ({game.variant})" * bool(game.variant)
        env = game.env.removesuffix(":parallel_env").rpartition("/")[2].removeprefix("games:")
        for metric in game.shown:
            scores = [json.loads(kept(game, seed).read_text())[metric] for seed in game.seeds]
            shown = [
                f"{x:.1%}" if "rate" in metric else f"{x:.1f}" for x in (statistics.fmean(scores), *scores)
            ]
            cells = [metric.replace("_", " ").removeprefix("mean "), f"**{shown[0]}**", ", ".join(shown[1:])]
            rows.append([name, env, f"{game.steps:,}", *cells])
    fill(page.PAGE, "teams", table(["algorithm", "env", "steps", "evaluation", "mean", "each seed"], rows))
