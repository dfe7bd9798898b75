"""Implements deep Q-learning (Mnih et al. 2015), also double (van Hasselt 2016) and dueling (Wang 2016)."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from gymnasium import Space
from torch import Tensor, nn

from paceline import Algorithm, QLoss, QNetworks, Update, UsageError
from paceline.nn import Categorical, obeying_mask
from paceline.settings import (
    CollectSettings,
    DemonstrationSettings,
    HindsightSettings,
    MemorySettings,
    NetSettings,
    ReplaySettings,
    RunSettings,
    Settings,
    group,
    setting,
)
from paceline.training import Batch, Batches, Job, LearningRates, Metrics, ReplayLoop, Tree

_LEAST_LR_TIMES_STEPS, _HIGHEST_LR = 10, 1e-3


class DQNLoss(QLoss):
    """Computes the Huber loss, or without `huber` the square, of
    `Q(s, a) - reward - discount Q_target(s', a')`, where `a'` is the best legal action.

    Args:
        network: maps features to a value for every action.
        value: a dueling stream, from features to one number. `network` then gives the advantages.
        double: choose `a'` by `Q`, not by `Q_target`.

    For the batch and `trunk`, see `QLoss`.
    """

    ACTIONS = ("Discrete",)

    def __init__(
        self,
        network: nn.Module,
        action_space: Space,
        trunk: nn.Module | None = None,
        *,
        value: nn.Module | None = None,
        double: bool = True,
        huber: bool = True,
    ) -> None:
        super().__init__(network if value is None else _Dueling(network, value), action_space, trunk)
        self.is_double, self.huber = double, huber

    def forward(self, batch: Batch) -> tuple[Tensor, Metrics]:
        with torch.no_grad():
            if self.is_double:
                features, target_features = self._next_features(batch)
                ranking = self._values(self.critics, features, None)
                next_values = self._values(self.target_critics, target_features, None)
            else:
                target_features = self._target_features(batch["next_obs"])
                ranking = next_values = self._values(self.target_critics, target_features, None)
            best = obeying_mask(Categorical(ranking[0]), batch["next_obs"]).mode
        values = self._values(self.critics, self.trunk(batch["obs"]), self.actions.to_raw(batch["action"]))
        metrics = self._regress(values, self._chosen(next_values, best)[0], batch, self.huber)
        return metrics["critic_loss"], metrics


class _Dueling(nn.Module):
    """Computes `Q = V + A - mean(A)`."""

    def __init__(self, advantage: nn.Module, value: nn.Module) -> None:
        super().__init__()
        self.advantage, self.value = advantage, value

    def forward(self, features: Tree) -> Tensor:
        advantage = self.advantage(features)
        value = self.value(features).view(*advantage.shape[:-1], 1)
        return advantage + (value - advantage.mean(-1, keepdim=True))


@dataclass(frozen=True)
class DQNSettings(Settings):
    """DQN."""

    UNUSED = ("action_bounds",)
    CHANGEABLE = ("double", "huber", "target_every", "epsilon", "exploration")
    INHERITED = ("dueling",)
    BY_STEPS = ("lr", "warmup_steps")
    PRESETS: ClassVar = {
        "atari": {
            "steps": 10_000_000,
            "hidden": (),
            "batch_size": 32,
            "lr": 1e-4,
            "lr_schedule": "constant",
            "warmup_steps": 20_000,
            "updates_per_step": 0.25,
            "target_every": 250,
            "huber": True,
            "n_step": 3,
            "warmup_hold": 1,
            "layer_norm": False,
            "epsilon": 0.01,
            "exploration": 0.1,
            "normalize_reward": False,
        }
    }

    run: RunSettings = group(num_envs=1)
    net: NetSettings = group(
        activation="relu", layer_norm=True, lr=4e-4, lr_schedule="linear", max_grad_norm=10.0
    )
    collect: CollectSettings = group(rollout_steps=32)
    replay: ReplaySettings = group(
        updates_per_step=0.25,
        n_step=2,
        warmup_steps=setting(10_000, "random steps before learning starts: a tenth of the run", least=0),
        warmup_hold=15,  # actions that change at every step cancel out, and may never find a sparse reward
    )
    goals: HindsightSettings = group()
    memory: MemorySettings = group()
    demonstrations: DemonstrationSettings = group()
    double: bool = setting(True, "double Q-learning: the online network picks the next action")
    dueling: bool = setting(True, "dueling networks: separate streams for value and advantages")
    huber: bool = setting(False, "use the Huber loss instead of the squared error")
    target_every: int = setting(100, "updates between copies to the target network", least=1)
    epsilon: float = setting(0.05, "the final probability of a random action", least=0, most=1)
    exploration: float = setting(0.2, "the share of the run over which epsilon falls from 1", least=0, most=1)
    loss: type[DQNLoss] = setting(DQNLoss, "a replacement loss class, as file.py:name", code=True)

    def defaults(self, given: Collection[str], env: object) -> dict[str, object]:
        defaults = super().defaults(given, env)
        if self.run.preset == "classic":  # A higher rate fits more noise, but a very short run needs it.
            lr = min(max(_LEAST_LR_TIMES_STEPS / self.run.steps, self.net.lr), _HIGHEST_LR)
            defaults["lr"] = float(f"{lr:.2g}")
        if self.run.preset != "locomotion":  # There the warm-up grows with the number of envs.
            longest = (
                1000 if self.demonstrations.dataset else 20_000
            )  # A dataset can be learned from at once.
            defaults["warmup_steps"] = min(self.run.steps // 10, longest)
        return defaults | {"exploration": 0.0} if self.run.start.init_from else defaults

    def resolved(self, observation_space: Space) -> Self:
        if self.net.critic_hidden is not None and not self.dueling:
            raise UsageError("In DQN, critic_hidden sizes the value stream, so it needs dueling. Use hidden.")
        return super().resolved(observation_space)


class DQN:
    """Trains a Q-network from replay, and explores epsilon-greedily."""

    def __init__(self, settings: DQNSettings, job: Job) -> None:
        self.settings, net = settings, settings.net
        self.model = model = QNetworks(settings, job, head="epsilon_greedy")
        self.policy = policy = model.policy
        # Acting needs only the advantages, so the dueling stream is not part of the policy.
        value = model.new_value() if settings.dueling else None
        options = {"double": settings.double, "huber": settings.huber}
        loss = settings.loss(policy.actor[0], job.action_space, model.trunk, value=value, **options)
        optimizer = job.optimizer(net, ([loss.critics, loss.trunk], net.lr))
        self.update = job.update(
            loss, optimizer, max_grad_norm=net.max_grad_norm, targets=loss.targets, tau=0.0
        )
        self.rates = LearningRates(optimizer, net.schedule)
        self.parts = {"update": self.update}

    def calibrate(self, obs: Tree) -> None:
        self.model.calibrate(obs)

    def schedule(self, remaining: float) -> dict[str, float]:
        epsilon = linear_epsilon(remaining, self.settings.epsilon, self.settings.exploration)
        self.policy.head.epsilon.fill_(epsilon)
        return self.rates.set(remaining) | {"epsilon": epsilon}

    def options_of(self, number: int) -> dict[str, Any] | None:
        return {} if number % self.settings.target_every else None  # Then `learn` also copies the targets.

    def learn(self, batches: Batches) -> Metrics:
        return feed_and_copy_targets(batches, self.update, self.settings.target_every)


def linear_epsilon(remaining: float, final: float, exploration: float) -> float:
    """Returns an epsilon that falls linearly from 1 to `final`, over the share `exploration` of a run."""
    progress = min((1 - remaining) / exploration, 1) if exploration else 1
    return 1 + progress * (final - 1)


def feed_and_copy_targets(batches: Batches, update: Update, every: int) -> Metrics:
    """Updates on the batches, and copies the networks to their targets after every `every` updates."""
    for span in batches.split(lambda number: (number - 1) // every):
        metrics = span.feed(update)
        if span.last % every == 0:
            update.move_targets()
    return metrics


dqn = Algorithm(DQNSettings, DQN, ReplayLoop, DQNLoss.ACTIONS)
