"""An `Update` traced into one graph and compiled by Inductor.

Compiling a lean loss alone gains nothing on a CPU: the time goes on the many small operations of the
backward pass and the optimiser, so those have to be in the graph too.
"""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch
import torch._inductor
from torch import Tensor
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from paceline import tree
from paceline.errors import UsageError
from paceline.nn.kernels import rational_tanh
from paceline.training.optimizer_rules import Group, Rule, initial_state, rule_for
from paceline.training.step_parts import Metrics, clip_factor, move_targets, split_result, total_norm

if TYPE_CHECKING:
    from paceline.training.update import Update

# fallback_random: draw from torch's own stream, so that a seed means the same compiled or not.
_INDUCTOR_OPTIONS = {"fallback_random": True}
_PLAIN = (bool, int, float, str)


def _tanh(x: Tensor) -> Any:
    """Inductor's own tanh for the CPU takes longer than the matrix product before it."""
    return rational_tanh(x.clamp(-9, 9)) if x.is_cpu and x.dtype == torch.float32 else NotImplemented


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

    def gather(self, keep_state: bool) -> list[Tensor]:
        """The numbers as a tensor, then each parameter's state."""
        group, states = self.group, self.optimizer.state
        numbers = tuple(map(float, self.rule.numbers(group)))
        if numbers != self.numbers or self.tensor is None:
            self.numbers, self.tensor = numbers, torch.tensor(numbers, device=group["params"][0].device)
        inputs, names = [self.tensor], self.rule.state(group)
        for parameter in group["params"] if names else ():
            state = states.get(parameter)
            if not state:
                state = {name: initial_state(name, parameter, group) for name in names}
                if keep_state:
                    states[parameter] = state
            inputs += [state[name] for name in names]
        return inputs


