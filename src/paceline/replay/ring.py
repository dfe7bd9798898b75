"""Which rows a buffer holds, how they follow one another, and which can be drawn. No data lives here.

Rows are numbered in the order written. A row's *serial* number is what users see as its index: it sits in
slot `serial % capacity`, and is gone once `capacity` more have been written.

All envs share the ring, and each env's rows are linked into a chain. A row holds an observation. It becomes
a step when the action taken there arrives, along with a new row for the successor. So an episode is a run
of steps and then one row that stays a bare observation. With frame stacks, it starts with some bare rows too.

The *members* are the slots that a draw may start from: steps that have `span - 1` more steps after them.
They are kept in a dense array, so a draw never has to search or retry.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from paceline.jit import in_place_kernel
from paceline.replay import sum_tree
from paceline.workers.shared import Layout

Array = np.ndarray

MAX_ENVS = 2**17
# A slot's kind. An OPEN row is the newest observation of an episode that goes on.
EMPTY, BARE, OPEN, STEP = range(4)
# The counters. The first DRAWN members have been drawn in this epoch. While a write is under way, UNFINISHED
# is one more than its first serial.
WRITTEN, STEPS, MEMBERS, DRAWN, DRAWS, UNFINISHED = range(6)
BEFORE, AFTER = range(2)


class Ring(NamedTuple):
    counters: Array
    kinds: Array
    links: Array  # [capacity, 2]: the serials before and after, or -1
    members: Array
    places: Array  # one more than a slot's place among the members, or 0
    tails: Array  # by env: one more than the serial of its newest row, or 0
    priorities: Array  # by slot, already raised to alpha; empty unless prioritized
    highest: Array  # the highest of those so far, or 0
    sums: Array
    minima: Array
    history: int  # the rows before a step that its frame stack needs
    span: int
    across: bool  # whether a span may run on into the env's next episode


def new_ring(
    allocate: Callable[[Layout], list[Array]],
    capacity: int,
    prioritized: bool,
    history: int,
    span: int,
    across: bool,
) -> Ring:
    weighted = (capacity, 1, *sum_tree.sizes(capacity)) if prioritized else (0, 0, 0, 0)
    layout: list[Any] = [((6,), np.int64), ((capacity,), np.uint8), ((capacity, 2), np.int64)]
    layout += [((size,), np.int64) for size in (capacity, capacity, MAX_ENVS)]
    layout += [((size,), np.float64) for size in weighted]
    return Ring._make([*allocate(layout), history, span, across])


@in_place_kernel
def oldest(ring: Ring) -> int:
    return max(ring.counters[WRITTEN] - len(ring.kinds), 0)


@in_place_kernel
def serial_of(ring: Ring, slot: int) -> int:
    newest = ring.counters[WRITTEN] - 1
    serial = newest - newest % len(ring.kinds) + slot  # in a loop over slots, this divides only once
    return serial if serial <= newest else serial - len(ring.kinds)


@in_place_kernel
def next_step(ring: Ring, serial: int, direction: int, across: bool) -> int:
    """The env's step before or after this one, or -1."""
    while True:
        serial = ring.links[serial % len(ring.kinds), direction]
        if serial >= oldest(ring) and ring.kinds[serial % len(ring.kinds)] == STEP:
            return serial
        if serial < oldest(ring) or not across:
            return -1


@in_place_kernel
def has_history(ring: Ring, serial: int) -> bool:
    for _ in range(ring.history):
        if serial >= oldest(ring):
            serial = ring.links[serial % len(ring.kinds), BEFORE]
    return serial >= oldest(ring)


@in_place_kernel
def swap_members(ring: Ring, one: int, other: int) -> None:
    members = ring.members
    members[one], members[other] = members[other], members[one]
    ring.places[members[one]], ring.places[members[other]] = one + 1, other + 1


@in_place_kernel
def _join(ring: Ring, slot: int) -> None:
    ring.members[ring.counters[MEMBERS]] = slot
    ring.counters[MEMBERS] += 1
    ring.places[slot] = ring.counters[MEMBERS]


@in_place_kernel
def _undraw(ring: Ring, slot: int) -> None:
    if ring.places[slot] <= ring.counters[DRAWN]:
        ring.counters[DRAWN] -= 1
        swap_members(ring, ring.places[slot] - 1, ring.counters[DRAWN])


@in_place_kernel
def _demote(ring: Ring, slot: int) -> None:
    """Make a step a bare observation."""
    ring.counters[STEPS] -= ring.kinds[slot] == STEP
    ring.kinds[slot] = BARE
    if ring.places[slot]:
        _undraw(ring, slot)
        ring.counters[MEMBERS] -= 1
        swap_members(ring, ring.places[slot] - 1, ring.counters[MEMBERS])
        ring.places[slot] = 0
        if len(ring.sums):
            sum_tree.set_leaf(ring.sums, ring.minima, slot, 0.0)


@in_place_kernel
def _weigh(ring: Ring, start: int) -> None:
    """A member is drawn in proportion to the mean priority over its span."""
    total, serial = 0.0, start
    for index in range(ring.span):
        serial = next_step(ring, serial, AFTER, ring.across) if index else serial
        total += ring.priorities[serial % len(ring.kinds)]
    sum_tree.set_leaf(ring.sums, ring.minima, start % len(ring.kinds), total / ring.span)


@in_place_kernel
def _admit_span_ending_at(ring: Ring, serial: int) -> None:
    for _ in range(ring.span - 1):
        serial = next_step(ring, serial, BEFORE, ring.across)
        if serial < 0:
            return
    _join(ring, serial % len(ring.kinds))
    if len(ring.sums):
        _weigh(ring, serial)


