"""The peers on both cores, each in a process of its own, with as many threads as it chooses."""

from benchmarks.on_cores import OnCores, two_cores
from benchmarks.outcomes import parameter_count
from benchmarks.workloads.every_core import ROBOTS, SAC_STRETCH, WIDE
from benchmarks.workloads.whole_training import Job


def sbx_stretches(pause, settings):
    from benchmarks.rivals.baselines import BaselinesLoop  # Only this process needs JAX.

    loop = BaselinesLoop("SBX", Job("sac", "HalfCheetah-v5", settings))
    loop.take(settings["warmup_steps"])
    while True:
        before = loop.counts()
        loop.take(SAC_STRETCH)
        done = {name: loop.counts()[name] - before[name] for name in ("steps", "updates")}
        pause(done | {"parameters": loop.parameters})


def rsl_rl_iterations(pause, mode):
    from benchmarks.rivals.robots import runner_for

    runner = runner_for(ROBOTS, WIDE, "cpu", mode)
    runner.learn(2, init_at_random_ep_len=True)
    done = {"steps": runner.alg.storage.rewards.numel()}
    done["updates"] = runner.alg.num_learning_epochs * runner.alg.num_mini_batches
    done["parameters"] = parameter_count(runner.alg.actor) + parameter_count(runner.alg.critic)
    while True:
        pause(done)
        runner.learn(1)


def _add(bench, name, target, work, *arguments):
    process = bench.closing(OnCores(two_cores(), work, *arguments))
    process.wait_until_ready()
    bench.peer(name, process, lambda _: process.outcomes[-1], target)


def wide_sac(bench, settings):
    _add(bench, "SBX", 1.3, sbx_stretches, settings)


def wide_ppo(bench):
    _add(bench, "rsl_rl", 1.5, rsl_rl_iterations, None)
    _add(bench, "rsl_rl, compiled", 1.5, rsl_rl_iterations, "default")
