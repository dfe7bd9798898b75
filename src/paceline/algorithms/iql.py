"""Implicit Q-learning (Kostrikov et al. 2022), which values only the actions that are in the dataset."""

import dataclasses
import math
from typing import Any, ClassVar

import torch
from gymnasium import Space
from torch import Tensor, nn

from paceline import spaces, tree
from paceline.algorithms.q_learning import MUJOCO, AnyCritics, Batch, QLoss, critics_for
from paceline.errors import UsageError
from paceline.nn import MLP, StochasticPolicy
from paceline.nn.networks import widened
from paceline.nn.policy import obeying_mask
from paceline.settings.fields import setting
from paceline.training.transitions import OfflineAgent, OfflineSettings
from paceline.update.optimizers import Adam

_MAX_WEIGHT = 100.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class IQLSettings(OfflineSettings):
    PRESETS: ClassVar = {
        "mujoco": MUJOCO | {"normalize_reward": True, "anneal_lr": False, "expectile": 0.7, "beta": 3.0},
        "atari": {"steps": 1_000_000, "hidden": (), "batch_size": 32, "lr": 1e-4, "normalize_reward": False},
    }

    anneal_lr: bool = True
    tau: float = setting(0.005, "how far the targets move at each update", above=0, most=1)
    expectile: float = setting(
        0.8, "which expectile of the data's action values a state is worth", above=0, most=1
    )
    beta: float = setting(10.0, "how sharply the actor prefers the better actions in the data", least=0)


class IQLLoss(QLoss):
    """With `u = min_i Q_target_i(s, a) - V(s)`, the sum of:

        critics, trunk:  sum_i mean((Q_i(s, a) - reward - discount V(s'))^2)
        value:           mean(|expectile - [u < 0]| u^2)
        actor:           -mean(min(exp(beta u), 100) log pi(a | s))

    `value` maps features to one number. `actor` maps them to logits, or to a distribution over raw actions.
    For the rest, see `DDPGLoss`.
    """

    def __init__(
        self,
        actor: nn.Module,
        critics: AnyCritics,
        value: nn.Module,
        action_space: Space,
        trunk: nn.Module | None = None,
        *,
        expectile: float = 0.7,
        beta: float = 3.0,
    ) -> None:
        super().__init__(critics, action_space, trunk)
        self.actor, self.value, self.expectile, self.beta = actor, value, expectile, beta

    def forward(self, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        features, raw = self.trunk(batch["obs"]), self.actions.to_raw(batch["action"])
        fixed = tree.map_leaves(Tensor.detach, features)
        with torch.no_grad():
            target_features = fixed if self.target_trunk is None else self.target_trunk(batch["obs"])
            worth = self._values(self.target_critics, target_features, raw).amin(0)
            next_value = widened(self.value(self.trunk(batch["next_obs"]))).view_as(worth)
        metrics = self._regress(self._values(self.critics, features, raw), next_value, batch)

        advantage = worth - widened(self.value(fixed)).view_as(worth)
        value_loss = (
            torch.where(advantage < 0, 1 - self.expectile, self.expectile) * advantage.square()
        ).mean()

        output = self.actor(fixed)
        if isinstance(output, Tensor) and not self.discrete:
            raise UsageError("For Box actions, the actor must return a distribution, such as nn.Gaussian.")
        policy = obeying_mask(self.actions(output) if isinstance(output, Tensor) else output, batch["obs"])
        weight = (self.beta * advantage.detach()).clamp(max=math.log(_MAX_WEIGHT)).exp()
        if (log_prob := policy.log_prob(raw)).shape != weight.shape:
            raise UsageError(f"The actor's log_prob is {list(log_prob.shape)}, but must be one number a row.")
        actor_loss = -(weight * log_prob).mean()
        metrics |= {"value_loss": value_loss, "actor_loss": actor_loss}
        return metrics["critic_loss"] + value_loss + actor_loss, metrics


class IQL(OfflineAgent):
    Settings = IQLSettings
    ACTIONS = IQLLoss.ACTIONS

    def __init__(self, observation_space: Space, action_space: Space, settings: IQLSettings) -> None:
        super().__init__(observation_space, action_space, settings)
        options: dict[str, Any] = settings.policy_options() | {
            "head": "default" if spaces.choices(action_space) else "bounded_mean"
        }
        self.policy = policy = StochasticPolicy(observation_space, action_space, **options)
        loss = IQLLoss(
            policy.actor,
            critics_for(policy, settings, 2),
            MLP(policy.encoder.size, 1, settings.hidden, settings.activation, 0.01),
            action_space,
            policy.encoder,
            expectile=settings.expectile,
            beta=settings.beta,
        )
        optimizer = Adam(([loss.actor, loss.critics, loss.value, loss.trunk], settings.lr))
        self.learn_with(loss, optimizer, loss.targets, settings.tau)
