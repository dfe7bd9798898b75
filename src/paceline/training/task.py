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

from paceline import reading, seeding, tree
from paceline.collect import (
    Collector,
    MultiAsyncCollector,
    MultiSyncCollector,
    RayCollector,
    policies,
    share_gpus,
)
from paceline.collect.evaluation import Watch, watched_returns
from paceline.envs import BatchedEnv, make_env, references, sources, transforms
from paceline.errors import UsageError
from paceline.settings import CollectSettings, ImageSettings, Settings, group
from paceline.training.protocols import AnyCollector
from paceline.training.runtime import isolated
from paceline.workers.ray_cluster import connected

_DEFAULT_WORKERS = 2
# Atari envs' arguments with which a score would be that of one life.
_TRAINING_AIDS = ("episodic_life", "terminal_on_life_loss")


class Task:
    """`env` is what a local collector steps. With any other, it serves only for the spaces.

    `settings` are those given, with the numbers of envs and workers settled. `insist`: the user chose the
    former, so it must hold.
    """

    def __init__(self, source: Any, settings: Settings, insist: bool = False) -> None:
        self._stack, self._env_kwargs = contextlib.ExitStack(), settings.run.env.env_kwargs
        if references.file_of(source):  # an env may change the working directory
            source = references.name_of(source)
        if settings.run.env.standard_atari:
            source, self._env_kwargs = sources.with_standard_atari(source, self._env_kwargs)
        elif str(source).startswith("envpool/") and sources.family_of(source) == "atari":
            self._env_kwargs = {"repeat_action_probability": 0.0, "reward_clipping": False} | self._env_kwargs
        self.source, self._collects = source, settings.find(CollectSettings) is not None
        collect = settings.find(CollectSettings)
        self._remote = collect is not None and collect.collector != "local"
        workers = settings.run.workers or _DEFAULT_WORKERS * self._remote
        count = settings.run.num_envs
        if not insist and isinstance(source, list | tuple):
            count = len(source)
        elif not insist:
            count = -(-count // workers) * workers if self._remote else max(count, workers)
        self.settings = settings.changed(num_envs=count, workers=workers)
        self._check(collect)

        if self._remote:
            self.env = self._build(None if isinstance(source, list | tuple) else 1, 0)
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

    @functools.cached_property
    def evaluation_env(self) -> BatchedEnv | None:
        """Simulators that training does not use, or None if no more can be had. Workers guard both alike."""
        run, is_list = self.settings.run, isinstance(self.source, list | tuple)
        if not (self._collects or run.num_envs > run.report.eval_episodes):
            return self.env
        if sources.is_ready(self.source) or (self.env.device is not None and not self._remote):
            return None if self._collects else self.env
        count = len(self.source) if is_list else max(1, min(run.report.eval_episodes, run.num_envs))
        workers = min(run.workers, 1 if self._remote else count) if self.env.device is None else 0
        count = count if sources.takes_any_count(self.source, self.env) else run.num_envs
        with isolated(run.seed):
            env = self._build(count, workers, to_evaluate=True)
        is_shared = not {*map(id, env.layers())}.isdisjoint(map(id, self.env.layers()))
        return None if is_shared and self._collects and not self._remote else env

    def drop_evaluation_env(self) -> None:
        if (env := vars(self).pop("evaluation_env", None)) not in (None, self.env):
            env.close()

    def evaluate(
        self,
        policy: nn.Module,
        episodes: int,
        env: BatchedEnv | None = None,
        seed: int | None = None,
        watch: Watch | None = None,
    ) -> list[float]:
        """By default on `self.env`. The global random streams stay as they are."""
        seed = seeding.derive(self.settings.run.seed, "evaluation") if seed is None else seed
        with isolated(seed):
            return watched_returns(env or self.env, policy, episodes, seed, watch=watch)

    def env_for_last_evaluation(self, is_changed: bool) -> BatchedEnv:
        """Training's own, if they serve as well. `is_changed`: a callback has set something in them."""
        run = self.settings.run
        has_aids = not self._env_kwargs.keys().isdisjoint(_TRAINING_AIDS)
        is_unfit = self._remote or is_changed or has_aids or run.num_envs > run.report.eval_episodes
        return (self.evaluation_env if is_unfit or "evaluation_env" in vars(self) else None) or self.env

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

    def _build(self, count: int | None, workers: int, to_evaluate: bool = False) -> BatchedEnv:
        run, options = self.settings.run, self._env_options()
        if to_evaluate:
            options["env_kwargs"] = _without_training_aids(options["env_kwargs"])
        timeout = None if run.workers and not workers else run.env.step_timeout
        env = make_env(self.source, count, workers, step_timeout=timeout, **options)
        return env if sources.is_ready(self.source) else self._stack.enter_context(env)  # else the caller's

    def _env_options(self) -> dict[str, Any]:
        """For `make_env`. Images are brought to size where the env steps, once, and stay `uint8`."""
        env, images = self.settings.run.env, self.settings.find(ImageSettings)
        steps: list[Any] = [transforms.ActionRepeat(env.action_repeat)] if env.action_repeat > 1 else []
        steps += [transforms.StepLimit(env.step_limit)] if env.step_limit else []
        steps += [transforms.FrameStack(env.frame_stack)] if env.frame_stack > 1 else []
        arguments = self._env_kwargs | ({"pixels": True} if env.pixels else {})
        if images and env.pixels:
            arguments = {"size": images.image_size or 64, "fast_render": images.fast_render} | arguments
        elif images and images.image_size:
            steps.append(functools.partial(_resized, images.image_size, env.read_as, env.frame_stack))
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
    env_kwargs = _without_training_aids(settings.run.env.env_kwargs)
    return settings.changed(
        num_envs=count, env_kwargs=env_kwargs, workers=0, step_timeout=None, profile_workers=()
    )


def _without_training_aids(env_kwargs: dict[str, Any]) -> dict[str, Any]:
    return {name: False if name in _TRAINING_AIDS else value for name, value in env_kwargs.items()}


def _resized(size: int, read_as: reading.ReadAs, frames: int, env: BatchedEnv) -> BatchedEnv:
    space = env.observation_space
    paths = reading.pictures(space, reading.decided(space, read_as, frames, only_bytes=True))
    if "*" in read_as and paths:  # as in the runs that lack that setting
        return transforms.Resize(size)(env)
    return transforms.Resize(size, keys=[tree.name(path) for path in paths])(env) if paths else env
