"""Goals, memory, demonstrations and the newer off-policy algorithms, each beside the run without it."""

import dataclasses
import json
import shutil
import statistics

import paceline
from benchmarks.harness.figures import fill, table
from benchmarks.learning import envs, page, runs

SEEDS = range(3)
OURS = "benchmarks.learning.envs:"
MAZE = "gymnasium_robotics:PointMaze_UMaze-v3"
HER, GRU = {"hindsight": True}, {"recurrent": "gru"}
SHOWN = {"dataset": "demonstrations"}


@dataclasses.dataclass
class Trial:
    """With a `mark`, it reports the steps until an evaluation first passes that."""

    algorithm: str
    env: str
    steps: int
    settings: dict = dataclasses.field(default_factory=dict)
    metric: str = "mean_return"
    mark: float | None = None
    episodes: int = 100
    seeds: range = SEEDS

    @property
    def names(self):
        options = [
            f"--{name}" if x is True or name == "dataset" else f"--{name} {x}"
            for name, x in self.settings.items()
        ]
        return [" ".join([self.algorithm, *options]), self.env.rpartition(":")[2]]

    def kept(self, seed):
        return runs.KEPT / f"off-policy {' '.join(self.names)} {seed}.json".replace(" ", "_").replace(
            "/", "-"
        )


SUCCESS = {"metric": "success_rate"}
TUNED = [
    Trial("sac", "HalfCheetah-v5", 100_000, episodes=10),
    Trial("flash-sac", "HalfCheetah-v5", 100_000, episodes=10),
    Trial("dqn", OURS + "MinAtar", 500_000),
    Trial("rainbow", OURS + "MinAtar", 500_000),
    Trial("dqn", OURS + "BitFlipping", 50_000, **SUCCESS),
    Trial("dqn", OURS + "BitFlipping", 50_000, HER, **SUCCESS),
    Trial("sac", MAZE, 20_000, HER, **SUCCESS),
    Trial("dqn", OURS + "CartPoleNoVel", 100_000),
    Trial("dqn", OURS + "CartPoleNoVel", 100_000, GRU),
    Trial("sac", OURS + "PendulumNoVel", 20_000),
    Trial("sac", OURS + "PendulumNoVel", 20_000, GRU),
    Trial("dqn", "MountainCar-v0", 100_000, mark=-150, episodes=10),
    Trial("dqn", "MountainCar-v0", 100_000, SHOWN, mark=-150, episodes=10),
]
HELD_OUT = [
    Trial("rainbow", "Acrobot-v1", 100_000, seeds=range(1)),
    Trial("dqn", OURS + "AcrobotNoVel", 100_000, GRU, seeds=range(1)),
    Trial("flash-sac", "Hopper-v5", 50_000, episodes=10, seeds=range(1)),
    Trial(
        "sac", "gymnasium_robotics:PointMaze_Medium-v3", 50_000, HER, **SUCCESS, episodes=50, seeds=range(1)
    ),
    Trial("sac", "MountainCarContinuous-v0", 20_000, SHOWN, episodes=10, seeds=range(1)),
]


def missing():
    return [(one, seed) for one in TUNED + HELD_OUT for seed in one.seeds if not one.kept(seed).exists()]


def run(job):
    trial, seed = job
    out = trial.kept(seed).with_suffix("")
    shutil.rmtree(out, ignore_errors=True)  # of a run that was interrupted
    settings = {"steps": trial.steps, "seed": seed, "threads": 1, "eval_episodes": trial.episodes}
    settings |= trial.settings
    if "dataset" in settings:
        settings["dataset"] = f"{out}.npz"
        envs.write_swings(trial.env, settings["dataset"])
    if trial.mark is not None:
        settings["eval_every"] = trial.steps // 50
    result = paceline.train(trial.algorithm, trial.env, out=out, quiet=True, **settings)

    scores = {"score": getattr(result, trial.metric)}
    if trial.mark is not None:
        lines = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
        scores["steps"] = next((x["step"] for x in lines if x.get("eval_return", -1e9) >= trial.mark), None)
    trial.kept(seed).write_text(json.dumps(scores))
    print(f"{' on '.join(trial.names)}, seed {seed}: {scores}", flush=True)


def write_page():
    head = ["run", "env", "steps", "evaluation", "each seed"]
    fill(page.PAGE, "off-policy", table(head, list(map(_row, TUNED))))
    fill(page.PAGE, "held-out", table(head, list(map(_row, HELD_OUT))))


def _row(trial):
    results = [json.loads(trial.kept(seed).read_text()) for seed in trial.seeds]
    scores = [result["score"] for result in results]
    shown = "{:.0%} success".format if trial.metric == "success_rate" else page.shown
    each = ", ".join(shown(score).removesuffix(" success") for score in scores)
    if trial.mark is not None:
        steps = ", ".join("never" if x["steps"] is None else f"{x['steps']:,}" for x in results)
        each += f". Steps to {trial.mark:g}: {steps}"
    name, env = trial.names
    return [f"`{name}`", env, f"{trial.steps:,}", f"**{shown(statistics.fmean(scores))}**", each]
