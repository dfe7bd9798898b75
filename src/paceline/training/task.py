"""The envs of a run, built as its settings say: to collect from, and to evaluate on."""

import contextlib
import copy
import dataclasses
import math
from typing import Any, Literal, Self

import torch

from paceline import seeding
from paceline.collect import (
    Collector,
    MultiAsyncCollector,
    MultiSyncCollector,
    RayCollector,
    evaluate,
    policies,
    share_gpus,
)
from paceline.envs import BatchedEnv, make_env, sources
from paceline.errors import UsageError
from paceline.settings.fields import Settings, setting
from paceline.workers.ray_cluster import connected

_DEFAULT_WORKERS = 2


@dataclasses.dataclass(frozen=True, kw_only=True)
class OnlineSettings(Settings):
    """Of the algorithms that collect as they learn."""

    collector: Literal["local", "sync", "async", "ray"] = setting(
        "local", "where the policy acts: local (here); in workers, sync (in step) or async; or on ray"
    )
    rollout_steps: int = setting(128, "steps per env between rounds of updates", least=1)
    max_lag: int | None = setting(
        None, "versions of the weights by which async rollouts may lag; auto is twice the workers", least=1
    )
    max_restarts: int = setting(0, "how many of the collector's workers to replace if they fail", least=0)
    ray_address: str | None = setting(
        None, "the cluster's HOST:PORT, or local for a private one; auto is the Ray that is running"
    )
    ray_async: bool = setting(False, "take Ray's rollouts as they are ready, not in step")
    ray_cpus: float = setting(1, "CPUs that each Ray worker reserves", least=0)
    ray_gpus: float = setting(0, "GPUs that each reserves; with any, its policy acts there", least=0)
    ray_timeout: float = setting(60, "seconds that one may wait for room on the cluster", above=0)

    @property
    def lags(self) -> bool:
        """Whether rollouts may come from older weights."""
        return self.collector == "async" or (self.collector == "ray" and self.ray_async)


class Task:
    """`env` is what a local collector steps. With any other it serves for the spaces, and to evaluate.

    `settings` are those given, with the numbers of envs and workers settled. `insist`: the user chose the
    former, so it must hold.
    """

    def __init__(self, source: Any, settings: Any, insist: bool = False) -> None:
        if settings.pixels and not str(source).startswith("dmc/"):
            raise UsageError(
                "pixels applies to dmc/ tasks only. For others, have the env return its picture."
            )
        self.source, self._stack = source, contextlib.ExitStack()
        self._remote = settings.collector != "local"
        self._evaluation_env: BatchedEnv | None = None
        workers = settings.workers or _DEFAULT_WORKERS * self._remote
        count = settings.num_envs
        if not insist and isinstance(source, list | tuple):
            count = len(source)
        elif not insist:
            count = -(-count // workers) * workers if self._remote else max(count, workers)
        if self._remote and sources.is_ready(source):
            raise UsageError(
                "Workers build their own envs: give an id or a function, or use collector local."
            )
        if self._remote and count % workers:
            raise UsageError(f"num_envs, {count}, must be a multiple of workers, {workers}.")
        if not self._remote and isinstance(settings, OnlineSettings) and settings.max_restarts:
            raise UsageError("max_restarts needs --collector sync, async or ray.")
        if getattr(settings, "ray_address", None) and settings.collector != "ray":
            raise UsageError("ray_address needs --collector ray.")
        if any(worker >= workers * self._remote for worker in settings.profile_workers):
            raise UsageError(
                "profile_workers must be among the workers of a sync or async collector, from 0."
            )
        self.settings = dataclasses.replace(settings, num_envs=count)
        if self._remote:
            self.env = self._evaluation_env = self._build(self._evaluation_count(), 0)
        else:
            self.env = self._build(None if sources.is_ready(source) and not insist else count, workers)
            count = self.env.num_envs
        self.env.seed(settings.seed)
        self.settings = dataclasses.replace(settings, num_envs=count, workers=workers)

    def collector(self, policy: Any, **options: Any) -> Any:
        settings, small = self.settings, self.settings.is_small(self.env.observation_space)
        # Beside an env on the host, a small policy acts faster there than a GPU can be reached.
        to_host = torch.device(settings.device).type != "cpu" and self.env.device is None and small
        options["policy_device"] = "cpu" if to_host else None
        if not self._remote:
            return Collector(self.env, policy, settings.rollout_steps, **options)
        more: dict[str, Any] = self.settings.env_options() | {
            "step_timeout": settings.step_timeout,
            "max_restarts": settings.max_restarts,
        }
        if settings.device == "cuda" and not to_host:
            more["policy_device"] = share_gpus(settings.workers)[1]
        kind: Any = MultiAsyncCollector if settings.lags else MultiSyncCollector
        more |= {"max_lag": settings.max_lag} if settings.lags else {}
        if settings.collector == "ray":
            self._stack.enter_context(
                connected(settings.ray_address, math.ceil(settings.workers * settings.ray_cpus))
            )
            kind, device = RayCollector, "cuda" if settings.ray_gpus else "cpu"
            more |= {
                "sync": not settings.lags,
                "policy_device": device,
                "start_timeout": settings.ray_timeout,
            }
            more |= {"cpus_per_worker": settings.ray_cpus, "gpus_per_worker": settings.ray_gpus}
            if settings.device != "cpu":  # a copy on the GPU could not be unpickled on a node that has none
                more["policy_factory"] = policies.copier(copy.deepcopy(policy).cpu())
        shape = (settings.workers, settings.num_envs // settings.workers, settings.rollout_steps)
        return self._stack.enter_context(kind(self.source, policy, *shape, settings.seed, **options | more))

    def evaluate(
        self, policy: Any, episodes: int, *, seed: int | None = None, apart: bool = False
    ) -> list[float]:
        """`apart`: on envs of their own if any can be built, so that training's episodes go on."""
        if apart and self._evaluation_env is None and not sources.is_ready(self.source):
            self._evaluation_env = self._build(self._evaluation_count(), 0)
        seed = seeding.derive(self.settings.seed, "evaluation") if seed is None else seed
        return evaluate((apart and self._evaluation_env) or self.env, policy, episodes, seed=seed)

    def close(self) -> None:
        self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _evaluation_count(self) -> int | None:
        if isinstance(self.source, list | tuple):
            return None
        return max(1, min(self.settings.eval_episodes, self.settings.num_envs))

    def _build(self, count: int | None, workers: int) -> BatchedEnv:
        timeout = (
            None if self._remote or (not workers and self.settings.workers) else self.settings.step_timeout
        )
        env = make_env(self.source, count, workers, step_timeout=timeout, **self.settings.env_options())
        return env if sources.is_ready(self.source) else self._stack.enter_context(env)  # else the caller's
