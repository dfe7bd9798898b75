"""Deep deterministic policy gradient (Lillicrap et al. 2016), exploring with Gaussian noise."""

import copy
import dataclasses
import math
from typing import Any, ClassVar

import torch
from gymnasium import Space
from torch import Tensor, nn

from paceline import tree
from paceline.algorithms.q_learning import MUJOCO, AnyCritics, Batch, QLoss, critics_for
from paceline.nn import StochasticPolicy
from paceline.nn.stand_ins import frozen
from paceline.settings.fields import setting
from paceline.training.transitions import OffPolicyAgent, OffPolicySettings
from paceline.update.optimizers import Adam


@dataclasses.dataclass(frozen=True, kw_only=True)
class DDPGSettings(OffPolicySettings):
    PRESETS: ClassVar = {"mujoco": MUJOCO | {"warmup_steps": 25_000, "noise": 0.1}}

    tau: float = setting(0.005, "how far the targets move at each update", above=0, most=1)
    noise: float = setting(0.2, "the deviation of exploration, where actions' bounds are -1 and 1", above=0)


class DDPGLoss(QLoss):
    """mean((Q(s, a) - reward - discount Q_target(s', mu_target(s')))^2) - mean(Q(s, mu(s)))

    The first term trains the critics and the trunk; the second, which `actor=False` leaves out, the actor.
    `actor` maps features to actions between -1 and 1.
    """

    ACTIONS = ("bounded Box",)

    def __init__(
        self, actor: nn.Module, critics: AnyCritics, action_space: Space, trunk: nn.Module | None = None
    ) -> None:
        super().__init__(critics, action_space, trunk)
        self.actor, self.target_actor = actor, copy.deepcopy(actor).requires_grad_(False)
        self.register_buffer("first_critic", torch.zeros(1, dtype=torch.int64), persistent=False)

    @property
    def targets(self) -> list[tuple[nn.Module, nn.Module]]:
        return [*super().targets, (self.actor, self.target_actor)]

    def forward(self, batch: Batch, actor: bool = True) -> tuple[Tensor, dict[str, Tensor]]:
        with torch.no_grad():
            successors = self._target_features(batch["next_obs"])
            next_value = self._values(self.target_critics, successors, self._next_action(successors)).amin(0)
        features = self.trunk(batch["obs"])
        values = self._values(self.critics, features, self.actions.to_raw(batch["action"]))
        metrics = self._regress(values, next_value, batch)
        if not actor:
            return metrics["critic_loss"], metrics

        features, members = (
            tree.map_leaves(Tensor.detach, features),
            self.first_critic if len(values) > 1 else None,
        )
        with frozen(self.critics):
            actor_loss = -self._values(self.critics, features, self.actor(features), members).mean()  # type: ignore[arg-type]
        return metrics["critic_loss"] + actor_loss, metrics | {"actor_loss": actor_loss}

    def _next_action(self, features: Any) -> Tensor:
        return self.target_actor(features)


class DDPG(OffPolicyAgent):
    Settings = DDPGSettings
    ACTIONS = DDPGLoss.ACTIONS

    def __init__(self, observation_space: Space, action_space: Space, settings: DDPGSettings) -> None:
        super().__init__(observation_space, action_space, settings)
        options: dict[str, Any] = settings.policy_options() | {
            "head": "bounded_mean",
            "log_std": math.log(settings.noise),
        }
        self.policy = StochasticPolicy(observation_space, action_space, **options)
        loss = self.make_loss(nn.Sequential(self.policy.actor[0], nn.Tanh()))
        self.learn_with(
            loss, Adam(([loss.actor, loss.critics, loss.trunk], settings.lr)), loss.targets, settings.tau
        )

    def make_loss(self, actor: nn.Module) -> DDPGLoss:
        return DDPGLoss(
            actor, critics_for(self.policy, self.settings, 1), self.action_space, self.policy.encoder
        )