@in_place_kernel
def _append(ring: Ring, before: int, kind: int) -> int:
    """Take over the oldest slot for a new row at the end of a chain."""
    capacity, serial = len(ring.kinds), ring.counters[WRITTEN]
    slot = serial % capacity
    ring.counters[WRITTEN] += 1
    dependent = ring.links[slot, AFTER] if ring.kinds[slot] != EMPTY else -1
    for _ in range(ring.history):  # the stacks that held the frame which is leaving
        if dependent >= 0:
            if ring.kinds[dependent % capacity] == STEP:
                _demote(ring, dependent % capacity)
            dependent = ring.links[dependent % capacity, AFTER]
    _demote(ring, slot)
    ring.kinds[slot], ring.links[slot, BEFORE], ring.links[slot, AFTER] = kind, before, -1
    if before >= oldest(ring):
        ring.links[before % capacity, AFTER] = serial
    return serial


@in_place_kernel
def add_steps(ring: Ring, envs: Array, follows: Array, ended: Array, slots: Array) -> tuple[bool, bool]:
    """Chain steps on. `follows[i]`: step i's observation is the successor in its env's step before.

    Fills `slots[:, i]` with where to write the step, its successor and, if it starts a run, the frames of
    its own observation; -1 where there is nothing to write.
    Returns whether any step starts a run, and whether any is overwritten already.
    """
    capacity = len(ring.kinds)
    for i in range(len(envs)):
        tail = ring.tails[envs[i]] - 1
        goes_on = follows[i] and has_history(ring, tail) and ring.kinds[tail % capacity] == OPEN
        for frame in range(ring.history + 1):
            tail = tail if goes_on else _append(ring, tail, BARE)
            slots[2 + frame, i] = -1 if goes_on else tail
        successor = _append(ring, tail, BARE if ended[i] else OPEN)
        slots[0, i], slots[1, i], ring.tails[envs[i]] = tail, successor, successor + 1
        if has_history(ring, tail):
            ring.kinds[tail % capacity] = STEP
            ring.counters[STEPS] += 1
            if len(ring.sums):
                ring.priorities[tail % capacity] = ring.highest[0] or 1.0
            _admit_span_ending_at(ring, tail)
    started = overwritten = False
    for i in range(len(envs)):
        started |= slots[2, i] >= 0
        overwritten |= slots[0, i] < oldest(ring)
        for part in range(len(slots)):
            slots[part, i] = slots[part, i] % capacity if slots[part, i] >= oldest(ring) else -1
    return started, overwritten


@in_place_kernel
def add_rows(ring: Ring, count: int) -> None:
    """Add `count` rows that are linked to nothing."""
    capacity, inner = len(ring.kinds), len(ring.minima)
    ring.counters[WRITTEN] += count
    count = min(count, capacity)
    slot = (ring.counters[WRITTEN] - count) % capacity
    for left in range(count - 1, -1, -1):
        if ring.kinds[slot] != STEP:
            ring.kinds[slot] = STEP
            ring.counters[STEPS] += 1
            _join(ring, slot)
        elif ring.counters[DRAWN]:
            _undraw(ring, slot)
        if inner:
            ring.sums[inner + slot] = ring.priorities[slot] = ring.highest[0] or 1.0
            if (inner + slot) % 8 == 0 or slot == capacity - 1 or not left:  # the last of its siblings
                sum_tree.refresh(ring.sums, ring.minima, slot)
        slot = slot + 1 if slot + 1 < capacity else 0


@in_place_kernel
def set_priorities(ring: Ring, serials: Array, priorities: Array) -> None:
    capacity = len(ring.kinds)
    for i in range(len(serials)):
        if serials[i] >= oldest(ring):
            ring.priorities[serials[i] % capacity] = priorities[i]
            ring.highest[0] = max(ring.highest[0], priorities[i])
    for sweep in range(2):  # first mark each span that holds a changed row; then weigh each of them once
        for serial in serials:
            for _ in range(ring.span):
                if serial < oldest(ring):
                    break
                place = ring.places[serial % capacity]
                if (place > 0 and sweep == 0) or (place < 0 and sweep == 1):
                    ring.places[serial % capacity] = -place
                    if sweep:
                        _weigh(ring, serial)
                serial = next_step(ring, serial, BEFORE, ring.across) if ring.span > 1 else -1


@in_place_kernel
def recover(ring: Ring, chained: bool) -> None:
    """After a write that was cut short, drop all that it touched and work out the rest again."""
    capacity, counters = len(ring.kinds), ring.counters
    began = counters[UNFINISHED] - 1
    counters[STEPS] = counters[MEMBERS] = counters[DRAWN] = 0
    for array in (ring.places, ring.tails):
        array[:] = 0
    for array in (ring.sums, ring.minima):
        array[:] = 0
    for serial in range(oldest(ring), counters[WRITTEN]):
        slot = serial % capacity
        if serial >= began:
            ring.kinds[slot] = EMPTY
        elif chained and ring.kinds[slot] != EMPTY:
            cut = ring.links[slot, AFTER] >= began
            ring.links[slot, AFTER] = -1 if cut else ring.links[slot, AFTER]
            if cut or ring.kinds[slot] == OPEN or not has_history(ring, serial):
                ring.kinds[slot] = BARE
        if ring.kinds[slot] == STEP:
            counters[STEPS] += 1
            _admit_span_ending_at(ring, serial)
    counters[UNFINISHED] = 0
