"""Builds a run's envs as its settings say, and the collector and the evaluations that use them."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any, Self

import torch
from gymnasium import Space
from torch import nn

from paceline.collect import (
    Collector,
    Episodes,
    MultiAsyncCollector,
    MultiSyncCollector,
    RayCollector,
    share_gpus,
)
from paceline.collect.base import BaseCollector
from paceline.collect.evaluation import ProgressCallback, play_episodes
from paceline.envs import BatchedEnv, make_env, ordering, own_rewards, statistics
from paceline.envs.goals import Goals, require_goals
from paceline.envs.make import env_builder
from paceline.envs.parallel import Build
from paceline.envs.sources import EnvLike, source_of
from paceline.envs.state import carry_over
from paceline.envs.state.batch import Mirror
from paceline.envs.statistics import Statistics
from paceline.envs.teams.team_spec import largest_agents_space, team_spec_of
from paceline.envs.transforms.base import without_run_transforms
from paceline.errors import UsageError
from paceline.nn.team import TeamPolicy
from paceline.runtime import seeding
from paceline.settings import CollectSettings, Settings
from paceline.training.env_plan import EnvPlan, evaluation_setup
from paceline.training.env_statistics import EnvStatistics, evaluating, warn_of_unknown
from paceline.training.isolation import isolated_rng
from paceline.training.teams.opponents import load_opponent, match_to_evaluate
from paceline.workers.ray_cluster import connected, is_running


class RunEnvs:
    """Holds one learner's training envs, and builds others to evaluate in when they are needed.

    `env` is what a local collector steps. A remote collector builds its own, so `env` then only shows the
    spaces. It is built here, unless it is given. `settings` are the share of the learner with this `rank`,
    with the number of envs and the order of agents and keys as they were built.
    """

    def __init__(
        self, source: EnvLike, settings: Settings, rank: int = 0, env: BatchedEnv | None = None
    ) -> None:
        self._given, self._run = source, settings.run
        self._workers = settings.run.workers or 0  # With auto, the envs start out in this process.
        self._is_remote, self._collects = settings.collects_remotely, bool(settings.find(CollectSettings))
        self._stack = contextlib.ExitStack()
        self._evaluation_stack = self._stack.enter_context(contextlib.ExitStack())
        self._mirror: Mirror | None = None
        self._fresh_digest: list[dict[str, int]] | None = None
        self.statistics = EnvStatistics()

        own = _share_of_list(source, rank, settings.run.learners)
        self.env = env or self._build_training_env(own, settings)
        try:
            count = settings.run.num_envs if self._is_remote else self.env.num_envs
            order = ordering.order_of(self.env.observation_space, self.env.action_space)
            self.settings = settings.changed(num_envs=count, **order)
            self._plan = EnvPlan.of(own, self.settings)
            self.source = self._plan.source
            self.evaluation_setup = evaluation_setup(source, self.settings)
            self._evaluation_plan = EnvPlan.of(*self.evaluation_setup)
        except BaseException:
            self.close()
            raise

    @property
    def agent_space(self) -> Space:
        """Is the space of one agent's observations, or the largest if they differ."""
        return largest_agents_space(self.env.observation_space)

    @property
    def normalizes_observations(self) -> bool:
        """Is true if one of the envs' wrappers normalises observations by running statistics."""
        return bool(statistics.of_observations(statistics.gather(self.env)))

    @property
    def reports_own_rewards(self) -> bool:
        """Is true if a wrapper rescales the rewards, and returns are counted from before that wrapper."""
        return own_rewards.is_tapped(self.env.layer_names())

    @property
    def is_evaluated_elsewhere(self) -> bool:
        return self._run.report.eval_env is not None or bool(self._run.report.eval_env_kwargs)

    @property
    def has_one_simulator(self) -> bool:
        """Is true if no second can be built: Isaac Lab refuses one, and other robot simulators fill a GPU."""
        is_robot = bool(self.env.innermost_env.as_robot) and not self._is_remote
        return is_robot or source_of(self.source).is_built

    @property
    def fix_for_one_simulator(self) -> str:
        """Tells the user how to get a second simulator, as the end of a sentence."""
        if self.env.innermost_env.as_robot:
            return "if this simulator allows a second, name it with --eval-env"
        return "give a function that builds a new env each time"

    def with_transforms_of(self, settings: Settings) -> Self:
        """Returns envs for other settings around the same simulator, which keeps its size and wrappers."""
        settings = settings.changed(num_envs=self.settings.run.num_envs, workers=self._run.workers)
        transforms = EnvPlan.of(self._given, settings.changed(wrappers=())).transforms
        env = make_env(without_run_transforms(self.env), seed=self._run.seed, transforms=transforms)
        return type(self)(self._given, settings, env=env)

    def collector(self, policy: nn.Module, **options: Any) -> BaseCollector:
        """Builds the collector that the settings ask for, with these `options` too."""
        run, collect = self.settings.run, self.settings.require(CollectSettings)
        # Beside an env on the host, a small policy acts faster there than a GPU can be reached.
        is_small = self.settings.is_small(self.agent_space)
        acts_on_host = torch.device(run.device).type != "cpu" and self.env.device is None and is_small
        options["policy_device"] = "cpu" if acts_on_host else None
        options["compile"] = self._traces_policies
        collector: BaseCollector
        if self._is_remote:
            if run.device != "cpu" and not acts_on_host:
                has_all_gpus = run.device == "cuda" and run.learners == 1
                options["policy_device"] = share_gpus(self._workers)[1] if has_all_gpus else run.device
            collector = self._stack.enter_context(self._remote_collector(policy, collect, options))
            if self._mirror:
                self._mirror.latest = collector.mirror_first_env(self._mirror.interval)
        else:
            collector = Collector(self.env, policy, collect.rollout_steps, **options)
            if self.env.device is not None:
                collector.stay_on_device(bool(run.compute.cuda_graph), collect.stagger_episodes)
        self.statistics.follow(collector, self.env)
        return collector

    @contextlib.contextmanager
    def playing(self, trained: Statistics) -> Iterator[None]:
        """Makes `env` fit, for the duration, a stored policy that was trained under these statistics."""
        warn_of_unknown(self.env, trained)
        with evaluating(self.env, trained) as self.env:
            yield

    @functools.cached_property
    def evaluation_env(self) -> BatchedEnv | None:
        """Holds envs that training does not step, or None if no more can be built."""
        run = self.settings.run
        needs_others = self._collects or self.is_evaluated_elsewhere
        if not needs_others and run.num_envs <= run.report.eval_episodes:
            return self.env
        if self.has_one_simulator and run.report.eval_env is None:
            return None if needs_others else self.env
        return self._build_evaluation_env()

    def fresh_evaluation_env(self) -> BatchedEnv | None:
        """Returns `evaluation_env`, which is first built anew if it remembers its earlier episodes."""
        env, seed = self.evaluation_env, self._run.seed
        if env is None or not self._may_need_rebuilding(env):
            return env
        with isolated_rng(seed):
            self._fresh_digest = self._fresh_digest or carry_over.digest_after_reset(env, seed)
        with isolated_rng(seed):
            remembers = carry_over.digest_after_reset(env, seed) != self._fresh_digest
        if remembers:
            self.drop_evaluation_env()
            self.evaluation_env = self._build_evaluation_env()
        return self.evaluation_env

    def drop_evaluation_env(self) -> None:
        vars(self).pop("evaluation_env", None)
        self._evaluation_stack.close()

    def env_for_last_evaluation(self, is_changed: bool) -> BatchedEnv:
        """Returns training's envs if they serve as well as new ones. `is_changed` means by a callback."""
        if "evaluation_env" in vars(self):
            return self.fresh_evaluation_env() or self.env
        run = self.settings.run
        needs_new = (
            is_changed
            or self._is_remote
            or self._plan.has_training_aids
            or self.is_evaluated_elsewhere
            or (isinstance(self._given, list | tuple) and run.learners > 1)  # This learner has only some.
            or (run.num_envs > run.report.eval_episodes and self.env.device is None)
            or self._may_need_rebuilding(self.env)
        )
        return (self.evaluation_env if needs_new else None) or self.env

    def evaluate(
        self,
        policy: nn.Module,
        episodes: int,
        env: BatchedEnv | None = None,
        seed: int | None = None,
        watch: ProgressCallback | None = None,
        seeds_each: bool = False,
    ) -> Episodes:
        """Plays episodes in `env`, or by default in `self.env`, and leaves the global RNGs as they are.

        Where the env has two sides, a team that comes alone meets the run's opponent, or else random play.
        """
        agents = team_spec_of((env or self.env).observation_space)
        if agents and agents.sides and isinstance(policy, TeamPolicy):
            policy = match_to_evaluate(policy, load_opponent(self.settings, agents), agents)
        seed = seeding.derive(self._run.seed, "evaluation") if seed is None else seed
        with (
            isolated_rng(seed),
            evaluating(env or self.env, self.statistics.current()) as playing,
            statistics.behind_normalizer(policy),
        ):
            return play_episodes(
                playing,
                policy,
                episodes,
                seed,
                watch=watch,
                compile=self._traces_policies,
                seeds_each=seeds_each,
            )

    def spare_env(self) -> BatchedEnv | None:
        """Builds one more env like training's in this process. Returns None if that cannot be done."""
        source = self.source[:1] if isinstance(self.source, list | tuple) else self.source
        is_fixed = not (self._is_in_workers or source_of(source).takes_any_count(self.env))
        if self.has_one_simulator or self.env.device is not None or is_fixed:
            return None
        return self._build_another(dataclasses.replace(self._plan, source=source), None, 0, self._stack)

    def builder(self) -> Build:
        """Returns a function that builds any share of training's envs in a worker."""
        plan = self._plan
        return env_builder(plan.source, plan.transforms, (), plan.env_kwargs, in_worker=True)[0]

    def goals(self) -> Goals:
        """Returns the goal functions of an env in this process: training's, or a spare that mirrors it."""
        require_goals(self.env.observation_space)
        if not (self._is_in_workers or self._is_remote):
            return Goals.of(self.env)
        if (spare := self.env if self._is_remote else self.spare_env()) is None:
            raise UsageError("hindsight needs one env in this process, to ask for rewards. Use --workers 0.")
        self._mirror = Mirror(spare)
        if not self._is_remote:
            self._mirror.follow(self.env)
        with isolated_rng(self._run.seed):
            spare.reset()
        return Goals.of(spare).after(self._mirror.refresh)

    def close(self) -> None:
        self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _traces_policies(self) -> bool:
        """Is true unless the run has turned compiling off."""
        return self._run.compute.compile is not False

    @property
    def _is_in_workers(self) -> bool:
        """Is true if the simulators of `env` are in worker processes."""
        return bool(self._workers) and not self._is_remote

    def _build_training_env(self, source: EnvLike, settings: Settings) -> BatchedEnv:
        count, workers = settings.run.num_envs, self._workers
        if self._is_remote:
            count, workers = source_of(source).count or 1, 0
        try:
            env = self._build(EnvPlan.of(source, settings), count, workers, self._stack)
        except ordering.OrderDiffers as differs:  # All workers then take the order of the first.
            plan = EnvPlan.of(source, settings.changed(**differs.order))
            env = self._build(plan, count, workers, self._stack)
        env.seed(settings.run.seed)
        return env

    def _build_evaluation_env(self) -> BatchedEnv | None:
        run, plan = self.settings.run, self._evaluation_plan
        count = max(1, min(run.report.eval_episodes, run.num_envs))
        count = len(plan.source) if isinstance(plan.source, list | tuple) else count
        workers = min(self._workers, 1 if self._is_remote else count) if self.env.device is None else 0
        count = count if source_of(plan.source).takes_any_count(self.env) else run.num_envs
        return self._build_another(plan, count, workers, self._evaluation_stack)

    def _build_another(
        self, plan: EnvPlan, count: int | None, workers: int, stack: contextlib.ExitStack
    ) -> BatchedEnv | None:
        """Builds envs besides training's. Returns None if the user's function hands out the same again."""
        with isolated_rng(self._run.seed):
            env = self._build(plan, count, workers, stack)
        is_shared = not {*map(id, env.layers())}.isdisjoint(map(id, self.env.layers()))
        return None if is_shared and self._collects and not self._is_remote else env

    def _build(
        self, plan: EnvPlan, count: int | None, workers: int, stack: contextlib.ExitStack
    ) -> BatchedEnv:
        """Builds envs that `stack` closes, unless they are the caller's own object."""
        timeout = None if self._workers and not workers else self._run.env.step_timeout
        env = make_env(
            plan.source,
            count,
            workers,
            transforms=plan.transforms,
            env_kwargs=plan.env_kwargs,
            step_timeout=timeout,
        )
        return env if source_of(plan.source).is_built else stack.enter_context(env)

    def _may_need_rebuilding(self, env: BatchedEnv) -> bool:
        is_given = self.has_one_simulator or source_of(self._evaluation_plan.source).is_built
        return not is_given and env.device is None and carry_over.may_need_rebuilding(env)

    def _remote_collector(
        self, policy: nn.Module, collect: CollectSettings, options: dict[str, Any]
    ) -> MultiSyncCollector | MultiAsyncCollector | RayCollector:
        run, ray = self.settings.run, collect.ray
        envs_per_worker = run.num_envs // self._workers
        arguments = self.source, policy, self._workers, envs_per_worker, collect.rollout_steps, run.seed
        options |= {"env_kwargs": self._plan.env_kwargs, "transforms": self._plan.transforms}
        options |= {"step_timeout": run.env.step_timeout, "max_restarts": collect.max_restarts}
        options |= {"max_lag": collect.max_lag} if collect.lags else {}
        if collect.collector != "ray":
            return (MultiAsyncCollector if collect.lags else MultiSyncCollector)(*arguments, **options)

        address = None if run.learners > 1 and is_running() else ray.ray_address  # The learners are on Ray.
        self._stack.enter_context(connected(address, math.ceil(self._workers * ray.ray_cpus)))
        options |= {"sync": not collect.lags, "start_timeout": ray.ray_timeout}
        options |= {"cpus_per_worker": ray.ray_cpus, "gpus_per_worker": ray.ray_gpus}
        options["policy_device"] = "cuda" if ray.ray_gpus else "cpu"
        return RayCollector(*arguments, **options)


def _share_of_list(source: EnvLike, rank: int, learners: int) -> EnvLike:
    """Returns one learner's part of a list of envs. Any other source is the same for all learners."""
    if learners == 1 or not isinstance(source, list | tuple):
        return source
    each = len(source) // learners
    return source[rank * each : (rank + 1) * each]
