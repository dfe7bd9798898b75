"""Twin delayed DDPG (Fujimoto et al. 2018): two critics, noise in the target, and fewer actor updates."""

import dataclasses
from typing import Any

import torch
from gymnasium import Space
from torch import Tensor, nn

from paceline.algorithms.ddpg import DDPG, DDPGLoss, DDPGSettings
from paceline.algorithms.q_learning import AnyCritics, critics_for
from paceline.settings.fields import setting


@dataclasses.dataclass(frozen=True, kw_only=True)
class TD3Settings(DDPGSettings):
    actor_every: int = setting(2, "critic updates for each of the actor and the targets", least=1)
    target_noise: float = setting(0.2, "the deviation of the noise on the target's action", least=0)
    noise_clip: float = setting(0.5, "the most that this noise may be", least=0)


class TD3Loss(DDPGLoss):
    """`DDPGLoss`, whose target is the least of the critics' values and whose actor follows the first, with

    a' = clamp(mu_target(s') + clamp(target_noise N(0, 1), -noise_clip, noise_clip), -1, 1)
    """

    def __init__(
        self,
        actor: nn.Module,
        critics: AnyCritics,
        action_space: Space,
        trunk: nn.Module | None = None,
        *,
        target_noise: float = 0.2,
        noise_clip: float = 0.5,
    ) -> None:
        super().__init__(actor, critics, action_space, trunk)
        self.target_noise, self.noise_clip = target_noise, noise_clip

    def _next_action(self, features: Any) -> Tensor:
        action = self.target_actor(features)
        noise = (self.target_noise * torch.randn_like(action)).clamp(-self.noise_clip, self.noise_clip)
        return (action + noise).clamp(-1, 1)


class TD3(DDPG):
    Settings = TD3Settings

    def make_loss(self, actor: nn.Module) -> TD3Loss:
        settings = self.settings
        noise = {"target_noise": settings.target_noise, "noise_clip": settings.noise_clip}
        return TD3Loss(
            actor, critics_for(self.policy, settings, 2), self.action_space, self.policy.encoder, **noise
        )

    def options_for(self, update: int) -> dict[str, Any]:
        return {"tau": 0.0, "actor": False} if update % self.settings.actor_every else {}
