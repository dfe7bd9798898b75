"""Measures where a run's time goes: always as a total for each phase, and on request as Chrome traces."""

import collections
import operator
import sys
import time
from pathlib import Path
from typing import Any

import torch

from paceline.collect.tracing import Trace
from paceline.jit.calls import Call
from paceline.jit.clock import compile_clock
from paceline.settings.running import ProfileSettings

_WAITING = ("collect", "wait")


class Phase:
    """Adds up the time spent in its context, less the time in any phase nested within it."""

    __slots__ = ("_began", "_phases", "_span", "_times", "compiling", "name", "seconds")

    def __init__(self, name: str, phases: "Phases") -> None:
        self.name, self.seconds, self._phases = name, 0.0, phases
        self.compiling = 0.0  # This is the part of `seconds` that went on compiling.
        self._span: torch.profiler.record_function | None = None
        self._times: list[float] = []  # at which the calls of `around` have begun and ended, by turns

    def around(self, calls: list[Call]) -> list[Call]:
        """Returns the calls between two that note the time, and run no Python. They go in no other phase."""
        note_time = map(self._times.append, iter(time.perf_counter, None)).__next__
        return [note_time, *calls, note_time]

    def settle(self) -> None:
        """Adds the times that have been noted to `seconds`."""
        self.seconds += sum(map(operator.sub, self._times[1::2], self._times[::2]))
        self._times.clear()

    def __enter__(self) -> None:
        if self._phases.traced:
            self._span = torch.profiler.record_function(self.name).__enter__()
        self._began = time.perf_counter() - self._phases.counted

    def __exit__(self, *_: object) -> None:
        own = time.perf_counter() - self._phases.counted - self._began
        self.seconds += own
        self._phases.counted += own
        if compiled := compile_clock.seconds - self._phases.compiled:
            self.compiling += min(compiled, own)
            self._phases.compiled += compiled
        if self._span:
            self._span.__exit__(None, None, None)
            self._span = None


class Phases(dict[str, Phase]):
    """Holds a run's phases by name. While `traced` is set, they also appear in torch's profiler."""

    traced = False
    counted = 0.0

    def __init__(self) -> None:
        self.compiled = compile_clock.seconds

    def __missing__(self, name: str) -> Phase:
        self[name] = Phase(name, self)
        return self[name]

    def settle(self) -> None:
        """Adds up the times that calls have noted, which take memory until then."""
        for phase in self.values():
            phase.settle()

    def seconds(self) -> collections.Counter[str]:
        self.settle()
        return collections.Counter({name: phase.seconds for name, phase in self.items()})

    def seconds_without_compiling(self) -> dict[str, float]:
        return {name: seconds - self[name].compiling for name, seconds in self.seconds().items()}


class Profiler:
    """Traces some rounds. Counting from the first update, it skips some, warms up, records and reports."""

    def __init__(self, settings: ProfileSettings, folder: Path, phases: Phases, collector: Any) -> None:
        self._settings, self._folder, self._phases = settings, folder, phases
        self._options = {x: getattr(settings, f"profile_{x}") for x in ("shapes", "memory", "stacks", "cuda")}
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
            self._set_traced(True)
            self._trace.start()
            self._began, self._before = time.perf_counter(), self._phases.seconds()
        if self._round == start + settings.profile_record:
            self._finish()
        self._round += 1

    def close(self, failure: object, *_: object) -> None:
        """Saves whatever has been recorded when the run ends."""
        if self._began:
            self._finish(workers=failure is None)
        elif self._round <= self._settings.profile_skip + self._settings.profile_warmup:
            self._trace.discard()
            print("The run ended before the profile began. Lower --profile-skip.", file=sys.stderr)

    def _set_traced(self, traced: bool) -> None:
        self._phases.traced = traced
        if self._collector is not None:
            self._collector.traced = traced

    def _finish(self, workers: bool = True) -> None:
        total, spent = time.perf_counter() - self._began, self._phases.seconds() - self._before
        self._began = 0.0
        self._set_traced(False)
        self._folder.mkdir(exist_ok=True)
        self._trace.stop()
        for worker in self._settings.profile_workers if workers else ():
            self._collector.save_trace(worker, self._folder / f"worker-{worker}.json")
        self._trace.save(self._folder / "learner.json")
        report = summary(spent, total)
        (self._folder / "summary.txt").write_text(report + "\n")
        print(f"{report}\nChrome traces are in {self._folder}.", file=sys.stderr)


def summary(spent: collections.Counter[str], total: float) -> str:
    """Returns a table of the time in each phase, and says whether collecting or learning is the limit."""
    rows = [*spent.most_common(), ("other", max(total - spent.total(), 0.0))]
    lines = [f"  {name:<12}{seconds:9.3f} s {seconds / total:6.1%}" for name, seconds in rows]
    waiting = sum(spent[name] for name in _WAITING) / total
    # A learner that has to wait for background workers at all would go faster with more of them.
    limit = "Collection" if waiting > (0.1 if "wait" in spent else 0.5) else "Learning"
    verdict = (
        f"{limit} is the limit: the learner spent {waiting:.1%} of its time getting steps from the envs."
    )
    return "\n".join([f"Where {total:.3f} s of the learner's time went:", *lines, verdict])
