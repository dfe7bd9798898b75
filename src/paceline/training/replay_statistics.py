"""The scales of observations and rewards, for an agent that learns from replay."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from paceline.nn import Normalizer

_CALIBRATION_BATCHES = 16
_UPDATES_BETWEEN = 50


class ReplayStatistics(nn.Module):
    """They come from sampled batches, since with background collection the learner sees nothing else."""

    def __init__(self, update_observations: Callable[[Any], None], scale_rewards: bool) -> None:
        super().__init__()
        self._update_observations, self._scale_rewards = update_observations, scale_rewards
        self.rewards = Normalizer(1)
        self._paid, self._factor = False, 1.0

    def calibrate(self, sample: Callable[[], dict[str, Any]]) -> None:
        for _ in range(_CALIBRATION_BATCHES):
            self._count(sample())

    def scaled_reward(self, batch: dict[str, Any], update: int) -> Tensor:
        """The rewards over their root mean square. Now and then, this also counts the batch."""
        if update % _UPDATES_BETWEEN == 0 or (
            self._scale_rewards and not self._paid and batch["reward"].any()
        ):
            self._count(batch)
        return batch["reward"] * self._factor if self._scale_rewards else batch["reward"]

    def get_extra_state(self) -> tuple[bool, float]:
        return self._paid, self._factor

    def set_extra_state(self, state: tuple[bool, float]) -> None:
        self._paid, self._factor = state

    def _count(self, batch: dict[str, Any]) -> None:
        self._update_observations(batch["obs"])
        self.rewards.update(batch["reward"][batch["reward"] != 0])  # or a sparse reward would be blown up
        self._paid = bool(self.rewards.count)
        self._factor = max(float(self.rewards.var + self.rewards.mean.square()), 1e-30) ** -0.5
