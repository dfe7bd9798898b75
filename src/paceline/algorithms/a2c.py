"""Advantage actor-critic, the synchronous form of Mnih et al. (2016): one update on each rollout."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from gymnasium import Space
from torch import Tensor

from paceline.algorithms.policy_gradient import AdvantageSettings, PolicyGradientAgent, PolicyGradientLoss
from paceline.collect.columns import Rollout
from paceline.update.optimizers import RMSprop


@dataclasses.dataclass(frozen=True, kw_only=True)
class A2CSettings(AdvantageSettings):
    PRESETS: ClassVar = {
        "mujoco": {"steps": 1_000_000, "lr": 7e-4, "log_std": -0.7},
        "atari": {
            "steps": 10_000_000,
            "num_envs": 16,
            "rollout_steps": 5,
            "lr": 7e-4,
            "lam": 1.0,
            "entropy_coef": 0.01,
            "value_coef": 0.25,
            "hidden": (),
            "normalize_reward": False,
        },
    }

    steps: int = 200_000
    rollout_steps: int = 8
    lr: float = 1e-3


class A2CLoss(PolicyGradientLoss):
    """-mean(A log pi(a)) + value_coef mean((V - target)^2) - entropy_coef H

    The batch also holds `advantage`.
    """

    def _policy_terms(self, log_prob: Tensor, value: Any, batch: Mapping[str, Any]) -> dict[str, Tensor]:
        return {"policy_loss": -batch["advantage"] * log_prob}


class A2C(PolicyGradientAgent):
    Settings = A2CSettings

    def __init__(self, observation_space: Space, action_space: Space, settings: A2CSettings) -> None:
        super().__init__(observation_space, action_space, settings)
        loss = A2CLoss(**self.networks())
        self.learn_with(loss, RMSprop(loss.parameters(), settings.lr, eps=1e-5, foreach=True))

    def batches(self, rollout: Rollout) -> Iterator[Mapping[str, Any]]:
        return self.shuffled(rollout, size=None, epochs=1)
