"""Whole updates and training loops: SAC at HalfCheetah's sizes, PPO on CartPole, Dreamer, and Pong."""

import itertools
import time

import numpy as np
import torch

import paceline
from benchmarks import loops
from benchmarks.harness.bench import Seconds, devices, workload
from benchmarks.outcomes import counting, parameter_count
from benchmarks.workloads import losses
from paceline.algorithms.dqn import DQNSettings
from paceline.algorithms.dreamer.sequences import as_observations
from paceline.algorithms.ppo import PPOSettings
from paceline.update import onednn

SAC_SIZES = {"64-64, batch 128": (64, 128), "256-256, batch 256": (256, 256)}
SAC_STEPS, PPO_STEPS = 20, 2560
DREAMER = {
    "batch_size": 16,
    "sequence_length": 16,
    "horizon": 10,
    "memory_size": 128,
    "latents": 16,
    "units": 64,
}
RAW = {"normalize_obs": False, "normalize_reward": False}


def and_size(count):
    """An outcome: what `counting` reports, and the number of parameters that are trained."""
    return lambda moved: moved | {"parameters": count}


@workload(
    "training", {f"SAC update, {name}, compiled": (*x, "compiled") for name, x in SAC_SIZES.items()}, True
)
@workload("training", {f"SAC update, {name}, eager": (*x, "eager") for name, x in SAC_SIZES.items()})
def sac_update(bench, width, size, mode):
    loss, _, batch = ours = losses.build("SAC", "cpu", size, 17, 6, width)
    outcome = {"parameters": parameter_count(loss.actor, loss.critics), "updates": 1}
    bench.ours(losses.our_update(loss, batch, mode), lambda _: outcome)
    x, weight, out = torch.randn(size, width), torch.randn(width, width), torch.empty(size, width)
    bench.floor("the 16 hidden products", lambda: [torch.mm(x, weight, out=out) for _ in range(16)])
    if onednn.is_faster(x, weight):
        bench.floor("the 16 in oneDNN", lambda: all(onednn.product(x, weight).ndim for _ in range(16)))
    return {"width": width, "size": size, "mode": mode, "ours": ours}


@workload("training", {f"SAC on HalfCheetah, {name}": x for name, x in SAC_SIZES.items()}, slow=True)
def sac_steps(bench, width, size):
    """For each env step, a write, a sample and an update."""
    settings = {
        "hidden": (width, width),
        "batch_size": size,
        "rollout_steps": 1,
        "warmup_steps": 500,
        "lr": 3e-4,
    }
    agent, task, run = loops.assemble(bench, "sac", "HalfCheetah-v5", compile=True, **settings | RAW)
    take = loops.stepping_off_policy(agent, task, run, SAC_STEPS)
    outcome = and_size(parameter_count(agent.loss.actor, agent.loss.critics))
    bench.ours(counting(take, steps=lambda: run.step, updates=lambda: run.updates), outcome, SAC_STEPS)
    return {"width": width, "size": size}


@workload("training", {"PPO on CartPole, the Zoo's settings, compiled": (True,)}, slow=True)
@workload("training", {"PPO on CartPole, the Zoo's settings, eager": (False,)})
def ppo_steps(bench, compile):
    settings = {"batch_size": 256, "gamma": 0.98, "rollout_steps": 32, "epochs": 20, "lam": 0.8, "lr": 1e-3}
    settings |= {"steps": PPO_STEPS, "log_every": PPO_STEPS, "anneal_lr": False, "compile": compile}
    agent, task, run = loops.assemble(bench, "ppo", "CartPole-v1", **settings | RAW)
    take = counting(loops.stepping_on_policy(agent, task, run), updates=lambda: run.updates)
    bench.ours(
        take, lambda moved: and_size(parameter_count(agent.loss))(moved) | {"steps": run.step}, PPO_STEPS
    )
    return {"compile": compile}


class Solved(Exception):
    pass


def seconds_to_475(train, policy):
    """Until 10 episodes of `policy` average that, looked at every 2,048 steps. Looking is not timed."""
    spent, resumed = 0.0, time.perf_counter()

    def look(step):
        nonlocal spent, resumed
        if step % 2048 == 0:
            spent += time.perf_counter() - resumed
            if np.mean(paceline.evaluate(paceline.make_env("CartPole-v1", 10, seed=99), policy)) >= 475:
                raise Solved
            resumed = time.perf_counter()
        return True

    try:
        train(look)
    except Solved:
        return Seconds(spent)
    raise AssertionError("The run ended without reaching 475.")


@workload("training", "PPO to 475 on CartPole, each side's own settings, 10 seeds", slow=True)
def time_to_475(bench):
    def solve():
        torch.manual_seed(seed := next(seeds))
        agent, task, run = loops.assemble(bench, "ppo", "CartPole-v1", seed=seed)

        def train(look):
            advance, run.advance = run.advance, lambda *report: (advance(*report), look(run.step))
            agent.train(task, run)

        return seconds_to_475(train, agent.policy.deterministic())

    seeds = itertools.chain([0], itertools.count())
    solve()  # loads the kernels
    bench.ours(solve, lambda _: "solved")
    bench.rounds, bench.count_first_call = 10, True
    return {}


@workload(
    "dreamer", {f"an update, compiled{suffix}": (True, x) for suffix, x in devices().items()}, slow=True
)
@workload("dreamer", {f"an update, eager{suffix}": (False, x) for suffix, x in devices().items()})
def dreamer_update(bench, compile, device):
    """TorchRL's layers around the GRU are as wide as it is, and it has no continue head."""
    settings = DREAMER | {"rssm_units": DREAMER["memory_size"], "continue_weight": 0, "background": False}
    settings |= {"num_envs": DREAMER["batch_size"], "compile": compile, "device": device}
    agent, task, run = loops.assemble(bench, "dreamer", "Pendulum-v1", **settings)
    batch = as_observations(
        task.collector(None, storing_device=device).collect(DREAMER["sequence_length"] - 1)
    )
    batch["action"] = agent.policy.actor.to_vector(batch["action"])
    sizes = map(parameter_count, (agent.world, agent.policy.actor, agent.value))
    outcome = dict(zip(("world", "actor", "value"), map(float, sizes), strict=True))
    bench.ours(lambda: agent.learn(batch, run), lambda _: outcome)
    return {"compile": compile, "device": device}


@workload("training", "DQN on Pong, the atari preset, eager", slow=True)
def dqn_on_pong(bench):
    settings = DQNSettings.PRESETS["atari"] | {"warmup_steps": 200, "preset": "atari"}
    bench.ours(
        loops.stepping_off_policy(*loops.assemble(bench, "dqn", "ALE/Pong-v5", **settings), 64), work=64
    )
    bench.rounds = 3


@workload("training", "PPO on Pong, the atari preset, eager", slow=True)
def ppo_on_pong(bench):
    settings = PPOSettings.PRESETS["atari"] | {"steps": 1024}
    bench.ours(loops.stepping_on_policy(*loops.assemble(bench, "ppo", "ALE/Pong-v5", **settings)), work=1024)
    bench.rounds, bench.count_first_call = 2, True
