"""Collects rollouts from a policy and a batched env, in this process."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

from paceline.collect import policies
from paceline.collect.acting_policy import ActingPolicy
from paceline.collect.action_log import ActionLog
from paceline.collect.actors.cpu_actor import CpuActor
from paceline.collect.actors.memory import RecurrentState
from paceline.collect.actors.protocol import STEPS_TO_REPAY_TRACING, Actor, RefillingActor, WarmUpActor
from paceline.collect.actors.scripted_actor import Lineup
from paceline.collect.actors.selection import build_actor
from paceline.collect.base import BaseCollector, Position
from paceline.collect.columns import Rollout, StepRecorder, as_tensor, blank_column
from paceline.collect.device_episode_log import DeviceEpisodeLog
from paceline.collect.episodes import NO_EPISODES, Episodes, EpisodeTracker
from paceline.collect.placement import CPU, Device, Placement, device_of, move_to
from paceline.collect.refill import BoundRollout, Refill
from paceline.collect.rollout_graph import RolloutGraph
from paceline.collect.stepping import Stepper, explain_bad_data
from paceline.collect.weights import WeightSource
from paceline.collect.whole_episodes import collect_whole
from paceline.envs import BatchedEnv, arrays, make_env, masking
from paceline.envs.random_actions import RandomActor
from paceline.envs.sources import EnvLike, source_of
from paceline.envs.state import batch
from paceline.envs.state.attributes import Tracker
from paceline.envs.state.restore_report import RestoreReport
from paceline.envs.teams.acting import random_actor
from paceline.errors import EnvDataError, require_count
from paceline.jit.calls import Call, CallList, Check
from paceline.nn.protocols import Policy, is_recurrent
from paceline.replay import ReplayBuffer
from paceline.replay.protocols import RolloutSink
from paceline.runtime import cuda_graphs, devices, seeding
from paceline.runtime.threads import one_thread_at_a_time
from paceline.specs import tree

_WARM_UP_VERSION = -1
_KEYS_ONLY_FOR_EPISODES = ("score", "outcomes")


class Collector(BaseCollector):
    """Steps an env with a policy, and returns what happened as a dict of `[steps, num_envs, ...]` tensors.

    Episodes, and a recurrent policy's state, carry on from one rollout to the next.

    Args:
        env: a batched env, or anything that `make_env` takes. The collector closes only what it built.
        policy: a callable from a batch of observations to actions, or to a dict that holds `"action"` and
            anything else to record. None acts at random. If it has a method `initial_state(num_envs)`, it
            is called as `policy(obs, state)` and returns the next state under `"state"`.
        steps: the number of steps that each env takes in a rollout.
        seed: seeds random actions and built-in policies' sampling. By default it derives from the env's seed.
        policy_factory: builds the policy that acts. `policy`, if also given, is the source of its weights.
        policy_device, policy_dtype: the device and dtype to act in. A copy of `policy` acts if need be.
        env_device: the `device` for an env factory that takes one. Any other env must be there already.
        storing_device: the device of the returned rollouts, by default the env's.
        no_cuda_sync: never synchronise CUDA explicitly, and refuse a placement that would need it.
        warmup_steps: act at random until this many steps, rounded up to whole rollouts, have been taken.
        warmup_hold: keep each warm-up action for this many steps on average, which explores further.
        total_steps: the budget of steps over all envs, at which iteration ends.
        compile: after the first few hundred steps, trace the policy and act without running its Python.
            That gives the same results up to rounding. A policy that cannot be traced is simply called.
    """

    def __init__(
        self,
        env: EnvLike,
        policy: Policy | None = None,
        steps: int = 128,
        *,
        seed: int | None = None,
        policy_factory: Callable[[], Policy] | None = None,
        policy_device: Device = None,
        policy_dtype: torch.dtype | None = None,
        env_device: Device = None,
        storing_device: Device = None,
        no_cuda_sync: bool = False,
        warmup_steps: int = 0,
        warmup_hold: int = 1,
        total_steps: int | None = None,
        compile: bool = True,
    ) -> None:
        super().__init__(steps, warmup_steps, total_steps)
        self._warmup_hold = require_count("warmup_hold", warmup_hold)
        policies.require_callable(policy)
        self._placement = Placement(policy_device, policy_dtype, env_device, storing_device, no_cuda_sync)
        self._placement.check(None, None if torch.cuda.is_available() else CPU)
        self._owns_env = not source_of(env).is_built
        if not isinstance(env, BatchedEnv):
            env = make_env(env, seed=seed, env_kwargs=source_of(env).option("device", env_device))
        self.env = env = masking.with_masks_for(policy, env)
        """Holds the env that the collector steps."""
        self._rng = np.random.default_rng(seeding.derive(env.seeds if seed is None else seed, "actions"))
        self._actor: Actor | None = None
        self._warm_up_actor: WarmUpActor | None = None
        self._memory: RecurrentState | None = None
        self._recurrent_kernels = True  # If false, a recurrent policy acts through torch, and uses its RNG.
        self._compiles, self._is_tracing_due = compile, False
        try:
            self._acting = ActingPolicy(policy, policy_factory, self._placement, env.device or CPU)
        except BaseException:
            self.close()
            raise
        self._env_calls_seen = -1  # It holds `env.resets_and_steps` as of the last whole rollout.
        self.episode_tracker = EpisodeTracker(env.num_envs, env.first_env_id, env.device)
        self._env_ids = arrays.place(env.first_env_id + np.arange(env.num_envs), env.device)
        self._recorder, self._stepper = StepRecorder(env.out), Stepper(env)
        self._refill: Refill | None = None
        self._action_log: ActionLog | None = None
        self._scripts: Tracker | None = None  # It follows the state of a scripted opponent.
        self.device_episode_log: DeviceEpisodeLog | None = None  # It is set by `stay_on_device`.
        self._graph: RolloutGraph | None = None
        self._staggers = False

    @property
    def policy(self) -> Policy | None:
        """Holds the policy that acts."""
        return self._acting.policy

    @property
    def episodes(self) -> Episodes:
        return NO_EPISODES if self.device_episode_log else self.episode_tracker.finished

    def reset(self) -> None:
        """Drops the episodes in progress, so that the next rollout starts new ones."""
        self._env_calls_seen = -1

    def update_policy_weights(self, weights: WeightSource = None) -> int:
        """Acts with these weights, by default `policy`'s, from the next rollout on. Returns their version.

        `collect` picks up changes to `policy` by itself. Other weights never change `policy`: a copy acts.
        """
        before = self.policy
        try:
            return self._acting.update_weights(weights)
        finally:
            if (copy := self.policy) is not before:
                self._actor = None
                if self._memory and is_recurrent(copy):
                    self._memory.policy = copy  # The episodes in progress keep their state.

    @one_thread_at_a_time
    def collect(self, steps: int | None = None, *, stop_at_episode_end: bool = False) -> Rollout:
        """Returns the next rollout, which is the caller's to keep.

        Args:
            steps: the rollout's length, by default the collector's `steps`.
            stop_at_episode_end: end the rollout early, after the first step at which any episode ends.
        """
        steps = self._sync_and_clip(self.steps if steps is None else require_count("steps", steps))
        return self.collect_at_version(steps, self._acting.version, self._is_warming_up, stop_at_episode_end)

    @one_thread_at_a_time
    def collect_into(self, buffer: RolloutSink) -> int:
        if type(self) is not Collector:  # A subclass may override `collect`.
            return super().collect_into(buffer)
        before, steps, last = self.steps_collected, self._sync_and_clip(self.steps), self._refill
        actor = self._begin_rollout(steps)
        if last and last.fits(actor, steps, buffer) and last.actor.begin_again():
            self._stepper.take(actor, steps, False, None, last.copies, self.traced)
            self._count_steps(last.columns)
            last.columns["policy_version"].fill(self._acting.version)
            last.write()
        else:
            may_refill = not (self._is_warming_up or self._placement.storing_device)
            columns = self._collect_columns(actor, steps, self._acting.version, self._is_warming_up, False)
            buffer.add_rollout(rollout := self._as_rollout(columns))
            if may_refill and isinstance(actor, RefillingActor) and buffer.bind_writer(rollout):
                columns, copies = self._recorder.for_refilling(columns)
                if write := buffer.bind_writer(self._as_rollout(columns)):
                    self._refill = Refill(actor, columns, copies, buffer, write)
        return self.steps_collected - before

    def bind_rollout(self, buffer: ReplayBuffer) -> BoundRollout | None:
        """Returns a way to repeat `collect_into(buffer)` without Python. It must have run in this stretch."""
        last, actor = self._refill, self._actor
        if not (last and actor and last.fits(actor, self.steps, buffer)) or self._acting.is_copy:
            return None
        write = buffer.bind_unlocked_writer(self._as_rollout(last.columns))
        if write is None or (loop := last.loop(self.env)) is None:
            return None
        count, counted = self.episode_tracker.bind_arrays(last.columns)
        acting, actions, versions = self._acting, last.columns["action"], last.columns["policy_version"]

        def play(calls: CallList) -> int:
            acting.version, self._env_calls_seen = acting.version + 1, -1
            versions.fill(acting.version)
            try:
                calls.play()
            except EnvDataError as error:
                raise explain_bad_data(error, loop.action) from None
            taken, restarts = counted()
            if self._action_log:
                self._action_log.add(actions, restarts)
            self._env_calls_seen = self.env.resets_and_steps
            self.steps_collected += taken
            return taken

        is_whole = Check(count, self.steps * self.env.num_envs)
        calls: list[Call] = [loop.call, count, write]
        if isinstance(actor, CpuActor):  # It has been checked for this stretch, and must draw its noise.
            return BoundRollout([actor.begin_again, *calls], is_whole, loop.is_current, play)
        return BoundRollout(calls, is_whole, lambda: last.actor.begin_again() and loop.is_current(), play)

    def collect_episodes(self, count: int) -> Rollout:
        """Returns exactly `count` whole episodes, one to a column, padded at the end with rows not `valid`.

        The envs start afresh, and each contributes an equal share, so short episodes are not favoured.
        """
        require_count("count", count)
        self.reset()
        rollout, episodes = collect_whole(
            self.env, lambda: (self.collect(stop_at_episode_end=True), self.episodes), count
        )
        self.episode_tracker.latest = episodes
        return rollout

    def close(self) -> None:
        if self._owns_env:
            self.env.close()

    def _call_envs(self, method: str, /, *args: object, **kwargs: object) -> list[Any]:
        return getattr(self.env, method)(*args, **kwargs)

    def reseed_actions(self, seed: int) -> None:
        self._rng.bit_generator.state = np.random.default_rng(seed).bit_generator.state

    def track_position(self) -> None:
        self._action_log = ActionLog(self.env) if self.env.device is None else None
        batch.track(self.env)
        if isinstance(self.policy, Lineup):
            self._scripts = Tracker(self.policy.actors_for(self.env, self._rng).seats, {})

    def stay_on_device(self, capture: bool, stagger: bool) -> None:
        """Stops all syncs with a simulator that works on tensors, by logging its episodes on the device."""
        self.device_episode_log, self._staggers = DeviceEpisodeLog(self.env), stagger
        acts_itself, device = isinstance(self.policy, nn.Module) and not self._acting.is_copy, self.env.device
        if capture and acts_itself and self.env.cuda_graph_safe and device and cuda_graphs.is_cuda(device):
            self._graph = RolloutGraph(self.env, device)

    def position(self) -> Position:
        saved: Position = {"steps": self.steps_collected, "random": self._rng.bit_generator.state}
        saved["native_cells"], saved["compiles"] = self._recurrent_kernels, self._compiles
        saved["envs"] = batch.save(self.env)
        if self._scripts:
            saved["scripts"] = self._scripts.save({})
        if self._action_log and self._env_calls_seen == self.env.resets_and_steps:
            saved["journal"] = self._action_log.state()
            tracker = self.episode_tracker
            saved["episodes"] = (tracker.starts, tracker.returns, tracker.lengths)
            saved["memory"] = self._memory and self._memory.state
            saved["held"] = self._warm_up_actor.held if self._warm_up_actor else []
        return saved

    def restore_position(self, position: Position) -> RestoreReport:
        self.steps_collected, self._rng.bit_generator.state = position["steps"], position["random"]
        self._recurrent_kernels, self._actor = position["native_cells"], None
        self._compiles = position.get("compiles", self._compiles)
        if self._action_log and "journal" in position:
            outcome = self._action_log.replay(position["journal"], position["envs"])
        else:
            outcome = batch.restore_afresh(self.env, position["envs"])
            outcome.why_afresh = "the envs' positions could not be kept"
        if self._scripts and "scripts" in position:
            outcome = RestoreReport.join([outcome, self._scripts.restore(position["scripts"], {})])
        if outcome.why_afresh:
            self.env.seed(int(self._rng.integers(2**31)))  # This avoids repeating the run's first episodes.
            return outcome
        self._clear_episodes()
        self._env_calls_seen = self.env.resets_and_steps
        tracker = self.episode_tracker
        tracker.starts, tracker.returns, tracker.lengths = position["episodes"]
        self._warm_up_actor = random_actor(self.env, self._rng, self._warmup_hold)
        self._warm_up_actor.held = position["held"]
        if self._memory:
            device = device_of(self.policy)
            self._memory.state = tree.map_leaves(lambda part: part.to(device), position["memory"])
        return outcome

    @property
    def _is_warming_up(self) -> bool:
        return self.steps_collected < self.warmup_steps

    def _sync_and_clip(self, steps: int) -> int:
        """Loads the newest weights, and returns how many of `steps` the budget allows."""
        self._require_budget()
        self._acting.load_newest()
        return self._clip_to_budget(steps, self.env.num_envs)

    def collect_at_version(self, steps: int, version: int, warm_up: bool, stop: bool = False) -> Rollout:
        """Returns a rollout stamped with `version`, which with `stop` ends when any episode does."""
        actor = self._begin_rollout(steps)
        return self._as_rollout(self._collect_columns(actor, steps, version, warm_up, stop))

    def _begin_rollout(self, steps: int) -> Actor:
        """Resets the env at first, after an error, or if other code has used it. Returns the actor."""
        if self.env.resets_and_steps != self._env_calls_seen:
            self._start_episodes()
        self._env_calls_seen = -1
        # This goes by steps and not by seconds, so that a resumed run rounds as an unbroken one does.
        steps_of_each = self.steps_collected // self.env.num_envs + steps
        if not self._is_tracing_due and steps_of_each >= STEPS_TO_REPAY_TRACING:
            self._actor, self._is_tracing_due = None, True
        if (actor := self._actor) is not None and id(actor) in self.stretch:
            return actor
        if self._actor is None or not self._actor.is_current():
            policy, env, placement = self.policy, self.env, self._placement
            may_trace = self._compiles and self._is_tracing_due
            self._actor = build_actor(
                policy, env, self._rng, self._memory, placement, self._recurrent_kernels, may_trace
            )
            # A policy on another device leaves its extra outputs there.
            is_apart = placement.transfer_device(policy, env.device) is not None
            self._rollout_device = placement.storing_device or ((env.device or CPU) if is_apart else None)
        if type(self._actor) is CpuActor:  # It runs no code of the user's.
            self.stretch.keep(id(self._actor), self._actor)
        return self._actor

    def _collect_columns(self, actor: Actor, steps: int, version: int, warm_up: bool, stop: bool) -> Rollout:
        with torch.no_grad():
            if warm_up:
                columns = self._warm_up(actor, steps, stop)
                version = version if self.policy is None else _WARM_UP_VERSION
            elif self._graph and self._graph.capturing.is_on and steps == self.steps and not self.traced:
                columns = self._fill_by_graph(self._graph, actor)
            else:
                columns = self._fill(actor, steps, stop, self._memory)
        columns["first"] = arrays.namespace(columns["valid"]).empty_like(columns["valid"])
        self._count_steps(columns)
        columns["env_id"] = arrays.cast(columns["valid"], np.int64)
        columns["env_id"][:] = self._env_ids
        columns["policy_version"] = arrays.namespace(columns["valid"]).full_like(columns["env_id"], version)
        is_on_accelerator = (self.env.device or CPU).type != "cpu"
        if self.device_episode_log and is_on_accelerator and self.env.has_only_valid_steps:
            columns["valid"] = devices.all_true(columns["valid"])
        return columns

    def _fill_by_graph(self, graph: RolloutGraph, actor: Actor) -> Rollout:
        def fill() -> Rollout:
            return self._fill(actor, self.steps, False, self._memory)

        assert isinstance(self.policy, nn.Module)
        if (columns := graph(fill, self.policy, self._memory)) is None:
            actor = self._begin_rollout(self.steps)  # This resets the envs, as after any error.
            return fill()
        return columns

    def _count_steps(self, columns: Rollout) -> None:
        """Counts the steps and episodes, and fills the column `first`, which marks where episodes start."""
        if self.env.device is None:
            taken, restarts = self.episode_tracker.add_arrays(columns)
            if self._action_log:
                self._action_log.add(columns["action"], restarts)
        else:
            taken, totals = columns["valid"].numel(), self.episode_tracker.add_tensors(columns)
            if self.device_episode_log:
                self.device_episode_log.add(columns, *totals)
        self._env_calls_seen = self.env.resets_and_steps
        self.steps_collected += sum(self.ranks.all_gather_int(taken))

    def _as_rollout(self, columns: Rollout) -> Rollout:
        kept = {key: column for key, column in columns.items() if key not in _KEYS_ONLY_FOR_EPISODES}
        return move_to(tree.map_leaves(as_tensor, kept), self._rollout_device)

    def _warm_up(self, actor: Actor, steps: int, stop: bool) -> Rollout:
        """Takes random steps. The policy's extra outputs are left blank, so that one buffer fits both."""
        actor.begin(1)
        actor.act(0)
        self._warm_up_actor = self._warm_up_actor or random_actor(self.env, self._rng, self._warmup_hold)
        if self.device_episode_log and isinstance(self._warm_up_actor, RandomActor):
            per_rollout = steps * self.env.num_envs * self.ranks.count
            left = math.ceil((self.warmup_steps - self.steps_collected) / per_rollout)
            self._warm_up_actor.draw_ahead(left * steps)
        columns = self._fill(self._warm_up_actor, steps, stop, None)
        length = len(columns["reward"])
        return tree.map_leaves(lambda column: blank_column(column[0], length), actor.columns) | columns

    def _start_episodes(self) -> None:
        if self._action_log:
            self._action_log.begin()
        self.env.reset()
        self._clear_episodes()
        if self.device_episode_log and self._staggers and self.env.innermost_env.stagger_episodes():
            self.device_episode_log.skip_first_episodes()

    def _clear_episodes(self) -> None:
        env = self.env
        self.episode_tracker = EpisodeTracker(env.num_envs, env.first_env_id, env.device)
        if self._memory:
            self._memory.state = None
        elif is_recurrent(self.policy):
            self._memory, self._actor = RecurrentState(env, self.policy), None

    def _fill(self, actor: Actor, steps: int, stop: bool, memory: RecurrentState | None) -> Rollout:
        """Returns new columns that hold the env's and the actor's outputs."""
        actor.begin(steps)
        taken = self._stepper.take(actor, steps, stop, memory, self._recorder.begin(steps), self.traced)
        acted = actor.columns if taken == steps else tree.map_leaves(lambda x: x[:taken], actor.columns)
        return self._recorder.finish(taken) | acted
