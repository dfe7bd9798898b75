"""Success rates, a privileged critic and a warm start, each through `train`'s own settings."""

import dataclasses
import json
import shutil
import statistics

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict

import paceline
from benchmarks.harness.figures import fill, table
from benchmarks.learning import page, runs

SEEDS = range(3)


class NoisySensors(gymnasium.ObservationWrapper):
    """The env's observation as `state`, and with Gaussian noise as `sensors`."""

    def __init__(self, env, deviations):
        super().__init__(env)
        self.deviations = np.float32(deviations)
        space = Box(-np.inf, np.inf, env.observation_space.shape)
        self.observation_space = Dict(sensors=space, state=space)

    def observation(self, state):
        noise = self.deviations * self.np_random.standard_normal(state.shape, np.float32)
        return {"sensors": state + noise, "state": state}


class OtherPhysics(gymnasium.Wrapper):
    """Sets constants of the simulation, such as CartPole's `length`."""

    def __init__(self, env, **constants):
        super().__init__(env)
        vars(env.unwrapped).update(constants)


@dataclasses.dataclass
class Experiment:
    """It is timed in steps: until the evaluations' `metric` first reaches the `mark`."""

    name: str
    algorithm: str
    env: str
    metric: str
    mark: float
    settings: dict
    first: dict | None = None
    """The settings of a run to start from."""


NOISY = {
    "steps": 10_000,
    "eval_every": 1000,
    "wrappers": [{"benchmarks.learning.experiments:NoisySensors": [[0.1, 0.1, 1.5]]}],
    "actor_keys": ["sensors"],
}
LONG_POLE = {"length": 2.5, "polemass_length": 0.25}
CHANGED = {
    "steps": 40_000,
    "eval_every": 1024,
    "wrappers": [{"benchmarks.learning.experiments:OtherPhysics": LONG_POLE}],
}
EXPERIMENTS = [
    Experiment(
        "`--actor-keys image direction`",
        "ppo",
        "minigrid:MiniGrid-DoorKey-5x5-v0",
        "eval_success_rate",
        0.95,
        {"steps": 60_000, "eval_every": 5120, "actor_keys": ["image", "direction"]},
    ),
    Experiment(
        "noisy sensors, plain critic",
        "sac",
        "Pendulum-v1",
        "eval_return",
        -750,
        NOISY | {"critic_keys": ["sensors"]},
    ),
    Experiment(
        "noisy sensors, privileged critic",
        "sac",
        "Pendulum-v1",
        "eval_return",
        -750,
        NOISY | {"critic_keys": ["state"]},
    ),
    Experiment("a pole five times as long, afresh", "ppo", "CartPole-v1", "eval_return", 475, CHANGED),
    Experiment(
        "that pole, from a run on the usual one", "ppo", "CartPole-v1", "eval_return", 475, CHANGED, {}
    ),
]


def kept(experiment, seed):
    return runs.KEPT / f"experiment-{EXPERIMENTS.index(experiment)}-{seed}"


def missing():
    jobs = [(one, seed) for one in EXPERIMENTS for seed in SEEDS]
    return [job for job in jobs if not (kept(*job) / "result.json").exists()]


def run(job):
    experiment, seed = job
    out, common = kept(*job), {"seed": seed, "quiet": True, "threads": 1, "eval_episodes": 20}
    shutil.rmtree(out, ignore_errors=True)  # of a run that was interrupted
    settings = experiment.settings
    if experiment.first is not None:
        first = paceline.train(
            experiment.algorithm, experiment.env, out=out / "first", **common | experiment.first
        )
        settings = settings | {"init_from": first.path}
    paceline.train(experiment.algorithm, experiment.env, out=out, **common | settings)
    print(f"{experiment.name}, seed {seed}: {_steps_to_mark(*job)} steps", flush=True)


def write_page():
    head = ["algorithm", "env", "variant", "mark", "median steps to it", "each seed", "at the end"]
    fill(page.PAGE, "experiments", table(head, [_row(one) for one in EXPERIMENTS]))


def _row(experiment):
    steps = [_steps_to_mark(experiment, seed) for seed in SEEDS]
    results = [json.loads((kept(experiment, seed) / "result.json").read_text()) for seed in SEEDS]
    is_rate = experiment.metric == "eval_success_rate"
    final = statistics.fmean(result["success_rate" if is_rate else "mean_return"] for result in results)
    shown = ["never" if count == np.inf else f"{count:,.0f}" for count in (statistics.median(steps), *steps)]
    name = experiment.name
    if experiment.first is not None:
        played = [_without_tuning(experiment, seed) for seed in SEEDS]
        name += f", which as it is scores {', '.join(f'{statistics.fmean(one):,.0f}' for one in played)}"
    return [
        experiment.algorithm,
        experiment.env.rpartition(":")[2],
        name,
        f"success rate {experiment.mark}" if is_rate else f"return {experiment.mark}",
        f"**{shown[0]}**",
        "; ".join(shown[1:]),
        f"{final:.2f}" if is_rate else f"{final:,.0f}",
    ]


def _without_tuning(experiment, seed):
    policy = paceline.load_policy(kept(experiment, seed) / "first")
    with paceline.make_env(lambda: OtherPhysics(gymnasium.make(experiment.env), **LONG_POLE), 20) as env:
        return paceline.evaluate(env, policy, 20, seed=seed)


def _steps_to_mark(experiment, seed):
    lines = map(json.loads, (kept(experiment, seed) / "metrics.jsonl").read_text().splitlines())
    return next((x["step"] for x in lines if x.get(experiment.metric, -np.inf) >= experiment.mark), np.inf)
