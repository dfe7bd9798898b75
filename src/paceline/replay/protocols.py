"""Declares what collectors, loops and checkpoints need of a `ReplayBuffer` or a `DeviceReplay`."""

from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from torch import Tensor

from paceline.specs.tree import Tree

Batch = dict[str, Tree]


class RolloutSink(Protocol):
    """Takes the rollouts of a collector's `collect_into`."""

    def add_rollout(self, rollout: Batch) -> None:
        """Adds the valid steps of a `[T, N, ...]` rollout."""

    def bind_writer(self, rollout: Batch) -> Callable[[], object] | None:
        """Returns a function that adds what these tensors hold when it is called, or None if unsupported."""


class Replay(RolloutSink, Protocol):
    """Stores transitions, on the host or on a device, and samples batches of them."""

    def __len__(self) -> int:
        """Returns the number of stored transitions."""

    @property
    def can_be_sampled(self) -> bool:
        """Is true once there is enough data to sample from."""

    @property
    def is_prioritized(self) -> bool:
        """Is true if rows are sampled by priority."""

    def sample(self, batch_size: int | None = None) -> Batch:
        """Returns a batch of new tensors."""

    def sample_reusing_tensors(self, size: int, extra_keys: tuple[str, ...]) -> Batch:
        """Returns a batch that may reuse an earlier batch's tensors.

        It has at least `obs`, `next_obs`, `reward`, `discount` and those `extra_keys` that are stored.
        """

    def update_priority(self, index: Tensor, priority: Tensor) -> None:
        """Sets the priorities of sampled rows. Raises unless `is_prioritized` is true."""


class ReplayCheckpointer(Protocol):
    """Saves a run's replay into a checkpoint's folder, and loads it from there."""

    def save(self, folder: Path, previous: Path | None) -> None:
        """Creates `folder`. It may share files with `previous`, the folder that was last saved or loaded."""

    def load(self, folder: Path) -> None:
        """Replaces the replay's contents with the saved ones."""
