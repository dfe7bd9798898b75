"""Adding up vectors through shared memory, for learners that one process has started.

Over loopback, Gloo takes about as long to add up a network's gradients as a core takes to compute them.
"""

import dataclasses
import functools
import os
import select
import socket
import time
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from paceline.workers import SharedMemory

Wait = Callable[[Callable[[float], bool]], None]
"""Calls its argument, with the seconds that it may take, until that returns True."""

_SLOT_BYTES = 2**24  # only the pages that are used take memory
_SPIN_SECONDS = 0.002  # learners that move in step arrive within this, and waking one takes long


@dataclasses.dataclass
class Seat:
    """What one learner needs to take part. It can be sent to a worker."""

    rank: int
    count: int
    memory: SharedMemory
    sockets: list[SharedMemory]
    """The first learner has one to each of the others. They travel as a memory's descriptor does."""

    @classmethod
    def for_each(cls, count: int) -> list["Seat"]:
        memory = SharedMemory()
        pairs = [[SharedMemory(end.detach()) for end in socket.socketpair()] for _ in range(1, count)]
        others = [cls(rank, count, memory, [theirs]) for rank, (_, theirs) in enumerate(pairs, 1)]
        return [cls(0, count, memory, [ours for ours, _ in pairs]), *others]


class SharedSums:
    """Each learner puts its vector in its slot, and then adds up one part of all the slots, for all."""

    def __init__(self, seat: Seat) -> None:
        self._rank, self._count, self._sockets = seat.rank, seat.count, seat.sockets
        self._slots = seat.memory.map([((_SLOT_BYTES,), np.uint8)] * seat.count)

    def vector(self, size: int, dtype: torch.dtype) -> Tensor | None:
        """One that lies in the slot already, if it fits."""
        size *= dtype.itemsize
        return torch.from_numpy(self._slots[self._rank][:size]).view(dtype) if size <= _SLOT_BYTES else None

    def add_up(self, vector: Tensor, factor: float, wait: Wait) -> None:
        whole = vector.detach().numpy()
        at_once = _SLOT_BYTES // whole.itemsize
        for start in range(0, len(whole), at_once):
            self._add_up(whole[start : start + at_once], factor, wait)

    def close(self) -> None:
        self._sockets.clear()

    def _add_up(self, values: np.ndarray, factor: float, wait: Wait) -> None:
        slots = [slot[: values.nbytes].view(values.dtype) for slot in self._slots]
        if is_outside := not np.may_share_memory(values, slots[self._rank]):
            slots[self._rank][:] = values
        self._meet(values.nbytes, wait)

        part = slice(len(values) * self._rank // self._count, len(values) * (self._rank + 1) // self._count)
        total, *others = (slot[part] for slot in slots[self._rank :] + slots[: self._rank])
        with np.errstate(all="ignore"):  # the trainer reports divergence
            for other in others:
                total += other
            if factor != 1:
                total *= factor
        for other in others:
            other[:] = total
        self._meet(values.nbytes, wait)

        if is_outside:
            values[:] = slots[self._rank]

    def _meet(self, size: int, wait: Wait) -> None:
        """Return once all have come. A socket, unlike a flag in memory, orders writes on any processor."""
        message = size.to_bytes(4)
        if self._rank:
            os.write(self._sockets[0].descriptor, message)
        for own in self._sockets:
            wait(functools.partial(_has_come, own.descriptor, message))
        if not self._rank:
            for own in self._sockets:
                os.write(own.descriptor, message)


def _has_come(descriptor: int, message: bytes, seconds: float) -> bool:
    poller, deadline = select.poll(), time.perf_counter() + _SPIN_SECONDS
    poller.register(descriptor, select.POLLIN)
    while not poller.poll(0):
        if time.perf_counter() > deadline and not poller.poll(1000 * seconds):
            return False
        os.sched_yield()
    if not (theirs := os.read(descriptor, len(message))):
        raise EOFError
    if theirs != message:
        raise RuntimeError("they have vectors of different sizes to average")
    return True
