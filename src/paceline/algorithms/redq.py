"""Randomised ensembled double Q-learning (Chen et al. 2021): SAC with many critics and many updates."""

import dataclasses
from typing import Any, ClassVar

import torch
from gymnasium import Space
from torch import Tensor, nn

from paceline.algorithms.q_learning import MUJOCO, AnyCritics
from paceline.algorithms.sac import SACLoss, SACSettings, SoftAgent
from paceline.errors import UsageError
from paceline.settings.fields import setting
from paceline.training.transitions import OffPolicyAgent


@dataclasses.dataclass(frozen=True, kw_only=True)
class REDQSettings(SACSettings):
    PRESETS: ClassVar = {
        "mujoco": MUJOCO
        | {"steps": 300_000, "warmup_steps": 5000, "alpha": 1.0, "updates_per_step": 20, "actor_every": 20},
        "atari": SACSettings.PRESETS["atari"]
        | {"steps": 100_000, "warmup_steps": 2000, "updates_per_step": 5},
    }

    steps: int = 10_000
    hidden: tuple[int, ...] = (64, 64)
    rollout_steps: int = 1
    updates_per_step: float = 5.0
    actor_every: int = setting(5, "critic updates for each of the actor and the temperature", least=1)
    critics: int = setting(10, "critics in the ensemble", least=1, most=1000)
    subset: int = setting(2, "how many of them, drawn afresh for each update, make the target", least=1)


class REDQLoss(SACLoss):
    """`SACLoss`, but the target takes the least of a random `subset` of critics, and the actor their mean."""

    def __init__(
        self,
        actor: nn.Module,
        critics: AnyCritics,
        action_space: Space,
        trunk: nn.Module | None = None,
        *,
        subset: int = 2,
        alpha: float = 1.0,
        target_entropy: float | None = None,
    ) -> None:
        super().__init__(actor, critics, action_space, trunk, alpha=alpha, target_entropy=target_entropy)
        if not 1 <= subset <= self.critics.count:
            raise UsageError(
                f"subset must be from 1 to the number of critics, {self.critics.count}, not {subset}."
            )
        self.subset = subset

    def _target_value(self, features: Any, raw: Tensor | None) -> Tensor:
        members = torch.rand(self.critics.count, device=self.log_alpha.device).topk(self.subset).indices
        return self._values(self.target_critics, features, raw, members).amin(0)

    def _value_for_actor(self, features: Any, raw: Tensor | None) -> Tensor:
        return self._values(self.critics, features, raw).mean(0)


class REDQ(SoftAgent, OffPolicyAgent):
    Settings = REDQSettings

    def __init__(self, observation_space: Space, action_space: Space, settings: REDQSettings) -> None:
        super().__init__(observation_space, action_space, settings)
        self.assemble(REDQLoss, settings.critics, subset=settings.subset)

    def options_for(self, update: int) -> dict[str, Any]:
        return {"actor": update % self.settings.actor_every == 0}
