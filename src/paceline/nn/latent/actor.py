"""Choosing actions from a state. An action is a vector here: one-hot, or scaled to bounds of -1 and 1."""

import math
from typing import Any

import torch
from gymnasium import Space
from torch import Tensor, nn
from torch.nn import functional

from paceline import spaces
from paceline.nn.distributions import Categorical, Gaussian
from paceline.nn.heads import action_map
from paceline.nn.latent.layers import Dense
from paceline.nn.latent.rssm import one_hot_draw


class Actor(nn.Module):
    """V1 squashes a Gaussian whose deviation starts at `initial_std`. V3's is not squashed."""

    def __init__(
        self, inputs: int, action_space: Space, v3: bool, units: int, layers: int, initial_std: float
    ) -> None:
        super().__init__()
        actions: Any = action_map(action_space)
        self.actions = actions
        self.v3, self.discrete = v3, spaces.choices(action_space) is not None
        self.size: int = actions.size if self.discrete else len(actions.bounded)
        self.noise_size = 1 if self.discrete else self.size
        self.std_offset = math.log(math.expm1(initial_std))
        self.network = Dense(inputs, units, layers, v3, self.size * (2 - self.discrete), 0.01 if v3 else 1.0)

    def forward(self, state: Tensor, mask: Tensor | None = None) -> Any:
        """The distribution: for V1, before tanh."""
        outputs = self.network(state)
        if self.discrete:
            return Categorical(outputs, mask)
        mean, raw = outputs.chunk(2, -1)
        if self.v3:
            return Gaussian(mean.tanh(), (0.9 * (raw + 2).sigmoid() + 0.1).log())
        return Gaussian(5 * (mean / 5).tanh(), (functional.softplus(raw + self.std_offset) + 1e-4).log())

    def noise(self, *leading: int, like: Tensor) -> Tensor:
        return (torch.rand if self.discrete else torch.randn)(*leading, self.noise_size, device=like.device)

    def act(self, state: Tensor, noise: Tensor | None, mask: Tensor | None = None) -> Tensor:
        """Without noise, the likeliest action."""
        distribution = self(state, mask)
        if self.discrete:
            return one_hot_draw(distribution.log_probs.exp(), None if noise is None else noise[..., 0])
        sample = (
            distribution.mean if noise is None else distribution.mean + distribution.log_std.exp() * noise
        )
        return sample if self.v3 else sample.tanh()

    def log_prob(self, distribution: Any, vector: Tensor) -> Tensor:
        return (distribution.log_probs * vector).sum(-1) if self.discrete else distribution.log_prob(vector)

    def to_vector(self, action: Tensor) -> Tensor:
        raw = self.actions.to_raw(action)
        return (
            (raw.unsqueeze(-1) == torch.arange(self.size, device=raw.device)).float()
            if self.discrete
            else raw
        )

    def to_action(self, vector: Tensor) -> Tensor:
        return self.actions.to_action(vector.argmax(-1) if self.discrete else vector)
