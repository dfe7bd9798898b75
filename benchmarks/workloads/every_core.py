"""What a run gains from a second core by default, as a share of what two bare processes gain.

Two cores of a virtual machine may share one core's arithmetic units, so the bare gain is timed in each round.
"""

import statistics
import sys
import tempfile
import zlib

import torch

import paceline
from benchmarks import loops
from benchmarks.harness.bench import workload
from benchmarks.on_cores import OnCores, two_cores
from benchmarks.outcomes import parameter_count
from benchmarks.tensor_robot import TensorRobot
from benchmarks.workloads import robots
from benchmarks.workloads.whole_training import LARGE_SAC, ZOO_PPO
from paceline.collect.actors.protocol import STEPS_TO_REPAY_TRACING

GROUP = "every-core"
QUIET = {"quiet": True, "device": "cpu", "eval_episodes": 0}
ROBOTS, WIDE = 256, (512, 256, 128)
SAC_STRETCH = 200
_LEAST_BARE_GAIN = 1.2


def with_two_cores(cases):
    return cases if sys.platform == "linux" and len(two_cores()) == 2 else {}


def steady_stretches(pause, folder, algorithm, env, settings, skipped, stretch):
    """Each turn is the next `stretch` steps of one run, after those that are `skipped`."""
    updates = 0

    def at_log(run):
        nonlocal updates
        done, updates = run.metrics["updates"] - updates, run.metrics["updates"]
        if run.step >= skipped:
            weights = zlib.crc32(b"".join(x.detach().numpy().tobytes() for x in run.policy.parameters()))
            pause({"steps": stretch, "updates": done, "weights": weights})

    endless = {"steps": 10**6 * stretch, "log_every": stretch, "callback": at_log}
    paceline.train(algorithm, env, out=folder, **QUIET | settings | endless)


def whole_runs(pause, folder, algorithm, env, settings):
    """Each turn is a whole run. It has no callback, so it may choose workers."""
    while True:
        run = paceline.train(algorithm, env, out=tempfile.mkdtemp(dir=folder), **QUIET | settings).path
        pause({"weights": zlib.crc32(max(run.glob("checkpoints/0*/policy.safetensors")).read_bytes())})


def bare_products(pause):
    x, weight, out = torch.randn(3, 512, 512)
    while True:
        pause()
        for _ in range(100):
            torch.mm(x, weight, out=out)


def gain_of(bench, steps, share, work, *arguments):
    """Adds our side on two cores, and on one. With a `share` of 0, we aim only to be no slower."""
    cores = two_cores()
    two, one = (bench.closing(OnCores(x, work, bench.folder(), *arguments)) for x in (cores, cores[:1]))
    bare = [bench.closing(OnCores([core], bare_products)) for core in cores]
    bare_gains = []
    for process in (two, one, *bare):
        process.wait_until_ready()

    def on_one_core():
        alone = bare[0]()
        for process in bare:
            process.start()
        bare_gains.append(sum(alone / process.finish() for process in bare))
        return one()

    def note():
        is_same = [x["weights"] for x in one.outcomes] == [x["weights"] for x in two.outcomes]
        weights = "the same weights" if is_same else "**other weights**"
        gain = statistics.median(one.samples) / statistics.median(two.samples)
        return f"{_beside_bare(gain, statistics.median(bare_gains), share)}; {weights}" if share else weights

    bench.ours(two, work=steps)
    bench.reference("on one core", on_one_core, None if share else 1)
    bench.note, bench.count_first_call, bench.rest = note, True, 0.02
    return two


def _beside_bare(gain, most, share):
    bare = f"two bare processes gain {most:.2f}x"
    if most < _LEAST_BARE_GAIN:
        return f"**{bare}, so the cores were busy**"
    got = f"{(gain - 1) / (most - 1):.0%} of that (target {share:.0%})"
    got = f"**{got}**" if gain - 1 < share * (most - 1) else got
    serial = max(0, (1 / gain - 1 / most) / (1 - 1 / most))
    return f"{bare}, and we get {got}; by Amdahl's law, {serial:.0%} is serial"


def steady_gain_of(bench, algorithm, env, settings, skipped, stretch):
    two = gain_of(bench, stretch, 0.7, steady_stretches, algorithm, env, settings, skipped, stretch)
    parameters = parameter_count(loops.assemble(bench, algorithm, env, **settings).learner.update.loss)

    def outcome(_):
        done = two.outcomes[-1]
        return {"steps": done["steps"], "updates": done["updates"], "parameters": parameters}

    bench.ours(two, outcome, stretch)


@workload(GROUP, with_two_cores({"SAC on HalfCheetah, 256-256, 200 steady steps": ()}), slow=True)
def wide_sac(bench):
    settings = LARGE_SAC | {"buffer_size": 100_000}
    skipped = settings["warmup_steps"] + SAC_STRETCH
    steady_gain_of(bench, "sac", "HalfCheetah-v5", settings, skipped, SAC_STRETCH)
    bench.rounds = 9
    return {"settings": settings}


@workload(GROUP, with_two_cores({"a PPO iteration, 256 envs, 512-256-128": ()}), slow=True)
def wide_ppo(bench):
    skipped = ROBOTS * (STEPS_TO_REPAY_TRACING + 2 * robots.STEPS)  # The policy acts on a tape from then on.
    steady_gain_of(bench, "ppo", TensorRobot, robots.locomotion(ROBOTS, WIDE), skipped, ROBOTS * robots.STEPS)
    bench.rounds = 9
    return {}


@workload(GROUP, with_two_cores({"PPO on Ant, the defaults, 100k steps": ()}), slow=True)
def ant_ppo(bench):
    """The time includes building the envs, and all steps before a worker has taken over."""
    steps = 98 * 1024
    gain_of(bench, steps, 0.5, whole_runs, "ppo", "Ant-v5", {"steps": steps})
    bench.rounds = 3


@workload(GROUP, with_two_cores({"PPO on CartPole, the Zoo's settings, 25k steps": ()}), slow=True)
def small_ppo(bench):
    steps = 100 * 256
    gain_of(bench, steps, 0, whole_runs, "ppo", "CartPole-v1", ZOO_PPO | {"steps": steps})
    bench.rounds = 9
