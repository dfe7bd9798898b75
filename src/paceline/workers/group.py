"""A set of workers, each holding an object whose methods the parent calls."""

import contextlib
import math
import select
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from paceline.errors import PacelineError, UsageError, WorkerError, WorkerTimeoutError
from paceline.workers.channel import Packed, pack, wait
from paceline.workers.child import Failure
from paceline.workers.process import WorkerProcess

_GRACE_SECONDS = 2.0
_LIVENESS_SECONDS = 0.25  # a dead worker's connection stays open if a child that it forked holds it


class WorkerGroup:
    """Starts one process per factory, and waits until each has built its object.

    A call is `send` and then `receive`, or `call_all`. The request `None` calls the object's `step()`
    with no pickling at all. The object's `close()` is called when its worker stops.

    Args:
        factories: for each worker, a function that builds the object there.
        names: what messages call each worker.
    """

    def __init__(self, factories: Sequence[Callable[[], Any]], names: Sequence[str]) -> None:
        self.names = list(names)
        self._factories = [pack(factory) for factory in factories]
        self._workers: list[WorkerProcess] = []
        self._index_of: dict[int, int] = {}
        self._poller = select.poll()
        self._asked_at: dict[int, float] = {}  # the workers that owe a reply
        self._stop = weakref.finalize(self, _stop_all, self._workers)
        try:
            for index in range(len(factories)):
                self._workers.append(WorkerProcess())
                self._watch(index)
            for index, factory in enumerate(self._factories):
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

    def send(self, index: int, method: str | None = None, *args: Any) -> None:
        """Ask a worker to call a method, and return without waiting."""
        self._send_packed(index, None if method is None else pack((method, args)))

    def receive(self, timeout: float | None = None) -> tuple[int, Any]:
        """The next reply from any worker, with its index. Each has `timeout` seconds from its request.

        Whatever went wrong in a worker is raised here, with the worker's index in `error.worker`.
        """
        while True:
            for descriptor, _ in wait(self._poller, min(_LIVENESS_SECONDS, timeout or math.inf)):
                return self._read(self._index_of[descriptor])
            for index, asked_at in self._asked_at.items():
                if not self._workers[index].is_alive():
                    raise self._died(index)
                if timeout is not None and time.monotonic() - asked_at > timeout:
                    raise self._error(WorkerTimeoutError, index, f"did not answer within {timeout:g} s.")

    def gather(self, timeout: float | None = None) -> list[Any]:
        """Wait for every reply that is owed, and return them by worker."""
        replies = [None] * len(self.names)
        while self._asked_at:
            index, replies[index] = self.receive(timeout)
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
            raise UsageError("The workers have been stopped, by close() or by an earlier error.")
        try:
            for index, request in enumerate(requests):
                self._send_packed(index, request)
            return self.gather(timeout)
        except BaseException:  # requests and replies are out of step now
            self.close()
            raise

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
        if type(reply) is Failure:
            original = reply.exception()
            if isinstance(original, PacelineError):
                raise self._error(type(original), index, f"reports: {original}")
            raise self._error(WorkerError, index, f"raised an exception:\n{reply.traceback}")
        return index, reply

    def _died(self, index: int) -> PacelineError:
        return self._error(WorkerError, index, f"{self._workers[index].describe_end()}.")

    def _error(self, kind: type[PacelineError], index: int, what: str) -> PacelineError:
        error = kind(f"{self.names[index]} {what}")
        error.worker = index  # type: ignore[attr-defined]
        return error


def _stop_all(workers: list[WorkerProcess]) -> None:
    deadline = time.monotonic() + _GRACE_SECONDS
    with contextlib.ExitStack() as stack:  # every one is ended, even if a second Ctrl-C comes meanwhile
        for worker in workers:
            worker.ask_to_stop()
            stack.callback(worker.end, deadline)
