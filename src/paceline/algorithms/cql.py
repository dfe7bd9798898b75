"""Conservative Q-learning (Kumar et al. 2020): SAC on a dataset, with values outside it pushed down."""

import dataclasses
import math
from typing import Any, ClassVar

import torch
from gymnasium import Space
from torch import Tensor, nn

from paceline import tree
from paceline.algorithms.q_learning import MUJOCO, AnyCritics, Batch, chosen
from paceline.algorithms.sac import SACLoss, SoftAgent, SoftSettings
from paceline.nn import Categorical
from paceline.nn.policy import obeying_mask
from paceline.settings.fields import setting
from paceline.training.transitions import OfflineAgent, OfflineSettings


@dataclasses.dataclass(frozen=True, kw_only=True)
class CQLSettings(SoftSettings, OfflineSettings):
    PRESETS: ClassVar = {
        "mujoco": MUJOCO
        | {"hidden": (256, 256, 256), "actor_lr": 1e-4, "alpha": 1.0, "penalty": 5.0, "samples": 10},
        "atari": {
            "steps": 1_000_000,
            "hidden": (),
            "batch_size": 32,
            "lr": 1e-4,
            "penalty": 1.0,
            "normalize_reward": False,
        },
    }

    steps: int = 20_000
    hidden: tuple[int, ...] = (64, 64)
    penalty: float = setting(0.5, "the weight of the conservative term", least=0)
    samples: int = setting(4, "continuous actions drawn for it from each of its three sources", least=1)


class CQLLoss(SACLoss):
    """`SACLoss`, with no entropy in the target, whose critics' term is for each critic

        mean((Q(s, a) - target)^2) + penalty mean(logsumexp_j(Q(s, a_j) - log q(a_j)) - Q(s, a))

    The `a_j` are `samples` actions each from the uniform distribution and from the policy at `s` and at `s'`,
    and `q` is the density that drew them. For Discrete actions, they are all the legal ones.
    """

    def __init__(
        self,
        actor: nn.Module,
        critics: AnyCritics,
        action_space: Space,
        trunk: nn.Module | None = None,
        *,
        penalty: float = 5.0,
        samples: int = 10,
        alpha: float = 1.0,
        target_entropy: float | None = None,
    ) -> None:
        super().__init__(actor, critics, action_space, trunk, alpha=alpha, target_entropy=target_entropy)
        self.penalty, self.samples = penalty, samples

    def _critic_term(self, batch: Batch, features: Any, alpha: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        raw = self.actions.to_raw(batch["action"])
        with torch.no_grad():
            successors, target_successors = self._next_features(batch)
            next_policy = self._policy(successors, batch["next_obs"])
            next_value, _ = self._expected(
                next_policy, lambda raw: self._target_value(target_successors, raw)
            )
        if self.discrete:
            every = self._values(self.critics, features, None)
            values = chosen(every, raw)
            soft_maximum = torch.stack(
                [obeying_mask(Categorical(x), batch["obs"]).logits for x in every]
            ).logsumexp(-1)
        else:
            with torch.no_grad():
                proposals, log_density = self._proposals(
                    self._policy(features, batch["obs"]), next_policy, raw
                )
            actions = torch.cat([raw[None], proposals])
            repeated = tree.map_leaves(lambda x: x.expand(len(actions), *x.shape).flatten(0, 1), features)
            every = self._values(self.critics, repeated, actions.flatten(0, 1)).unflatten(
                1, actions.shape[:2]
            )
            values, soft_maximum = every[:, 0], (every[:, 1:] - log_density).logsumexp(1)
        metrics = self._regress(values, next_value, batch)
        gap = (soft_maximum - values).mean(1).sum()
        return metrics["critic_loss"] + self.penalty * gap, metrics | {"gap": gap}

    def _proposals(self, policy: Any, next_policy: Any, raw: Tensor) -> tuple[Tensor, Tensor]:
        """`[3 samples, B, size]` actions, and their log densities."""
        uniform = 2 * torch.rand(self.samples, *raw.shape, device=raw.device) - 1
        drawn = [(uniform, torch.full_like(uniform[..., 0], raw.shape[-1] * math.log(0.5)))]
        drawn += [one.repeated(self.samples).rsample_with_log_prob() for one in (policy, next_policy)]
        return torch.cat([actions for actions, _ in drawn]), torch.cat([density for _, density in drawn])


class CQL(SoftAgent, OfflineAgent):
    Settings = CQLSettings

    def __init__(self, observation_space: Space, action_space: Space, settings: CQLSettings) -> None:
        super().__init__(observation_space, action_space, settings)
        self.assemble(CQLLoss, critics=2, penalty=settings.penalty, samples=settings.samples)
