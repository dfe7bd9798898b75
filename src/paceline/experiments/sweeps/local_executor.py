"""Trains a sweep's runs on this machine, in a pool of worker processes.

A process has one run at a time, since the RNGs are global. The user's code may keep state in any
module, so each run of such code gets a new process. On Linux that is a fork of a worker that has only
imported Paceline, which saves the seconds that importing torch takes.
"""

import collections
import contextlib
import dataclasses
import functools
import math
import os
import signal
import sys
import time

import cloudpickle
import torch

from paceline.errors import UsageError, WorkerError
from paceline.experiments.sweeps.runner import Needs, RunOutcome, RunSpec, SweepWorker
from paceline.runtime.machine import available_memory, usable_cores
from paceline.workers import WorkerGroup

_INITIAL_WORKERS = 4
_SHARE_OF_FREE_MEMORY = 0.8
_CAN_FORK = sys.platform == "linux"  # macOS's own libraries crash in a fork


@dataclasses.dataclass(frozen=True)
class Resources:
    """Holds the cores, GPUs and memory that runs may use. Given `jobs`, exactly that many go at once."""

    cores: int
    gpus: tuple[str, ...]
    """Names the GPUs as `CUDA_VISIBLE_DEVICES` does."""
    jobs: int | None
    memory: float = math.inf

    @classmethod
    def of_this_machine(cls, jobs: int | None) -> "Resources":
        count, named = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
        gpus = tuple(named.split(",") if named else map(str, range(count)))[:count]
        return cls(usable_cores(), gpus, jobs, _SHARE_OF_FREE_MEMORY * available_memory())

    def at_once(self, needs: Needs) -> int:
        """Returns how many runs with these needs go at once."""
        return self.jobs or max(int(min(self.cores // needs.cores, self.memory / max(needs.memory, 1))), 1)

    def with_spare_cores(self, needs: Needs, runs: int) -> Needs:
        """Gives a run its share of the cores that so many `runs` would leave idle, for `workers=auto`."""
        return dataclasses.replace(
            needs, cores=max(needs.cores, self.cores // min(self.at_once(needs), runs))
        )

    def placements_for(self, needs: Needs, busy: list[tuple[Needs, str | None]]) -> list[str | None]:
        """Returns the sets of GPUs that a run may start on now, with commas; or `[None]` if it needs none."""
        has_cores = sum(other.cores for other, _ in busy) + needs.cores <= self.cores
        has_memory = sum(other.memory for other, _ in busy) + needs.memory <= self.memory
        if busy and not (len(busy) < self.jobs if self.jobs else has_cores and has_memory):
            return []
        if not (needs.gpu and self.gpus):
            return [None]
        loads = collections.Counter(gpu for run, gpus in busy if run.gpu for gpu in str(gpus).split(","))
        free = sorted((gpu for gpu in self.gpus if self.jobs or not loads[gpu]), key=loads.__getitem__)
        count = min(needs.gpus, len(self.gpus))
        if len(free) < count:
            return []
        if count > 1:
            return [",".join(gpu for gpu in self.gpus if gpu in free[:count])]
        return [gpu for gpu in free if loads[gpu] == loads[free[0]]]


@dataclasses.dataclass
class _PoolSlot:
    """Tracks one worker process: its GPUs, and the method and run that it is working on."""

    gpu: str | None
    is_ready: bool = False
    work: tuple[str, RunSpec] | None = None
    has_computed: bool = False
    """Is true if the process may have thread pools or a CUDA context, which do not survive a fork."""

    def suits(self, spec: RunSpec, placements: list[str | None]) -> bool:
        has_right_gpus = None in placements or self.gpu in placements
        return has_right_gpus and not (self.has_computed and spec.has_outside_code)


class LocalExecutor:
    """Trains runs in worker processes on this machine, as many at once as the resources allow.

    `threads` is how many threads a run may choose. `is_pinned` says that the runs name their own GPU.
    """

    def __init__(self, resources: Resources, threads: int, runs: int, is_pinned: bool = False) -> None:
        self._resources, self._threads, self._is_pinned = resources, threads, is_pinned
        self._group, self._workers = WorkerGroup([], []), list[_PoolSlot]()
        self._waiting: collections.deque[tuple[str, RunSpec]] = collections.deque()
        for _ in range(min(resources.jobs or resources.cores, runs, _INITIAL_WORKERS)):
            self._add_worker(next(iter(resources.gpus), None))

    @property
    def running(self) -> list[RunSpec]:
        return [worker.work[1] for worker in self._workers if worker.work]

    def require_gpus(self, needs: Needs) -> None:
        available = torch.cuda.device_count() if self._is_pinned else len(self._resources.gpus)
        if 0 < available < needs.gpus:
            raise UsageError(
                f"No run was started. {needs.gpus} learners need a GPU each, but there are {available}. "
                "Use fewer, or --device cpu."
            )

    def submit(self, spec: RunSpec, method: str = "run") -> None:
        self._waiting.append((method, spec))

    def wait(self, seconds: float) -> list[tuple[RunSpec, RunOutcome]]:
        self._start_what_fits()
        try:
            answer = self._group.receive(patience=seconds)
        except WorkerError as error:
            worker = self._workers[error.worker]
            if not worker.is_ready:  # then no other would start either
                raise
            work, worker.work = worker.work, None
            self._restart(error.worker, worker.gpu)
            return [(work[1], RunOutcome(str(error)))] if work else []
        if answer is None:
            return []
        index, outcome = answer
        worker = self._workers[index]
        if not worker.is_ready:  # a worker's first answer only says that it has started
            worker.is_ready = True
            self._send(index)
            return []
        assert worker.work
        spec, worker.work = worker.work[1], None
        must_restart = spec.has_outside_code or spec.needs.own_process or outcome.needs.own_process
        if worker.has_computed and (must_restart or (outcome.error and spec.needs.gpu)):
            self._restart(index, worker.gpu)
        return [(spec, outcome)]

    def stop(self, patience: float) -> None:
        """Sends each run SIGTERM, at which it writes a checkpoint and ends, and waits for that."""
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
            if not (placements := self._resources.placements_for(self._waiting[0][1].needs, busy)):
                return
            method, spec = self._waiting.popleft()
            index = self._idle_worker(spec, placements)
            self._workers[index].work = (method, spec)
            self._send(index)

    def _idle_worker(self, spec: RunSpec, placements: list[str | None]) -> int:
        """Returns a worker for the run. It may restart one, since a process cannot change its GPUs."""
        idle = [index for index, worker in enumerate(self._workers) if not worker.work]
        if suitable := [index for index in idle if self._workers[index].suits(spec, placements)]:
            return max(suitable, key=lambda index: self._workers[index].is_ready)
        placement = placements[0] or next(iter(self._resources.gpus), None)
        if idle:
            self._restart(idle[0], placement)
            return idle[0]
        return self._add_worker(placement)

    def _send(self, index: int) -> None:
        if not ((worker := self._workers[index]).is_ready and worker.work):
            return
        method, spec = worker.work
        if spec.has_outside_code and _CAN_FORK:
            self._group.send(index, "call_in_fork", method, cloudpickle.dumps(spec))
        else:
            worker.has_computed = True
            self._group.send(index, method, spec)

    def _add_worker(self, gpu: str | None) -> int:
        self._workers.append(_PoolSlot(gpu))
        return self._group.add(self._worker_factory(gpu), "Its process")

    def _restart(self, index: int, gpu: str | None) -> None:
        self._workers[index] = _PoolSlot(gpu)
        self._group.restart(index, self._worker_factory(gpu))

    def _worker_factory(self, gpu: str | None) -> functools.partial[SweepWorker]:
        return functools.partial(SweepWorker, self._threads, None if self._is_pinned else gpu)
