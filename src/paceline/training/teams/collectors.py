"""One collector of whole games, which each group's loop takes for a collector of its own."""

import collections
from collections.abc import Callable
from typing import Any

from torch import nn

from paceline.collect import Episodes
from paceline.collect.columns import Rollout
from paceline.collect.episodes import NO_EPISODES
from paceline.replay import ReplayBuffer
from paceline.training.protocols import AnyCollector
from paceline.training.teams.splitter import Splitter


class SharedCollector:
    """Whichever group first asks for a rollout has it collected for all."""

    def __init__(self, build: Callable[..., AnyCollector]) -> None:
        self._build, self._groups = build, list[GroupCollector]()

    def for_group(self, splitter: Splitter, _: nn.Module, **options: Any) -> "GroupCollector":
        """The groups' loops are alike, so they give the same `options`."""
        if not self._groups:
            self.collector = self._build(**options)
        self._groups.append(GroupCollector(self, splitter))
        return self._groups[-1]

    def collect(self) -> None:
        collector, before = self.collector, self.collector.steps_collected
        games, episodes = collector.collect(), collector.episodes
        for group in self._groups:
            group.ready.append((games, collector.steps_collected - before, episodes))


class GroupCollector:
    """Its rollouts are the group's, but its steps and episodes are the games'."""

    def __init__(self, shared: SharedCollector, splitter: Splitter) -> None:
        self._shared, self._splitter = shared, splitter
        self.ready: collections.deque[tuple[Rollout, int, Episodes]] = collections.deque()
        self.episodes = NO_EPISODES

    @property
    def steps_collected(self) -> int:
        return self._shared.collector.steps_collected - sum(steps for _, steps, _ in self.ready)

    @property
    def finished(self) -> bool:
        return self._shared.collector.finished and not self.ready

    def collect(self) -> Rollout:
        """A step that padding follows is `truncated`, so that no trace runs on. `paused` marks those."""
        rollout = self._next()
        valid, paused = rollout["valid"], rollout["valid"].new_zeros(rollout["valid"].shape)
        paused[:-1] = (valid & ~(rollout["terminated"] | rollout["truncated"]))[:-1] & ~valid[1:]
        return rollout | {"truncated": rollout["truncated"] | paused, "paused": paused}

    def collect_into(self, buffer: ReplayBuffer) -> int:
        before = self.steps_collected
        buffer.add_rollout(self._next())
        return self.steps_collected - before

    def _next(self) -> Rollout:
        if not self.ready:
            self._shared.collect()
        games, _, self.episodes = self.ready.popleft()
        return self._splitter(games)
