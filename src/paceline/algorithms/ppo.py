"""Proximal policy optimisation (Schulman et al. 2017), for discrete and continuous actions."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import torch
from gymnasium import Space
from torch import Tensor, nn

from paceline.algorithms.policy_gradient import (
    AdvantageSettings,
    PolicyGradientAgent,
    PolicyGradientLoss,
    standardized,
)
from paceline.collect.columns import Rollout
from paceline.settings.fields import setting
from paceline.training.loops.on_policy import flattened, minibatch_rows, valid_rows
from paceline.training.trainer import Run
from paceline.update.optimizers import Adam


@dataclasses.dataclass(frozen=True, kw_only=True)
class PPOSettings(AdvantageSettings):
    PRESETS: ClassVar = {
        "mujoco": {"steps": 1_000_000, "rollout_steps": 256, "batch_size": 128, "lr": 4e-4, "log_std": -0.7},
        "atari": {
            "steps": 10_000_000,
            "epochs": 4,
            "lr": 2.5e-4,
            "clip": 0.1,
            "entropy_coef": 0.01,
            "hidden": (),
            "normalize_reward": False,
        },
    }

    lr: float = 1.5e-3
    epochs: int = setting(10, "passes over each rollout", least=1)
    batch_size: int = setting(256, "rows per update", least=2)
    clip: float = setting(0.2, "how far from 1 the probability ratio may go", above=0)
    anneal_clip: bool = setting(False, "lower the clip range linearly to 0")

    @property
    def planned_updates(self) -> int:
        return (
            super().planned_updates
            * self.epochs
            * math.ceil(self.num_envs * self.rollout_steps / self.batch_size)
        )


class PPOLoss(PolicyGradientLoss):
    """With `w` the ratio of an action's probability now to its probability when it was taken:

        -mean(min(w A, clamp(w, 1 - clip, 1 + clip) A)) + value_coef mean((V - target)^2) - entropy_coef H

    The batch also holds `log_prob` and `advantage`, which `normalize_advantage` standardises within it.
    `clip` is a buffer, so that a schedule can fill it. For the rest, see `A2CLoss`.
    """

    clip: Tensor

    def __init__(
        self,
        actor: nn.Module,
        critic: nn.Module,
        trunk: nn.Module | None = None,
        *,
        memory: nn.Module | None = None,
        clip: float = 0.2,
        value_coef: float = 0.5,
        entropy_coef: float = 0.0,
        normalize_advantage: bool = True,
    ) -> None:
        super().__init__(
            actor, critic, trunk, memory=memory, value_coef=value_coef, entropy_coef=entropy_coef
        )
        self.normalize_advantage = normalize_advantage
        self.register_buffer("clip", torch.tensor(clip))

    def _policy_terms(self, log_prob: Tensor, value: Any, batch: Mapping[str, Any]) -> dict[str, Tensor]:
        advantage = (
            standardized(batch["advantage"], batch) if self.normalize_advantage else batch["advantage"]
        )
        log_ratio = log_prob - batch["log_prob"]
        ratio = log_ratio.exp()
        with torch.no_grad():
            excess = ratio - 1
            # The minimum takes the clipped term, which has no gradient, just where the ratio has moved past
            # the clip in the advantage's own direction.
            clipped = excess * advantage.sign() > self.clip
            bound = advantage + advantage.abs() * self.clip
            metrics = {"kl": excess - log_ratio, "clip_fraction": clipped.float()}
        return {"policy_loss": -torch.where(clipped, bound, ratio * advantage), **metrics}


class PPO(PolicyGradientAgent):
    Settings = PPOSettings

    def __init__(self, observation_space: Space, action_space: Space, settings: PPOSettings) -> None:
        super().__init__(observation_space, action_space, settings)
        loss = PPOLoss(**self.networks(), clip=settings.clip)
        self.learn_with(loss, Adam(([loss], settings.lr), eps=1e-5))

    def schedule(self, remaining: float) -> dict[str, float]:
        if self.settings.anneal_clip:
            self.loss.clip.fill_(self.settings.clip * remaining)
        return super().schedule(remaining)

    def batches(self, rollout: Rollout) -> Iterator[Mapping[str, Any]]:
        return self.shuffled(rollout, self.settings.batch_size, self.settings.epochs)

    def learn(self, rollout: Rollout, run: Run) -> None:
        """All the epochs in one call, unless the batches are sequences."""
        settings, total = self.settings, rollout["valid"].numel()
        if settings.recurrent:
            super().learn(rollout, run)
            return
        data = flattened(self.advantages(rollout))
        rows = minibatch_rows(valid_rows(rollout), total, min(settings.batch_size, total), settings.epochs)
        self.metrics |= self.update.over(data, rows)
        run.count_updates(len(rows), rows.numel())
