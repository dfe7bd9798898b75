"""torch's optimisers, restated as tensor operations that can be traced.

`Optimizer.step` reads its step count and settings in Python, which would freeze them into a graph. Here
they are tensors, and the state is the optimiser's own, so that the two can take turns.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer, RMSprop

from paceline.errors import UsageError

Group = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Rule:
    state: Callable[[Group], tuple[str, ...]]
    """The names of the tensors that the optimiser keeps for each parameter."""
    numbers: Callable[[Group], tuple[float, ...]]
    """The settings that may change from step to step."""
    apply: Callable[[Group, Tensor, Tensor, dict[str, Tensor], Tensor], None]
    """Takes the group, a parameter, its gradient, its state and the numbers; works in place."""
    unsupported: tuple[str, ...]


def _adam(
    group: Group, parameter: Tensor, gradient: Tensor, state: dict[str, Tensor], numbers: Tensor
) -> None:
    rate, decay, epsilon, first_rate, second_rate = numbers
    if group.get("decoupled_weight_decay"):
        parameter.mul_(1 - rate * decay)
    else:
        gradient = gradient + decay * parameter
    step = state["step"].add_(1)
    first = state["exp_avg"].add_(first_rate * (gradient - state["exp_avg"]))
    second = state["exp_avg_sq"].add_(second_rate * (gradient * gradient - state["exp_avg_sq"]))
    # 1 - beta^step, without the cancellation that float32 would suffer early on
    first_scale, second_scale = (-(step * (-r).log1p()).expm1() for r in (first_rate, second_rate))
    parameter.sub_((rate / first_scale) * first / (second.sqrt() * second_scale.rsqrt() + epsilon))


def _rmsprop(
    group: Group, parameter: Tensor, gradient: Tensor, state: dict[str, Tensor], numbers: Tensor
) -> None:
    rate, decay, epsilon, square_rate = numbers
    gradient = gradient + decay * parameter
    state["step"].add_(1)
    square = state["square_avg"].add_(square_rate * (gradient * gradient - state["square_avg"]))
    parameter.sub_(rate * gradient / (square.sqrt() + epsilon))


def _sgd(
    group: Group, parameter: Tensor, gradient: Tensor, state: dict[str, Tensor], numbers: Tensor
) -> None:
    rate, decay, momentum = numbers
    gradient = gradient + decay * parameter
    if state:
        velocity = state["momentum_buffer"].mul_(momentum).add_(gradient)
        gradient = gradient + momentum * velocity if group["nesterov"] else velocity
    parameter.sub_(rate * gradient)


def _laprop(
    group: Group, parameter: Tensor, gradient: Tensor, state: dict[str, Tensor], numbers: Tensor
) -> None:
    rate, clip, epsilon, first_rate, second_rate = numbers
    most = clip * parameter.square().sum().sqrt().clamp(min=1e-3)
    gradient = gradient / (gradient.square().sum().sqrt() / most).clamp(min=1)
    step = state["step"].add_(1)
    first_scale, second_scale = (-(step * (-r).log1p()).expm1() for r in (first_rate, second_rate))
    second = state["square_avg"].add_(second_rate * (gradient * gradient - state["square_avg"]))
    normalised = gradient / (second.sqrt() * second_scale.rsqrt() + epsilon)
    parameter.sub_((rate / first_scale) * state["exp_avg"].add_(first_rate * (normalised - state["exp_avg"])))


class LaProp(Optimizer):
    """DreamerV3's optimiser: clip each gradient to `clip` times its weights' norm, divide by its running RMS,
    and only then apply momentum."""

    def __init__(self, parameters: Any, lr: float, clip: float = 0.3, eps: float = 1e-20) -> None:
        super().__init__(
            parameters, {"lr": lr, "clip": clip, "eps": eps, "betas": (0.9, 0.999), "capturable": True}
        )

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        rule = _RULES[LaProp]
        for group in self.param_groups:
            numbers = torch.tensor(rule.numbers(group), device=group["params"][0].device)
            for parameter in (p for p in group["params"] if p.grad is not None):
                if not (state := self.state[parameter]):
                    state.update({name: initial_state(name, parameter, group) for name in rule.state(group)})
                rule.apply(group, parameter, parameter.grad, state, numbers)


_ADAM = Rule(
    lambda _: ("step", "exp_avg", "exp_avg_sq"),
    lambda g: (g["lr"], g["weight_decay"], g["eps"], 1 - g["betas"][0], 1 - g["betas"][1]),
    _adam,
    ("amsgrad", "maximize"),
)
_RULES: dict[type, Rule] = {
    Adam: _ADAM,
    AdamW: _ADAM,
    LaProp: Rule(
        lambda _: ("step", "exp_avg", "square_avg"),
        lambda g: (g["lr"], g["clip"], g["eps"], 1 - g["betas"][0], 1 - g["betas"][1]),
        _laprop,
        (),
    ),
    RMSprop: Rule(
        lambda _: ("step", "square_avg"),
        lambda g: (g["lr"], g["weight_decay"], g["eps"], 1 - g["alpha"]),
        _rmsprop,
        ("centered", "momentum", "maximize"),
    ),
    SGD: Rule(
        lambda g: ("momentum_buffer",) if g["momentum"] else (),
        lambda g: (g["lr"], g["weight_decay"], g["momentum"]),
        _sgd,
        ("dampening", "maximize"),
    ),
}


def rule_for(optimizer: Optimizer) -> Rule:
    name = type(optimizer).__name__
    if type(optimizer) not in _RULES:
        raise UsageError(
            f"A compiled Update takes Adam, AdamW, RMSprop or SGD, not {name}. Pass compile=False."
        )
    rule = _RULES[type(optimizer)]
    for option in rule.unsupported:
        if any(group.get(option) for group in optimizer.param_groups):
            raise UsageError(f"A compiled Update cannot take {name} with {option}. Pass compile=False.")
    return rule


def initial_state(name: str, parameter: Tensor, group: Group) -> Tensor:
    """What the optimiser itself would start from, and where it would keep it."""
    if name != "step":
        return torch.zeros_like(parameter)
    return torch.zeros(
        (), device=parameter.device if group.get("fused") or group.get("capturable") else "cpu"
    )
