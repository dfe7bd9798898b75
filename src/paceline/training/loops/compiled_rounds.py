"""Takes an off-policy round in one compiled call.

The collector, the buffer and the update each list the calls that their part of a round consists of. Those are
the ordinary path's kernels, on the same arrays and RNGs, so a run may switch between the two at any round.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

from paceline.collect.collector import Collector
from paceline.collect.refill import BoundRollout
from paceline.jit.calls import Call, CallList
from paceline.replay import ReplayBuffer
from paceline.training.protocols import Round
from paceline.training.reporting.profiling import Phases
from paceline.update.step import Metrics

Options = dict[str, Any] | None

_MAX_KINDS = 16
_ORDINARY_ROUNDS = "ordinary rounds"
_ROUNDS_BEFORE_BINDING = 8  # A shorter stretch would not repay it.


@dataclasses.dataclass
class BoundUpdates:
    """Holds the calls that sample and make some updates, and the metrics that those overwrite."""

    calls: list[Call] = dataclasses.field(default_factory=list)
    updates: int = 0
    samples: int = 0
    metrics: Metrics = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class _Kind:
    """Holds the calls of all rounds whose updates have these options."""

    options: list[Options]
    learning: BoundUpdates
    calls: CallList


class CompiledRounds:
    """Binds each kind of round once in a stretch, after an ordinary round has checked what it uses."""

    def __init__(
        self,
        collector: Collector,
        buffer: ReplayBuffer,
        phases: Phases,
        bind_updates: Callable[[list[Options]], BoundUpdates | None],
    ) -> None:
        self._collector, self._buffer, self._phases = collector, buffer, phases
        self._stretch, self._bind_updates = collector.stretch, bind_updates
        self.steps = collector.steps * collector.env.num_envs
        """Is the number of steps in a round that has no padding."""

    def play(self, options: list[Options]) -> Round | None:
        """Collects a rollout, and makes an update for each of `options`. Returns None if it cannot collect.

        The updates are left to the caller if they cannot be bound, or if padding has made the rollout short.
        """
        collector = self._collector
        if collector.steps_collected + self.steps > (collector.total_steps or 0):
            return None
        if (bound := self._stretch.get(self) or self._bind_rollout()) is None:
            return None
        rollout, kinds = bound
        if not rollout.is_current():
            del self._stretch[self]
            return None
        for kind in kinds:
            if kind.options == options:
                break
        else:
            kind = self._add_kind(rollout, kinds, options)
        steps, learned = rollout.play(kind.calls), kind.learning
        if steps < self.steps:
            return Round(steps, collector.episodes)
        return Round(steps, collector.episodes, learned.updates, learned.samples, dict(learned.metrics))

    def _bind_rollout(self) -> tuple[BoundRollout, list[_Kind]] | None:
        stretch = self._stretch
        stretch.keep(_ORDINARY_ROUNDS, rounds := stretch.get(_ORDINARY_ROUNDS, 0) + 1)
        if rounds % _ROUNDS_BEFORE_BINDING or not (rollout := self._collector.bind_rollout(self._buffer)):
            return None
        kinds = [self._join(rollout, [], BoundUpdates())]
        stretch.keep(self, (rollout, kinds))
        return rollout, kinds

    def _add_kind(self, rollout: BoundRollout, kinds: list[_Kind], options: list[Options]) -> _Kind:
        """Returns the new kind of round, or else the first, which only collects."""
        if len(kinds) == _MAX_KINDS or (learning := self._bind_updates(options)) is None:
            return kinds[0]
        kinds.append(self._join(rollout, options, learning))
        return kinds[-1]

    def _join(self, rollout: BoundRollout, options: list[Options], learning: BoundUpdates) -> _Kind:
        collecting = self._phases["collect"].around(rollout.calls)
        return _Kind(options, learning, CallList([*collecting, rollout.is_whole, *learning.calls]))
