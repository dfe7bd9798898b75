"""Deep Q-learning (Mnih et al. 2015), with double (van Hasselt 2016) and dueling (Wang 2016) forms."""

import dataclasses
from typing import Any, ClassVar

import torch
from gymnasium import Space
from torch import Tensor, nn

from paceline.algorithms.q_learning import Batch, QLoss, chosen
from paceline.nn import MLP, Categorical, StochasticPolicy
from paceline.nn.policy import obeying_mask
from paceline.settings.fields import setting
from paceline.training.transitions import OffPolicyAgent, OffPolicySettings
from paceline.update.optimizers import Adam


@dataclasses.dataclass(frozen=True, kw_only=True)
class DQNSettings(OffPolicySettings):
    PRESETS: ClassVar = {
        "atari": {
            "steps": 10_000_000,
            "hidden": (),
            "batch_size": 32,
            "lr": 1e-4,
            "anneal_lr": False,
            "warmup_steps": 20_000,
            "updates_per_step": 0.25,
            "target_every": 250,
            "huber": True,
            "n_step": 3,
            "warmup_hold": 1,
            "epsilon": 0.01,
            "exploration": 0.1,
            "normalize_reward": False,
        },
    }

    steps: int = 100_000
    anneal_lr: bool = True
    max_grad_norm: float | None = 10.0
    hidden: tuple[int, ...] = (64, 64)
    rollout_steps: int = 32
    warmup_steps: int = setting(10_000, "random steps before learning starts: a tenth of the run", least=0)
    # Actions that change at every step cancel out, and may never find a sparse reward.
    warmup_hold: int = 5
    n_step: int = 5
    updates_per_step: float = 0.25
    double: bool = setting(True, "let the online network choose the next action, and the target value it")
    dueling: bool = setting(True, "learn a state's value and its actions' advantages in separate streams")
    huber: bool = setting(False, "count errors above 1 linearly, not squared")
    target_every: int = setting(100, "updates between copies to the target network", least=1)
    epsilon: float = setting(0.05, "the final probability of a random action", least=0, most=1)
    exploration: float = setting(0.2, "the part of the run over which it falls from 1", least=0, most=1)

    @classmethod
    def defaults(cls, given: dict[str, Any], env: Any, device: str) -> dict[str, Any]:
        """Unless a preset says otherwise, the warm-up is a tenth of the run, up to 20,000 steps."""
        defaults = super().defaults(given, env, device)
        return {"warmup_steps": min(cls.read(defaults | given).steps // 10, 20_000)} | defaults


class DQNLoss(QLoss):
    """The Huber loss, or without `huber` the square, of
    `Q(s, a) - reward - discount Q_target(s', a')`, where `a'` is the best legal action.

    Args:
        network: maps features to a value for every action.
        value: a dueling stream, from features to one number. `network` then gives the advantages.
        double: `a'` is the best by `Q`, not by `Q_target`.

    For the batch and `trunk`, see `DDPGLoss`.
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

    def forward(self, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        with torch.no_grad():
            if self.is_double:
                features, target_features = self._next_features(batch)
                ranking = self._values(self.critics, features, None)
                next_values = self._values(self.target_critics, target_features, None)
            else:
                ranking = next_values = self._values(
                    self.target_critics, self._target_features(batch["next_obs"]), None
                )
            best = obeying_mask(Categorical(ranking[0]), batch["next_obs"]).mode
        values = self._values(self.critics, self.trunk(batch["obs"]), self.actions.to_raw(batch["action"]))
        metrics = self._regress(values, chosen(next_values, best)[0], batch, self.huber)
        return metrics["critic_loss"], metrics


class _Dueling(nn.Module):
    def __init__(self, advantage: nn.Module, value: nn.Module) -> None:
        super().__init__()
        self.advantage, self.value = advantage, value

    def forward(self, features: Any) -> Tensor:
        advantage = self.advantage(features)
        return advantage + (
            self.value(features).view(*advantage.shape[:-1], 1) - advantage.mean(-1, keepdim=True)
        )


class DQN(OffPolicyAgent):
    Settings = DQNSettings
    ACTIONS = DQNLoss.ACTIONS

    def __init__(self, observation_space: Space, action_space: Space, settings: DQNSettings) -> None:
        super().__init__(observation_space, action_space, settings)
        # Acting needs only the advantages, so the dueling stream is not part of the policy.
        self.policy = StochasticPolicy(
            observation_space, action_space, head="epsilon_greedy", **settings.policy_options()
        )
        encoder = self.policy.encoder
        value = MLP(encoder.size, 1, settings.hidden, settings.activation, 0.01) if settings.dueling else None
        loss = DQNLoss(
            self.policy.actor[0],
            action_space,
            encoder,
            value=value,
            double=settings.double,
            huber=settings.huber,
        )
        self.learn_with(loss, Adam(([loss.critics, encoder], settings.lr)), loss.targets)

    def schedule(self, remaining: float) -> dict[str, float]:
        settings = self.settings
        fallen = min((1 - remaining) / settings.exploration, 1) if settings.exploration else 1
        self.policy.head.epsilon.fill_(epsilon := 1 + fallen * (settings.epsilon - 1))
        return super().schedule(remaining) | {"epsilon": epsilon}

    def most_together(self, update: int) -> int:
        return min(super().most_together(update), 1 + -update % self.settings.target_every)

    def learn(self, batches: dict[str, Any], updates: range) -> dict[str, Any]:
        metrics = super().learn(batches, updates)
        if updates[-1] % self.settings.target_every == 0:
            self.update.move_targets()
        return metrics
