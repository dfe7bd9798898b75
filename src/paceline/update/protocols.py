"""What is traced, and what a backend makes of it."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from paceline.update.step import Batch, Options
from paceline.update.trace import Optimise

Function = Callable[[Sequence[Tensor], Sequence[Tensor], Optimise], list[Tensor]]
"""The step, on what stands for the held tensors and for the batch's."""


class Graph(Protocol):
    traces_lazily: bool
    """Whether it traces parts of the step only when it first runs."""

    def fits(self, held: Sequence[Tensor]) -> bool:
        """Returns whether it can run on these tensors."""

    def step_uncaptured(self, held: Sequence[Tensor], batch: Sequence[Tensor]) -> Sequence[Tensor]:
        """Takes one step, without capturing a CUDA graph for it."""

    def __call__(
        self, held: Sequence[Tensor], batch: Sequence[Tensor], rows: Tensor | None
    ) -> Sequence[Tensor]:
        """Given `rows`, it takes a step on each line of them, and returns the last's results."""


class Backend(Protocol):
    steps_to_repay: int
    """Roughly how many eager steps of a small network take as long as building one graph."""

    def build(self, function: Function, held: list[Tensor], batch: list[Tensor]) -> Graph: ...


@dataclasses.dataclass
class Results:
    """What a graph returns: metrics, and then gradients if it stops at those."""

    metrics: list[str] = dataclasses.field(default_factory=list)
    trained: list[int] = dataclasses.field(default_factory=list)
    """The places, among the held weights, of those that get a gradient."""
    # With several learners, the vector that they average has the gradients, and then these.
    changed: list[int] = dataclasses.field(default_factory=list)
    """The places of the buffers that the loss changes."""
    averaged: list[str] = dataclasses.field(default_factory=list)
    """The metrics that are single numbers."""
    size: int = 0
    leaves_gradients: bool = False
    """Whether the parameters get their `grad`, which a user's code may read. It takes a copy at each step."""

    @property
    def layout(self) -> Hashable:
        return tuple(self.trained), tuple(self.changed), tuple(self.averaged), self.leaves_gradients


Traced = Callable[[Results, Batch, Options, Sequence[Tensor], Optimise], list[Tensor]]
"""What is traced. It gets a batch, the options and the held tensors, and describes what it returns."""


class Prepared(NamedTuple):
    """A graph, and the tensors to call it on."""

    graph: Graph
    results: Results
    held: list[Tensor]
    batch: list[Tensor]
