"""The built-in policies."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn

from paceline import spaces, tree
from paceline.nn.encoder import ObservationEncoder
from paceline.nn.heads import head_for
from paceline.nn.networks import MLP
from paceline.tree import Tree


class StochasticPolicy(nn.Module):
    """An `encoder`, then an `actor`: an MLP and the distribution that suits the action space.

    Called on raw observations, it samples, and returns a dict of:

    - `action`: in the env's own units, inside the action space, and legal under any `action_mask`;
    - `raw_action`: the sample itself, before it was scaled and clipped;
    - `log_prob`: of `raw_action`.

    Args:
        normalize: standardise observations by running statistics, which `encoder.update(obs)` gathers.
        squash: for continuous actions, a tanh-squashed Gaussian instead of a clipped one.
        log_std: a clipped Gaussian's initial log deviation, where the space's bounds are -1 and 1.
    """

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        *,
        hidden: Sequence[int] = (64, 64),
        activation: str = "tanh",
        normalize: bool = True,
        squash: bool = False,
        log_std: float = 0.0,
    ) -> None:
        super().__init__()
        self.observation_space, self.action_space = observation_space, action_space
        self.options = {
            "hidden": list(hidden),
            "activation": activation,
            "normalize": normalize,
            "squash": squash,
        }
        head = head_for(action_space, squash, log_std)
        self.masked = spaces.uses_action_mask(observation_space, action_space)
        self.encoder = ObservationEncoder(observation_space, normalize)
        self.actor = nn.Sequential(MLP(self.encoder.size, head.size, hidden, activation, 0.01), head)

    @property
    def head(self) -> Any:
        return self.actor[-1]

    def distribution(self, obs: Tree) -> Any:
        """The distribution over raw actions."""
        distribution = self.actor(self.encoder(obs))
        return obeying_mask(distribution, obs) if self.masked else distribution

    def forward(self, obs: Tree) -> dict[str, Tensor]:
        distribution = self.distribution(obs)
        raw = distribution.sample()
        return {"action": self.head.to_action(raw), "raw_action": raw, "log_prob": distribution.log_prob(raw)}

    def deterministic(self) -> "DeterministicPolicy":
        """A policy that shares these weights and always takes the likeliest action."""
        return DeterministicPolicy(self)


class DeterministicPolicy(nn.Module):
    """Maps raw observations to the likeliest actions of `policy`, in the env's own units."""

    def __init__(self, policy: StochasticPolicy) -> None:
        super().__init__()
        self.policy = policy
        self.observation_space, self.action_space = policy.observation_space, policy.action_space

    def forward(self, obs: Tree) -> Tensor:
        return self.policy.head.to_action(self.policy.distribution(obs).mode).detach()


def obeying_mask(distribution: Any, obs: Tree) -> Any:
    """`distribution` without the choices that the observation's `action_mask`, if any, rules out."""
    if not (tree.is_mapping(obs) and spaces.ACTION_MASK in obs and hasattr(distribution, "masked")):
        return distribution
    logits = distribution.logits
    parts = [
        x if isinstance(x, Tensor) else torch.from_numpy(np.array(x))
        for x in tree.leaves(obs[spaces.ACTION_MASK])
    ]
    flat = [part.to(logits.device, torch.bool).reshape(*logits.shape[:-1], -1) for part in parts]
    return distribution.masked(torch.cat(flat, -1))
