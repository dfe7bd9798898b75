"""Noticing a value that is far beyond all before it, as a simulator gives when it blows up."""

import logging
from collections.abc import Iterable

import numpy as np

log = logging.getLogger("paceline")

_JUMP = 1e4
_STEPS_ALWAYS_LOOKED_AT = 32


class Outliers:
    """An env sums its numbers' squares at each step anyway. Only a sum over `limit` is looked into."""

    def __init__(self) -> None:
        self.limit = -1.0
        self._largest: dict[str, float] = {}
        self._warned = False

    def look(self, named: Iterable[tuple[str, np.ndarray]], squares: float, first_id: int, step: int) -> None:
        for name, array in named:
            sizes = np.abs(array).reshape(len(array), -1).max(1, initial=0)
            size, before = float(sizes.max()), self._largest.get(name, 0.0)
            if before and size > _JUMP * max(before, 1) and not self._warned:
                self._warned = True
                log.warning(
                    "Env %d, step %d: %s holds %.3g, where the largest so far was about %.3g. One such "
                    "value can ruin the running statistics, and the run with them. Is it meant?",
                    *(first_id + sizes.argmax(), step, name, size, before),
                )
            self._largest[name] = max(size, before)
        if step > _STEPS_ALWAYS_LOOKED_AT:
            self.limit = min(max(self.limit, 4 * squares, 1.0), float(np.finfo(np.float32).max))
