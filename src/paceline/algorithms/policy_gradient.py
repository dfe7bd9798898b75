"""What PPO, A2C and REINFORCE share: an actor beside a critic, and the advantages that the critic gives."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any, Literal, Self

import torch
from gymnasium import Space
from torch import Tensor, nn

from paceline import tree
from paceline.collect.columns import Rollout
from paceline.errors import UsageError
from paceline.nn import (
    MLP,
    Categorical,
    ObservationEncoder,
    RecurrentPolicy,
    RewardNormalizer,
    StochasticPolicy,
)
from paceline.nn.networks import widened
from paceline.nn.policy import obeying_mask
from paceline.returns import gae, vtrace
from paceline.settings.fields import setting
from paceline.training.agent import NetworkSettings
from paceline.training.loops.on_policy import OnPolicyAgent, minibatches, sequence_minibatches, valid_rows
from paceline.training.task import OnlineSettings

_LONGEST_AUTO_SEQUENCE = 16


@dataclasses.dataclass(frozen=True, kw_only=True)
class PolicyGradientSettings(NetworkSettings, OnlineSettings):
    anneal_lr: bool = True
    max_grad_norm: float | None = 0.5
    max_lag: int | None = setting(2, "rounds of updates by which async rollouts may lag", least=1)
    entropy_coef: float = setting(0.0, "the weight of the entropy bonus", least=0)
    value_coef: float = setting(0.5, "the weight of the value loss", least=0)
    log_std: float = setting(0.0, "continuous actions' initial log deviation; their bounds are -1 and 1")
    share: Literal["encoder", "all", "nothing"] = setting(
        "encoder", "what actor and critic share: the encoder, all but their last layers, or nothing"
    )

    @property
    def planned_updates(self) -> int:
        return math.ceil(self.steps / (self.num_envs * self.rollout_steps))


@dataclasses.dataclass(frozen=True, kw_only=True)
class AdvantageSettings(PolicyGradientSettings):
    lam: float = setting(0.95, "GAE's lambda", least=0, most=1)
    recurrent: Literal["gru", "lstm"] | None = setting(None, "give the policy a memory: gru or lstm")
    memory_size: int = setting(64, "that memory's units", least=1)
    sequence_length: int | None = setting(
        None, "steps that its gradient flows through; it divides rollout_steps, and auto is up to 16", least=1
    )

    def resolved(self, observation_space: Space) -> Self:
        length = self.sequence_length
        if self.recurrent and self.share == "nothing":
            raise UsageError(
                "Actor and critic read one memory, so with recurrent, share must be encoder or all."
            )
        if self.recurrent and length is None:
            length = max(n for n in range(1, _LONGEST_AUTO_SEQUENCE + 1) if self.rollout_steps % n == 0)
        if self.recurrent and length and self.rollout_steps % length:
            raise UsageError(f"sequence_length, {length}, must divide rollout_steps, {self.rollout_steps}.")
        return dataclasses.replace(super().resolved(observation_space), sequence_length=length)


class PolicyGradientLoss(nn.Module):
    """`policy_loss + value_coef mean((V - target)^2) - entropy_coef H`. A subclass gives the first term.

    A batch holds `obs`, `action` (or `raw_action`, which comes first) and `target`. If it has `valid`, other
    rows do not count. With a `memory`, it is `[T, B, ...]`, and has a rollout's `state` and `first` too.

    Args:
        actor: maps features to logits, or to a distribution whose `log_prob` and `entropy` give one number
            for each row.
        critic: maps features to values, of shape `[B]` or `[B, 1]`.
        trunk: maps observations to the features that both read. By default they read the observations.
        memory: comes after the trunk, and is called as a `paceline.nn.Recurrent` is.
    """

    def __init__(
        self,
        actor: nn.Module,
        critic: nn.Module | None,
        trunk: nn.Module | None = None,
        *,
        memory: nn.Module | None = None,
        value_coef: float = 0.5,
        entropy_coef: float = 0.0,
    ) -> None:
        super().__init__()
        self.actor, self.critic, self.trunk = actor, critic, nn.Identity() if trunk is None else trunk
        self.memory, self.value_coef, self.entropy_coef = memory, value_coef, entropy_coef

    def forward(self, batch: Mapping[str, Any]) -> tuple[Tensor, dict[str, Tensor]]:
        features, _ = self.features(batch)
        log_prob, distribution = self.log_prob(features, batch)
        shapes = {key: list(batch[key].shape) for key in ("log_prob", "advantage", "target") if key in batch}
        if any(shape != list(log_prob.shape) for shape in shapes.values()):
            raise UsageError(
                f"The actor's log_prob is {list(log_prob.shape)}, and {shapes}, but all need one shape."
            )
        value = None if self.critic is None else widened(self.critic(features)).view_as(log_prob)
        terms = self._policy_terms(log_prob, value, batch) | {"entropy": distribution.entropy()}
        if value is not None:
            terms["value_loss"] = (value - batch["target"]).square()
        metrics = {name: mean_of(term, batch) for name, term in terms.items()}

        loss = metrics["policy_loss"]
        if value is not None:
            loss = loss.add(metrics["value_loss"], alpha=self.value_coef)
        if self.entropy_coef:
            loss = loss.sub(metrics["entropy"], alpha=self.entropy_coef)
        return loss, metrics

    def _policy_terms(self, log_prob: Tensor, value: Any, batch: Mapping[str, Any]) -> dict[str, Tensor]:
        """For each row, `policy_loss` and whatever else is to be reported."""
        raise NotImplementedError

    def features(self, batch: Mapping[str, Any]) -> tuple[Any, Any]:
        """The features, and with a memory its state after each step."""
        features = self.trunk(batch["obs"])
        return (
            (features, None)
            if self.memory is None
            else self.memory(features, batch["state"][0], batch["first"])
        )

    def log_prob(self, features: Any, batch: Mapping[str, Any]) -> tuple[Tensor, Any]:
        output, action = self.actor(features), batch["raw_action" if "raw_action" in batch else "action"]
        if isinstance(output, Tensor) and action.is_floating_point():
            raise UsageError("For Box actions, the actor must return a distribution, such as nn.Gaussian.")
        distribution = obeying_mask(
            Categorical(widened(output)) if isinstance(output, Tensor) else output, batch["obs"]
        )
        return distribution.log_prob(action), distribution


def mean_of(values: Tensor, batch: Mapping[str, Any]) -> Tensor:
    if "valid" not in batch:
        return values.mean()
    return torch.where(batch["valid"], values, 0).sum() / batch["valid"].sum().clamp(min=1)


def standardized(values: Tensor, batch: Mapping[str, Any]) -> Tensor:
    if values.numel() < 2:
        return values
    centred = values - mean_of(values, batch)
    return centred / (
        (mean_of(centred.square(), batch) * (values.numel() / (values.numel() - 1))).sqrt() + 1e-8
    )


class PolicyGradientAgent(OnPolicyAgent):
    ACTIONS = ("Discrete", "MultiDiscrete", "bounded Box", "unbounded Box")

    def networks(self) -> dict[str, Any]:
        """Build the policy, and return the arguments that every `PolicyGradientLoss` takes."""
        settings, both_spaces = self.settings, (self.observation_space, self.action_space)
        options = settings.policy_options() | {"log_std": settings.log_std}
        if getattr(settings, "recurrent", None):
            self.policy = RecurrentPolicy(
                *both_spaces, cell=settings.recurrent, memory_size=settings.memory_size, **options
            )
        else:
            self.policy = StochasticPolicy(*both_spaces, **options)
        self.reward_normalizer = RewardNormalizer(settings.num_envs, settings.gamma)

        actor: nn.Module = self.policy.actor
        trunk: nn.Module | None = self.policy.encoder
        layers: list[Any] = list(self.policy.actor[0])
        if settings.share == "all":
            critic = nn.Sequential(*layers[:-1], *MLP(layers[-1].in_features, 1, ()))
        else:
            critic = MLP(layers[0].in_features, 1, settings.hidden, settings.activation)
        if settings.share == "nothing":
            own = ObservationEncoder(self.observation_space, False, options["encoder"])
            own.normalizer = self.policy.encoder.normalizer
            actor, critic, trunk = nn.Sequential(self.policy.encoder, actor), nn.Sequential(own, critic), None
        weights = {"value_coef": settings.value_coef, "entropy_coef": settings.entropy_coef}
        return {
            "actor": actor,
            "critic": critic,
            "trunk": trunk,
            "memory": getattr(self.policy, "recurrent", None),
            **weights,
        }

    def rewards(self, rollout: Rollout) -> Tensor:
        if not self.settings.normalize_reward:
            return rollout["reward"]
        self.reward_normalizer.update(rollout)
        return self.reward_normalizer(rollout["reward"])

    @torch.no_grad()
    def advantages(self, rollout: Rollout) -> dict[str, Any]:
        """What the loss needs of each row."""
        settings, loss = self.settings, self.loss
        values = None
        if loss.memory is None and not settings.lags:
            # Natively, valuing every successor takes less time than picking out those that matter.
            values = self.update.infer_natively(
                self._values, {key: rollout[key] for key in ("obs", "next_obs")}
            )
        if values is None:
            features, states = loss.features(rollout)
            values = self._values_from(features, states, rollout)
        value, next_value = values

        data = {key: rollout[key] for key in ("obs", "raw_action", "log_prob")}
        arguments = (self.rewards(rollout), value, next_value, rollout["terminated"], rollout["truncated"])
        if settings.lags:
            # Older weights acted. V-trace corrects for that, and steps are measured from the present ones.
            data["log_prob"] = loss.log_prob(features, rollout)[0]
            _, target = vtrace(
                *arguments, data["log_prob"] - rollout["log_prob"], settings.gamma, settings.lam
            )
            advantage = (
                target - value
            )  # GAE's sum, each term weighted by the truncated ratios that lead to it
        else:
            advantage, target = gae(*arguments, settings.gamma, settings.lam)
        data |= {key: rollout[key] for key in ("state", "first", "valid") if loss.memory is not None}
        return data | {"advantage": advantage, "target": target}

    def _values(self, observations: Mapping[str, Any]) -> list[Tensor]:
        return [self.loss.critic(self.loss.trunk(obs))[..., 0] for obs in observations.values()]

    def _values_from(self, features: Any, states: Any, rollout: Rollout) -> list[Tensor]:
        """Of each row, and of its successor."""
        loss = self.loss
        value = loss.critic(features)[..., 0]
        # Elsewhere, the successor is the next row or is not bootstrapped from.
        cut = rollout["truncated"].clone()
        cut[-1] = True
        successors = loss.trunk(tree.map_leaves(lambda leaf: leaf[cut], rollout["next_obs"]))
        if states is not None:
            successors = loss.memory(successors, states[cut])[0]
        next_value = value.roll(-1, 0)
        next_value[cut] = loss.critic(successors)[:, 0]
        return [value, next_value]

    def shuffled(self, rollout: Rollout, size: int | None, epochs: int) -> Iterator[Mapping[str, Any]]:
        """Batches of `size` rows, by default all, with their advantages."""
        data, total = self.advantages(rollout), rollout["valid"].numel()
        if "state" in data:
            return sequence_minibatches(
                data, self.settings.sequence_length, min(size or total, total), epochs
            )
        return minibatches(data, valid_rows(rollout), min(size or total, total), epochs)
