"""Manages a group of workers, each of which holds an object whose methods the parent calls."""

import contextlib
import ctypes
import functools
import itertools
import math
import os
import select
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from paceline.errors import PacelineError, UsageError, WorkerError, WorkerTimeoutError, closing_on_error
from paceline.workers.channel import Packed, pack, wait
from paceline.workers.child import Failure
from paceline.workers.process import WorkerProcess, require_room

_GRACE_SECONDS = 2.0
_LIVENESS_SECONDS = 0.25  # A dead worker's connection stays open if a child that it forked holds it.


class BaseGroup:
    """Holds what local and Ray workers have in common: their names, and how their failures are raised."""

    STOPPED = "The workers have been stopped, by close() or by an earlier error."

    def __init__(self, names: Sequence[str]) -> None:
        self.names = list(names)

    def _raise_if_failure(self, index: int, reply: object) -> None:
        if type(reply) is Failure:
            original = reply.exception()
            if isinstance(original, PacelineError):
                raise self._error(type(original), index, f"reports: {original}")
            raise self._error(WorkerError, index, f"raised an exception:\n{reply.traceback}")

    def _error(self, kind: type[PacelineError], index: int, what: str) -> PacelineError:
        error = kind(f"{self.names[index]} {what}")
        if isinstance(error, WorkerError):
            error.worker = index
        return error


