"""Plain networks."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from paceline import spaces
from paceline.errors import UsageError

ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU}


class MLP(nn.Sequential):
    """Linear layers with an activation between them, initialised orthogonally.

    Args:
        output_gain: the scale of the last layer's initial weights. A small one starts a policy near uniform.
        layer_norm: put a LayerNorm before each activation.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        hidden: Sequence[int] = (64, 64),
        activation: str = "tanh",
        output_gain: float = 1.0,
        layer_norm: bool = False,
    ) -> None:
        kind, sizes = activation_named(activation), [inputs, *hidden]
        layers: list[nn.Module] = []
        for size, next_size in itertools.pairwise(sizes):
            layers.append(_orthogonal(nn.Linear(size, next_size)))
            layers += [nn.LayerNorm(next_size), kind()] if layer_norm else [kind()]
        super().__init__(*layers, _orthogonal(nn.Linear(sizes[-1], outputs), output_gain))


class CNN(nn.Module):
    """From `uint8` images of `shape` to `outputs` features, with the layers of Mnih et al. (2015).

    The shape is `[..., height, width]` or `[..., height, width, colour]`; stacked frames become channels.
    Images too small for those layers get two 3x3 ones.
    """

    def __init__(self, shape: Sequence[int], outputs: int = 512) -> None:
        super().__init__()
        self.shape, self.outputs = tuple(shape), outputs
        self.colour_last = spaces.channels_last(self.shape)
        height, width = self.shape[-3:-1] if self.colour_last else self.shape[-2:]
        channels = math.prod(self.shape) // (height * width)
        self.planes = (channels, height, width)
        plan = [(32, 8, 4), (64, 4, 2), (64, 3, 1)] if min(height, width) >= 36 else [(32, 3, 2), (64, 3, 1)]
        layers: list[nn.Module] = []
        for depth, kernel, stride in plan:
            layers += [_orthogonal(nn.Conv2d(channels, depth, kernel, stride)), nn.ReLU()]
            channels, height, width = depth, (height - kernel) // stride + 1, (width - kernel) // stride + 1
        self.dense = _orthogonal(nn.Linear(channels * height * width, outputs))
        self.convolutions = nn.Sequential(*layers)

    def forward(self, images: Tensor) -> Tensor:
        leading = images.shape[: images.ndim - len(self.shape)]
        planes = (images.movedim(-1, -3) if self.colour_last else images).reshape(-1, *self.planes)
        # Convolutions are fastest with channels innermost, and bytes are the cheapest thing to reorder.
        planes = planes.contiguous(memory_format=torch.channels_last).to(self.dense.weight.dtype) / 255
        return self.dense(self.convolutions(planes).flatten(1)).relu().reshape(*leading, self.outputs)


def activation_named(name: str) -> type[nn.Module]:
    if name not in ACTIVATIONS:
        raise UsageError(f"activation must be one of {list(ACTIVATIONS)}, not {name!r}.")
    return ACTIVATIONS[name]


def widened(x: Tensor) -> Tensor:
    """`x` in float32 at least. Half precision is enough for layers, but not for the errors after them."""
    return x.float() if x.dtype.itemsize < 4 else x


def _orthogonal(layer: nn.Linear | nn.Conv2d, gain: float = math.sqrt(2)) -> nn.Linear | nn.Conv2d:
    nn.init.orthogonal_(layer.weight, gain)
    assert layer.bias is not None
    nn.init.zeros_(layer.bias)
    return layer
