"""Proximal policy optimisation (Schulman et al. 2017), for discrete and continuous actions."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from paceline import ActorCritic, Algorithm, PolicyGradientLoss
from paceline.settings import (
    ActorCriticSettings,
    AdvantageSettings,
    CollectSettings,
    NetSettings,
    Settings,
    group,
    setting,
)
from paceline.training import (
    Adam,
    Batch,
    Batches,
    Job,
    LinearRates,
    Metrics,
    OnPolicyLoop,
    Stateful,
    minibatches,
)


class PPOLoss(PolicyGradientLoss):
    """With `w` the ratio of an action's probability now to its probability when it was taken:

        -mean(min(w A, clamp(w, 1 - clip, 1 + clip) A)) + value_coef mean((V - target)^2) - entropy_coef H

    The batch also holds `log_prob` and `advantage`, which `normalize_advantage` standardises within it.
    `clip` is a buffer, so that a schedule can fill it. For the rest, see `PolicyGradientLoss`.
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

    def _policy_terms(self, log_prob: Tensor, value: Any, batch: Batch) -> Metrics:
        advantage = batch["advantage"]
        if self.normalize_advantage and advantage.numel() > 1:
            centred, count = advantage - self._mean(advantage, batch), advantage.numel()
            variance = self._mean(centred.square(), batch) * (count / (count - 1))
            advantage = centred / (variance.sqrt() + 1e-8)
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


@dataclass(frozen=True)
class PPOSettings(Settings):
    """PPO."""

    CHANGEABLE = ("epochs", "batch_size", "clip", "anneal_clip")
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

    net: NetSettings = group(lr=1.5e-3, anneal_lr=True, max_grad_norm=0.5)
    collect: CollectSettings = group(max_lag=2)
    actor_critic: ActorCriticSettings = group()
    advantage: AdvantageSettings = group()
    epochs: int = setting(10, "passes over each rollout", least=1, most=10_000)
    batch_size: int = setting(256, "rows per update", least=2)
    clip: float = setting(0.2, "how far from 1 the probability ratio may go", above=0)
    anneal_clip: bool = setting(False, "lower the clip range linearly to 0")
    loss: type[PPOLoss] = setting(PPOLoss, "file.py:name, a class to use in place of PPOLoss", code=True)

    @property
    def update_ratio(self) -> float:
        rows = self.run.num_envs * self.collect.rollout_steps
        return self.epochs * math.ceil(rows / self.batch_size) / rows


class PPO:
    def __init__(self, settings: PPOSettings, job: Job) -> None:
        self.settings, net = settings, settings.net
        self.model = model = ActorCritic(settings, job)
        self.policy = model.policy
        networks = model.actor, model.critic, model.trunk
        self.loss = settings.loss(*networks, memory=model.memory, clip=settings.clip, **model.weights)
        optimizer = Adam(([self.loss], net.lr), eps=1e-5)
        self.update = job.update(self.loss, optimizer, max_grad_norm=net.max_grad_norm)
        self.rates = LinearRates(optimizer, net.anneal_lr)
        self.parts: dict[str, Stateful] = {
            "update": self.update,
            "reward_normalizer": model.reward_normalizer,
        }

    def calibrate(self, obs: Any) -> None:
        self.policy.encoder.update(obs)

    def schedule(self, remaining: float) -> dict[str, float]:
        self.loss.clip.fill_(self.settings.clip * (remaining if self.settings.anneal_clip else 1))
        return self.rates.set(remaining)

    def batches(self, rollout: Batch) -> Iterator[Batches]:
        settings, data = self.settings, self.model.advantages(rollout, self.update)
        return minibatches(
            data, rollout["valid"], settings.batch_size, settings.epochs, self.model.sequence_length
        )

    def learn(self, batches: Batches) -> Metrics:
        return batches.feed(self.update)


ppo = Algorithm(PPOSettings, PPO, OnPolicyLoop)