class WorkerGroup(BaseGroup):
    """Starts one process per factory, and waits until each has built its object.

    A call is `send` and then `receive`, or `call_all`. The request `None` calls the object's `step()`
    with no pickling at all. The object's `close()` is called when its worker stops.

    Args:
        factories: the function that builds the object in each worker.
        names: each worker's name in error messages.
    """

    def __init__(self, factories: Sequence[Callable[[], object]], names: Sequence[str]) -> None:
        super().__init__(names)
        require_room(len(factories), "the number of workers")
        packed = [pack(factory) for factory in factories]
        self._workers: list[WorkerProcess] = []
        self._index_of: dict[int, int] = {}
        self._poller = select.poll()
        self._asked_at: dict[int, float] = {}  # It holds only the workers that owe a reply.
        self._next_check = 0.0
        self.heartbeats = np.zeros(len(factories))
        """Holds each worker's last sign of life on the monotonic clock. It may be set to a shared array."""
        self._stop = weakref.finalize(self, _stop_all, self._workers)
        with closing_on_error(self.close):
            for index in range(len(factories)):
                self._workers.append(WorkerProcess())
                self._watch(index)
            for index, factory in enumerate(packed):
                self._send_packed(index, factory)
            self.gather()

    def __len__(self) -> int:
        return len(self.names)

    @property
    def pids(self) -> list[int]:
        return [worker.pid for worker in self._workers]

    def spread_over_cores(self) -> None:
        """Pins each worker to a core, in turn, if no core is to spare. This suits workers that move in step.

        They are woken while the parent still runs, so Linux tends to stack two on one core and leave it so.
        """
        with contextlib.suppress(AttributeError, OSError):
            cores = sorted(os.sched_getaffinity(0))
            for pid, core in zip(self.pids, itertools.cycle(cores)) if len(self) >= len(cores) else ():
                os.sched_setaffinity(pid, {core})

    def move_off_this_core(self) -> None:
        """Moves any busy worker from the caller's core to another. It is not pinned there.

        Linux tends to start and to wake a worker on that core, and may leave it so while another is idle.
        """
        with contextlib.suppress(AttributeError, OSError):
            cores = os.sched_getaffinity(0)
            others = cores - {_libc().sched_getcpu()}
            for pid in self.pids if others else ():
                os.sched_setaffinity(pid, others)
                os.sched_setaffinity(pid, cores)

    def send(self, index: int, method: str | None = None, *args: object) -> None:
        """Asks a worker to call a method, and returns without waiting."""
        if not self._stop.alive:
            raise UsageError(self.STOPPED)
        self._send_packed(index, None if method is None else pack((method, args)))

    def receive(self, timeout: float | None = None, patience: float | None = None) -> tuple[int, Any] | None:
        """Returns the index and reply of the ready worker that was asked first, or None after `patience`.

        A worker may be silent for `timeout` seconds, from its request or its last heartbeat. A worker's
        failure is raised here, with its index in `error.worker`.
        """
        if not self._stop.alive:
            raise UsageError(self.STOPPED)
        began = time.monotonic()
        while True:
            seconds = _LIVENESS_SECONDS if patience is None else min(_LIVENESS_SECONDS, patience)
            ready = [self._index_of[descriptor] for descriptor, _ in wait(self._poller, seconds)]
            now = time.monotonic()
            if now >= self._next_check:  # This runs even while other workers keep answering.
                self._require_alive(self._asked_at.keys() - ready, now, timeout)
            if ready:
                if len(ready) > 1:
                    ready.sort(key=lambda index: self._asked_at.get(index, 0.0))
                return self._read(ready[0])
            if patience is not None and now - began >= patience:
                return None

    def add(self, factory: Callable[[], object], name: str) -> int:
        """Starts one more worker, and returns its index. It replies None once it has built its object."""
        self.names.append(name)
        self.heartbeats = np.append(self.heartbeats, 0.0)
        self._workers.append(WorkerProcess())
        self._watch(index := len(self._workers) - 1)
        self._send_packed(index, pack(factory))
        return index

    def forget(self, index: int) -> None:
        """Stops waiting for a worker that has ended."""
        self._poller.unregister(self._workers[index].descriptor)
        self._asked_at.pop(index, None)

    def restart(self, index: int, factory: Callable[[], object]) -> None:
        """Kills a worker and starts another, which replies None once it has built its object."""
        self._poller.unregister(self._workers[index].descriptor)
        self._workers[index].end(deadline=0.0)
        self._workers[index] = WorkerProcess()
        self._watch(index)
        self._send_packed(index, pack(factory))
        self._asked_at[index] = math.inf  # Starting has no timeout.

    def gather(self, timeout: float | None = None) -> list[Any]:
        """Waits for every reply that is owed, and returns them by worker."""
        replies = [None] * len(self.names)
        while self._asked_at and (received := self.receive(timeout)):
            index, replies[index] = received
        return replies

    def call_all(self, method: str | None = None, *args: object, timeout: float | None = None) -> list[Any]:
        """Makes the same call in every worker. A failure, or Ctrl-C, stops them all."""
        packed = None if method is None else pack((method, args))
        return self._exchange([packed] * len(self.names), timeout)

    def call_each(self, method: str, args: Sequence[tuple], timeout: float | None = None) -> list[Any]:
        """Does what `call_all` does, with different arguments for each worker."""
        return self._exchange([pack((method, own)) for own in args], timeout)

    def close(self) -> None:
        self._stop()

    def kill(self) -> None:
        """Ends the workers at once, without a call of `close` in them."""
        for worker in self._workers:
            worker.end(deadline=0.0)
        self._stop()

    def _exchange(self, requests: list[Packed | None], timeout: float | None) -> list[Any]:
        if not self._stop.alive:
            raise UsageError(self.STOPPED)
        try:
            for index, request in enumerate(requests):
                self._send_packed(index, request)
            return self.gather(timeout)
        except BaseException:  # Requests and replies are out of step now.
            self.close()
            raise

    def _require_alive(self, silent: set[int], now: float, timeout: float | None) -> None:
        for index in silent:
            if not self._workers[index].is_alive():
                raise self._death_error(index)
            if timeout is not None and now - max(self._asked_at[index], self.heartbeats[index]) > timeout:
                raise self._error(WorkerTimeoutError, index, f"did not answer within {timeout:g} s.")
        self._next_check = now + _LIVENESS_SECONDS / 2

    def _watch(self, index: int) -> None:
        descriptor = self._workers[index].descriptor
        self._index_of[descriptor] = index
        self._poller.register(descriptor, select.POLLIN)

    def _send_packed(self, index: int, packed: Packed | None) -> None:
        self._asked_at[index] = time.monotonic()
        try:  # noqa: SIM105 (`suppress` would cost a microsecond per step.)
            self._workers[index].channel.send(packed)
        except ConnectionError:
            pass  # `receive` will find the connection closed, and say how the worker ended.

    def _read(self, index: int) -> tuple[int, Any]:
        try:
            reply = self._workers[index].channel.receive()
        except EOFError:
            raise self._death_error(index) from None
        del self._asked_at[index]
        self._raise_if_failure(index, reply)
        return index, reply

    def _death_error(self, index: int) -> PacelineError:
        return self._error(WorkerError, index, f"{self._workers[index].describe_end()}.")


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def _stop_all(workers: list[WorkerProcess]) -> None:
    deadline = time.monotonic() + _GRACE_SECONDS
    with contextlib.ExitStack() as stack:  # Every worker is ended, even after a second Ctrl-C.
        for worker in workers:
            worker.ask_to_stop()
            stack.callback(worker.end, deadline)
