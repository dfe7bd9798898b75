"""A sweep's runs on this machine, each in one of a few processes that last.

A process has one run at a time, since the random streams are global. The user's code may keep state in any
module, so each run of it has a new process. On Linux that is a fork of a worker that has only imported
Paceline, which saves the seconds that importing torch takes.
"""

import collections
import contextlib
import dataclasses
import functools
import os
import signal
import sys
import time
from collections.abc import Iterable

import cloudpickle
import torch

from paceline.errors import UsageError, WorkerError
from paceline.experiments.sweeps.runner import Needs, Order, Report, Runner
from paceline.workers import WorkerGroup

_STARTED_AT_FIRST = 4
_CAN_FORK = sys.platform == "linux"  # macOS's own libraries crash in a fork


@dataclasses.dataclass(frozen=True)
class Room:
    """`gpus` are as `CUDA_VISIBLE_DEVICES` names them. Given `jobs`, just that many runs go at once."""

    cores: int
    gpus: tuple[str, ...]
    jobs: int | None

    @classmethod
    def here(cls, jobs: int | None) -> "Room":
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        count, named = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
        return cls(cores, tuple(named.split(",") if named else map(str, range(count)))[:count], jobs)

    def places_for(self, needs: Needs, busy: Iterable[tuple[Needs, str | None]]) -> list[str | None]:
        """Returns where it may start now: each place is its GPUs, with commas, or None if it needs none."""
        taken = list(busy)
        has_cores = sum(own.cores for own, _ in taken) + needs.cores <= self.cores
        if taken and not (len(taken) < self.jobs if self.jobs else has_cores):
            return []
        if not (needs.gpu and self.gpus):
            return [None]
        loads = collections.Counter(gpu for own, place in taken if own.gpu for gpu in str(place).split(","))
        free = sorted((gpu for gpu in self.gpus if self.jobs or not loads[gpu]), key=loads.__getitem__)
        count = min(needs.gpus, len(self.gpus))
        if len(free) < count:
            return []
        if count > 1:
            return [",".join(gpu for gpu in self.gpus if gpu in free[:count])]
        return [gpu for gpu in free if loads[gpu] == loads[free[0]]]


@dataclasses.dataclass
class _Worker:
    gpu: str | None
    is_ready: bool = False
    work: tuple[str, Order] | None = None
    has_computed: bool = False
    """If so, it may have thread pools or a CUDA context, which do not survive a fork."""

    def suits(self, order: Order, places: list[str | None]) -> bool:
        return not (self.has_computed and order.has_outside_code) and (None in places or self.gpu in places)


class Machine:
    """`threads` is how many a run may choose for itself. `is_pinned`: the runs name their GPU themselves."""

    def __init__(self, room: Room, threads: int, runs: int, is_pinned: bool = False) -> None:
        self._room, self._threads, self._is_pinned = room, threads, is_pinned
        self._group, self._workers = WorkerGroup([], []), list[_Worker]()
        self._waiting: collections.deque[tuple[str, Order]] = collections.deque()
        for _ in range(min(room.jobs or room.cores, runs, _STARTED_AT_FIRST)):
            self._add_worker(next(iter(room.gpus), None))

    @property
    def running(self) -> list[Order]:
        return [worker.work[1] for worker in self._workers if worker.work]

    def require_gpus(self, needs: Needs) -> None:
        if needs.gpus > (found := torch.cuda.device_count() if self._is_pinned else len(self._room.gpus)) > 0:
            raise UsageError(
                f"No run was started. {needs.gpus} learners need a GPU each, but there are {found}. "
                "Use fewer, or --device cpu."
            )

    def submit(self, order: Order, method: str = "run") -> None:
        self._waiting.append((method, order))

    def wait(self, seconds: float) -> list[tuple[Order, Report]]:
        """Returns the orders that ended within that time, with their reports."""
        self._start_what_fits()
        try:
            answer = self._group.receive(patience=seconds)
        except WorkerError as error:
            worker = self._workers[error.worker]
            if not worker.is_ready:  # then no other would start either
                raise
            work, worker.work = worker.work, None
            self._restart(error.worker, worker.gpu)
            return [(work[1], Report(str(error)))] if work else []
        if answer is None:
            return []
        index, report = answer
        worker = self._workers[index]
        if not worker.is_ready:
            worker.is_ready = True
            self._send(index)
            return []
        assert worker.work
        order, worker.work = worker.work[1], None
        is_spent = order.has_outside_code or order.needs.own_process or report.needs.own_process
        if worker.has_computed and (is_spent or (report.error and order.needs.gpu)):
            self._restart(index, worker.gpu)
        return [(order, report)]

    def stop(self, patience: float) -> None:
        """Have each run write a checkpoint and end, as it does when it is sent SIGTERM."""
        busy = {index for index, worker in enumerate(self._workers) if worker.work and worker.is_ready}
        for index in busy:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._group.pids[index], signal.SIGTERM)
        deadline = time.monotonic() + patience
        while busy and (left := deadline - time.monotonic()) > 0:
            try:
                index, _ = self._group.receive(patience=left) or (-1, None)
            except WorkerError as error:
                self._group.forget(index := error.worker)
            busy.discard(index)

    def close(self) -> None:
        self._group.close()

    def _start_what_fits(self) -> None:
        while self._waiting:
            busy = [(worker.work[1].needs, worker.gpu) for worker in self._workers if worker.work]
            if not (places := self._room.places_for(self._waiting[0][1].needs, busy)):
                return
            method, order = self._waiting.popleft()
            index = self._idle_worker(order, places)
            self._workers[index].work = (method, order)
            self._send(index)

    def _idle_worker(self, order: Order, places: list[str | None]) -> int:
        """A process keeps the GPUs that it was started with."""
        idle = [index for index, worker in enumerate(self._workers) if not worker.work]
        if fitting := [index for index in idle if self._workers[index].suits(order, places)]:
            return max(fitting, key=lambda index: self._workers[index].is_ready)
        place = places[0] or next(iter(self._room.gpus), None)
        if idle:
            self._restart(idle[0], place)
            return idle[0]
        return self._add_worker(place)

    def _send(self, index: int) -> None:
        if not ((worker := self._workers[index]).is_ready and worker.work):
            return
        method, order = worker.work
        if order.has_outside_code and _CAN_FORK:
            self._group.send(index, "in_child", method, cloudpickle.dumps(order))
        else:
            worker.has_computed = True
            self._group.send(index, method, order)

    def _add_worker(self, gpu: str | None) -> int:
        self._workers.append(_Worker(gpu))
        return self._group.add(self._runner_on(gpu), "Its process")

    def _restart(self, index: int, gpu: str | None) -> None:
        self._workers[index] = _Worker(gpu)
        self._group.restart(index, self._runner_on(gpu))

    def _runner_on(self, gpu: str | None) -> functools.partial[Runner]:
        return functools.partial(Runner, self._threads, None if self._is_pinned else gpu)
