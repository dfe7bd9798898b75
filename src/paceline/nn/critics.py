"""Several critics as one module. Values come out as `[critics, ..., outputs]`."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from paceline.nn.networks import activation_named


class Critics(nn.Module):
    """`count` MLPs with stacked weights, so that a layer of all of them is one batched product.

    `inputs` counts the features and, for continuous actions, the action's entries. `layer_norm` is as an
    `MLP`'s. With an `encoder`, they are called on observations, which that turns into their features.
    """

    layer_norm = has_encoder = False  # for those that 0.1.0 pickled

    def __init__(
        self,
        inputs: int,
        outputs: int = 1,
        hidden: Sequence[int] = (256, 256),
        activation: str = "relu",
        count: int = 2,
        layer_norm: bool = False,
        encoder: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.encoder: Any = encoder
        self.has_encoder = encoder is not None
        self.count, self.activation = count, activation_named(activation)()
        sizes = itertools.pairwise([inputs, *hidden, outputs])
        self.layers = nn.ModuleList(_StackedLinear(count, *pair) for pair in sizes)
        self.layer_norm = layer_norm
        self.norms = nn.ModuleList(_StackedNorm(count, width) for width in hidden if layer_norm)

    def forward(
        self, features: Tensor, action: Tensor | None = None, members: Tensor | None = None
    ) -> Tensor:
        """`members` picks the critics to run. By default, all."""
        features = self.encoder(features) if self.has_encoder else features
        joined = features if action is None else torch.cat([features, action], -1)
        x = joined.reshape(1, -1, joined.shape[-1]).expand(
            self.count if members is None else len(members), -1, -1
        )
        *hidden, last = self.layers
        for index, layer in enumerate(hidden):
            x = layer(x, members)
            x = self.activation(self.norms[index](x, members) if self.layer_norm else x)
        x = last(x, members)
        return x.view(len(x), *joined.shape[:-1], -1)


class CriticList(nn.ModuleList):
    """Any modules, called as `Critics` are. Each takes `(features)`, or `(features, action)`."""

    def __init__(self, critics: Iterable[nn.Module]) -> None:
        super().__init__(critics)
        self.count = len(self)

    def forward(
        self, features: Tensor, action: Tensor | None = None, members: Tensor | None = None
    ) -> Tensor:
        if action is None:
            values = torch.stack([critic(features) for critic in self])
        else:
            values = torch.stack([critic(features, action).view(*action.shape[:-1], 1) for critic in self])
        return values if members is None else values.index_select(0, members)


class _StackedLinear(nn.Module):
    def __init__(self, count: int, inputs: int, outputs: int) -> None:
        super().__init__()
        bound = inputs**-0.5  # as in torch's Linear
        self.weight = nn.Parameter(torch.empty(count, inputs, outputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(count, 1, outputs).uniform_(-bound, bound))

    def forward(self, x: Tensor, members: Tensor | None) -> Tensor:
        if members is None:
            return torch.baddbmm(self.bias, x, self.weight)
        return torch.baddbmm(self.bias.index_select(0, members), x, self.weight.index_select(0, members))


class _StackedNorm(nn.Module):
    def __init__(self, count: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(count, 1, width))
        self.bias = nn.Parameter(torch.zeros(count, 1, width))

    def forward(self, x: Tensor, members: Tensor | None) -> Tensor:
        normalized = nn.functional.layer_norm(x, x.shape[-1:])
        if members is None:
            return torch.addcmul(self.bias, normalized, self.weight)
        return torch.addcmul(
            self.bias.index_select(0, members), normalized, self.weight.index_select(0, members)
        )
