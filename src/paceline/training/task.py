"""The envs of a run, built as its settings say: to collect from, and to evaluate on."""

import contextlib
import copy
import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import nn

from paceline import seeding, spaces
from paceline.collect import (
    Collector,
    MultiAsyncCollector,
    MultiSyncCollector,
    RayCollector,
    evaluate,
    policies,
    share_gpus,
)
from paceline.envs import BatchedEnv, make_env, sources, transforms
from paceline.errors import UsageError
from paceline.settings import CollectSettings, ImageSettings, Settings, group
from paceline.training.protocols import AnyCollector
from paceline.workers.ray_cluster import connected

_DEFAULT_WORKERS = 2


class Task:
    """`env` is what a local collector steps. With any other it serves for the spaces, and to evaluate.

    `settings` are those given, with the numbers of envs and workers settled. `insist`: the user chose the
    former, so it must hold.
    """

    def __init__(self, source: Any, settings: Settings, insist: bool = False) -> None:
        self.source, self._stack = source, contextlib.ExitStack()
        collect = settings.find(CollectSettings)
        self._remote = collect is not None and collect.collector != "local"
        self._evaluation_env: BatchedEnv | None = None
        workers = settings.run.workers or _DEFAULT_WORKERS * self._remote
        count = settings.run.num_envs
        if not insist and isinstance(source, list | tuple):
            count = len(source)
        elif not insist:
            count = -(-count // workers) * workers if self._remote else max(count, workers)
        self.settings = settings.changed(num_envs=count, workers=workers)
        self._check(collect)

        if self._remote:
            self.env = self._evaluation_env = self._build(self._evaluation_count(), 0)
        else:
            self.env = self._build(None if sources.is_ready(source) and not insist else count, workers)
            self.settings = self.settings.changed(num_envs=self.env.num_envs)
        self.env.seed(settings.run.seed)

    def collector(self, policy: nn.Module, **options: Any) -> AnyCollector:
        run, collect = self.settings.run, self.settings.require(CollectSettings)
        # Beside an env on the host, a small policy acts faster there than a GPU can be reached.
        is_small = self.settings.is_small(self.env.observation_space)
        to_host = torch.device(run.device).type != "cpu" and self.env.device is None and is_small
        options["policy_device"] = "cpu" if to_host else None
        if not self._remote:
            return Collector(self.env, policy, collect.rollout_steps, **options)

        options |= self._env_options()
        options |= {"step_timeout": run.env.step_timeout, "max_restarts": collect.max_restarts}
        options |= {"max_lag": collect.max_lag} if collect.lags else {}
        if run.device == "cuda" and not to_host:
            options["policy_device"] = share_gpus(run.workers)[1]
        kind: Any = MultiAsyncCollector if collect.lags else MultiSyncCollector
        if collect.collector == "ray":
            kind, options = RayCollector, options | self._join_ray(collect, policy)
        shape = (run.workers, run.num_envs // run.workers, collect.rollout_steps)
        return self._stack.enter_context(kind(self.source, policy, *shape, run.seed, **options))

    def evaluate(
        self, policy: nn.Module, episodes: int, *, seed: int | None = None, apart: bool = False
    ) -> list[float]:
        """`apart`: on envs of their own if any can be built, so that training's episodes go on."""
        if apart and self._evaluation_env is None and not sources.is_ready(self.source):
            self._evaluation_env = self._build(self._evaluation_count(), 0)
        seed = seeding.derive(self.settings.run.seed, "evaluation") if seed is None else seed
        return evaluate((apart and self._evaluation_env) or self.env, policy, episodes, seed=seed)

    def close(self) -> None:
        self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check(self, collect: CollectSettings | None) -> None:
        run = self.settings.run
        if run.env.pixels and not str(self.source).startswith("dmc/"):
            raise UsageError(
                "pixels applies to dmc/ tasks only. For others, have the env return its picture."
            )
        if self._remote and sources.is_ready(self.source):
            raise UsageError(
                "Workers build their own envs: give an id or a function, or use collector local."
            )
        if self._remote and run.num_envs % run.workers:
            raise UsageError(f"num_envs, {run.num_envs}, must be a multiple of workers, {run.workers}.")
        if collect and collect.max_restarts and not self._remote:
            raise UsageError("max_restarts needs --collector sync, async or ray.")
        if collect and collect.ray.ray_address and collect.collector != "ray":
            raise UsageError("ray_address needs --collector ray.")
        if any(worker >= run.workers * self._remote for worker in run.profiling.profile_workers):
            raise UsageError(
                "profile_workers must be among the workers of a sync or async collector, from 0."
            )

    def _join_ray(self, collect: CollectSettings, policy: nn.Module) -> dict[str, Any]:
        """Returns the collector's options."""
        run, ray = self.settings.run, collect.ray
        self._stack.enter_context(connected(ray.ray_address, math.ceil(run.workers * ray.ray_cpus)))
        options: dict[str, Any] = {"sync": not collect.lags, "start_timeout": ray.ray_timeout}
        options |= {"cpus_per_worker": ray.ray_cpus, "gpus_per_worker": ray.ray_gpus}
        options["policy_device"] = "cuda" if ray.ray_gpus else "cpu"
        if run.device != "cpu":  # a copy on the GPU could not be unpickled on a node that has none
            options["policy_factory"] = policies.copier(copy.deepcopy(policy).cpu())
        return options

    def _evaluation_count(self) -> int | None:
        run = self.settings.run
        is_list = isinstance(self.source, list | tuple)
        return None if is_list else max(1, min(run.report.eval_episodes, run.num_envs))

    def _build(self, count: int | None, workers: int) -> BatchedEnv:
        run = self.settings.run
        timeout = None if run.workers and not workers else run.env.step_timeout
        env = make_env(self.source, count, workers, step_timeout=timeout, **self._env_options())
        return env if sources.is_ready(self.source) else self._stack.enter_context(env)  # else the caller's

    def _env_options(self) -> dict[str, Any]:
        """For `make_env`. Images are brought to size where the env steps, once, and stay `uint8`."""
        env, images = self.settings.run.env, self.settings.find(ImageSettings)
        steps: list[Any] = [transforms.ActionRepeat(env.action_repeat)] if env.action_repeat > 1 else []
        steps += [transforms.StepLimit(env.step_limit)] if env.step_limit else []
        steps += [transforms.FrameStack(env.frame_stack)] if env.frame_stack > 1 else []
        arguments = env.env_kwargs | ({"pixels": True} if env.pixels else {})
        if images and env.pixels:
            arguments = {"size": images.image_size or 64, "fast_render": images.fast_render} | arguments
        elif images and images.image_size:
            steps.append(functools.partial(_resized, images.image_size))
        return {"transforms": steps, "env_kwargs": arguments}


@dataclasses.dataclass(frozen=True)
class _WithImages(Settings):
    images: ImageSettings = group()


def settings_to_play(values: Mapping[str, object], most_envs: int = 1) -> Settings:
    """Of any algorithm's flat settings, those that build its envs in this process."""
    kind = _WithImages if ImageSettings.described().keys() <= values.keys() else Settings
    settings = kind.read(
        {name: values[name] for name in kind.described().keys() & values.keys() - {"preset"}}
    )
    count = min(most_envs, settings.run.num_envs)
    return settings.changed(num_envs=count, workers=0, step_timeout=None, profile_workers=())


def _resized(size: int, env: BatchedEnv) -> BatchedEnv:
    return transforms.Resize(size)(env) if spaces.has_images(env.observation_space) else env
