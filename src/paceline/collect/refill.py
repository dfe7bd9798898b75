"""Collects short rollouts into the same columns again, once a buffer has copied them.

For a few steps, allocating and checking columns takes several times as long as the steps do.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

from paceline.collect.actors.protocol import Actor, RefillingActor
from paceline.collect.columns import Copies, Rollout
from paceline.collect.stepping import StepLoop
from paceline.envs import BatchedEnv
from paceline.jit.calls import Call, CallList, Check
from paceline.replay.protocols import RolloutSink


@dataclasses.dataclass
class Refill:
    """Holds the columns, the copies that fill them, and the function that writes them to `buffer`."""

    actor: RefillingActor
    columns: Rollout
    copies: Copies
    buffer: RolloutSink
    write: Callable[[], object]
    _loop: StepLoop | None = None

    def fits(self, actor: Actor, steps: int, buffer: RolloutSink) -> bool:
        """Returns whether the actor still has these columns, and the length and the buffer are the same."""
        has_columns = actor is self.actor and actor.columns["action"] is self.columns["action"]
        return has_columns and buffer is self.buffer and steps == len(self.columns["reward"])

    def loop(self, env: BatchedEnv) -> StepLoop | None:
        """Returns a loop that stays pointed at these columns, if the actor can be bound."""
        if not (self._loop and self._loop.is_current()):
            self._loop = StepLoop.bind(env, self.actor, None, self.copies)
        if self._loop:
            self._loop.point_at(len(self.columns["reward"]), self.copies)
        return self._loop


class BoundRollout(NamedTuple):
    """Repeats a `Collector`'s `collect_into`, for the rest of the stretch."""

    calls: list[Call]
    is_whole: Check
    """Passes if no row of the rollout was padding."""
    is_current: Callable[[], bool]
    """Must be asked before each rollout. Once it is false, the calls are of no more use."""
    play: Callable[[CallList], int]
    """Plays a list that starts with the `calls`, and returns the rollout's number of steps."""
