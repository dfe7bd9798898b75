"""Whole runs with `compile_env`: beside a hand-written env, the Python class itself, and a JAX library."""

import time

import numpy as np

from benchmarks.harness.bench import workload
from benchmarks.harness.figures import duration
from benchmarks.ordering import Ordering
from benchmarks.workloads.whole_training import (
    COMPILED,
    RLTOOLS_PPO,
    ZOO_PPO,
    Job,
    describe,
    start_up,
    time_runs,
    train,
)

_BARE_STEPS = 5000


@workload("compiled-envs", "PPO on Gymnasium's Pendulum, RLtools' settings, 300k steps", slow=True)
def beside_native(bench):
    time_runs(bench, Job("ppo", "Pendulum-v1", RLTOOLS_PPO | COMPILED))
    native = Job("ppo", "native/Pendulum-v1", RLTOOLS_PPO)
    train(bench, native, steps=4 * native.rollout)
    bench.floor("native/Pendulum-v1", lambda: train(bench, native), within=1.3)
    bench.rounds = 5


@workload(
    "compiled-envs", "PPO on an ordering task in NumPy, the defaults with 2 epochs, 300k steps", slow=True
)
def beside_python(bench):
    job = Job("ppo", Ordering, {"epochs": 2, "steps": 300 * 1024} | COMPILED)
    waits = describe(start_up(bench, job, 4096))
    bench.ours(lambda: train(bench, job), work=job.settings["steps"])
    bench.reference("uncompiled", lambda: train(bench, job, compile_env=False), 8)
    bench.rounds, bench.count_first_call = 3, True
    bench.note = lambda: f"a bare step of the class takes {duration(_bare_step_seconds())}; {waits}"


@workload("compiled-envs", "PPO on Gymnasium's CartPole, the Zoo's settings, 100k steps", slow=True)
def beside_rejax(bench):
    job = Job("ppo", "CartPole-v1", ZOO_PPO | COMPILED, {"Rejax": 1.3}, peers=("Rejax",))
    return time_runs(bench, job)


def _bare_step_seconds():
    env, action = Ordering(), np.zeros(Ordering.action_space.shape, np.float32)
    env.reset(seed=0)
    started = time.perf_counter()
    for _ in range(_BARE_STEPS):
        if env.step(action)[3]:
            env.reset()
    return (time.perf_counter() - started) / _BARE_STEPS
