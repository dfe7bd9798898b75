"""A return as a distribution over fixed values (Bellemare et al. 2017)."""

import math

import torch
from torch import Tensor, nn

from paceline.errors import UsageError


class Atoms(nn.Module):
    """`count` values from `low` to `high`: evenly spaced, or with `symlog` closest together around 0."""

    values: Tensor
    gaps: Tensor

    def __init__(self, count: int, low: float, high: float, symlog: bool = False) -> None:
        super().__init__()
        if count < 2 or not -math.inf < low < high < math.inf:
            raise UsageError(
                f"Atoms are 2 or more, from a value to a higher, not {count} from {low} to {high}."
            )
        self.low, self.high, self.symlog = low, high, symlog
        self.start, end = self._warped(torch.tensor([low, high], dtype=torch.float64)).tolist()
        self.step = (end - self.start) / (count - 1)
        even = torch.linspace(self.start, end, count, dtype=torch.float64)
        values = (even.sign() * even.abs().expm1() if symlog else even).float()
        self.register_buffer("values", values, persistent=False)
        self.register_buffer("gaps", values.diff(), persistent=False)

    def mean(self, probs: Tensor) -> Tensor:
        """Of distributions along the last axis."""
        return (probs * self.values).sum(-1)

    def project(self, probs: Tensor, returns: Tensor) -> Tensor:
        """The distribution that splits each of `probs` between the two atoms around its entry of `returns`.

        It keeps all the mass. It keeps the mean too, unless a return lies beyond the ends.
        """
        returns = returns.clamp(self.low, self.high)
        place = (self._warped(returns) - self.start) / self.step
        below = torch.where(place > 0, place, 0).clamp(max=len(self.gaps) - 1).long()  # NaN is no index
        lower, gap = (x.expand(*below.shape[:-1], -1).gather(-1, below) for x in (self.values, self.gaps))
        raised = probs * ((returns - lower) / gap).clamp(0, 1)
        empty = probs.new_zeros(*probs.shape[:-1], len(self.values))
        return empty.scatter_add(-1, below, probs - raised).scatter_add(-1, below + 1, raised)

    def clipped(self, probs: Tensor, returns: Tensor) -> Tensor:
        """The mean distance by which `project` would move such returns in to the ends."""
        return (probs * (returns - returns.clamp(self.low, self.high)).abs()).sum(-1)

    def _warped(self, x: Tensor) -> Tensor:
        return x.sign() * x.abs().log1p() if self.symlog else x
