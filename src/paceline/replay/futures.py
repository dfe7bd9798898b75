"""Drawing a later row of a step's episode, at a cost that grows with neither the episode nor the buffer.

An episode's rows lie among other envs'. Once it has ended, its slots are listed side by side. That list only
saves walking the chain, so it is not saved: it is rebuilt from the ring, and changes no draw.
"""

import numpy as np

from paceline.jit import in_place_kernel
from paceline.replay.ring import AFTER, BARE, BEFORE, STEP, WRITTEN, Ring, next_step, oldest

Array = np.ndarray

FURTHEST = 1000  # steps ahead. It bounds the walk through an episode that never ends
_SEEN, _LISTED = range(2)


class Futures:
    """For a ring without frame stacks."""

    def __init__(self, capacity: int) -> None:
        self._counters = np.zeros(2, np.int64)
        # While a row is held, the episodes that end have at most twice the capacity in rows.
        self._listed = np.zeros(2 * capacity, np.int32)
        self._places = np.zeros((capacity, 2), np.int32)  # by slot: its place there, and the rows after it

    def draw(self, ring: Ring, serials: Array, uniform: Array) -> Array:
        """For each step, the slot of a row from its successor to its episode's newest, all equally likely."""
        _list_ended(ring, self._counters, self._listed, self._places)
        _draw(ring, serials, uniform, self._listed, self._places, slots := np.empty_like(serials))
        return slots


@in_place_kernel
def _list_ended(ring: Ring, counters: Array, listed: Array, places: Array) -> None:
    capacity = len(ring.kinds)
    for serial in range(max(counters[_SEEN], oldest(ring)), ring.counters[WRITTEN]):
        slot = serial % capacity
        places[slot, 1] = 0
        step = next_step(ring, serial, BEFORE, False) if ring.kinds[slot] == BARE else -1
        row, after = serial if step >= 0 else -1, 0
        while row >= 0:  # from the final observation back, so later rows are listed earlier
            place = counters[_LISTED] % len(listed)
            listed[place] = row % capacity
            places[row % capacity, 0], places[row % capacity, 1] = place, after
            counters[_LISTED] += 1
            row, after = next_step(ring, row, BEFORE, False), after + 1
    counters[_SEEN] = ring.counters[WRITTEN]


@in_place_kernel
def _draw(ring: Ring, serials: Array, uniform: Array, listed: Array, places: Array, slots: Array) -> None:
    """Each look-up has a short loop of its own, so that the waits for memory overlap."""
    capacity = len(ring.kinds)
    for i in range(len(serials)):
        slots[i] = serials[i] % capacity
    for i in range(len(serials)):
        place, after = places[slots[i], 0], min(places[slots[i], 1], FURTHEST)
        place -= 1 + int(uniform[i] * after)
        slots[i] = -1 if after == 0 else place if place >= 0 else place + len(listed)
    for i in range(len(serials)):
        slots[i] = listed[slots[i]] if slots[i] >= 0 else _walk(ring, serials[i] % capacity, uniform[i])


@in_place_kernel
def _walk(ring: Ring, start: int, uniform: float) -> int:
    capacity, slot, after = len(ring.kinds), start, 0
    while ring.kinds[slot] == STEP and after < FURTHEST:
        slot, after = ring.links[slot, AFTER] % capacity, after + 1
    slot = start
    for _ in range(1 + int(uniform * after)):
        slot = ring.links[slot, AFTER] % capacity
    return slot
