"""The tensors that a traced step works on: the loss's, the optimisers', and the loss scale.

They are looked up afresh for each call, so none that the user replaces can go stale.
"""

import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from paceline.errors import UsageError
from paceline.nn.stand_ins import slots_of
from paceline.update.optimizer_rules import Group, Rule, initial_state, rule_for
from paceline.update.step import Step

_PLAIN = (bool, int, float, str)
_NO_STEP = Rule(lambda _: (), lambda _: (0.0,), lambda *_: None, ())
_TRAITS = operator.attrgetter("requires_grad", "dtype")


class Trained(NamedTuple):
    """A parameter of one of the optimisers, and what stands for its tensors in a trace."""

    parameter: Tensor
    optimizer: int
    rule: Rule
    group: Group
    state: dict[str, Tensor]
    numbers: Tensor


class _Group:
    """One of an optimiser's `param_groups`."""

    def __init__(self, optimizer: Optimizer, position: int, rule: Rule) -> None:
        self.optimizer, self.rule, self._position = optimizer, rule, position
        self.unused: dict[Tensor, dict[str, Tensor]] = {}
        """The state of parameters that have had no gradient yet, which the optimiser itself would lack."""
        self._numbers: tuple[float, ...] = ()
        self._tensor: Tensor | None = None

    @property
    def group(self) -> Group:
        return self.optimizer.param_groups[self._position]  # load_state_dict replaces the dict

    def tensors(self, counts_on_device: bool) -> list[Tensor]:
        """The rule's numbers as one tensor, then each parameter's state."""
        group, states = self.group, self.optimizer.state
        numbers = tuple(map(float, self.rule.numbers(group)))
        if self._tensor is None:
            self._tensor = torch.empty(len(numbers), device=group["params"][0].device)
        if numbers != self._numbers:
            self._numbers = numbers
            self._tensor.copy_(torch.tensor(numbers), non_blocking=True)  # in place, for a CUDA graph
        tensors, names = [self._tensor], self.rule.state(group)
        for parameter in group["params"] if names else ():
            state = states.get(parameter) or self.unused.get(parameter)
            if state is None:
                state = self.unused[parameter] = {
                    name: initial_state(name, parameter, group) for name in names
                }
            if counts_on_device and "step" in state:  # torch counts on the host, where a replay would not
                state["step"] = state["step"].to(parameter.device)
            tensors += map(state.__getitem__, names)
        return tensors


class Held:
    def __init__(self, step: Step, counts_on_device: bool) -> None:
        self._step, self._counts_on_device = step, counts_on_device
        rules = [rule_for(optimizer) for optimizer in step.optimizers]
        self.has_rules = all(rules)
        """Whether the optimisers' steps can be traced."""
        self._groups = [
            _Group(optimizer, position, rule if rule and self.has_rules else _NO_STEP)
            for optimizer, rule in zip(step.optimizers, rules, strict=True)
            for position in range(len(optimizer.param_groups))
        ]
        self._others: Sequence[object] = []
        self._version = 0
        self._survey()
        needed = [p for own in step.parameters() for p in own]
        needed += [p for target in step.targets if not target.is_buffer for p in target.tensors()]
        if not set(map(id, needed)) <= set(map(id, self.weights)):
            raise UsageError(
                "Every parameter of the optimiser and the targets must be part of the loss module."
            )

    def assumptions(self) -> tuple[Any, ...]:
        """What a trace takes for granted. Call this before `tensors`."""
        now = self._watched()
        if len(now) != len(self._seen) or not all(map(operator.is_, now, self._seen)):
            self._survey()
        return (self._version, self._ties, *map(_TRAITS, self._parameters), *map(dict.get, *self._plain))

    def tensors(self) -> list[Tensor]:
        tensors = self.weights.copy()
        for group in self._groups:
            tensors += group.tensors(self._counts_on_device)
        return tensors if self._step.scale is None else [*tensors, self._step.scale]

    def trained(self, rest: Iterator[Tensor]) -> list[Trained]:
        """`rest` stands for what follows the `weights` in `tensors`."""
        found, in_loss = [], set(map(id, self.weights))
        for own in self._groups:
            numbers, number = next(rest), self._step.optimizers.index(own.optimizer)
            for parameter in own.group["params"]:
                state = {name: next(rest) for name in own.rule.state(own.group)}
                if parameter.requires_grad and id(parameter) in in_loss:
                    found.append(Trained(parameter, number, own.rule, own.group, state, numbers))
        return found

    def note_step(self, places: list[int]) -> None:
        """The `weights` at these places have been trained, so their state is now the optimisers'."""
        for own in self._groups:
            own.optimizer._opt_called = True  # type: ignore[attr-defined]  # or torch's schedulers warn
            for parameter in map(self.weights.__getitem__, places) if own.unused else ():
                if (state := own.unused.pop(parameter, None)) and not own.optimizer.state.get(parameter):
                    own.optimizer.state[parameter] = state

    def _watched(self) -> list[Any]:
        return [*map(dict.get, *self._slots), *[p for own in self._groups for p in own.group["params"]]]

    def _survey(self) -> None:
        """At first, and whenever a tensor or a layer has been replaced."""
        modules = list(self._step.loss.modules())
        attributes = [(vars(module), name, x) for module in modules for name, x in vars(module).items()]
        slots = slots_of(self._step.loss)
        others = [(module._modules, name) for module in modules for name in module._modules]
        others += [(own, name) for own, name, x in attributes if isinstance(x, Tensor)]
        self._slots = _columns([*slots, *others])
        self._plain = _columns([(own, name) for own, name, x in attributes if type(x) in _PLAIN])

        self.weights: list[Tensor] = list({id(own[name]): own[name] for own, name in slots}.values())
        """The loss's parameters and buffers, each once."""
        self._parameters = [x for x in self.weights if isinstance(x, torch.nn.Parameter)]
        self._seen = self._watched()
        places = {id(x): place for place, x in enumerate(self.weights)}
        self._ties = tuple(places.get(id(x)) for x in self._seen)
        # A graph is given the weights at each call, but layers and other tensors are part of it.
        parts = [own[name] for own, name in others]
        self._version += list(map(id, parts)) != list(map(id, self._others))
        self._others = parts


def _columns(slots: list[tuple[dict[str, Any], str]]) -> tuple[list[dict[str, Any]], list[str]]:
    return [own for own, _ in slots], [name for _, name in slots]
