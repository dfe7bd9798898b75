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
from paceline.nn.stand_ins import slots_of, standing_in
from paceline.update.held import Held, Trained
from paceline.update.step import TRAINS_NOTHING, Batch, Metrics, Options, Step, Untraceable, rows_of

_MOST_GRAPHS = 64

Inference = Callable[[Batch], Sequence[Tensor]]
Optimise = Callable[[Trained, Tensor, Tensor], None]
"""Applies the rule, given the weight and its gradient."""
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


class TracedStep:
    def __init__(self, step: Step, backend: Backend, counts_on_device: bool) -> None:
        if not isinstance(step.loss, torch.nn.Module):
            raise UsageError("A compiled Update needs the loss to be a torch.nn.Module.")
        self._step, self._backend, self._held = step, backend, Held(step, counts_on_device)
        self.is_whole = self._held.has_rules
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
        return self._graph_for(purpose, function, data, rows)

    def note_step(self, results: Results) -> None:
        self._held.note_step(results.trained)

    def infer(self, infer: Inference, data: Batch) -> Sequence[Tensor]:
        """`infer(data)`, as a graph of its own. Only for a backend that runs for real."""

        def function(results: Results, held: Any, leaves: Sequence[Tensor], optimise: Any) -> list[Tensor]:
            with torch.no_grad():
                return list(infer(_with_leaves(data, leaves)))

        graph, _, tensors, batch = self._graph_for((infer,), function, data, None)
        return graph(tensors, batch, None)

    def _graph_for(
        self,
        purpose: tuple[Any, ...],
        function: Callable[..., list[Tensor]],
        data: Batch,
        rows: Tensor | None,
    ) -> tuple[Graph, Results, list[Tensor], list[Tensor]]:
        """With the held tensors and the batch's, to call it on."""
        leaves = [(path, leaf) for path, leaf in tree.items(data) if isinstance(leaf, Tensor)]
        batch = [leaf.contiguous() for _, leaf in leaves]
        shapes = [leaf.shape if rows is None else rows.shape[1:] + leaf.shape[1:] for leaf in batch]
        # Whatever a graph takes for granted. A change in any of it gets a graph of its own.
        held, assumed = self._held, self._held.refresh()
        key = (purpose, *shapes, *[(path, leaf.dtype, leaf.device) for path, leaf in leaves])
        tensors, found = held.tensors, self.graphs.get((assumed, key))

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
            self._held.note_step(results.trained)
            return metrics
        self._step.forget_gradients()
        for place, gradient in zip(results.trained, values[len(metrics) :], strict=True):
            self._held.weights[place].grad = gradient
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
        step, rest = self._step, iter(tensors)
        weights = {id(weight): next(rest) for weight in self._held.weights}
        trained = self._held.trained(rest)
        scale = None if step.scale is None else next(rest)
        metrics, gradients = _differentiate(
            step, weights, trained, _with_leaves(data, leaves), options, scale
        )
        if (factor := step.rate_factor(metrics)) is not None:
            trained = _with_scaled_rates(trained, factor)
        used = [
            (item, gradient)
            for item, gradient in zip(trained, gradients, strict=True)
            if gradient is not None
        ]

        if not used:
            raise UsageError(TRAINS_NOTHING)

        def apply(optimizer: int, finite: Tensor | None) -> None:
            for item, gradient in used:
                if item.optimizer == optimizer:
                    _optimise_if(finite, optimise, item, weights[id(item.parameter)], gradient)

        if self.is_whole:
            own = [
                [x for item, x in used if item.optimizer == number] for number in range(len(step.optimizers))
            ]
            with standing_in(step.loss, lambda tensor: weights[id(tensor)]):
                metrics |= step.finish(own, apply, tau, scale)
        places = {key: place for place, key in enumerate(weights)}
        results.metrics, results.trained = list(metrics), [places[id(item.parameter)] for item, _ in used]
        return [*metrics.values(), *(() if self.is_whole else (gradient for _, gradient in used))]


def by_rule(item: Trained, weight: Tensor, gradient: Tensor) -> None:
    item.rule.apply(item.group, weight, gradient, item.state, item.numbers)


def _with_scaled_rates(trained: list[Trained], factor: Tensor) -> list[Trained]:
    """Every rule's first number is its learning rate."""
    groups = {id(item.numbers): item.numbers for item in trained}
    scaled = {key: torch.cat([numbers[:1] * factor, numbers[1:]]) for key, numbers in groups.items()}
    return [item._replace(numbers=scaled[id(item.numbers)]) for item in trained]


def _with_leaves(data: Batch, leaves: Sequence[Tensor]) -> Batch:
    given = iter(leaves)
    return tree.map_leaves(lambda leaf: next(given) if isinstance(leaf, Tensor) else None, data)


def _differentiate(
    step: Step,
    weights: dict[int, Tensor],
    trained: list[Trained],
    batch: Batch,
    options: Options,
    scale: Tensor | None,
) -> tuple[Metrics, Sequence[Tensor | None]]:
    """As `backward` would leave them, each gradient has memory of its own, laid out as its weight is."""
    live = dict(weights)
    for key in (id(item.parameter) for item in trained):
        if not live[key].requires_grad:
            live[key] = weights[key].detach().requires_grad_()
    slots = [(registry, name, id(registry[name])) for registry, name in slots_of(step.loss)]
    with torch.enable_grad(), standing_in(step.loss, lambda tensor: live[id(tensor)]):
        value, metrics = step.forward(batch, options, scale)
        assigned = [
            (key, registry[name].detach().clone())
            for registry, name, key in slots
            if registry[name] is not live[key]
        ]
        sources = [live[id(item.parameter)] for item in trained]
        gradients = torch.autograd.grad(value, sources, allow_unused=True) if sources else ()
    with torch.no_grad():
        metrics = {name: value.clone() for name, value in metrics.items()}  # as they were before the step
        own = [
            None if x is None else torch.empty_like(p).copy_(x)
            for p, x in zip(sources, gradients, strict=True)
        ]
        for key, tensor in assigned:  # buffers that the loss gave a new value with `=`
            weights[key].copy_(tensor)
    return metrics, own


def _optimise_if(
    finite: Tensor | None, optimise: Optimise, item: Trained, weight: Tensor, gradient: Tensor
) -> None:
    if finite is None:
        optimise(item, weight, gradient)
        return
    tensors = [weight, *item.state.values()]
    before = [tensor.clone() for tensor in tensors]
    optimise(item, weight, gradient)
    for tensor, old in zip(tensors, before, strict=True):
        tensor.copy_(torch.where(finite.to(tensor.device), tensor, old))
