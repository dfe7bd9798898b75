"""Hindsight experience replay (Andrychowicz et al. 2017): a later outcome stands in for the goal."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from paceline.envs.goals import ACHIEVED, DESIRED, Goals
from paceline.replay import ring as rings
from paceline.replay import walks
from paceline.replay.contents import Contents
from paceline.replay.futures import Futures
from paceline.replay.gather import Gather

log = logging.getLogger("paceline")

Array = np.ndarray

_ACHIEVED, _DESIRED = ("obs", ACHIEVED), ("obs", DESIRED)
_DRAWS_BETWEEN_CHECKS = 500
_ROUNDED_ACROSS_A_THRESHOLD = 0.01  # of the rewards, at most


class Hindsight:
    """Gives a `share` of a batch's transitions new goals, and the rewards and discounts that go with them."""

    def __init__(self, goals: Goals, capacity: int, share: float, n_step: int, gamma: float) -> None:
        self._goals, self._share, self._n_step, self._gamma = goals, share, n_step, gamma
        self._futures = Futures(capacity)
        self._gather: Gather | None = None
        # Whether a step that reached its goal has been seen to terminate, and to go on.
        self._ended_at_goal = self._went_on_at_goal = False
        self._has_warned = False

    def __call__(self, contents: Contents, batch: dict[str, Any]) -> None:
        """In place, on arrays or on tensors of the host, while the buffer is locked."""
        uniform = torch.rand(2, len(batch["index"]), dtype=torch.float64).numpy()
        rows = (uniform[0] < self._share).nonzero()[0]
        if not len(rows):
            return
        serials = np.asarray(batch["index"])[rows]
        later = self._futures.draw(contents.ring, serials, uniform[1, rows])
        steps, successors, factors = self._windows(contents.ring, serials)
        goal, achieved, old_goals, old_rewards, terminated = self._read(contents, later, steps, successors)

        if not self._has_warned and contents.ring.counters[rings.DRAWS] % _DRAWS_BETWEEN_CHECKS == 1:
            self._check_rewards(achieved, old_goals, old_rewards)
        goals = np.concatenate([goal] * self._n_step)
        rewards = self._goals.reward(achieved, goals).reshape(steps.shape)
        ends = self._terminations(achieved, goals, rewards.ravel(), old_goals, old_rewards, terminated)
        goes_on = np.cumprod(~ends.reshape(steps.shape), 0, np.float32)
        factors[1:] *= goes_on

        np.asarray(batch["reward"])[rows] = (factors[:-1] * rewards).sum(0)
        np.asarray(batch["discount"])[rows] = factors[-1]
        for key in ("obs", "next_obs"):
            np.asarray(batch[key][DESIRED])[rows] = goal

    def state_dict(self) -> dict[str, bool]:
        return {"ended_at_goal": self._ended_at_goal, "went_on_at_goal": self._went_on_at_goal}

    def load_state_dict(self, state: Mapping[str, bool]) -> None:
        self._ended_at_goal, self._went_on_at_goal = state["ended_at_goal"], state["went_on_at_goal"]

    def _windows(self, ring: rings.Ring, serials: Array) -> tuple[Array, Array, Array]:
        """The slots of `[n_step, rows]` steps and of their successors, and `look_ahead`'s factors."""
        shape = (self._n_step + 1, len(serials))
        window, factors = np.empty(shape, np.int64), np.empty(shape, np.float32)
        walks.look_ahead(ring, serials, self._gamma, window, factors, np.empty_like(serials))
        steps = window[:-1]
        return steps, np.where(window[1:] == steps, window[-1], window[1:]), factors

    def _read(self, contents: Contents, later: Array, steps: Array, successors: Array) -> list[Array]:
        """The new goals; and flat, each step's achieved goal, old goal, reward and termination."""
        assert contents.table
        if self._gather is None:
            wanted: list[Any] = [(_ACHIEVED, 0), (_DESIRED, 1), (("reward",), 1), (("terminated",), 1)]
            self._gather = Gather(contents.table, wanted)
        goal = contents.table.take(_ACHIEVED, later).astype(contents.table.dtypes[_DESIRED], copy=False)
        return [goal, *self._gather(np.stack([successors.ravel(), steps.ravel()]))]

    def _terminations(
        self,
        achieved: Array,
        goals: Array,
        rewards: Array,
        old_goals: Array,
        old_rewards: Array,
        terminated: Array,
    ) -> Array:
        """A step ends if the new goal ends it, or if it ended for another cause than the old goal."""
        if judge := self._goals.terminated:
            ends = judge(achieved, goals) != 0
            if len(ended := terminated.nonzero()[0]):
                ends[ended] |= judge(achieved[ended], old_goals[ended]) == 0
            return ends

        # The env does not say, so go by what it has done. A goal is reached if being on it pays no more.
        reached_old = old_rewards >= self._goals.reward(old_goals, old_goals)
        self._ended_at_goal |= bool((reached_old & terminated).any())
        self._went_on_at_goal |= bool((reached_old & ~terminated).any())
        if self._went_on_at_goal or not self._ended_at_goal:
            return terminated
        return (rewards >= self._goals.reward(goals, goals)) | (terminated & ~reached_old)

    def _check_rewards(self, achieved: Array, goals: Array, paid: Array) -> None:
        computed = self._goals.reward(achieved, goals)
        differs = ~np.isclose(computed, paid, rtol=1e-3, atol=1e-5)
        if differs.mean() > _ROUNDED_ACROSS_A_THRESHOLD:
            self._has_warned = True
            log.warning(
                "A step paid %.4g, but compute_reward gives %.4g for its goals, so relabelled steps are paid "
                "by another rule than real ones. Does a wrapper or a transform change rewards or goals?",
                paid[differs][0],
                computed[differs][0],
            )
