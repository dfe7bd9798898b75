"""What a workload is written with."""

import contextlib
import dataclasses
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

OURS = "Paceline"
ROWS = {}


class Seconds(float):
    """Returned by a side that times itself."""


@dataclasses.dataclass(frozen=True)
class Row:
    group: str
    function: Callable
    arguments: tuple
    slow: bool


def workload(group, cases, slow=False):
    """Register a row for each of `cases`: a name, or a dict from names to the function's further arguments.

    `slow` rows are left out of the quick mode.
    """

    def register(function):
        for name, arguments in ({cases: ()} if isinstance(cases, str) else cases).items():
            ROWS[f"{group}: {name}"] = Row(group, function, arguments, slow)
        return function

    return register


def devices():
    """What to add to a row's name, for each device that there is."""
    import torch

    return {"": "cpu"} | ({", CUDA": "cuda"} if torch.cuda.is_available() else {})


@dataclasses.dataclass(frozen=True)
class Side:
    kind: str
    function: Callable
    target: float | None = None
    """The speed-up over it that we aim for."""
    outcome: Callable | None = None
    tolerance: float = 1e-3


class Bench(contextlib.ExitStack):
    """The sides of one row. Each is a function that does the work once."""

    def __init__(self):
        super().__init__()
        self.sides = {}
        self.work = None
        """The steps in a call, if it takes any."""
        self.rounds = None
        """For a row that needs more or fewer than usual."""
        self.rest = 0.0
        """Seconds before each sample, for another side's workers that run ahead to finish."""
        self.count_first_call = False
        """For work that is too long to do once more as a warm-up."""
        self.note = lambda: ""
        """What else to report, once the timing is over."""

    def ours(self, function, outcome=None, work=None):
        """`outcome` makes, of what `function` returns, a description of the work that was done."""
        self.sides[OURS], self.work = Side("ours", function, outcome=outcome), work

    def peer(self, name, function, outcome, target=None, tolerance=1e-3):
        """Its outcome must equal ours: whole numbers exactly, and others to within `tolerance`."""
        self.sides[name] = Side("peer", function, target, outcome, tolerance)

    def floor(self, name, function, within=None):
        """The least that the job can cost. We aim to take `within` times as long."""
        self.sides[name] = Side("floor", function, within and 1 / within)

    def reference(self, name, function, target=None):
        """Something else that is worth comparing with, such as another way of our own."""
        self.sides[name] = Side("reference", function, target)

    def closing(self, thing):
        return self.enter_context(contextlib.closing(thing))

    def folder(self):
        return Path(self.enter_context(tempfile.TemporaryDirectory()))


def same(ours, theirs, tolerance):
    if isinstance(ours, Mapping):
        return ours.keys() == theirs.keys() and all(same(ours[key], theirs[key], tolerance) for key in ours)
    if isinstance(ours, float):
        return abs(ours - theirs) <= tolerance * max(abs(ours), 0.01)
    if hasattr(ours, "allclose"):
        return ours.shape == theirs.shape and ours.allclose(theirs, tolerance, tolerance)
    return ours == theirs
