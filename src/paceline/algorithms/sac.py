"""Implements soft actor-critic (Haarnoja et al. 2018; for discrete actions, Christodoulou 2019)."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from gymnasium import Space
from torch import Tensor, nn

from paceline import Algorithm, QLoss, QNetworks, UsageError, map_leaves
from paceline.nn import Categorical, frozen, head_for, obeying_mask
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

_DISCRETE_ENTROPY = 0.5  # as a share of the maximum; the paper's 0.98 keeps a policy close to random
_MUJOCO = {"hidden": (256, 256), "batch_size": 256, "lr": 3e-4, "normalize_reward": False}


class SACLoss(QLoss):
    """Sums three terms, with actions from the policy, `Q` the critics' minimum and `H` the entropy:

        critics, trunk:  0.5 sum_i mean((Q_i(s, a) - reward - discount (Q_target(s', a') + alpha H(s')))^2)
        actor:           -mean(Q(s, pi(s)) + alpha H(s))
        log_alpha:       log_alpha (mean(H(s)) - target_entropy)

    Expectations over Discrete actions are exact. `actor=False` leaves the last two terms out.

    Args:
        actor: maps features to logits; for a Box, to means and then log deviations, before tanh.
        alpha: the initial temperature. `log_alpha` is a parameter: turn off its `requires_grad` to fix it.
        target_entropy: by default minus the action's size, or half the legal actions' maximum entropy.

    For the rest, see `QLoss`.
    """

    def __init__(
        self,
        actor: nn.Module,
        critics: nn.Module | Sequence[nn.Module],
        action_space: Space,
        trunk: nn.Module | None = None,
        *,
        alpha: float = 1.0,
        target_entropy: float | None = None,
    ) -> None:
        super().__init__(critics, action_space, trunk)
        self.actor, self.head = actor, head_for(action_space, "default" if self.discrete else "squashed")
        if not alpha > 0:
            raise UsageError(f"alpha must be above 0, not {alpha}.")
        self.log_alpha = nn.Parameter(torch.tensor(math.log(alpha)))
        by_size = target_entropy is None and not self.discrete
        self.target_entropy = -float(len(self.actions.bounded)) if by_size else target_entropy

    def forward(self, batch: Batch, actor: bool = True) -> tuple[Tensor, Metrics]:
        alpha, features = self.log_alpha.detach().exp(), self.trunk(batch["obs"])
        critic_loss, metrics = self._critic_term(batch, features, alpha)
        if not actor:
            return critic_loss, metrics

        features = map_leaves(Tensor.detach, features)
        policy = self._policy(features, batch["obs"])
        with frozen(self.critics):
            value, entropy = self._expected(policy, lambda raw: self._value_for_actor(features, raw))
        actor_loss = -(value + alpha * entropy).mean()
        entropy = entropy.detach().mean()
        target_entropy: Tensor | float | None = self.target_entropy
        if target_entropy is None:
            uniform = obeying_mask(Categorical(torch.zeros_like(policy.logits)), batch["obs"])
            target_entropy = _DISCRETE_ENTROPY * uniform.entropy().mean()
        alpha_loss = self.log_alpha * (entropy - target_entropy)
        metrics |= {"actor_loss": actor_loss, "alpha_loss": alpha_loss, "alpha": alpha, "entropy": entropy}
        return critic_loss + actor_loss + alpha_loss, metrics

    def _critic_term(self, batch: Batch, features: Tree, alpha: Tensor) -> tuple[Tensor, Metrics]:
        """Returns the critics' term of the loss, and its metrics."""
        with torch.no_grad():
            next_features, target_features = self._next_features(batch)
            policy = self._policy(next_features, batch["next_obs"])
            value, entropy = self._expected(policy, lambda raw: self._target_value(target_features, raw))
        values = self._values(self.critics, features, self.actions.to_raw(batch["action"]))
        metrics = self._regress(values, torch.addcmul(value, alpha, entropy), batch)
        return 0.5 * metrics["critic_loss"], metrics

    def _policy(self, features: Tree, obs: Tree) -> Any:
        """Returns the masked distribution over raw actions."""
        return obeying_mask(self.head(self.actor(features)), obs)

    def _expected(self, policy: Any, value_of: Callable[[Tensor | None], Tensor]) -> tuple[Tensor, Tensor]:
        """Returns the expected value and the entropy under `policy`: exact if discrete, else sampled."""
        if self.discrete:
            return (policy.log_probs.exp() * value_of(None)).sum(-1), policy.entropy()
        raw, log_prob = policy.rsample_with_log_prob()
        return value_of(raw), -log_prob

    def _target_value(self, features: Tree, raw: Tensor | None) -> Tensor:
        """Returns `Q_target` of these raw actions, or of all actions if `raw` is None."""
        return self._values(self.target_critics, features, raw).amin(0)

    def _value_for_actor(self, features: Tree, raw: Tensor | None) -> Tensor:
        """Returns the `Q` that the actor maximises, of these raw actions or of all."""
        return self._values(self.critics, features, raw).amin(0)


@dataclass(frozen=True)
class SACSettings(Settings):
    """SAC."""

    CHANGEABLE = ("tau", "actor_lr", "target_entropy")
    INHERITED = ("alpha", "share_encoder")
    BY_STEPS = ("warmup_steps",)
    READS_CRITIC_KEYS = True
    PRESETS: ClassVar = {
        "mujoco": _MUJOCO | {"steps": 1_000_000, "warmup_steps": 10_000, "alpha": 1.0},
        "atari": {
            "steps": 5_000_000,
            "hidden": (),
            "batch_size": 64,
            "lr": 3e-4,
            "warmup_steps": 20_000,
            "updates_per_step": 0.25,
            "alpha": 0.05,
            "normalize_reward": False,
        },
    }

    run: RunSettings = group(steps=50_000, num_envs=1)
    net: NetSettings = group(hidden=(128, 128), activation="relu")
    collect: CollectSettings = group(rollout_steps=8)
    replay: ReplaySettings = group()
    goals: HindsightSettings = group()
    memory: MemorySettings = group()
    demonstrations: DemonstrationSettings = group()
    share_encoder: bool = setting(True, "let the actor use the critics' encoder; otherwise each has its own")
    tau: float = setting(0.005, "the Polyak rate of the target networks", above=0, most=1)
    actor_lr: float | None = setting(None, "the actor's learning rate; auto is lr", least=0)
    alpha: float = setting(0.2, "the initial entropy coefficient (temperature)", above=0)
    learn_alpha: bool = setting(True, "tune alpha to hold target_entropy")
    target_entropy: float | None = setting(None, "auto is -dim(action), or if Discrete half the maximum")
    loss: type[SACLoss] = setting(SACLoss, "a replacement loss class, as file.py:name", code=True)

    def defaults(self, given: Collection[str], env: object) -> dict[str, object]:
        defaults = super().defaults(given, env)
        # Without layer norm, values now and then rise above a goal's reward, and the agent avoids the goal.
        return defaults | {"layer_norm": True} if self.run.preset == "classic" else defaults


class SAC:
    """Trains a stochastic actor, two critics and the temperature from replay, in one update."""

    def __init__(self, settings: SACSettings, job: Job) -> None:
        net, head = settings.net, "default" if job.discrete else "squashed"
        self.model = model = QNetworks(settings, job, share_encoder=settings.share_encoder, head=head)
        self.policy = policy = model.policy
        loss = settings.loss(
            model.after_trunk(policy.actor[0]),
            model.new_critics(2),
            job.action_space,
            model.trunk,
            alpha=settings.alpha,
            target_entropy=settings.target_entropy,
        )
        loss.log_alpha.requires_grad_(settings.learn_alpha)
        actor_lr = net.lr if settings.actor_lr is None else settings.actor_lr
        critic_group = [loss.critics, loss.trunk, loss.log_alpha], net.lr
        optimizer = job.optimizer(net, critic_group, ([loss.actor], actor_lr))
        self.update = job.update(
            loss, optimizer, max_grad_norm=net.max_grad_norm, targets=loss.targets, tau=settings.tau
        )
        self.rates = LearningRates(optimizer, net.schedule)
        self.parts = {"update": self.update}

    def calibrate(self, obs: Tree) -> None:
        self.model.calibrate(obs)

    def schedule(self, remaining: float) -> dict[str, float]:
        return self.rates.set(remaining)

    def options_of(self, number: int) -> dict[str, Any]:
        return {}

    def learn(self, batches: Batches) -> Metrics:
        return batches.feed(self.update)


sac = Algorithm(SACSettings, SAC, ReplayLoop, SACLoss.ACTIONS)
