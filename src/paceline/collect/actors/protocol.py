"""Defines what a collector asks of an actor."""

from collections.abc import Callable
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from paceline.collect.columns import Rollout
from paceline.envs import BatchedEnv
from paceline.jit.calls import Call
from paceline.specs.tree import Tree

STEPS_TO_REPAY_TRACING = 500
"""Tracing a small policy takes about as long as a tape saves over this many steps."""


class Actor(Protocol):
    """Runs one policy on the observations in one env's `out.obs`, and records what the policy returns."""

    columns: Rollout
    """Holds the rollout's `"action"` and the policy's other outputs, as `[steps, num_envs, ...]` arrays."""

    def is_current(self) -> bool:
        """Returns False once the policy has changed in a way that needs a new actor."""

    def begin(self, steps: int) -> None:
        """Starts a rollout, with new `columns`."""

    def act(self, t: int) -> Tree:
        """Fills row `t` of `columns`, and returns the actions. A recurrent actor also sets `next_state`."""


@runtime_checkable
class RefillingActor(Actor, Protocol):
    """Can fill the same columns again, so that `collect_into` allocates nothing."""

    def begin_again(self) -> bool:
        """Starts a rollout in the last one's `columns`, or returns False if it needs `begin` instead."""


class BoundActor(NamedTuple):
    """Does an actor's `act` within a `CallList`."""

    calls: list[Call]
    action: Tree
    """Holds the arrays in which the calls leave a step's actions."""
    begin: Callable[[], None]
    """Has the calls fill the actor's present `columns`."""
    is_current: Callable[[], bool] = lambda: True
    states: tuple[Tree, Tree] = ((), ())
    """Holds the tensors from which the calls read a recurrent state, and those that get the next."""
    after_python: Call | None = None
    """Must be called whenever the env has run Python code, which may have changed the policy."""


@runtime_checkable
class BindingActor(Actor, Protocol):
    """Can act without Python."""

    def bind(self, t: np.ndarray, env: BatchedEnv) -> BoundActor | None:
        """Returns calls that do `act(t[0])`, or None if it cannot in the rollout that it has begun."""


class WarmUpActor(Actor, Protocol):
    """Acts at random, and may keep each action for several steps."""

    held: Tree
    """Holds the actions that carry over into the next rollout."""
