"""Success rates, a privileged critic and a warm start, each through `train`'s own settings."""

import statistics

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict

import paceline
from benchmarks.learning import page
from benchmarks.learning.runs import KEPT, Task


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


def on_the_usual_pole(task, seed):
    [run] = paceline.sweep(task.algorithm, task.env, seeds=[seed], out=KEPT / "usual-pole", threads=1).runs
    return {"init_from": str(run)}


def timed(algorithm, env, steps, mark, variant, settings, **others):
    return Task(algorithm, env, steps, mark, settings=settings, variant=variant, episodes=20, **others)


NOISY = {
    "eval_every": 1000,
    "wrappers": [{"benchmarks.learning.experiments:NoisySensors": [[0.1, 0.1, 1.5]]}],
    "actor_keys": ["sensors"],
}
LONG_POLE = {"length": 2.5, "polemass_length": 0.25}
CHANGED = {"eval_every": 1024, "wrappers": [{"benchmarks.learning.experiments:OtherPhysics": LONG_POLE}]}
DOOR_KEY, SEEN = (
    "minigrid:MiniGrid-DoorKey-5x5-v0",
    {"eval_every": 5120, "actor_keys": ["image", "direction"]},
)
TASKS = [
    timed("ppo", DOOR_KEY, 60_000, 0.95, "actor keys", SEEN, metric="success_rate"),
    timed(
        "sac",
        "Pendulum-v1",
        10_000,
        -750,
        "noisy sensors, plain critic",
        NOISY | {"critic_keys": ["sensors"]},
    ),
    timed(
        "sac",
        "Pendulum-v1",
        10_000,
        -750,
        "noisy sensors, privileged critic",
        NOISY | {"critic_keys": ["state"]},
    ),
    timed("ppo", "CartPole-v1", 40_000, 475, "a long pole, afresh", CHANGED),
    timed(
        "ppo",
        "CartPole-v1",
        40_000,
        475,
        "a long pole, from the usual one",
        CHANGED,
        prepare=on_the_usual_pole,
    ),
]


def write_page():
    page.write_table(
        "experiments", ["threshold", "median steps to it", "each seed", "at the end"], TASKS, _rows
    )


def _rows(task):
    what = "success_rate" if task.metric == "success_rate" else "return"
    steps = task.steps_to_mark(f"eval_{what}")
    final = page.shown(statistics.fmean(task.scores()))
    if task.prepare:
        final += f"; before any tuning {', '.join(page.shown(_untuned(task, seed)) for seed in task.seeds)}"
    median, each = page.steps_or_never(statistics.median(steps)), "; ".join(map(page.steps_or_never, steps))
    return [[*page.names(task), f"{what.replace('_', ' ')} {task.mark}", f"**{median}**", each, final]]


def _untuned(task, seed):
    policy = paceline.load_policy(on_the_usual_pole(task, seed)["init_from"])
    with paceline.make_env(lambda: OtherPhysics(gymnasium.make(task.env), **LONG_POLE), 20) as env:
        return statistics.fmean(paceline.evaluate(env, policy, 20, seed=seed))
