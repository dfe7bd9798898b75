"""Holds all that one trace assumes of Python's state, and keeps tracing from costing more than it saves."""

import gc
import logging
import types
from collections.abc import Callable, Collection, Hashable, Iterable
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from paceline.trace_guard.numbers import VaryingNumbers, is_number
from paceline.trace_guard.snapshot import StateSnapshot, WatchedValue
from paceline.trace_guard.watcher import Watcher

log = logging.getLogger("paceline")

T = TypeVar("T")
STEPS_BETWEEN_AUDITS = 1_000
"""A replay of a user's code is compared with that code this often, in case it reads what no guard sees."""
_FREE_TRACES = 10.0
_CODE = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType, logging.Logger)
# A replay saves this share of an eager step, and an eager step may spend this share on tracing.
_SAVED_BY_A_REPLAY, _SPARED_BY_AN_EAGER_STEP = 0.5, 0.05


class Guard:
    """Tells whether the state that a dry run has read is still the same."""

    def __init__(self, watcher: Watcher) -> None:
        self.watcher, self._snapshot = watcher, watcher.scanner.snapshot
        self.numbers: VaryingNumbers | None = None
        """Feeds the trace the numbers that are its inputs, if it has any."""

    @property
    def needs_audits(self) -> bool:
        return bool(self.watcher.line or self.numbers)

    def trace(self, build: Callable[[], T], varying_slots: Collection[Hashable], device: torch.device) -> T:
        """Returns `build()`, and undoes its effects. The numbers in `varying_slots` become its inputs."""
        if varying := [x for x in self._snapshot.entries if x.slot in varying_slots and is_number(x.value)]:
            numbers = VaryingNumbers(varying, self._snapshot, device)
            try:
                with self.watcher.scanner.restoring(), numbers.as_symbols():
                    built = build()
            except Exception:  # Some code accepts nothing but a real number.
                log.debug("The trace is valid only for these values of %s.", varying, exc_info=True)
            else:
                self._snapshot.drop(varying)
                self.numbers = numbers
                return built
        with self.watcher.scanner.restoring():
            return build()

    def holds(self) -> bool:
        """Gives the trace the present numbers, and returns whether it is still right."""
        return (self.numbers is None or self.numbers.refresh()) and self._snapshot.is_unchanged()

    def quick_check(self) -> Callable[[], bool]:
        """Returns a quicker `holds`.

        Of the parts of networks that the user's code never names, it checks only whether they are in training
        mode, and where their tensors' memory is.
        """
        snapshot, numbers = StateSnapshot(), self.numbers
        for entry in self._snapshot.entries:
            if (
                not entry.is_in_network
                or entry.name == "training"
                or self.watcher.first_line_using(entry.name)
            ):
                snapshot.add(entry)
        if tensors := self.watcher.scanner.tensors:
            snapshot.add(WatchedValue("the tensors' memory", "", lambda: [*map(Tensor.data_ptr, tensors)]))
        return (lambda: numbers.refresh() and snapshot.is_unchanged()) if numbers else snapshot.is_unchanged

    def may_watch(self, owners: Iterable[object], skipped: type) -> bool:
        """Returns whether any NumPy array is watched, or any data that `owners` hold, at any depth.

        Instances of `skipped` are taken to be constant.
        """
        reached, seen, found = self.watcher.scanner.reached, set[int](), list(owners)
        while found:
            is_data = (x for x in found if gc.is_tracked(x) or type(x) is dict)
            new = {id(x): x for x in is_data if id(x) not in seen and not isinstance(x, (*_CODE, skipped))}
            seen.update(new)
            found = gc.get_referents(*new.values())
        return any(key in seen or isinstance(value, np.ndarray) for key, (_, value) in reached.items())

    def changed_number_slots(self) -> list[Hashable]:
        """Returns the slots that held a number when the trace was made, and hold another number now."""
        changed = self._snapshot.changed()
        return [x.slot for x in changed if x.slot is not None and is_number(x.value) and is_number(x.read())]

    def describe_change(self) -> str | None:
        """Names a line that reads Python state which has changed since the trace, if there is one."""
        varying = self.numbers.entries if self.numbers else []
        if not (changed := self._snapshot.changed() + [x for x in varying if x.has_changed()]):
            return None
        entry = min(changed, key=lambda entry: entry.slot is None)
        line = self.watcher.first_line_using(entry.name)
        return f"{line or 'the loss'} reads {entry}, which keeps changing"


class TraceBudget:
    """Counts the traces that can be afforded. It goes by steps and not seconds, so that runs repeat."""

    def __init__(self, traces: float = _FREE_TRACES) -> None:
        self.traces_left = self._most = traces
        self.has_warned = False

    def earn(self, steps: int, steps_to_repay: int, is_replayed: bool) -> None:
        """Adds what these steps have saved, if they were replayed, or else what they can spare."""
        share = _SAVED_BY_A_REPLAY if is_replayed else _SPARED_BY_AN_EAGER_STEP
        self.traces_left = min(self.traces_left + share * steps / steps_to_repay, self._most)


def are_near(expected: Iterable[Tensor], actual: Iterable[Tensor], relative: float, absolute: float) -> bool:
    """Returns whether a replay's results are those of the code itself, apart from rounding."""
    for pair in zip(expected, actual, strict=True):
        wanted, found = (x.float().nan_to_num(0, 0, 0) for x in pair)
        if wanted.shape != found.shape or (wanted - found).norm() > relative * wanted.norm() + absolute:
            return False
    return True
