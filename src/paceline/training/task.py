"""The envs of a run, built as its settings say: to collect from, and to evaluate on."""

import contextlib
import dataclasses
from typing import Any, Literal, Self

import torch

from paceline import seeding
from paceline.collect import Collector, MultiAsyncCollector, MultiSyncCollector, evaluate, share_gpus
from paceline.envs import BatchedEnv, make_env, sources
from paceline.errors import UsageError
from paceline.training.settings import Settings, setting

_DEFAULT_WORKERS = 2


@dataclasses.dataclass(frozen=True, kw_only=True)
class OnlineSettings(Settings):
    """Of the algorithms that collect as they learn."""

    collector: Literal["local", "sync", "async"] = setting(
        "local", "where the policy acts: local (here), or in the workers, sync (in step) or async"
    )
    rollout_steps: int = setting(128, "steps per env between rounds of updates", least=1)
    max_lag: int | None = setting(
        None, "versions of the weights by which async rollouts may lag; auto is twice the workers", least=1
    )
    max_restarts: int = setting(0, "how many sync or async workers to replace if they fail", least=0)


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
        self._remote = getattr(settings, "collector", "local") != "local"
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
        if not self._remote and hasattr(settings, "collector") and settings.max_restarts:
            raise UsageError("max_restarts needs --collector sync or async.")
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
        if settings.collector == "async":
            more["max_lag"] = settings.max_lag
        kind = MultiAsyncCollector if settings.collector == "async" else MultiSyncCollector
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
