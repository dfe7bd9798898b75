"""The peers are slow, so each is timed on stretches of one run, and that is scaled to the whole.

Their start-up, their compiling and their first random steps are left out, and they write no files.
"""

import fractions
import functools
import time

from benchmarks.harness.bench import Seconds
from benchmarks.rivals.baselines import LIBRARIES, BaselinesLoop
from benchmarks.rivals.torchrl_loops import torchrl_loop


def whole_training(bench, job, start_ups):
    builders = {"TorchRL": torchrl_loop} | {
        name: functools.partial(BaselinesLoop, name) for name in LIBRARIES
    }
    for name, build in builders.items():
        started = time.perf_counter()
        loop = bench.closing(build(job))
        loop.take(job.settings.get("warmup_steps", 0) + 4 * job.rollout)
        start_ups[name] = time.perf_counter() - started
        bench.peer(name, *_in_stretches(loop, job), job.targets.get(name))


def _in_stretches(loop, job):
    """A function to time, and its outcome: what the stretch really did, scaled as its time is."""
    scale, done = fractions.Fraction(job.learning_steps, job.stretch), {}

    def stretch():
        before, started = loop.counts(), time.perf_counter()
        loop.take(job.stretch)
        seconds = time.perf_counter() - started
        done.update({name: (count - before[name]) * scale for name, count in loop.counts().items()})
        return Seconds(seconds * scale)

    return stretch, lambda _: done | {"parameters": loop.parameters}
