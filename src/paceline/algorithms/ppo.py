"""Implements proximal policy optimisation (Schulman et al. 2017), for discrete and continuous actions."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from paceline import ActorCritic, Algorithm, PolicyGradientLoss
from paceline.settings import (
    ActorCriticSettings,
    AdaptationSettings,
    AdvantageSettings,
    CollectSettings,
    NetSettings,
    Settings,
    group,
    setting,
)
from paceline.training import (
    AdaptiveRate,
    Batch,
    Batches,
    Job,
    LearningRates,
    Metrics,
    OnPolicyLoop,
    Stateful,
    Tree,
    minibatches,
)

_KL_MARGIN = 1.5  # as in Spinning Up and Stable-Baselines3
_LOCOMOTION_MINIBATCHES = 4
_EPSILON, _DAMPING_EPSILON = 1e-8, 0.1
_LONGEST_SCALED = 100  # Beyond this many times the default steps, the learning rate falls no further.
_SELF_PLAY = {
    "steps": 1_000_000,
    "num_envs": 32,
    "rollout_steps": 64,
    "epochs": 4,
    "hidden": (128, 128),
    "activation": "relu",
    "entropy_coef": 0.05,  # with less, the policy overfits to its own openings
    "gamma": 0.99,
}


class PPOLoss(PolicyGradientLoss):
    """Computes this loss, with `A` the advantage, `H` the entropy and `w = pi(a) / pi_old(a)`:

        -mean(min(w A, clamp(w, 1 - clip, 1 + clip) A)) + value_coef mean((V - target)^2) - entropy_coef H

    The batch also holds `log_prob` and `advantage`, which `normalize_advantage` standardises within it.
    That adds `epsilon` to the deviation. It and `clip` are buffers, so that a learner can fill them. For the
    rest, see `PolicyGradientLoss`.

    Args:
        value_clip: a row's value loss is at least the loss of its value clipped to within this distance of
            the old `value`, which the batch then holds too.
        rate: maps the KL divergence to the metric `lr_factor`, as an `AdaptiveRate` does.
    """

    clip: Tensor
    epsilon: Tensor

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
        value_clip: float | None = None,
        rate: nn.Module | None = None,
    ) -> None:
        weights = {"value_coef": value_coef, "entropy_coef": entropy_coef}
        super().__init__(actor, critic, trunk, memory=memory, **weights)
        self.normalize_advantage, self.value_clip, self.rate = normalize_advantage, value_clip, rate
        self.register_buffer("clip", torch.tensor(clip))
        self.register_buffer("epsilon", torch.tensor(_EPSILON), persistent=False)

    def forward(self, batch: Batch) -> tuple[Tensor, Metrics]:
        loss, metrics = super().forward(batch)
        return loss, metrics if self.rate is None else metrics | {"lr_factor": self.rate(metrics["kl"])}

    def _value_losses(self, value: Tensor, batch: Batch) -> Tensor:
        losses = super()._value_losses(value, batch)
        if self.value_clip is None:
            return losses
        clipped_value = batch["value"] + (value - batch["value"]).clamp(-self.value_clip, self.value_clip)
        return torch.maximum(losses, super()._value_losses(clipped_value, batch))

    def _policy_terms(self, log_prob: Tensor, value: Tensor | None, batch: Batch) -> Metrics:
        advantage = batch["advantage"]
        if self.normalize_advantage and advantage.numel() > 1:
            centred, count = advantage - self._mean(advantage, batch), advantage.numel()
            variance = self._mean(centred.square(), batch) * (count / (count - 1))
            advantage = centred / (variance.sqrt() + self.epsilon)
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

    CHANGEABLE = (
        "epochs",
        "batch_size",
        "clip",
        "anneal_clip",
        "value_clip",
        "normalize_advantage",
        "target_kl",
        "desired_kl",
    )
    BY_STEPS = ("lr", "rollout_steps")
    READS_CRITIC_KEYS = True
    PRESETS: ClassVar = {
        "mujoco": {"steps": 1_000_000},
        "locomotion": {
            "rollout_steps": 24,
            "epochs": 5,
            "hidden": (512, 256, 128),
            "activation": "elu",
            "lr": 1e-3,
            "lr_schedule": "adaptive",
            "value_clip": 0.2,
            "value_coef": 1.0,
            "critic_init": "uniform",  # with larger weights, the critic's noise drowns unscaled rewards
            "entropy_coef": 0.01,
            "max_grad_norm": 1.0,
            "normalize_reward": False,
        },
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

    net: NetSettings = group(lr=1.5e-3, lr_schedule="linear", max_grad_norm=0.5)
    collect: CollectSettings = group(max_lag=2)
    actor_critic: ActorCriticSettings = group()
    advantage: AdvantageSettings = group()
    adaptation: AdaptationSettings = group()
    epochs: int = setting(10, "passes over each rollout", least=1, most=10_000)
    batch_size: int = setting(256, "samples in each minibatch", least=2)
    clip: float = setting(0.2, "the clip range of the probability ratio", above=0)
    anneal_clip: bool = setting(False, "lower the clip range linearly to 0")
    value_clip: float | None = setting(None, "the clip range of the value, in scaled rewards", above=0)
    normalize_advantage: bool = setting(True, "standardise the advantages within each batch")
    target_kl: float | None = setting(None, "end a rollout's epochs once KL exceeds 1.5 times this", above=0)
    desired_kl: float = setting(0.01, "the KL divergence that the adaptive lr_schedule holds", above=0)
    loss: type[PPOLoss] = setting(PPOLoss, "a replacement loss class, as file.py:name", code=True)

    @property
    def update_ratio(self) -> float:
        rows = self.run.num_envs * self.collect.rollout_steps
        return self.epochs * math.ceil(rows / self.batch_size) / rows

    def defaults(self, given: Collection[str], env: object) -> dict[str, object]:
        defaults = super().defaults(given, env)
        if self.run.team.self_play:
            defaults |= _SELF_PLAY
        elif self.run.preset in ("classic", "mujoco"):
            defaults |= self._for_long_runs()
        if self.run.preset == "locomotion":
            rows = self.run.num_envs * self.collect.rollout_steps
            defaults["batch_size"] = max(math.ceil(rows / _LOCOMOTION_MINIBATCHES), 2)
        return defaults

    def _for_long_runs(self) -> dict[str, object]:
        """Returns smaller and surer steps for a longer run, in which noise would undo what was learned."""
        length = self.run.steps / self.read({}).run.steps
        if length <= 1:
            return {}
        lr = self.net.lr * min(length, _LONGEST_SCALED) ** -0.4
        return {"lr": float(f"{lr:.2g}"), "rollout_steps": self.collect.rollout_steps * (1 + (length >= 4))}


class PPO:
    """Makes several epochs of minibatch updates on each rollout."""

    def __init__(self, settings: PPOSettings, job: Job, model: ActorCritic | None = None) -> None:
        self.settings, net = settings, settings.net
        self.model = model = model or ActorCritic(settings, job)
        self.policy = model.policy
        self.is_adaptive = net.schedule == "adaptive"
        self.loss = settings.loss(
            model.actor,
            model.critic,
            model.trunk,
            memory=model.memory,
            clip=settings.clip,
            normalize_advantage=settings.normalize_advantage,
            value_clip=settings.value_clip,
            rate=AdaptiveRate(net.lr, settings.desired_kl) if self.is_adaptive else None,
            **model.weights,
        )
        optimizer = job.optimizer(net, ([self.loss], net.lr), eps=1e-5)
        factor = "lr_factor" if self.is_adaptive else None
        self.update = job.update(self.loss, optimizer, max_grad_norm=net.max_grad_norm, scale_rates_by=factor)
        self.rates = LearningRates(optimizer, "constant" if self.is_adaptive else net.schedule)
        self.kl: Tensor | float = 0.0
        self.parts: dict[str, Stateful] = {"update": self.update, **model.parts}

    def calibrate(self, obs: Tree) -> None:
        self.model.calibrate(obs)

    def schedule(self, remaining: float) -> dict[str, float]:
        self.model.schedule(remaining)
        self.loss.clip.fill_(self.settings.clip * (remaining if self.settings.anneal_clip else 1))
        return self.rates.set(remaining)

    def batches(self, rollout: Batch) -> Iterator[Batches]:
        if self.settings.adaptation.damp_advantages:
            # Scaled up, the critic's errors would steer the policy away before it has found any reward.
            self.loss.epsilon.copy_(torch.where(_rewards_differ(rollout), _EPSILON, _DAMPING_EPSILON))
        return self.epochs(self.model.advantages(rollout, self.update), rollout["valid"])

    def epochs(self, data: dict[str, Tree], valid: Tensor) -> Iterator[Batches]:
        """Yields the minibatches of all epochs, and stops early once the KL divergence is too high."""
        settings = self.settings
        if settings.value_clip is not None:
            data["value"] = data["target"] - data["advantage"]
        phases = minibatches(data, valid, settings.batch_size, settings.epochs, self.model.sequence_length)
        if settings.target_kl is None:
            yield from phases
            return
        for batch in (single for phase in phases for single in phase.split(lambda number: number)):
            yield batch
            if self.kl > _KL_MARGIN * settings.target_kl:
                return

    def learn(self, batches: Batches) -> Metrics:
        metrics = batches.feed(self.update)
        self.kl = metrics.get("kl", 0.0)
        if self.is_adaptive:
            metrics["lr"] = self.settings.net.lr * metrics.pop("lr_factor")
        return metrics | self.model.metrics


def _rewards_differ(rollout: Batch) -> Tensor:
    """Returns whether the rewards tell any steps apart. After a termination, the reward counts as 0."""
    reward, valid = rollout["reward"], rollout["valid"]
    highest, lowest = reward.where(valid, -math.inf).max(), reward.where(valid, math.inf).min()
    return (highest > lowest) | ((highest != 0) & (rollout["terminated"] & valid).any())


ppo = Algorithm(PPOSettings, PPO, OnPolicyLoop)
