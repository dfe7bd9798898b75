"""The scales of observations and rewards, for a learner that learns from replay."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from paceline import tree
from paceline.nn import Normalizer

_CALIBRATION_BATCHES = 16
_UPDATES_BETWEEN = 50


class ReplayStatistics(nn.Module):
    """They come from sampled batches, since with background collection the learner sees nothing else."""

    def __init__(self, update_observations: Callable[[Any], None], scale_rewards: bool) -> None:
        super().__init__()
        self._update_observations, self._scale_rewards = update_observations, scale_rewards
        self.rewards = Normalizer(1)
        self._paid, self.factor = False, 1.0

    def calibrate(self, sample: Callable[[], dict[str, Any]]) -> None:
        for _ in range(_CALIBRATION_BATCHES):
            self._count(sample())

    def updates_at_one_scale(self, update: int) -> int:
        """From this one on."""
        return 1 if self._awaits_reward else _UPDATES_BETWEEN - update % _UPDATES_BETWEEN

    def scaled_reward(self, batches: dict[str, Any], update: int, count: int = 1) -> Tensor:
        """The rewards over their root mean square, in `count` batches for the updates from `update` on.

        Now and then, this also counts the first batch.
        """
        if update % _UPDATES_BETWEEN == 0 or (self._awaits_reward and batches["reward"].any()):
            counted = {key: batches[key] for key in ("obs", "reward")}
            self._count(counted if count == 1 else tree.map_leaves(lambda x: x[: len(x) // count], counted))
        return batches["reward"] * self.factor if self._scale_rewards else batches["reward"]

    @property
    def _awaits_reward(self) -> bool:
        return self._scale_rewards and not self._paid

    def get_extra_state(self) -> tuple[bool, float]:
        return self._paid, self.factor

    def set_extra_state(self, state: tuple[bool, float]) -> None:
        self._paid, self.factor = state

    def _count(self, batch: dict[str, Any]) -> None:
        self._update_observations(batch["obs"])
        self.rewards.update(batch["reward"][batch["reward"] != 0])  # or a sparse reward would be blown up
        self._paid = bool(self.rewards.count)
        self.factor = max(float(self.rewards.var + self.rewards.mean.square()), 1e-30) ** -0.5
