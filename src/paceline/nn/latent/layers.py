"""Dense layers, and the two-hot form of a number."""

import torch
from torch import Tensor, nn

from paceline.nn.networks import widened


def symlog(x: Tensor) -> Tensor:
    return x.sign() * x.abs().log1p()


def initialized(layer: nn.Linear | nn.Conv2d | nn.ConvTranspose2d, v3: bool, scale: float = 1.0) -> nn.Module:
    """V3 draws from a normal cut at two deviations, scaled by the fan-in; V1 as Glorot does."""
    with torch.no_grad():
        if v3:
            deviation = 1.1368 * layer.weight[0].numel() ** -0.5
            nn.init.trunc_normal_(layer.weight, 0, deviation, -2 * deviation, 2 * deviation)
        else:
            nn.init.xavier_uniform_(layer.weight)
        layer.weight.mul_(scale)
        if layer.bias is not None:
            layer.bias.zero_()
    return layer


class RMSNorm(nn.Module):
    """Over the last axis, or with `axes_after` an earlier one."""

    def __init__(self, size: int, axes_after: int = 0) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.ones(size, *[1] * axes_after))

    def forward(self, x: Tensor) -> Tensor:
        x = widened(x)
        return x * (x.square().mean(-self.scale.ndim, keepdim=True) + 1e-4).rsqrt() * self.scale


def activation(size: int, v3: bool) -> nn.Module:
    return nn.Sequential(RMSNorm(size), nn.SiLU()) if v3 else nn.ELU()


class Dense(nn.Sequential):
    """`layers` hidden layers of `units`, and then, given `outputs`, a linear one of initial `scale`."""

    def __init__(
        self, inputs: int, units: int, layers: int, v3: bool, outputs: int = 0, scale: float = 1.0
    ) -> None:
        super().__init__()
        for size in [inputs, *[units] * layers][:-1]:
            self.extend([initialized(nn.Linear(size, units), v3), activation(units, v3)])
        if outputs:
            self.append(initialized(nn.Linear(units if layers else inputs, outputs), v3, scale))

    def forward(self, x: Tensor) -> Tensor:
        return widened(super().forward(x))


class TwoHot(nn.Module):
    """A number as a distribution over `bins`, spaced evenly in symlog from `-reach` to `reach`."""

    bins: Tensor

    def __init__(self, bins: int, reach: float) -> None:
        super().__init__()
        half = torch.linspace(0, reach, bins // 2 + 1, dtype=torch.float64).expm1().float()
        self.register_buffer("bins", torch.cat([-half[1:].flip(0), half]), persistent=False)

    def mean(self, logits: Tensor) -> Tensor:
        """Summed in mirrored pairs, so that a uniform distribution gives exactly 0."""
        probs, middle = logits.softmax(-1), len(self.bins) // 2
        return ((probs[..., middle + 1 :] - probs[..., :middle].flip(-1)) * self.bins[middle + 1 :]).sum(-1)

    def encode(self, value: Tensor) -> Tensor:
        """Each value, split linearly between the bins on either side of it."""
        bins = self.bins
        gaps, distance = bins.diff(), value.clamp(bins[0], bins[-1]).unsqueeze(-1) - bins
        below, above = torch.cat([gaps[:1], gaps]), torch.cat([gaps, gaps[-1:]])
        return (1 - torch.maximum(distance * above.reciprocal(), -distance * below.reciprocal())).clamp(min=0)

    def loss(self, logits: Tensor, *targets: Tensor) -> Tensor:
        """The sum of the cross-entropies with each target."""
        return -(sum(self.encode(target.detach()) for target in targets) * logits.log_softmax(-1)).sum(-1)
