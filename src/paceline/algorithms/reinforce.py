"""REINFORCE (Williams 1992): the policy gradient from whole returns, less a learned baseline if wanted."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import torch
from gymnasium import Space
from torch import Tensor, nn

from paceline import tree
from paceline.algorithms.policy_gradient import (
    PolicyGradientAgent,
    PolicyGradientLoss,
    PolicyGradientSettings,
)
from paceline.collect.columns import Rollout
from paceline.returns import td1
from paceline.settings.fields import setting
from paceline.update.optimizers import Adam

_NEGLIGIBLE_DISCOUNT = 0.01


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReinforceSettings(PolicyGradientSettings):
    PRESETS: ClassVar = {
        "mujoco": {"steps": 1_000_000, "log_std": -0.7},
        "atari": {
            "steps": 10_000_000,
            "lr": 2.5e-4,
            "entropy_coef": 0.01,
            "hidden": (),
            "normalize_reward": False,
        },
    }

    steps: int = 300_000
    rollout_steps: int = 64
    lr: float = 1.5e-3
    baseline: bool = setting(True, "subtract a learned value from each return")


class ReinforceLoss(PolicyGradientLoss):
    """With `G` the batch's `target`, the discounted return, and `V` the critic's value, or 0 without one:

        -mean(w (G - V) log pi(a)) + value_coef mean((V - G)^2) - entropy_coef H

    `w` is 1, or if the batch has the `log_prob` that an action was taken with, its probability ratio up to 1.
    For the rest, see `A2CLoss`.
    """

    def __init__(
        self,
        actor: nn.Module,
        critic: nn.Module | None = None,
        trunk: nn.Module | None = None,
        *,
        value_coef: float = 0.5,
        entropy_coef: float = 0.0,
    ) -> None:
        super().__init__(actor, critic, trunk, value_coef=value_coef, entropy_coef=entropy_coef)

    def _policy_terms(self, log_prob: Tensor, value: Any, batch: Mapping[str, Any]) -> dict[str, Tensor]:
        with torch.no_grad():
            weight = batch["target"] if value is None else batch["target"] - value
            if "log_prob" in batch:
                weight = weight * (log_prob - batch["log_prob"]).clamp(max=0).exp()
        return {"policy_loss": -weight * log_prob}


class Reinforce(PolicyGradientAgent):
    """A step waits until its episode has ended, or until the rest would be discounted to nearly nothing."""

    Settings = ReinforceSettings
    KEPT = ("waiting",)

    def __init__(self, observation_space: Space, action_space: Space, settings: ReinforceSettings) -> None:
        super().__init__(observation_space, action_space, settings)
        networks: dict[str, Any] = self.networks() | ({} if settings.baseline else {"critic": None})
        del networks["memory"]
        loss = ReinforceLoss(**networks)
        self.learn_with(loss, Adam(([loss], settings.lr), eps=1e-5))
        self.waiting: dict[str, Any] = {}
        gamma = max(settings.gamma, 1e-9)
        self._horizon = math.log(_NEGLIGIBLE_DISCOUNT, gamma) if gamma < 1 else math.inf

    def batches(self, rollout: Rollout) -> Iterator[dict[str, Any]]:
        rows = self._in_order(rollout | {"reward": self.rewards(rollout)})
        ended, count = rows["terminated"] | rows["truncated"], len(rows["reward"])
        last_of_env = rows["env_id"] != rows["env_id"].roll(-1)
        last_of_env[-1] = True
        stops = ended | last_of_env | rows["first"].roll(-1)  # the last, where a worker was replaced

        next_value = torch.zeros_like(rows["reward"])
        if self.loss.critic is not None:
            with torch.no_grad():
                successors = tree.map_leaves(lambda leaf: leaf[stops], rows["next_obs"])
                next_value[stops] = self.loss.critic(self.loss.trunk(successors))[:, 0]
        target = td1(rows["reward"], next_value, rows["terminated"], stops, self.settings.gamma)

        stop = stops.nonzero()[:, 0][stops.cumsum(0) - stops.long()]  # for each row, where its return stops
        waits = (last_of_env & ~ended)[stop] & (
            stop - torch.arange(count, device=stop.device) < self._horizon
        )
        self.waiting = tree.map_leaves(lambda leaf: leaf[waits], rows)
        if len(ready := (~waits).nonzero()[:, 0]):
            # Padded to a power of two, so that a few graphs serve.
            places = torch.arange(2 ** math.ceil(math.log2(len(ready))), device=ready.device)
            chosen = ready[places % len(ready)]
            data = {key: rows[key] for key in ("obs", "raw_action", "log_prob")} | {"target": target}
            yield tree.map_leaves(lambda leaf: leaf[chosen], data) | {"valid": places < len(ready)}

    def _in_order(self, rollout: Rollout) -> dict[str, Any]:
        """The rows that were waiting and the new ones: by env, and then by time."""
        keys = (
            "obs",
            "next_obs",
            "raw_action",
            "log_prob",
            "reward",
            "terminated",
            "truncated",
            "first",
            "env_id",
        )
        valid = rollout["valid"].T
        rows = tree.map_leaves(lambda leaf: leaf.transpose(0, 1)[valid], {key: rollout[key] for key in keys})
        if self.waiting:
            rows = tree.map_leaves(lambda *parts: torch.cat(parts), self.waiting, rows)
        order = rows["env_id"].argsort(stable=True)
        return tree.map_leaves(lambda leaf: leaf[order], rows)
