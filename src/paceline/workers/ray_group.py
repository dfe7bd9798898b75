"""Workers as Ray actors. Ray itself retries and restarts nothing, so no call runs twice."""

import contextlib
import logging
import math
import os
import pickle
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import cloudpickle

from paceline.errors import UsageError, WorkerError, WorkerTimeoutError
from paceline.workers.child import Failure
from paceline.workers.group import Group
from paceline.workers.ray_cluster import REAL_HOME, running_ray

log = logging.getLogger("paceline")

_LOOK_SECONDS, _GRACE_SECONDS = 0.25, 2.0
_PINGS = "pings"  # a thread of their own answers them


class RayGroup(Group):
    """A `WorkerGroup` on a cluster. An argument that is an `ObjectRef` arrives as its value.

    Args:
        resources: of each actor, as `ray.remote` names them.
        start_timeout: the seconds that an actor may wait for room on the cluster.
    """

    def __init__(
        self,
        factories: Sequence[Callable[[], Any]],
        names: Sequence[str],
        resources: dict[str, float],
        start_timeout: float,
    ) -> None:
        super().__init__(names)
        self._ray, self._resources, self._start_timeout = running_ray(), resources, start_timeout
        self._actor_class = self._ray.remote(**resources, max_restarts=0, concurrency_groups={_PINGS: 1})(
            _Actor
        )
        self._actors: dict[int, Any] = {}
        self._replies: dict[Any, int] = {}  # in the order that they were asked for
        self._unplaced: dict[int, tuple[Any, float]] = {}
        self._building: set[int] = set()
        self._pings: dict[int, tuple[Any, float]] = {}
        self._closed = False
        self.timeout: float | None = None
        """The seconds for which an object's `pulse` may stand still during a call."""
        packed = [cloudpickle.dumps(factory) for factory in factories]
        if self._shortfall(self._ray.cluster_resources(), len(names)):
            log.warning("The cluster is too small. Waiting %g s for it to grow.", start_timeout)
        try:
            for index, factory in enumerate(packed):
                self._start(index, factory)
            self.gather()
        except BaseException:
            self.close()
            raise

    def send(self, index: int, method: str | None = None, *args: Any) -> None:
        self._require_open()
        self._replies[self._actors[index].call.remote(method, self.timeout, *args)] = index

    def receive(self, timeout: float | None = None, patience: float | None = None) -> tuple[int, Any] | None:
        self._require_open()
        began = time.monotonic()
        while True:
            seconds = _LOOK_SECONDS if patience is None else min(_LOOK_SECONDS, patience)
            ready, _ = self._ray.wait(list(self._replies), timeout=seconds) if self._replies else ([], [])
            self._check_on_unplaced()  # also while others keep answering
            self._check_on_frozen()
            if ready:
                return self._read(ready[0])
            if patience is not None and time.monotonic() - began >= patience:
                return None

    def restart(self, index: int, factory: Callable[[], Any]) -> None:
        self._ray.kill(self._actors[index])
        self._replies = {reply: owner for reply, owner in self._replies.items() if owner != index}
        self._start(index, cloudpickle.dumps(factory))

    def gather(self, timeout: float | None = None) -> list[Any]:
        replies = [None] * len(self.names)
        while self._replies:
            index, replies[index] = self.receive()  # type: ignore[misc]
        return replies

    def call_all(self, method: str | None = None, *args: Any, timeout: float | None = None) -> list[Any]:
        return self.call_each(method or "step", [args] * len(self.names))

    def call_each(self, method: str, args: Sequence[tuple], timeout: float | None = None) -> list[Any]:
        try:
            for index, own in enumerate(args):
                self.send(index, method, *own)
            return self.gather()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        actors, self._actors, self._closed = self._actors, {}, True
        if actors and self._ray.is_initialized():
            with contextlib.suppress(Exception):
                closing = [
                    actor.call.remote("close", None) for i, actor in actors.items() if i not in self._unplaced
                ]
                self._ray.wait(closing, num_returns=len(closing), timeout=_GRACE_SECONDS)
            for actor in actors.values():
                with contextlib.suppress(Exception):
                    self._ray.kill(actor)

    def _start(self, index: int, factory: bytes) -> None:
        self._actors[index] = actor = self._actor_class.remote()
        self._building.add(index)
        self._pings.pop(index, None)
        self._unplaced[index] = actor.ping.remote(), time.monotonic() + self._start_timeout
        self._replies[actor.build.remote(factory)] = index

    def _read(self, reference: Any) -> tuple[int, Any]:
        index = self._replies.pop(reference)
        self._unplaced.pop(index, None)
        self._building.discard(index)
        try:
            reply = self._ray.get(reference)
        except self._ray.exceptions.RayError as error:  # its process or node is gone, or its reply with that
            raise self._error(WorkerError, index, f"was lost: {error}") from None
        return index, self._unless_failure(index, reply)

    def _check_on_unplaced(self) -> None:
        for index, (placed, deadline) in list(self._unplaced.items()):
            if self._ray.wait([placed], timeout=0)[0]:
                del self._unplaced[index]
            elif time.monotonic() > deadline:
                total = self._shortfall(self._ray.cluster_resources(), len(self.names))
                cause = total or "Other work holds the cluster's resources, or no one node has enough."
                raise UsageError(
                    f"{self.names[index]} found no room within {self._start_timeout:g} s. {cause} "
                    "Ask for fewer workers or less for each, or add nodes."
                )

    def _check_on_frozen(self) -> None:
        """An actor times its own steps, but not if one holds the GIL, or if its machine has frozen.

        A ping may have to wait for the GIL more than once, so it is given twice the time.
        """
        if self.timeout is None:
            return
        now = time.monotonic()
        for index in set(self._replies.values()) - self._building:
            ping, sent = self._pings.get(index, (None, -math.inf))
            if now - sent < self.timeout / 2:
                continue
            if ping is None or self._ray.wait([ping], timeout=0)[0]:
                self._pings[index] = self._actors[index].ping.options(concurrency_group=_PINGS).remote(), now
            elif now - sent > 2 * self.timeout:
                raise self._error(WorkerTimeoutError, index, f"did not answer within {self.timeout:g} s.")

    def _shortfall(self, cluster: dict[str, float], count: int) -> str:
        wanted = {name: count * self._resources[f"num_{name.lower()}s"] for name in ("CPU", "GPU")}
        return " ".join(
            f"{count} workers need {amount:g} {name}s, but the cluster has {cluster.get(name, 0):g}."
            for name, amount in wanted.items()
            if amount > cluster.get(name, 0)
        )

    def _require_open(self) -> None:
        if self._closed:
            raise UsageError(self.STOPPED)
        running_ray()  # after a shutdown, the next call would start Ray by itself


class _Actor:
    """The object lives in one thread, so that this one is free to notice when it hangs."""

    def __init__(self) -> None:
        if REAL_HOME in os.environ:
            os.environ["HOME"] = os.environ[REAL_HOME]
        self._thread = ThreadPoolExecutor(1)
        self._server: Any = None

    def ping(self) -> None:
        pass

    def build(self, factory: bytes) -> Failure | None:
        try:
            self._server = self._thread.submit(lambda: pickle.loads(factory)()).result()
        except Exception as error:
            return Failure.of(error)
        return None

    def call(self, method: str, timeout: float | None, *args: Any) -> Any:
        began, work = time.monotonic(), self._thread.submit(lambda: getattr(self._server, method)(*args))
        try:
            while timeout is not None and not work.done():
                with contextlib.suppress(TimeoutError):
                    work.exception(_LOOK_SECONDS)
                if not work.done() and time.monotonic() - max(began, self._server.pulse[0]) > timeout:
                    raise WorkerTimeoutError(f"it did not answer within {timeout:g} s.")
            return work.result()
        except Exception as error:
            return Failure.of(error)
