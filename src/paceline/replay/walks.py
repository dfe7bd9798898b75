"""Reading the ring: drawing members and following chains. Results go into the last arguments."""

import numpy as np

from paceline.jit import in_place_kernel
from paceline.replay.ring import (
    AFTER,
    BEFORE,
    DRAWN,
    MAX_ENVS,
    MEMBERS,
    OPEN,
    WRITTEN,
    Ring,
    has_history,
    next_step,
    serial_of,
    swap_members,
)

Array = np.ndarray


@in_place_kernel
def draw_uniformly(ring: Ring, uniform: Array, slots: Array) -> None:
    count = ring.counters[MEMBERS]
    every_slot = count == min(ring.counters[WRITTEN], len(ring.kinds))  # then a look-up would only cost time
    for i in range(len(slots)):
        place = int(uniform[i] * count)
        slots[i] = place if every_slot else ring.members[place]


@in_place_kernel
def draw_undrawn(ring: Ring, uniform: Array, slots: Array) -> None:
    """A Fisher-Yates shuffle of the members, a few steps at a time, which starts again when it is through."""
    counters = ring.counters
    for i in range(len(slots)):
        drawn = counters[DRAWN] if counters[DRAWN] < counters[MEMBERS] else 0
        swap_members(ring, drawn, drawn + int(uniform[i] * (counters[MEMBERS] - drawn)))
        slots[i], counters[DRAWN] = ring.members[drawn], drawn + 1


@in_place_kernel
def spans(ring: Ring, starts: Array, serials: Array) -> None:
    """`serials[t, i]`: the t-th step from slot `starts[i]`."""
    for i in range(len(starts)):
        serials[0, i] = serial_of(ring, starts[i])
    for t in range(1, len(serials)):
        for i in range(len(starts)):
            serials[t, i] = next_step(ring, serials[t - 1, i], AFTER, ring.across)


@in_place_kernel
def look_ahead(
    ring: Ring, serials: Array, gamma: float, window: Array, factors: Array, successors: Array
) -> None:
    """For each step, the slots of up to `len(window) - 1` steps from it, and then of the last's successor.

    `factors[k]` is the discount on the k-th reward, and its last row that on the bootstrap. Where the
    episode or the data ends sooner, the window repeats its last slot, with a factor of 0.
    """
    capacity = len(ring.kinds)
    for i in range(len(serials)):
        serial, discount = serials[i], 1.0
        for k in range(len(window) - 1):
            following = next_step(ring, serial, AFTER, False) if k else serial
            factors[k, i] = discount if following >= 0 else 0.0
            if following >= 0:
                serial, discount = following, discount * gamma
            window[k, i] = serial % capacity
        factors[-1, i], successors[i] = discount, ring.links[serial % capacity, AFTER]
        window[-1, i] = successors[i] % capacity


@in_place_kernel
def frames(ring: Ring, serials: Array, slots: Array) -> None:
    """`slots[i]`: the frames of row `serials[i]`, oldest first."""
    for i in range(len(serials)):
        serial = serials[i]
        for frame in range(ring.history, -1, -1):
            slots[i, frame] = serial % len(ring.kinds)
            serial = ring.links[slots[i, frame], BEFORE] if frame else -1


@in_place_kernel
def env_limit(envs: Array) -> int:
    """One more than the highest id; too high if any is negative."""
    limit = 0
    for env in envs:
        limit = max(limit, env + 1 if 0 <= env < MAX_ENVS else MAX_ENVS + 1)
    return limit


@in_place_kernel
def predecessors(ring: Ring, envs: Array, latest: Array, earlier: Array, tails: Array) -> None:
    """For each new step, its env's step before among the new ones; or else the env's open row. Else -1."""
    for i in range(len(envs)):
        tail = ring.tails[envs[i]] - 1
        earlier[i], latest[envs[i]] = latest[envs[i]], i
        is_open = earlier[i] < 0 and has_history(ring, tail) and ring.kinds[tail % len(ring.kinds)] == OPEN
        tails[i] = tail if is_open else -1
