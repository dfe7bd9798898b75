"""A set of workers, each holding an object whose methods the parent calls."""

import contextlib
import itertools
import math
import os
import select
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from paceline.errors import PacelineError, UsageError, WorkerError, WorkerTimeoutError
from paceline.workers.channel import Packed, pack, wait
from paceline.workers.child import Failure
from paceline.workers.process import WorkerProcess, require_room

_GRACE_SECONDS = 2.0
_LIVENESS_SECONDS = 0.25  # a dead worker's connection stays open if a child that it forked holds it


class Group:
    """What workers have in common, wherever they run: names, calls to all of them, and failures."""

    STOPPED = "The workers have been stopped, by close() or by an earlier error."

    def __init__(self, names: Sequence[str]) -> None:
        self.names = list(names)

    def _unless_failure(self, index: int, reply: Any) -> Any:
        if type(reply) is Failure:
            original = reply.exception()
            if isinstance(original, PacelineError):
                raise self._error(type(original), index, f"reports: {original}")
            raise self._error(WorkerError, index, f"raised an exception:\n{reply.traceback}")
        return reply

    def _error(self, kind: type[PacelineError], index: int, what: str) -> PacelineError:
        error = kind(f"{self.names[index]} {what}")
        if isinstance(error, WorkerError):
            error.worker = index
        return error


