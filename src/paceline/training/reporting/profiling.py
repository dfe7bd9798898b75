"""Where a run's time goes: always as totals for each phase, and on request as Chrome traces."""

import collections
import sys
import time
from pathlib import Path
from typing import Any

import torch

from paceline.collect.tracing import Trace
from paceline.settings.running import ProfileSettings

_WAITING = ("collect", "wait")


class Phase:
    """A context manager that adds up the time spent in it, less that in any phase within."""

    __slots__ = ("_all", "_began", "_mark", "name", "seconds")

    def __init__(self, name: str, among: "Phases") -> None:
        self.name, self.seconds, self._all = name, 0.0, among
        self._mark: Any = None

    def __enter__(self) -> None:
        if self._all.traced:
            self._mark = torch.profiler.record_function(self.name).__enter__()
        self._began = time.perf_counter() - self._all.counted

    def __exit__(self, *_: object) -> None:
        own = time.perf_counter() - self._all.counted - self._began
        self.seconds += own
        self._all.counted += own
        if self._mark:
            self._mark = self._mark.__exit__(None, None, None)


class Phases(dict[str, Phase]):
    traced = False
    counted = 0.0

    def __missing__(self, name: str) -> Phase:
        self[name] = Phase(name, self)
        return self[name]

    def seconds(self) -> collections.Counter[str]:
        return collections.Counter({name: phase.seconds for name, phase in self.items()})


class Profiler:
    """Counts the loop's rounds from the first update: it skips some, warms up, records, and reports."""

    def __init__(self, settings: ProfileSettings, folder: Path, phases: Phases, collector: Any) -> None:
        self._settings, self._folder, self._phases = settings, folder, phases
        self._options = {
            name: getattr(settings, f"profile_{name}") for name in ("shapes", "memory", "stacks", "cuda")
        }
        self._round, self._trace, self._began = 0, Trace(**self._options), 0.0
        self._collector = collector

    def step(self) -> None:
        settings = self._settings
        start = settings.profile_skip + settings.profile_warmup
        if self._round == settings.profile_skip:
            self._trace.prepare()
        if self._round == start:
            for worker in settings.profile_workers:
                self._collector.start_trace(worker, self._options)
            self._name_phases(True)
            self._trace.start()
            self._began, self._before = time.perf_counter(), self._phases.seconds()
        if self._round == start + settings.profile_record:
            self._finish()
        self._round += 1

    def close(self, failure: object, *_: object) -> None:
        """At the run's end, keep whatever has been recorded by then."""
        if self._began:
            self._finish(workers=failure is None)
        elif self._round <= self._settings.profile_skip + self._settings.profile_warmup:
            self._trace.discard()
            print("The run ended before the profile began. Lower --profile-skip.", file=sys.stderr)

    def _name_phases(self, traced: bool) -> None:
        self._phases.traced = traced
        if self._collector is not None:
            self._collector.traced = traced

    def _finish(self, workers: bool = True) -> None:
        total, spent = time.perf_counter() - self._began, self._phases.seconds() - self._before
        self._began = 0.0
        self._name_phases(False)
        self._folder.mkdir(exist_ok=True)
        self._trace.stop()
        for worker in self._settings.profile_workers if workers else ():
            self._collector.save_trace(worker, self._folder / f"worker-{worker}.json")
        self._trace.save(self._folder / "learner.json")
        report = summary(spent, total)
        (self._folder / "summary.txt").write_text(report + "\n")
        print(f"{report}\nChrome traces are in {self._folder}.", file=sys.stderr)


def summary(spent: collections.Counter[str], total: float) -> str:
    rows = [*spent.most_common(), ("other", max(total - spent.total(), 0.0))]
    lines = [f"  {name:<12}{seconds:9.3f} s {seconds / total:6.1%}" for name, seconds in rows]
    waiting = sum(spent[name] for name in _WAITING) / total
    # A learner that has to wait for background workers at all would go faster with more of them.
    limit = "Collection" if waiting > (0.1 if "wait" in spent else 0.5) else "Learning"
    verdict = (
        f"{limit} is the limit: the learner spent {waiting:.1%} of its time getting steps from the envs."
    )
    return "\n".join([f"Where {total:.3f} s of the learner's time went:", *lines, verdict])
