"""An `Update` traced into one graph, for Inductor to compile and CUDA to capture.

Compiling a lean loss alone gains nothing on a CPU: the time goes on the many small operations of the
backward pass and the optimiser, so those have to be in the graph too.
"""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch._dynamo
import torch._inductor
from torch import Tensor
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensorMode,
)
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv

from paceline import tree
from paceline.errors import UsageError, nearest
from paceline.nn.stand_ins import distinct_slots, standing_in
from paceline.update import loss_scale
from paceline.update.capture import CapturedStep
from paceline.update.optimizer_rules import Group, Rule, initial_state, rule_for
from paceline.update.rewrites import REWRITES
from paceline.update.scan import traced_with
from paceline.update.step import Metrics, clip_factor, move_targets, total_norm

if TYPE_CHECKING:
    from paceline.update.update import Update

# fallback_random: draw from torch's own stream, so that a seed means the same compiled or not.
# size_asserts: the inputs' shapes are part of a graph's key, and checking costs as much as a small layer.
# pattern_matcher: it would undo the rewrites.
_INDUCTOR_OPTIONS = {
    "fallback_random": True,
    "size_asserts": False,
    "alignment_asserts": False,
    "pattern_matcher": False,
}
_PLAIN = (bool, int, float, str)

_NO_STEP = Rule(lambda _: (), lambda _: (0.0,), lambda *_: None, ())

Compiler = Callable[..., Any]


def compiler(backend: str, mode: str) -> Compiler:
    """A function from a traced graph and example inputs to the compiled graph."""
    if backend not in (known := torch._dynamo.list_backends(())):
        raise UsageError(f"torch.compile has no backend {backend!r}.{nearest(backend, known)}")
    if mode not in (modes := torch._inductor.list_mode_options()):
        raise UsageError(f"mode must be one of {list(modes)}, not {mode!r}.")
    if backend != "inductor":
        return torch._dynamo.lookup_backend(backend)
    options = modes[mode] | _INDUCTOR_OPTIONS | {"triton.cudagraphs": False}

    def inductor(graph: Any, examples: list[Any]) -> Any:
        # Without a shape environment, Inductor passes over its cache of whole graphs. With one, it would
        # take real examples' sizes for variables, which is slower both to compile and to run.
        fake_mode = FakeTensorMode(shape_env=ShapeEnv())
        fakes: list[Any] = [fake_mode.from_tensor(example, static_shapes=True) for example in examples]
        with torch._guards.tracing(torch._guards.TracingContext(fake_mode)):
            return torch._inductor.compile(graph, fakes, options=options)

    return inductor


@dataclasses.dataclass
class _GroupInputs:
    """One of an optimiser's `param_groups`."""

    optimizer: torch.optim.Optimizer
    position: int
    rule: Rule
    numbers: tuple[float, ...] = ()
    tensor: Tensor | None = None

    @property
    def group(self) -> Group:
        return self.optimizer.param_groups[self.position]  # load_state_dict replaces the dict

    def gather(self, keep_state: bool, on_device: bool) -> list[Tensor]:
        """The numbers as a tensor, then each parameter's state."""
        group, states = self.group, self.optimizer.state
        numbers = tuple(map(float, self.rule.numbers(group)))
        if self.tensor is None:
            self.tensor = torch.empty(len(numbers), device=group["params"][0].device)
        if numbers != self.numbers:
            self.numbers = numbers
            self.tensor.copy_(torch.tensor(numbers), non_blocking=True)  # in place, for a CUDA graph
        inputs, names = [self.tensor], self.rule.state(group)
        for parameter in group["params"] if names else ():
            state = states.get(parameter)
            if not state:
                state = {name: initial_state(name, parameter, group) for name in names}
                if keep_state:
                    states[parameter] = state
            if on_device and "step" in state:  # torch counts on the host, where a replay would not
                state["step"] = state["step"].to(parameter.device)
            inputs += [state[name] for name in names]
        return inputs


