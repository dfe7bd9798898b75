"""Two learners on two cores beside one on one, and IMPALA beside collecting in step."""

import itertools
import time

import gymnasium

import paceline
from benchmarks.harness.bench import Seconds, workload

WIDE = {"hidden": (256, 256), "threads": 1, "device": "cpu"}
RUNS = {
    "SAC on HalfCheetah, 256-256, batch 256": (
        "sac",
        {"batch_size": 256, "num_envs": 2, "warmup_steps": 400, "steps": 2000},
        1200,
    ),
    "PPO on HalfCheetah, 256-256, batch 128": ("ppo", {"batch_size": 128, "steps": 24_576}, 16_384),
    "PPO on HalfCheetah, 256-256, batch 1,024": ("ppo", {"batch_size": 1024, "steps": 24_576}, 16_384),
}


def _last_steps(bench, algorithm, env, timed, **settings):
    """The seconds that a run's last `timed` steps take."""
    marks = []
    paceline.train(
        algorithm,
        env,
        out=bench.folder(),
        quiet=True,
        eval_episodes=0,
        checkpoint_every=settings["steps"],
        log_every=timed // 4,
        callback=lambda run: marks.append((run.step, time.perf_counter())),
        **settings,
    )
    end = marks[-1]
    start = min(marks, key=lambda mark: abs(end[0] - mark[0] - timed))
    return Seconds((end[1] - start[1]) * timed / (end[0] - start[0]))


@workload("learners", {f"two learners, {name}": case for name, case in RUNS.items()}, slow=True)
def two_learners(bench, algorithm, settings, timed):
    def run(learners):
        return _last_steps(bench, algorithm, "HalfCheetah-v5", timed, learners=learners, **WIDE | settings)

    bench.ours(lambda: run(2), work=timed)
    bench.reference("one on one core", lambda: run(1), 1.6)
    bench.rounds, bench.count_first_call = 5, True


class Uneven(gymnasium.Wrapper):
    """CartPole as a remote simulator whose speed differs by episode: log-normally, around 2 ms a step."""

    def __init__(self):
        super().__init__(gymnasium.make("CartPole-v1", max_episode_steps=50))

    def reset(self, **options):
        result = super().reset(**options)
        self._seconds = 0.002 * self.np_random.lognormal()
        return result

    def step(self, action):
        time.sleep(self._seconds)
        return super().step(action)


@workload("learners", "IMPALA on 4 workers whose envs have uneven step times", slow=True)
def impala(bench):
    timed = 4096
    common = {"steps": timed + 1024, "workers": 4, "num_envs": 4, "rollout_steps": 16}

    def side(algorithm, **own):
        seeds = itertools.count()
        return lambda: _last_steps(bench, algorithm, Uneven, timed, seed=next(seeds), **common, **own)

    bench.ours(side("impala"), work=timed)
    bench.reference("PPO in step", side("ppo", collector="sync"), 1.5)
    bench.rounds, bench.count_first_call = 3, True