class CompiledStep:
    """Every tensor is looked up afresh for each call, so none that the user replaces can go stale."""

    def __init__(self, update: "Update") -> None:
        self._update, loss = update, update.loss
        if not isinstance(loss, torch.nn.Module):
            raise UsageError("A compiled Update needs the loss to be a torch.nn.Module.")
        self._names, self._slots = [], []
        for kind, named in (("_parameters", loss.named_parameters()), ("_buffers", loss.named_buffers())):
            for name, _ in named:
                owner, _, attribute = name.rpartition(".")
                self._names.append(name)
                self._slots.append((getattr(loss.get_submodule(owner), kind), attribute))
        self._parameters = list(loss.parameters())
        self._plain = [
            (vars(module), name)
            for module in loss.modules()
            for name, x in vars(module).items()
            if type(x) in _PLAIN
        ]
        self._groups = [
            _GroupInputs(optimizer, position, rule_for(optimizer))
            for optimizer in update.optimizers
            for position in range(len(optimizer.param_groups))
        ]
        self._position = {id(parameter): index for index, parameter in enumerate(self._parameters)}
        needed = [p for inputs in self._groups for p in inputs.group["params"]]
        if any(id(p) not in self._position for p in [*needed, *(p for pair in update.targets for p in pair)]):
            raise UsageError(
                "Every parameter of the optimiser and the targets must be part of the loss module."
            )
        self._graphs: dict[Any, tuple[Callable[..., Any], list[str]]] = {}

    def __call__(self, batch: Mapping[str, Any]) -> Metrics:
        graph, names, inputs = self.prepare(batch, keep_state=True)
        with torch.no_grad():
            results = graph(*inputs)
        for optimizer in self._update.optimizers:
            optimizer._opt_called = True  # type: ignore[attr-defined]  # or torch's schedulers warn
        return dict(zip(names, results, strict=True))

    def prepare(
        self, batch: Mapping[str, Any], keep_state: bool = False
    ) -> tuple[Any, list[str], list[Tensor]]:
        update = self._update
        data = {path: leaf for path, leaf in tree.items(batch) if isinstance(leaf, Tensor)}
        inputs = [slot[name] for slot, name in self._slots]
        # Whatever a graph takes for granted. A change in any of it gets a graph of its own.
        key = (
            *[(path, leaf.shape, leaf.dtype, leaf.device) for path, leaf in data.items()],
            *[attributes.get(name) for attributes, name in self._plain],
            *[(parameter.requires_grad, parameter.dtype) for parameter in self._parameters],
            *(update.max_grad_norm, update.tau),
        )
        for group in self._groups:
            inputs += group.gather(keep_state)
        inputs += [leaf.contiguous() for leaf in data.values()]
        if key not in self._graphs:
            self._graphs[key] = self._compile(batch, inputs)
        return *self._graphs[key], inputs

    def _compile(
        self, batch: Mapping[str, Any], inputs: list[Tensor]
    ) -> tuple[Callable[..., Any], list[str]]:
        names: list[str] = []

        def step(*tensors: Tensor) -> list[Tensor]:
            metrics = self._step(batch, list(tensors))
            names[:] = metrics
            return list(metrics.values())

        # Separate stand-ins, so that batch entries that happen to share memory are not taken to always.
        examples = [torch.empty_like(tensor, requires_grad=False) for tensor in inputs]
        try:
            traced = make_fx(
                step, {torch.ops.aten.tanh.default: _tanh}, tracing_mode="fake", _allow_non_fake_inputs=True
            )(*examples)
        except (
            GuardOnDataDependentSymNode,
            DataDependentOutputException,
            DynamicOutputShapeException,
        ) as error:
            raise UsageError(
                "The loss reads a tensor's value in Python (an `if`, `.item()` or a boolean index), so it "
                "cannot be one graph. Use torch.where, or pass compile=False."
            ) from error
        with torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # torch's, about its own code
            return torch._inductor.compile(traced, examples, options=_INDUCTOR_OPTIONS), names  # type: ignore[arg-type]

    def _step(self, batch: Mapping[str, Any], tensors: list[Tensor]) -> Metrics:
        """What `Update.__call__` does, on stand-ins for the tensors that `prepare` gathers."""
        update, rest = self._update, iter(tensors)
        weights = [next(rest) for _ in self._slots]
        work = []
        for inputs in self._groups:
            numbers = next(rest)
            for parameter in inputs.group["params"]:
                state = {name: next(rest) for name in inputs.rule.state(inputs.group)}
                if parameter.requires_grad:
                    work.append((inputs, self._position[id(parameter)], state, numbers))
        batch = tree.map_leaves(lambda leaf: next(rest) if isinstance(leaf, Tensor) else None, batch)

        live = list(weights)
        for _, position, _, _ in work:
            live[position] = weights[position].detach().requires_grad_()
        with torch.enable_grad():
            result = torch.func.functional_call(
                update.loss, dict(zip(self._names, live, strict=True)), (batch,)
            )
            value, metrics = split_result(result)
            gradients = torch.autograd.grad(
                value, [live[position] for _, position, _, _ in work], allow_unused=True
            )

        with torch.no_grad():
            metrics = {name: value.clone() for name, value in metrics.items()}  # as they were before the step
            norms = []
            for optimizer in update.optimizers:
                own = [
                    (*w, g)
                    for w, g in zip(work, gradients, strict=True)
                    if w[0].optimizer is optimizer and g is not None
                ]
                factor: Any = 1.0
                if update.max_grad_norm is not None and own:
                    norms.append(functools.reduce(torch.add, (g.square().sum() for *_, g in own)).sqrt())
                    factor = clip_factor(norms[-1], update.max_grad_norm)
                for inputs, position, state, numbers, gradient in own:
                    inputs.rule.apply(inputs.group, weights[position], gradient * factor, state, numbers)
            pairs = [
                (weights[self._position[id(a)]], weights[self._position[id(b)]]) for a, b in update.targets
            ]
            move_targets(pairs, update.tau)
        return metrics | ({"grad_norm": total_norm(norms)} if norms else {})
