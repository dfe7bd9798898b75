"""Timing the sides of a row in turn, so that a drift in the machine's speed falls on all alike."""

import contextlib
import dataclasses
import importlib.metadata
import itertools
import os
import platform
import statistics
import subprocess
import sys
from pathlib import Path

from benchmarks.harness.bench import OURS
from benchmarks.harness.server import ROOT, RowError, Server

_PACKAGES = (
    "torch numpy numba gymnasium torchrl stable-baselines3 sbx-rl rltools rejax envpool tianshou cpprb rlox"
)
_FEWEST_ROUNDS = 3


@dataclasses.dataclass(frozen=True)
class Pace:
    rounds: int
    sample_seconds: float
    row_seconds: float
    """After this long, a row makes do with fewer rounds."""


FULL, QUICK = Pace(15, 0.03, 12.0), Pace(11, 0.015, 1.5)


def samples_in_turn(sides, pace, rounds=None, taken=None):
    """`sides` are `(server, name)` pairs. Returns for each a list of seconds per call, one for each round.

    `taken` are the samples of a first round, of sides that are too long to need calibrating.
    """
    counts = [1 if taken else _calls_to_fill(*side, pace.sample_seconds) for side in sides]
    samples = [[seconds] for seconds in taken] if taken else [[] for _ in sides]
    turns, spent = list(zip(sides, counts, samples, strict=True)), 0.0
    while (done := len(samples[0])) < (rounds or pace.rounds):
        if not rounds and done >= _FEWEST_ROUNDS and spent > pace.row_seconds:
            break
        for (server, name), calls, own in turns[:: -1 if done % 2 else 1]:
            own.append(server("time", name, calls))
            spent += own[-1] * calls
    return samples


def _calls_to_fill(server, name, seconds):
    calls = 1
    while (each := server("time", name, calls)) * calls < seconds / 10:
        calls *= 4
    return max(1, round(seconds / each))


def by_module(rows):
    return [dict(group) for _, group in itertools.groupby(rows.items(), lambda item: item[1]["module"])]


def measure(rows, pace, kinds):
    """Yield each row's name and result. With `pace` None, nothing is timed past the first call."""
    for together in by_module(rows):
        with Server() as server:
            for name, row in together.items():
                try:
                    yield name, row | _measured(server, row["module"], name, pace, kinds)
                except RowError as error:
                    yield name, row | {"error": str(error)}


def _measured(server, module, name, pace, kinds):
    opened = server("open", module, name, kinds)
    sides = opened["sides"]
    samples = first = [[side["first_call"]] for side in sides.values()]
    if pace:
        taken = opened["count_first_call"] and [seconds for [seconds] in first]
        samples = samples_in_turn([(server, side) for side in sides], pace, opened["rounds"], taken)
    for side, own in zip(sides.values(), samples, strict=True):
        side |= {"seconds": statistics.median(own), "samples": own}
        side["speed_up"] = side["seconds"] / sides[OURS]["seconds"]
    return {"work": opened["work"], "sides": sides, "note": server("close")}


def machine(gpu):
    versions, processor = {"python": platform.python_version()}, platform.processor()
    for package in _PACKAGES.split():
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    with contextlib.suppress(OSError, IndexError):
        processor = Path("/proc/cpuinfo").read_text().split("model name")[1].splitlines()[0].strip("\t: ")
    commit = subprocess.run(
        ["git", "describe", "--always", "--dirty"], cwd=ROOT, capture_output=True, text=True
    )
    return {
        "processor": processor,
        "cores": len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count(),
        "gpu": gpu,
        "system": platform.system(),
        "commit": commit.stdout.strip(),
        "versions": versions,
    }