class _Work(NamedTuple):
    """One parameter to train."""

    inputs: _GroupInputs
    weight: Tensor
    live: Tensor  # the same, recording gradients
    state: dict[str, Tensor]
    numbers: Tensor

    def apply(self, gradient: Tensor, finite: Tensor | None) -> None:
        """Take the step, unless `finite` is given and false."""
        tensors = [self.weight, *self.state.values()]
        before = [tensor.clone() for tensor in tensors] if finite is not None else []
        self.inputs.rule.apply(self.inputs.group, self.weight, gradient, self.state, self.numbers)
        if finite is not None:
            for tensor, old in zip(tensors, before, strict=True):
                tensor.copy_(torch.where(finite.to(tensor.device), tensor, old))


class TracedStep:
    """Every tensor is looked up afresh for each call, so none that the user replaces can go stale."""

    def __init__(self, update: "Update", compile: Compiler | None, cuda_graph: bool) -> None:
        self._compile, self._loops = compile, list[Any]()
        self._update, self._cuda_graph, loss = update, cuda_graph, update.loss
        if not isinstance(loss, torch.nn.Module):
            raise UsageError("A compiled Update needs the loss to be a torch.nn.Module.")
        self._slots = distinct_slots(loss)
        self._parameters = list(loss.parameters())
        self._plain = [
            (vars(module), name)
            for module in loss.modules()
            for name, x in vars(module).items()
            if type(x) in _PLAIN
        ]
        rules = [rule_for(optimizer) for optimizer in update.optimizers]
        self.is_whole = all(rules)
        """Whether the graph takes the step. If not, a call leaves each parameter's `grad`."""
        self._groups = [
            _GroupInputs(optimizer, position, rule if rule and self.is_whole else _NO_STEP)
            for optimizer, rule in zip(update.optimizers, rules, strict=True)
            for position in range(len(optimizer.param_groups))
        ]
        needed = [p for inputs in self._groups for p in inputs.group["params"]]
        self._trained = dict(enumerate(needed))
        needed += [p for pair in update._target_pairs()[0] for p in pair]
        if not set(map(id, needed)) <= set(map(id, self._parameters)):
            raise UsageError(
                "Every parameter of the optimiser and the targets must be part of the loss module."
            )
        self._graphs: dict[Any, tuple[Callable[..., Any], list[str]]] = {}

    def __call__(self, batch: Mapping[str, Any], tau: float, options: Mapping[str, Any]) -> Metrics:
        graph, names, inputs = self.prepare(batch, tau, options, keep_state=True)
        with torch.no_grad():
            results = graph(*inputs)
        for optimizer in self._update.optimizers:
            optimizer._opt_called = True  # type: ignore[attr-defined]  # or torch's schedulers warn
        metrics: dict[Any, Tensor] = dict(zip(names, results, strict=True))
        for place, parameter in () if self.is_whole else self._trained.items():
            parameter.grad = metrics.pop(place, None)
        return metrics

    def prepare(
        self, batch: Mapping[str, Any], tau: float, options: Mapping[str, Any], keep_state: bool = False
    ) -> tuple[Any, list[str], list[Tensor]]:
        update = self._update
        data = {path: leaf for path, leaf in tree.items(batch) if isinstance(leaf, Tensor)}
        inputs = [slot[name] for slot, name in self._slots]
        # Whatever a graph takes for granted. A change in any of it gets a graph of its own.
        key = (
            *[(path, leaf.shape, leaf.dtype, leaf.device) for path, leaf in data.items()],
            *[attributes.get(name) for attributes, name in self._plain],
            *[(parameter.requires_grad, parameter.dtype) for parameter in self._parameters],
            *(update.max_grad_norm, update.autocast, tau, *options.items()),
        )
        for group in self._groups:
            inputs += group.gather(keep_state, self._cuda_graph)
        if update._loss_scale is not None:
            inputs.append(update._loss_scale)
        inputs += [leaf.contiguous() for leaf in data.values()]
        if key not in self._graphs:
            graph, names = self._build(functools.partial(self._step, batch, tau, options), inputs)
            self._graphs[key] = (
                CapturedStep(graph, len(inputs) - len(data)) if self._cuda_graph else graph,
                names,
            )
        return *self._graphs[key], inputs

    def _build(self, run: Callable[[list[Tensor]], Metrics], inputs: list[Tensor]) -> tuple[Any, list[str]]:
        names: list[str] = []

        def step(*tensors: Tensor) -> list[Tensor]:
            metrics = run(list(tensors))
            names[:] = metrics
            return list(metrics.values())

        with traced_with(functools.partial(_traced, self._compile), self._loops):
            return _traced(self._compile, step, inputs), names

    def _step(
        self, batch: Mapping[str, Any], tau: float, options: Mapping[str, Any], tensors: list[Tensor]
    ) -> Metrics:
        """What `Update.__call__` does, on stand-ins for the tensors that `prepare` gathers."""
        update, rest = self._update, iter(tensors)
        weights = {id(slot[name]): next(rest) for slot, name in self._slots}
        live, work = dict(weights), []
        for inputs in self._groups:
            numbers = next(rest)
            for parameter in inputs.group["params"]:
                state = {name: next(rest) for name in inputs.rule.state(inputs.group)}
                if parameter.requires_grad:
                    key = id(parameter)
                    live[key] = weights[key].detach().requires_grad_()
                    work.append(_Work(inputs, weights[key], live[key], state, numbers))
        scale = None if update._loss_scale is None else next(rest)
        batch = tree.map_leaves(lambda leaf: next(rest) if isinstance(leaf, Tensor) else None, batch)

        with torch.enable_grad(), standing_in(update.loss, lambda tensor: live[id(tensor)]):
            value, metrics = update._forward(batch, options)
            value = value if scale is None else value * scale[0]
            gradients = torch.autograd.grad(value, [item.live for item in work], allow_unused=True)

        with torch.no_grad():
            metrics = {name: value.clone() for name, value in metrics.items()}  # as they were before the step
            used = [(item, g) for item, g in zip(work, gradients, strict=True) if g is not None]
            if not self.is_whole:  # numbered among the metrics
                place = {id(weights[id(parameter)]): place for place, parameter in self._trained.items()}
                return metrics | {place[id(w.weight)]: torch.empty_like(w.weight).copy_(g) for w, g in used}  # type: ignore[return-value]
            used = used if scale is None else [(item, g.clone()) for item, g in used]
            finite = None if scale is None else loss_scale.unscale([g for _, g in used], scale)
            norms = []
            for optimizer in update.optimizers:
                own = [(item, g) for item, g in used if item.inputs.optimizer is optimizer]
                factor: Any = 1.0
                if update.max_grad_norm is not None and own:
                    norms.append(functools.reduce(torch.add, (g.square().sum() for _, g in own)).sqrt())
                    factor = clip_factor(norms[-1], update.max_grad_norm)
                for item, gradient in own:
                    item.apply(gradient * factor, finite)
            parameters, buffers = (
                [(weights[id(a)], weights[id(b)]) for a, b in pairs] for pairs in update._target_pairs()
            )
            move_targets(parameters, buffers, tau)
        return metrics | ({"grad_norm": total_norm(norms)} if norms else {})


def _traced(compile: Compiler | None, function: Callable[..., Any], inputs: list[Tensor]) -> Any:
    # Separate stand-ins, so that batch entries that happen to share memory are not taken to always.
    examples = [torch.empty_like(tensor, requires_grad=False) for tensor in inputs]
    try:
        trace = make_fx(
            lambda *tensors: function(*tensors),
            REWRITES,
            tracing_mode="fake",
            _allow_non_fake_inputs=True,
        )
        graph = trace(*examples)
    except (GuardOnDataDependentSymNode, DataDependentOutputException, DynamicOutputShapeException) as error:
        raise UsageError(
            "The loss reads a tensor's value in Python (an `if`, `.item()` or a boolean index), so it "
            "cannot be one graph. Use torch.where, or pass compile=False."
        ) from error
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # torch's, about its own code
        return compile(graph, examples) if compile else graph
