"""Keeping a spare env in this process like the first training env, which is in a worker."""

import logging
from collections.abc import Callable, Sequence

from paceline.envs.base import BatchedEnv
from paceline.envs.state import batch
from paceline.envs.state.batch import Share

log = logging.getLogger("paceline")

_LEAST_STEPS = 50


class Mirror:
    """`latest` returns the first training env's state: the same object as before, until there is a newer."""

    def __init__(self, spare: BatchedEnv) -> None:
        batch.track(spare)
        self._spare, self._applied, self._has_warned = spare, object(), False
        self.latest: Callable[[], Sequence[Share]] = tuple
        self.interval = max(_LEAST_STEPS, batch.cost_of(spare) // 2)
        """The steps between copies. It grows with the state, so that copying takes little of a run's time."""

    def follow(self, env: BatchedEnv) -> None:
        """Copies from `env` every `interval` steps, and after each `set_attr` or `call`."""
        known: dict[tuple[int, int], Sequence[Share]] = {}

        def latest() -> Sequence[Share]:
            if (now := (env.resets_and_steps // self.interval, env.calls_and_sets)) not in known:
                known.clear()
                known[now] = batch.save(env, only_first=True)
            return known[now]

        self.latest = latest

    def refresh(self) -> None:
        if (shares := self.latest()) is self._applied:
            return
        self._applied, lost = shares, batch.restore(self._spare, shares).lost
        if lost and not self._has_warned:
            self._has_warned = True
            log.warning(
                "Hindsight asks a copy of the env for rewards, and these changes cannot be passed on to it: "
                "%s. If compute_reward depends on them, use --workers 0.",
                ", ".join(lost),
            )