class WorkerGroup(Group):
    """Starts one process per factory, and waits until each has built its object.

    A call is `send` and then `receive`, or `call_all`. The request `None` calls the object's `step()`
    with no pickling at all. The object's `close()` is called when its worker stops.

    Args:
        factories: for each worker, a function that builds the object there.
        names: what messages call each worker.
    """

    def __init__(self, factories: Sequence[Callable[[], Any]], names: Sequence[str]) -> None:
        super().__init__(names)
        require_room(len(factories), "the number of workers")
        packed = [pack(factory) for factory in factories]
        self._workers: list[WorkerProcess] = []
        self._index_of: dict[int, int] = {}
        self._poller = select.poll()
        self._asked_at: dict[int, float] = {}  # the workers that owe a reply
        self._next_check = 0.0
        self.pulses: Any = [0.0] * len(factories)
        """When each last showed a sign of life, on the monotonic clock. It may be set to a shared array."""
        self._stop = weakref.finalize(self, _stop_all, self._workers)
        try:
            for index in range(len(factories)):
                self._workers.append(WorkerProcess())
                self._watch(index)
            for index, factory in enumerate(packed):
                self._send_packed(index, factory)
            self.gather()
        except BaseException:
            self.close()
            raise

    def __len__(self) -> int:
        return len(self.names)

    @property
    def pids(self) -> list[int]:
        return [worker.pid for worker in self._workers]

    def spread_over_cores(self) -> None:
        """For workers that move in step, when there is no core to spare: give each its own, in turn.

        They are woken while the parent still runs, so Linux tends to stack two on one core and leave it so.
        """
        with contextlib.suppress(AttributeError, OSError):
            cores = sorted(os.sched_getaffinity(0))
            for pid, core in zip(self.pids, itertools.cycle(cores)) if len(self) >= len(cores) else ():
                os.sched_setaffinity(pid, {core})

    def send(self, index: int, method: str | None = None, *args: Any) -> None:
        """Ask a worker to call a method, and return without waiting."""
        if not self._stop.alive:
            raise UsageError(self.STOPPED)
        self._send_packed(index, None if method is None else pack((method, args)))

    def receive(self, timeout: float | None = None, patience: float | None = None) -> tuple[int, Any] | None:
        """The index and reply of the ready worker that was asked first; None once `patience` has run out.

        A worker may be silent for `timeout` seconds, from its request or its latest pulse. Whatever went
        wrong in one is raised here, with its index in `error.worker`.
        """
        if not self._stop.alive:
            raise UsageError(self.STOPPED)
        began = time.monotonic()
        while True:
            seconds = _LIVENESS_SECONDS if patience is None else min(_LIVENESS_SECONDS, patience)
            ready = [self._index_of[descriptor] for descriptor, _ in wait(self._poller, seconds)]
            now = time.monotonic()
            if now >= self._next_check:  # also while others keep answering
                self._check_on(self._asked_at.keys() - ready, now, timeout)
            if ready:
                return self._read(ready[0] if len(ready) == 1 else min(ready, key=self._seniority))
            if patience is not None and now - began >= patience:
                return None

    def add(self, factory: Callable[[], Any], name: str) -> int:
        """Start one more, and return its index. It replies None once it has built its object."""
        self.names.append(name)
        self.pulses.append(0.0)
        self._workers.append(WorkerProcess())
        self._watch(index := len(self._workers) - 1)
        self._send_packed(index, pack(factory))
        return index

    def forget(self, index: int) -> None:
        """Stop waiting for a worker that has ended."""
        self._poller.unregister(self._workers[index].descriptor)
        self._asked_at.pop(index, None)

    def restart(self, index: int, factory: Callable[[], Any]) -> None:
        """Kill a worker and start another. It replies None once it has built its object."""
        self._poller.unregister(self._workers[index].descriptor)
        self._workers[index].end(deadline=0.0)
        self._workers[index] = WorkerProcess()
        self._watch(index)
        self._send_packed(index, pack(factory))
        self._asked_at[index] = math.inf  # starting is not timed

    def gather(self, timeout: float | None = None) -> list[Any]:
        """Wait for every reply that is owed, and return them by worker."""
        replies = [None] * len(self.names)
        while self._asked_at:
            index, replies[index] = self.receive(timeout)  # type: ignore[misc]
        return replies

    def call_all(self, method: str | None = None, *args: Any, timeout: float | None = None) -> list[Any]:
        """Make the same call in every worker. A failure, or Ctrl-C, stops them all."""
        packed = None if method is None else pack((method, args))
        return self._exchange([packed] * len(self.names), timeout)

    def call_each(self, method: str, args: Sequence[tuple], timeout: float | None = None) -> list[Any]:
        """As `call_all`, with arguments for each worker."""
        return self._exchange([pack((method, own)) for own in args], timeout)

    def close(self) -> None:
        self._stop()

    def _exchange(self, requests: list[Packed | None], timeout: float | None) -> list[Any]:
        if not self._stop.alive:
            raise UsageError(self.STOPPED)
        try:
            for index, request in enumerate(requests):
                self._send_packed(index, request)
            return self.gather(timeout)
        except BaseException:  # requests and replies are out of step now
            self.close()
            raise

    def _seniority(self, index: int) -> float:
        return self._asked_at.get(index, 0.0)

    def _check_on(self, silent: set[int], now: float, timeout: float | None) -> None:
        for index in silent:
            if not self._workers[index].is_alive():
                raise self._died(index)
            if timeout is not None and now - max(self._asked_at[index], self.pulses[index]) > timeout:
                raise self._error(WorkerTimeoutError, index, f"did not answer within {timeout:g} s.")
        self._next_check = now + _LIVENESS_SECONDS / 2

    def _watch(self, index: int) -> None:
        descriptor = self._workers[index].descriptor
        self._index_of[descriptor] = index
        self._poller.register(descriptor, select.POLLIN)

    def _send_packed(self, index: int, packed: Packed | None) -> None:
        self._asked_at[index] = time.monotonic()
        try:  # noqa: SIM105 (suppress() costs a microsecond a step)
            self._workers[index].channel.send(packed)
        except ConnectionError:
            pass  # `receive` finds the connection closed, and says how the worker ended

    def _read(self, index: int) -> tuple[int, Any]:
        try:
            reply = self._workers[index].channel.receive()
        except EOFError:
            raise self._died(index) from None
        del self._asked_at[index]
        return index, self._unless_failure(index, reply)

    def _died(self, index: int) -> PacelineError:
        return self._error(WorkerError, index, f"{self._workers[index].describe_end()}.")


def _stop_all(workers: list[WorkerProcess]) -> None:
    deadline = time.monotonic() + _GRACE_SECONDS
    with contextlib.ExitStack() as stack:  # every one is ended, even if a second Ctrl-C comes meanwhile
        for worker in workers:
            worker.ask_to_stop()
            stack.callback(worker.end, deadline)
