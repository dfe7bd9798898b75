"""Starts a run's other learners from the process that called `train`, unless `torchrun` has."""

import contextlib
import dataclasses
import functools
import math
import socket
import sys
import tempfile
from types import TracebackType
from typing import Self

import torch

from paceline.distributed import ALONE, Ranks
from paceline.distributed.shared_sums import SharedSumsHandle
from paceline.errors import UsageError
from paceline.launch.ranks import rendezvous
from paceline.launch.ranks.rendezvous import RankInfo, Torchrun
from paceline.launch.ranks.replica_main import ReplicaProcess, ReplicaSpec
from paceline.launch.request import Request
from paceline.settings import CollectSettings, Settings
from paceline.workers import WorkerGroup
from paceline.workers.process import require_room
from paceline.workers.ray_cluster import connected, is_running, running_ray
from paceline.workers.ray_group import RayGroup


class Launcher:
    """Starts the replicas, here or on Ray, and ends them on exit.

    Enter it before the env is built, so that the replicas start up meanwhile.
    """

    def __init__(self, request: Request, settings: Settings) -> None:
        self._request, self._run = request, settings.run
        self._collect = settings.find(CollectSettings)
        self._processes, self._membership = contextlib.ExitStack(), contextlib.ExitStack()
        self._ranks, self._is_on_ray = ALONE, False
        self._group: WorkerGroup | RayGroup | None = None
        self._rank_infos: list[RankInfo] = []

    def __enter__(self) -> Self:
        try:
            if self._run.learners > 1:
                self._start()
        except BaseException:
            self.__exit__(*sys.exc_info())
            raise
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        with self._processes:
            self._membership.__exit__(kind, error, trace)

    def join(self, share: Settings) -> Ranks:
        """Connects to the replicas, and sends them what to build. `share` is one learner's final settings."""
        if self._run.learners == 1:
            return ALONE
        _require_gpus(share, self._run.learners if self._rank_infos else 1)
        if self._is_on_ray:
            self._start_on_ray(share)
        if (group := self._group) is not None:
            group.gather()
            for index, info in enumerate(self._rank_infos[1:]):
                group.send(index, "run", info)
            own, self._rank_infos = (
                self._rank_infos[0],
                [],
            )  # Otherwise the replicas' sockets would stay open here.
            self._ranks = self._membership.enter_context(own.joined(lambda: group.receive(patience=0.0)))
        self._ranks.broadcast(ReplicaSpec.of(self._request, share, with_files=self._is_on_ray))
        return self._ranks

    def dismiss(self) -> None:
        """Lets the replicas go once training has ended. They close their envs while the leader evaluates."""
        self._membership.close()

    def _start(self) -> None:
        run, collect = self._run, self._collect
        if job := Torchrun.current():
            self._ranks = self._membership.enter_context(
                job.rank_info(run.learners, run.learner_timeout).joined()
            )
            return
        address = collect.ray.ray_address if collect else None
        self._is_on_ray = bool(address or (collect and collect.collector == "ray") or _is_ray_driver())
        if self._is_on_ray:
            cpus_per_worker = collect.ray.ray_cpus if collect else 0
            for_workers = math.ceil(2 * max(run.workers or 0, run.learners) * cpus_per_worker)
            self._processes.enter_context(connected(address, run.learners + for_workers))
        else:
            self._start_here()

    def _start_here(self) -> None:
        count, timeout = self._run.learners, self._run.learner_timeout
        folder = self._processes.enter_context(tempfile.TemporaryDirectory(prefix="paceline-"))
        store = functools.partial(rendezvous.file_store, f"{folder}/store")
        seats = SharedSumsHandle.for_each(count)
        self._rank_infos = [RankInfo(x.rank, count, timeout, store, True, gpu=x.rank, seat=x) for x in seats]
        self._group = self._processes.enter_context(contextlib.closing(WorkerGroup([], [])))
        for name in self._names():
            self._group.add(ReplicaProcess, name)

    def _start_on_ray(self, share: Settings) -> None:
        run, collect, host = share.run, share.find(CollectSettings), running_ray().util.get_node_ip_address()
        own_workers = 0 if collect and collect.collector == "ray" else run.workers or 0
        resources = {
            "num_cpus": max(run.compute.threads or 1, own_workers),
            "num_gpus": int(_is_on_gpu(share)),
        }
        patience = collect.ray.ray_timeout if collect else run.learner_timeout
        names = self._names()
        self._group = RayGroup([ReplicaProcess] * len(names), names, resources, patience)  # type: ignore[arg-type]
        self._processes.callback(self._group.close)

        listener = self._processes.enter_context(socket.create_server((host, 0)))
        store = functools.partial(rendezvous.tcp_store, host, listener.getsockname()[1])
        info = RankInfo(
            0, run.learners, run.learner_timeout, functools.partial(store, None), rendezvous.is_loopback(host)
        )
        self._rank_infos = [dataclasses.replace(info, rank=rank) for rank in range(run.learners)]
        self._rank_infos[0] = dataclasses.replace(info, open_store=functools.partial(store, listener))

    def _names(self) -> list[str]:
        return [f"Learner {rank}" for rank in range(1, self._run.learners)]


def require_room_for_processes(settings: Settings, runs: int = 1) -> None:
    """Raises if this machine cannot hold the learners and workers of so many `runs` at once."""
    run, collect = settings.run, settings.find(CollectSettings)
    address, collector = (collect.ray.ray_address, collect.collector) if collect else (None, "local")
    has_cluster = address != "local" and bool(address or collector == "ray" or _is_ray_driver())
    if run.learners > 1 and (has_cluster or Torchrun.current()):
        return  # They may be spread over many machines.
    workers = 0 if has_cluster and collector == "ray" else run.workers or 0
    counts = {"jobs": runs - 1, "learners": run.learners - 1, "workers": workers}
    with_torch = run.learners + (0 if collector == "local" else workers)
    flags = " or ".join(f"--{name}" for name, count in counts.items() if count)
    require_room(runs * (run.learners + workers) - 1, flags, with_torch=runs * with_torch - 1)


def _is_ray_driver() -> bool:
    """Returns whether this is a Ray driver. A Ray task, such as a sweep's run, keeps to its own node."""
    return is_running() and (ray := running_ray()).get_runtime_context().worker.mode == ray.SCRIPT_MODE


def _is_on_gpu(settings: Settings) -> bool:
    return torch.device(settings.run.device).type == "cuda"


def _require_gpus(settings: Settings, here: int) -> None:
    if _is_on_gpu(settings) and (found := torch.cuda.device_count()) < here:
        raise UsageError(
            f"{here} learners need a GPU each, but there are {found}. Use fewer, or --device cpu."
        )
