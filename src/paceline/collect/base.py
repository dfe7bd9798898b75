"""What all collectors share: a budget of steps, iteration, and reaching the envs."""

import math
from collections.abc import Callable, Iterator
from typing import Any, Self

from paceline.collect.columns import Rollout
from paceline.distributed import ALONE
from paceline.envs.base import Result
from paceline.errors import UsageError, require_count
from paceline.replay import ReplayBuffer

WARM_UP_VERSION = -1


class BaseCollector:
    lag = 0
    """The versions by which the latest rollout's weights were behind the newest, when it arrived."""
    traced = False
    ranks = ALONE  # among several learners, the counts and the budget are of all their envs together

    def __init__(self, steps: int, warmup_steps: int, total_steps: int | None) -> None:
        self.steps = require_count("steps", steps)
        self.warmup_steps = require_count("warmup_steps", warmup_steps, 0)
        self.total_steps = None if total_steps is None else require_count("total_steps", total_steps)
        self.steps_collected = 0
        """Over all envs. Padding rows are not counted."""

    @property
    def finished(self) -> bool:
        """Whether `total_steps` have been collected."""
        return self.total_steps is not None and self.steps_collected >= self.total_steps

    @property
    def restarts(self) -> int:
        """How many workers have been replaced."""
        return 0

    def collect(self) -> Rollout:
        raise NotImplementedError

    def collect_into(self, buffer: ReplayBuffer) -> int:
        """Add the next rollout to `buffer`, and return its number of steps."""
        before = self.steps_collected
        buffer.add_rollout(self.collect())
        return self.steps_collected - before

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method of every env, and return the results."""
        return self._reach("call", name, *args, **kwargs)

    def get_attr(self, name: str) -> list[Any]:
        """Read an attribute of every env."""
        return self._reach("get_attr", name)

    def set_attr(self, name: str, value: Any) -> None:
        """Set an attribute in every env, for the rollouts that start from now on."""
        self._reach("set_attr", name, value)

    def in_each_process(self, function: Callable[..., Result], *args: object) -> list[Result]:
        # Returns `function(env, *args)` for the batch of envs in each process that has one.
        return self._reach("in_each_process", function, *args)

    def close(self) -> None:
        """Stop any workers, and close the envs that it built. Leaving a `with` block does this."""
        raise NotImplementedError

    def __iter__(self) -> Iterator[Rollout]:
        """Rollouts, until `total_steps`."""
        while not self.finished:
            yield self.collect()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _reach(self, method: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        raise NotImplementedError

    def _length(self, steps: int, num_envs: int, promised: int = 0) -> int:
        """`steps`, or as few as use up the budget, of which `promised` steps are on their way already."""
        if self.total_steps is None:
            return steps
        left = self.total_steps - self.steps_collected - promised
        return max(0, min(steps, math.ceil(left / (num_envs * self.ranks.count))))

    def _require_budget(self) -> None:
        if self.finished:
            raise UsageError(f"The collector has taken its total_steps, {self.total_steps:,}.")
