"""A side in a process of its own, which has some of the cores and chooses its threads as a user's would.

This file imports no library that counts the cores, since the process has to be given its own first.
"""

import multiprocessing
import os
import pickle
import time

from benchmarks.harness.bench import Seconds
from benchmarks.harness.server import ONE_THREAD


def two_cores():
    return sorted(os.sched_getaffinity(0))[:2]


class OnCores:
    """Runs `work(pause, *arguments)`, which calls `pause(outcome)` when it is ready and after each turn."""

    def __init__(self, cores, work, *arguments):
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, cores, pickle.dumps((work, arguments))))
        self._process.start()
        theirs.close()
        self._is_ready, self.samples, self.outcomes = False, [], []

    def __call__(self):
        self.start()
        return self.finish()

    def wait_until_ready(self):
        if not self._is_ready:
            self._pipe.recv()
            self._is_ready = True

    def start(self):
        self.wait_until_ready()
        self._pipe.send(None)

    def finish(self):
        seconds, outcome = self._pipe.recv()
        self.samples.append(seconds)
        self.outcomes.append(outcome)
        return Seconds(seconds)

    def close(self):
        self._process.kill()
        self._process.join()


def _serve(pipe, cores, pickled):
    os.sched_setaffinity(0, cores)
    for name in ONE_THREAD:
        os.environ.pop(name, None)
    work, arguments = pickle.loads(pickled)
    started = time.perf_counter()

    def pause(outcome=None):
        nonlocal started
        pipe.send((time.perf_counter() - started, outcome))
        pipe.recv()
        started = time.perf_counter()

    work(pause, *arguments)
