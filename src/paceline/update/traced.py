"""A step that is traced whole, once for each kind of batch, and then run as a graph.

Compiling a lean loss alone gains nothing on a CPU: the time goes on the many small operations of the
backward pass and the optimiser, so those have to be in the graph too.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from paceline import tree
from paceline.errors import UsageError
from paceline.update.held import Held
from paceline.update.step import Batch, Metrics, Options, Step, Untraceable, rows_of
from paceline.update.trace import Optimise, Trace

_MOST_GRAPHS = 64

Inference = Callable[[Batch], Sequence[Tensor]]
Function = Callable[[Sequence[Tensor], Sequence[Tensor], Optimise], list[Tensor]]
"""The step, on what stands for the held tensors and for the batch's."""


class Graph(Protocol):
    def fits(self, held: Sequence[Tensor]) -> bool:
        """Whether it can run on these."""

    def __call__(
        self, held: Sequence[Tensor], batch: Sequence[Tensor], rows: Tensor | None
    ) -> Sequence[Tensor]:
        """Given `rows`, it takes a step on each line of them, and returns the last's results."""


class Backend(Protocol):
    runs_for_real: bool
    """Whether it traces the tensors themselves, so that what the loss stores in Python is real too."""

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

    @property
    def layout(self) -> tuple[Any, ...]:
        return tuple(self.trained), tuple(self.changed), tuple(self.averaged)


class TracedStep:
    def __init__(self, step: Step, backend: Backend, counts_on_device: bool) -> None:
        if not isinstance(step.loss, torch.nn.Module):
            raise UsageError("A compiled Update needs the loss to be a torch.nn.Module.")
        self._step, self._backend, self.held = step, backend, Held(step, counts_on_device)
        self.is_whole = self.held.has_rules
        """Whether the graph takes the step. If not, it ends at the gradients, and takes one batch a call."""
        self.graphs: dict[tuple[Any, ...], tuple[Graph, Results]] = {}

    def prepare(
        self, data: Batch, rows: Tensor | None, tau: float, options: Options
    ) -> Callable[[], Metrics]:
        """A function that takes the steps. Until it is called, nothing has changed."""
        return functools.partial(self._run, *self.graph_of_step(data, rows, tau, options), rows, tau)

    def graph_of_step(
        self, data: Batch, rows: Tensor | None, tau: float, options: Options
    ) -> tuple[Graph, Results, list[Tensor], list[Tensor]]:
        def function(results: Results, *arguments: Any) -> list[Tensor]:
            return self._traced(data, tau, options, results, *arguments)

        purpose = (self._step.max_grad_norm, self._step.autocast, tau, *options.items())
        return self.graph_for(purpose, function, data, rows)

    def note_step(self, results: Results) -> None:
        self.held.note_step(results.trained)

    def infer(self, infer: Inference, data: Batch) -> Sequence[Tensor]:
        """`infer(data)`, as a graph of its own. Only for a backend that runs for real."""

        def function(results: Results, held: Any, leaves: Sequence[Tensor], optimise: Any) -> list[Tensor]:
            with torch.no_grad():
                return list(infer(with_leaves(data, leaves)))

        graph, _, tensors, batch = self.graph_for((infer,), function, data, None)
        return graph(tensors, batch, None)

    def graph_for(
        self,
        purpose: tuple[Any, ...],
        function: Callable[..., list[Tensor]],
        data: Batch,
        rows: Tensor | None,
        also_held: Sequence[Tensor] = (),
    ) -> tuple[Graph, Results, list[Tensor], list[Tensor]]:
        """With the held tensors and the batch's, to call it on."""
        leaves = [(path, leaf) for path, leaf in tree.items(data) if isinstance(leaf, Tensor)]
        batch = [leaf.contiguous() for _, leaf in leaves]
        shapes = [leaf.shape if rows is None else rows.shape[1:] + leaf.shape[1:] for leaf in batch]
        # Whatever a graph takes for granted. A change in any of it gets a graph of its own.
        held, assumed = self.held, self.held.refresh()
        key = (purpose, *shapes, *[(path, leaf.dtype, leaf.device) for path, leaf in leaves])
        tensors, found = [*held.tensors, *also_held], self.graphs.get((assumed, key))

        if found is None or not found[0].fits(tensors):
            results = Results()
            examples = batch if rows is None else [rows_of(leaf, rows[0]) for leaf in batch]
            found = self._backend.build(functools.partial(function, results), tensors, examples), results
            if held.refresh() != assumed and self._backend.runs_for_real:
                raise Untraceable(
                    "The loss changes its own attributes. Keep them in buffers, changed in place."
                )
            self.graphs[held.refresh(), key] = found
            if len(self.graphs) > _MOST_GRAPHS:
                del self.graphs[next(iter(self.graphs))]
        return *found, tensors, batch

    def _run(
        self,
        graph: Graph,
        results: Results,
        tensors: list[Tensor],
        batch: list[Tensor],
        rows: Tensor | None,
        tau: float,
    ) -> Metrics:
        values = graph(tensors, batch, rows)
        metrics = dict(zip(results.metrics, values, strict=False))
        if self.is_whole:
            self.note_step(results)
            return metrics
        return self.finish_eagerly(results, values[len(metrics) :], metrics, tau)

    def finish_eagerly(
        self, results: Results, gradients: Sequence[Tensor], metrics: Metrics, tau: float
    ) -> Metrics:
        self._step.forget_gradients()
        for place, gradient in zip(results.trained, gradients, strict=True):
            self.held.weights[place].grad = gradient
        return metrics | self._step.finish_eagerly(tau, metrics)

    def _traced(
        self,
        data: Batch,
        tau: float,
        options: Options,
        results: Results,
        tensors: Sequence[Tensor],
        leaves: Sequence[Tensor],
        optimise: Optimise,
    ) -> list[Tensor]:
        trace = Trace(self._step, self.held, tensors)
        metrics, gradients = trace.differentiate(with_leaves(data, leaves), options)
        if self.is_whole:
            metrics |= trace.finish(gradients, metrics, tau, optimise)
        results.metrics, results.trained = list(metrics), list(gradients)
        return [*metrics.values(), *(() if self.is_whole else gradients.values())]


def with_leaves(data: Batch, leaves: Sequence[Tensor]) -> Batch:
    given = iter(leaves)
    return tree.map_leaves(lambda leaf: next(given) if isinstance(leaf, Tensor) else None, data)
