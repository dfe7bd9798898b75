"""Hindsight: whole training steps, and what relabelling costs as replay grows."""

import functools
import time

import gymnasium
import gymnasium_robotics
import numpy as np
import torch

import paceline
from benchmarks import loops
from benchmarks.harness.bench import Seconds, workload
from benchmarks.learning.envs import BitFlipping
from benchmarks.outcomes import optimizer_steps
from paceline.envs.goals import Goals
from paceline.replay.hindsight import Hindsight

gymnasium.register_envs(gymnasium_robotics)

STEPS = 400
# The RL Zoo's sizes for FetchReach.
COMMON = {"hidden": (64, 64), "batch_size": 256, "lr": 1e-3, "gamma": 0.95, "warmup_steps": 1000, "n_step": 1}
COMMON |= {"normalize_obs": False, "normalize_reward": False, "layer_norm": False, "rollout_steps": 4}
PLAIN_DQN = {"double": False, "dueling": False, "huber": True, "updates_per_step": 0.25}
RUNS = {
    "SAC on PointMaze": ("sac", functools.partial(gymnasium.make, "PointMaze_UMaze-v3"), {}),
    "DQN on 15-bit flipping": ("dqn", BitFlipping, PLAIN_DQN),
}


@workload("hindsight", {f"{name}, 64-64, batch 256, {STEPS} steps": case for name, case in RUNS.items()})
def training(bench, algorithm, env, own):
    run = loops.assemble(bench, algorithm, env, hindsight=True, steps=10**9, **COMMON | own)
    take, update = loops.stepping(run, STEPS), run.learner.update
    parameters = sum(weight.numel() for weight in update.loss.parameters() if weight.requires_grad)

    def counted():
        before = optimizer_steps(update.optimizers[0])
        take()
        return optimizer_steps(update.optimizers[0]) - before

    bench.ours(counted, lambda updates: {"updates": updates, "parameters": parameters}, STEPS)
    return {"algorithm": algorithm, "env": env, "settings": run.job.settings.flat(), "steps": STEPS}


@workload("hindsight", "relabelling 256 rows of 1M, from 16 envs with episodes of 500 steps")
def relabelling(bench):
    large, small = _relabelling(1_000_000), _relabelling(100_000)
    bench.ours(large)
    bench.floor("of 100k", small, 1.1)


def _relabelling(capacity, envs=16, length=500):
    buffer = paceline.ReplayBuffer(capacity)
    ended = torch.arange(length)[:, None].expand(length, envs) == length - 1
    flags = {"terminated": torch.zeros_like(ended), "truncated": ended, "reward": torch.zeros(length, envs)}
    for _ in range(capacity // (envs * length) + 2):
        rows = {
            key: torch.rand(length + 1, envs, 3) for key in ("observation", "achieved_goal", "desired_goal")
        }
        obs, next_obs = ({key: x[part] for key, x in rows.items()} for part in (np.s_[:-1], np.s_[1:]))
        buffer.add_rollout({"obs": obs, "next_obs": next_obs, "action": torch.rand(length, envs, 2), **flags})

    def reward(achieved, desired):
        return (np.linalg.norm(achieved - desired, axis=-1) < 0.001).astype(np.float32)

    hindsight = Hindsight(Goals(reward, reward), capacity, 0.8, 1, 0.98)
    spent = []

    def timed(state, batch):
        started = time.perf_counter()
        hindsight(state, batch)
        spent.append(time.perf_counter() - started)

    def sample():
        buffer.sample(256)
        return Seconds(spent.pop())

    buffer.relabel = timed
    sample()  # the first lists every episode, which a run does as they end
    return sample
