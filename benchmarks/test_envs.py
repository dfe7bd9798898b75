"""Stepping envs with random actions: dm_control, workers, bookkeeping and non-tensor data."""

import functools
import timeit

import gymnasium
import numpy as np
import psutil
import pytest
from torchrl import envs as torchrl_envs

import paceline
import simulators
from paceline.envs.adapters import dmc
from paceline.transforms import StepLimit

STEPS = 1000


def torchrl_batch(make, num_envs, workers):
    if workers:
        return torchrl_envs.ParallelEnv(num_envs, make, mp_start_method="fork")
    return torchrl_envs.SerialEnv(num_envs, make) if num_envs > 1 else make()


def rolling_out(env, steps=STEPS, stop=False):
    return functools.partial(env.rollout, steps, break_when_any_done=stop)


def bare_cheetah(num_envs, limit):
    singles = [dmc._suite().load("cheetah", "run") for _ in range(num_envs)]
    actions = np.random.default_rng(0).uniform(-1, 1, (STEPS, 6))

    def run():
        for env in singles:
            for t, action in enumerate(actions):
                if t % limit == 0:
                    env.reset()
                env.step(action)

    return run


@pytest.mark.parametrize(
    ("num_envs", "workers", "limit"),
    [(1, 0, None), (1, 0, 50), (3, 0, None), (3, 3, None)],
    ids=["single", "step_limit", "3_serial", "3_parallel"],
)
def test_cheetah(compare, closing, num_envs, workers, limit):
    transforms = [StepLimit(limit)] if limit else []
    env = closing(paceline.make_env("dmc/cheetah-run", num_envs, workers, transforms=transforms))

    def make():
        single = torchrl_envs.DMControlEnv("cheetah", "run")
        return single.append_transform(torchrl_envs.StepCounter(limit)) if limit else single

    others = {
        "TorchRL": rolling_out(closing(torchrl_batch(make, num_envs, workers))),
        "bare env": bare_cheetah(num_envs, limit or STEPS),
    }
    collect = paceline.Collector(env, None, STEPS).collect
    compare(collect, others, {"bare env": 1 / 1.15}, work=STEPS * num_envs, rounds=11 if num_envs == 1 else 5)


def test_cheetah_frame(compare, closing):
    def drawing(fast):
        return closing(dmc.DMControl("cheetah-run", pixels=True, fast_render=fast))

    full = drawing(False)
    compare(
        drawing(True).render,
        {"default": full.render, "physics.render": lambda: full.physics.render(64, 64, 0)},
    )


@pytest.mark.parametrize(("num_envs", "workers"), [(2, 2), (8, 2), (8, 8)])
def test_workers_on_a_500_microsecond_env(compare, closing, num_envs, workers):
    rounds = round(
        20_000 * 500e-6 / np.median(timeit.repeat(lambda: sum(range(20_000)), number=1, repeat=200))
    )
    serial, parallel = (
        paceline.Collector(
            closing(paceline.make_env(lambda: simulators.Busy(rounds), num_envs, count)), None, 100
        )
        for count in (0, workers)
    )
    targets = {"SerialEnv": 1.7} if workers == 2 else {}
    # Workers that take all 100 steps without a word to the parent: as much as these cores can give.
    free = paceline.MultiSyncCollector(lambda: simulators.Busy(rounds), None, 2, num_envs // 2, 100)
    others = {"SerialEnv": serial.collect, "two free-running workers": closing(free).collect}
    compare(parallel.collect, others, targets, work=100 * num_envs, rounds=15)


def test_workers_on_cartpole(compare, closing):
    actions = np.random.default_rng(0).integers(2, size=(200, 8))

    def stepping(env):
        closing(env).reset()
        return lambda: [env.step(action) for action in actions]

    others = {
        "AsyncVectorEnv": stepping(
            gymnasium.make_vec("CartPole-v1", 8, "async", {"autoreset_mode": "SameStep"})
        ),
        "SerialEnv": stepping(paceline.make_env("CartPole-v1", 8)),
    }
    compare(
        stepping(paceline.make_env("CartPole-v1", 8, 2)), others, {"AsyncVectorEnv": 3}, work=actions.size
    )


def test_worker_start(benchmark, closing, note):
    started = []

    def start():
        started.append(closing(paceline.make_env("CartPole-v1", workers=1)))
        started[-1].reset()

    benchmark.pedantic(start, rounds=7)
    megabytes = psutil.Process(started[-1]._workers.pids[0]).memory_info().rss / 1e6
    note(f"{benchmark.stats['median']:.2f} s and {megabytes:.0f} MB resident; targets 1 s and 60 MB")


@pytest.mark.parametrize("keys", ["flat", "nested"])
def test_step_bookkeeping(compare, keys):
    make = getattr(simulators, keys)
    others = {"TorchRL": rolling_out(torchrl_envs.GymWrapper(make()))}
    compare(paceline.Collector(make, None, STEPS).collect, others, {"TorchRL": 1}, work=STEPS)


@pytest.mark.parametrize("stop", [False, True], ids=["whole", "stop_at_end"])
@pytest.mark.parametrize(
    ("num_envs", "workers"), [(1, 0), (2, 0), (2, 2)], ids=["single", "serial", "parallel"]
)
def test_non_tensor(compare, closing, num_envs, workers, stop):
    collector = paceline.Collector(
        closing(paceline.make_env(simulators.talking, num_envs, workers)), None, STEPS
    )
    theirs = closing(torchrl_batch(lambda: torchrl_envs.GymWrapper(simulators.talking()), num_envs, workers))
    ours = functools.partial(collector.collect, stop_at_episode_end=stop)
    assert len(ours()["reward"]) == STEPS
    compare(
        ours, {"TorchRL": rolling_out(theirs, stop=stop)}, {"TorchRL": 1}, work=STEPS * num_envs, rounds=3
    )
