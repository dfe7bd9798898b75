"""Proximal policy optimisation (Schulman et al. 2017), for discrete and continuous actions."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn

from paceline.collect.columns import Rollout
from paceline.envs import BatchedEnv
from paceline.errors import UsageError
from paceline.nn import MLP, RewardNormalizer, StochasticPolicy
from paceline.nn.policy import obeying_mask
from paceline.returns import gae
from paceline.training.on_policy import minibatches, train_on_policy, valid_rows
from paceline.training.run import Run
from paceline.training.settings import Settings, setting
from paceline.training.update import Update


@dataclasses.dataclass(frozen=True, kw_only=True)
class PPOSettings(Settings):
    rollout_steps: int = setting(128, "steps per env between rounds of updates", least=1)
    epochs: int = setting(10, "passes over each rollout", least=1)
    batch_size: int = setting(256, "rows per update", least=2)
    lr: float = setting(1.5e-3, "Adam's learning rate", least=0)
    anneal_lr: bool = setting(True, "lower the learning rate linearly to 0")
    gamma: float = setting(0.99, "the discount", least=0, most=1)
    lam: float = setting(0.95, "GAE's lambda", least=0, most=1)
    clip: float = setting(0.2, "how far from 1 the probability ratio may go", above=0)
    anneal_clip: bool = setting(False, "lower the clip range linearly to 0")
    entropy_coef: float = setting(0.0, "the weight of the entropy bonus", least=0)
    value_coef: float = setting(0.5, "the weight of the value loss", least=0)
    max_grad_norm: float | None = setting(0.5, "the norm that gradients are clipped to", above=0)
    hidden: tuple[int, ...] = setting((64, 64), "the layer widths of actor and critic", least=1)
    activation: Literal["tanh", "relu"] = setting("tanh", "their activation: tanh or relu")
    log_std: float = setting(0.0, "continuous actions' initial log deviation; their bounds are -1 and 1")
    normalize_obs: bool = setting(True, "standardise observations by running statistics")
    normalize_reward: bool = setting(True, "scale rewards by the deviation of the discounted return")

    @property
    def planned_updates(self) -> int:
        rows = self.num_envs * self.rollout_steps
        return math.ceil(self.steps / rows) * self.epochs * math.ceil(rows / self.batch_size)


class PPOLoss(nn.Module):
    """With `w` the ratio of an action's probability now to its probability when it was taken:

        -mean(min(w A, clamp(w, 1 - clip, 1 + clip) A)) + value_coef mean((V - target)^2) - entropy_coef H

    A batch holds `obs`, `action` (or `raw_action`, which comes first), `log_prob`, `advantage` and `target`.
    `clip` is a buffer, so that a schedule can fill it.

    Args:
        actor: maps features to a distribution that has `log_prob` and `entropy`, one number per row.
        critic: maps features to values, of shape `[B]` or `[B, 1]`.
        trunk: maps observations to the features that both read. By default they read the observations.
        normalize_advantage: standardise `A` within each batch.
    """

    clip: Tensor

    def __init__(
        self,
        actor: nn.Module,
        critic: nn.Module,
        trunk: nn.Module | None = None,
        *,
        clip: float = 0.2,
        value_coef: float = 0.5,
        entropy_coef: float = 0.0,
        normalize_advantage: bool = True,
    ) -> None:
        super().__init__()
        self.actor, self.critic, self.trunk = actor, critic, nn.Identity() if trunk is None else trunk
        self.value_coef, self.entropy_coef, self.normalize_advantage = (
            value_coef,
            entropy_coef,
            normalize_advantage,
        )
        self.register_buffer("clip", torch.tensor(clip))

    def forward(self, batch: Mapping[str, Any]) -> tuple[Tensor, dict[str, Tensor]]:
        features = self.trunk(batch["obs"])
        distribution = obeying_mask(self.actor(features), batch["obs"])
        log_prob = distribution.log_prob(batch["raw_action" if "raw_action" in batch else "action"])
        advantage, target = batch["advantage"], batch["target"]
        if not log_prob.shape == batch["log_prob"].shape == advantage.shape == target.shape:
            shapes = [list(x.shape) for x in (log_prob, batch["log_prob"], advantage, target)]
            raise UsageError(f"New and old log_prob, advantage and target need one shape, but have {shapes}.")
        if self.normalize_advantage and advantage.numel() > 1:
            advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)

        log_ratio = log_prob - batch["log_prob"]
        ratio = log_ratio.exp()
        with torch.no_grad():
            excess = ratio - 1
            # The minimum takes the clipped term, which has no gradient, just where the ratio has moved past
            # the clip in the advantage's own direction.
            clipped = excess * advantage.sign() > self.clip
            bound = advantage + advantage.abs() * self.clip
            metrics = {"kl": (excess - log_ratio).mean(), "clip_fraction": clipped.float().mean()}
        policy_loss = -torch.where(clipped, bound, ratio * advantage).mean()
        value_loss = nn.functional.mse_loss(self.critic(features).view_as(target), target)
        entropy = distribution.entropy().mean()

        loss = policy_loss.add(value_loss, alpha=self.value_coef)
        if self.entropy_coef:
            loss = loss.sub(entropy, alpha=self.entropy_coef)
        return loss, {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy, **metrics}


class PPO:
    Settings = PPOSettings

    def __init__(self, env: BatchedEnv, settings: PPOSettings) -> None:
        self.env, self.settings = env, settings
        self.policy = StochasticPolicy(
            env.observation_space,
            env.action_space,
            hidden=settings.hidden,
            activation=settings.activation,
            normalize=settings.normalize_obs,
            log_std=settings.log_std,
        )
        self.loss = PPOLoss(
            self.policy.actor,
            MLP(self.policy.encoder.size, 1, settings.hidden, settings.activation),
            self.policy.encoder,
            clip=settings.clip,
            value_coef=settings.value_coef,
            entropy_coef=settings.entropy_coef,
        ).to(settings.device)
        self.optimizer = torch.optim.Adam(self.loss.parameters(), settings.lr, eps=1e-5, fused=True)
        self.update = Update(
            self.loss, self.optimizer, max_grad_norm=settings.max_grad_norm, compile=bool(settings.compile)
        )
        self.reward_normalizer = RewardNormalizer(env.num_envs, settings.gamma)

    def train(self, run: Run) -> None:
        train_on_policy(self, self.env, self.settings.rollout_steps, run)

    def learn(self, rollout: Rollout, remaining: float) -> dict[str, Any]:
        settings = self.settings
        self.optimizer.param_groups[0]["lr"] = lr = settings.lr * (remaining if settings.anneal_lr else 1)
        self.loss.clip.fill_(settings.clip * (remaining if settings.anneal_clip else 1))

        reward = rollout["reward"]
        if settings.normalize_reward:
            self.reward_normalizer.update(rollout)
            reward = self.reward_normalizer(reward)
        with torch.no_grad():
            value, next_value = (
                self.loss.critic(self.loss.trunk(rollout[key]))[..., 0] for key in ("obs", "next_obs")
            )
        flags = rollout["terminated"], rollout["truncated"]
        advantage, target = gae(reward, value, next_value, *flags, settings.gamma, settings.lam)

        data = {key: rollout[key] for key in ("obs", "raw_action", "log_prob")}
        data |= {"advantage": advantage, "target": target}
        for batch in minibatches(data, valid_rows(rollout), settings.batch_size, settings.epochs):
            metrics = self.update(batch)
        return {**metrics, "lr": lr}
