"""How learning rates change over a run."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from paceline.errors import UsageError

_SHARES: dict[str, Callable[[float], float]] = {
    "linear": lambda remaining: remaining,
    "cosine": lambda remaining: 0.5 - 0.5 * math.cos(math.pi * remaining),
}
_STEP, _LOWEST, _HIGHEST = 1.5, 1e-5, 1e-2


class LearningRates:
    """Takes an optimiser's rates to a `final` share of their own, if the `schedule` is linear or cosine."""

    def __init__(self, optimizer: Optimizer, schedule: str = "linear", final: float = 0.0) -> None:
        if schedule not in (known := ("constant", *_SHARES)):
            raise UsageError(
                f"lr_schedule must be one of {', '.join(known)} here, not {schedule!r}. "
                "The adaptive one needs PPO's KL divergence."
            )
        self._optimizer, self._share, self._final = optimizer, _SHARES.get(schedule), final
        self._rates = [group["lr"] for group in optimizer.param_groups]

    def set(self, remaining: float) -> dict[str, float]:
        """With this share of the run left. Returns the first as `lr`, to be logged."""
        if self._share is None:
            return {}
        for group, rate in zip(self._optimizer.param_groups, self._rates, strict=True):
            group["lr"] = rate * (self._final + (1 - self._final) * self._share(remaining))
        return {"lr": self._optimizer.param_groups[0]["lr"]}


class AdaptiveRate(nn.Module):
    """A factor on the learning rate `lr` that holds the KL divergence near `desired_kl` (Rudin et al. 2021).

    Called with each batch's, it falls by 1.5 above twice that, and rises by 1.5 below half of it, for rates
    from 1e-5 to 1e-2. It is part of the loss, so that it adapts at every step of a graph.
    """

    factor: Tensor

    def __init__(self, lr: float, desired_kl: float) -> None:
        super().__init__()
        self.desired_kl = desired_kl
        self.least, self.most = min(_LOWEST / (lr or 1), 1.0), max(_HIGHEST / (lr or 1), 1.0)
        self.register_buffer("factor", torch.ones(()))

    @torch.no_grad()
    def forward(self, kl: Tensor) -> Tensor:
        factor = torch.where(kl < self.desired_kl / 2, self.factor * _STEP, self.factor)
        factor = torch.where(kl > self.desired_kl * 2, self.factor / _STEP, factor).clamp(
            self.least, self.most
        )
        self.factor.copy_(factor)
        return factor
