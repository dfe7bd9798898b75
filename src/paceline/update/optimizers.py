"""The built-in algorithms' optimisers: torch's, with the same state, but quicker to start and to call.

torch marks an optimiser's methods as not to be compiled in a way that imports its compiler. That would be
over half of the time that a short run takes to start.
"""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer


class LeanOptimizer(Optimizer):
    """A base for an optimiser that spares a run the seconds that importing torch's compiler takes."""

    add_param_group = inspect.unwrap(Optimizer.add_param_group)
    state_dict = inspect.unwrap(Optimizer.state_dict)
    load_state_dict = inspect.unwrap(Optimizer.load_state_dict)


class RMSprop(LeanOptimizer, torch.optim.RMSprop):
    """torch's, with its arguments."""

    step = torch.no_grad()(inspect.unwrap(torch.optim.RMSprop.step))


class Adam(LeanOptimizer, torch.optim.Adam):
    """Fused, from `(modules or parameters, learning rate)` pairs, all on one device and of one dtype."""

    def __init__(self, *groups: tuple[Sequence[nn.Module | Tensor], float], eps: float = 1e-8) -> None:
        listed = [{"params": _parameters(parts), "lr": rate} for parts, rate in groups]
        super().__init__(listed, eps=eps, fused=True)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            if not (weights := [p for p in group["params"] if p.grad is not None]):
                continue
            states = [self.state[weight] or self._start(weight) for weight in weights]
            steps, first, second = ([x[name] for x in states] for name in ("step", "exp_avg", "exp_avg_sq"))
            torch._foreach_add_(steps, steps[0].new_ones(()), alpha=1)
            torch._fused_adam_(
                *(weights, [weight.grad for weight in weights], first, second, [], steps),
                lr=group["lr"],
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                weight_decay=group["weight_decay"],
                eps=group["eps"],
                amsgrad=False,
                maximize=False,
            )

    def _start(self, weight: Tensor) -> dict[str, Tensor]:
        averages = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
        self.state[weight] = {"step": torch.zeros((), device=weight.device), **averages}
        return self.state[weight]


class LinearRates:
    """If `anneal`, lowers an optimiser's learning rates from what they are now to 0."""

    def __init__(self, optimizer: Optimizer, anneal: bool = True) -> None:
        self._optimizer = optimizer
        self._rates = [group["lr"] for group in optimizer.param_groups] if anneal else []

    def set(self, remaining: float) -> dict[str, float]:
        """To this share of each. Returns the first as `lr`, to be logged."""
        if not self._rates:
            return {}
        for group, rate in zip(self._optimizer.param_groups, self._rates, strict=True):
            group["lr"] = rate * remaining
        return {"lr": self._rates[0] * remaining}


def _parameters(parts: Sequence[nn.Module | Tensor]) -> list[Tensor]:
    return [p for part in parts for p in (part.parameters() if isinstance(part, nn.Module) else [part])]
