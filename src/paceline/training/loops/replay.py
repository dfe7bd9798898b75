"""Provides the loops that learn from replay, which a collector or a dataset fills."""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from paceline.collect import Collector, MultiAsyncCollector, MultiSyncCollector
from paceline.collect.base import BaseCollector
from paceline.errors import UsageError
from paceline.nn.encoder import find_encoders, train_mode_for_replay
from paceline.replay import PrioritizedSampler, ReplayBuffer
from paceline.replay.protocols import Batch, Replay, RolloutSink
from paceline.runtime.stretch import Stretch, is_built_in
from paceline.settings import BufferSettings, DatasetSettings, NetSettings, ReplaySettings, Settings
from paceline.settings.base import totals_of
from paceline.settings.learning import SampleSettings
from paceline.specs import spaces
from paceline.training.batches import Batches
from paceline.training.job import Job
from paceline.training.loops.batch_sources import BatchSource, build_dataset_source, online_source
from paceline.training.loops.compiled_rounds import BoundUpdates, CompiledRounds, Options
from paceline.training.loops.statistics import ReplayStatistics, ReturnScale
from paceline.training.protocols import Kept, Learner, PlainLearner, Round, Stateful
from paceline.update import multi_step_graph
from paceline.update.step import Metrics

_UPDATES_PER_ROUND = 10  # of the offline loop
_BYTES_SAMPLED_AT_ONCE = 2**18
_BYTES_SAMPLED_FOR_A_DEVICE = 2**28


class ReplayLoop:
    """Collects into replay, and makes the updates that are due. With `background`, it does both at once.

    It needs `NetSettings`, `CollectSettings` and `ReplaySettings`. A batch has `obs`, `action`, `reward`,
    `next_obs` and `discount`. It has `weight` if prioritized, and the first step's `info` with `info_keys`.
    The loop scales the rewards, and periodically calibrates the learner on a batch. It follows any
    `HindsightSettings`, `DemonstrationSettings` and `MemorySettings`. With the last, batches are
    `[sequences, steps]`, and their observations are for the trunk of `QNetworks`.

    Args:
        buffer: a buffer from `job.buffer`, whose batches are passed on whole. The loop then needs only
            `CollectSettings` and `BufferSettings`, and scales rewards only with `normalize_reward`.
        largest_return: scale rewards by the deviation of the discounted returns so far, or by more if that
            is needed to keep returns within this bound. By default, their root mean square scales them.
    """

    def __init__(
        self,
        settings: Settings,
        job: Job,
        learner: Learner,
        *,
        buffer: ReplayBuffer | None = None,
        normalize_reward: bool = False,
        largest_return: float | None = None,
    ) -> None:
        if buffer is None:
            settings.require(ReplaySettings)
            normalize_reward = settings.require(NetSettings).normalize_reward
        returns = None
        if largest_return is not None and normalize_reward:
            if settings.require(BufferSettings).background:
                raise UsageError("This algorithm scales rewards by every rollout. Leave out --background.")
            returns = ReturnScale(settings.run.num_envs, settings.require(NetSettings).gamma, largest_return)
        source = online_source(settings, job, returns) if buffer is None else BatchSource(buffer)
        if buffer is not None:  # the priorities of slices are left to the algorithm
            source.is_prioritized = isinstance(buffer.sampler, PrioritizedSampler)
        self.buffer = source.buffer
        self._sink: RolloutSink = _ReturnTracker(self.buffer, returns) if returns else self.buffer
        statistics = ReplayStatistics(learner.calibrate, normalize_reward, returns)
        self._updater = _Updater(job, learner, source, statistics)
        self._job, self._steps, self._ratio = job, settings.run.steps, totals_of(settings).update_ratio
        self._options = options = settings.require(BufferSettings)
        # Learning from random steps alone would undo a warm start.
        random_steps = 0 if settings.run.start.init_from else options.warmup_steps
        warm_up = {"warmup_steps": random_steps, "warmup_hold": options.warmup_hold}
        self.collector = job.collector(learner.policy, total_steps=self._steps, **warm_up)
        self.stretch = self._updater.stretch
        if buffer is None:  # another buffer may have transforms of the user's
            self._updater.check_once_a_stretch(self.collector)
        # This holds the step after which updates fall due, and the number made by then.
        self._learning_from = Kept((options.warmup_steps, 0))
        self._has_rows = False
        self.parts: dict[str, Stateful] = {"statistics": statistics, "learning_from": self._learning_from}
        self.parts |= source.parts

    def rounds(self, step: int, updates: int) -> Iterator[Round]:
        collector = self.collector
        # In a run that was resumed without replay, no updates fall due while the buffer is refilled.
        if step and not self._job.ranks.all_true(len(self.buffer)):
            self._learning_from.value = (self._steps_collected() + self._options.warmup_steps, updates)
        if self._options.background and isinstance(collector, MultiSyncCollector | MultiAsyncCollector):
            return self._background_rounds(collector, step, updates)
        return self._alternating_rounds(step, updates)

    def _alternating_rounds(self, step: int, updates: int) -> Iterator[Round]:
        collector, compiled = self.collector, self._compiled_rounds()
        while not collector.finished:
            done = None
            if compiled and self._has_rows:
                due = self._updates_due_by(step + compiled.steps) - updates
                done = compiled.play(self._updater.options_of(updates + 1, due))
            if done is None:
                with self._job.phases["collect"]:
                    done = Round(collector.collect_into(self._sink), collector.episodes)
            step += done.steps
            if self._has_rows or self._job.ranks.all_true(self.buffer.can_be_sampled):
                self._has_rows = True
                if (left := self._updates_due_by(step) - updates - done.updates) > 0:
                    self._updater.learn(done, updates + done.updates, left)
            elif step > self._learning_from.value[0]:
                # An agent that joins late gets no updates for the steps before that.
                self._learning_from.value = (step, updates)
            updates += done.updates
            yield done

    def _compiled_rounds(self) -> CompiledRounds | None:
        collector, sink = self.collector, self._sink
        if type(collector) is Collector and collector.stretch is self.stretch and type(sink) is ReplayBuffer:
            return CompiledRounds(collector, sink, self._job.phases, self._updater.bind)
        return None

    def _background_rounds(
        self, collector: MultiSyncCollector | MultiAsyncCollector, step: int, updates: int
    ) -> Iterator[Round]:
        phases, done = self._job.phases, Round()
        # At a checkpoint, collection was a little ahead.
        self._updater.learn(done, updates, self._updates_due_by(self._steps_collected()) - updates)
        updates += done.updates
        min_steps = max(self._learning_from.value[0] - collector.steps_collected, 0)
        assert isinstance(self.buffer, ReplayBuffer), "Workers cannot fill replay on a device."
        collector.start(self.buffer, updates_per_step=self._ratio, min_steps=min_steps)
        due = collector.updates()
        self._job.ranks.allow_long_wait()  # for the whole warm-up
        while True:
            with phases["wait" if updates else "warm_up"]:
                if not self._job.ranks.all_true(next(due, None) is not None):
                    break
            self._updater.learn(done, updates, 1)
            updates += 1
            if updates % self._options.publish_every == 0:
                # Yielding before publishing keeps diverged weights from the envs. The run is not over yet.
                done.steps = min(self._steps_collected(), self._steps - 1) - step
                done.episodes = collector.episodes
                yield done
                step, done = step + done.steps, Round()
                with phases["publish"]:
                    collector.update_policy_weights()
        collections.deque(due, 0)  # another learner may have been due one update fewer
        collector.stop()
        done.steps, done.episodes = self._steps_collected() - step, collector.episodes
        yield done

    def _steps_collected(self) -> int:
        """Returns the lowest count of any rank, since in the background each has its own estimate."""
        return self._job.ranks.all_min(self.collector.steps_collected)

    def _updates_due_by(self, step: int) -> int:
        start, made = self._learning_from.value
        return math.floor(made + (step - start) * self._ratio)


class OfflineLoop:
    """Updates once per step, on batches like `ReplayLoop`'s. It needs `NetSettings` and `DatasetSettings`."""

    def __init__(self, settings: Settings, job: Job, learner: Learner) -> None:
        self.collector = None
        source = build_dataset_source(settings, job, settings.require(DatasetSettings).dataset or "")
        self.buffer = source.buffer
        statistics = ReplayStatistics(learner.calibrate, settings.require(NetSettings).normalize_reward)
        self._updater = _Updater(job, learner, source, statistics)
        self._updater.check_once_a_stretch()
        self.stretch, self._steps = self._updater.stretch, settings.run.steps
        self.parts: dict[str, Stateful] = {"statistics": statistics}

    def rounds(self, step: int, updates: int) -> Iterator[Round]:
        for start in range(step, self._steps, _UPDATES_PER_ROUND):
            done = Round(min(_UPDATES_PER_ROUND, self._steps - start))
            self._updater.learn(done, start, done.steps)
            yield done


@dataclasses.dataclass
class _ReturnTracker:
    """Passes a collector's rollouts on to replay, and adds their returns to the reward scale."""

    buffer: RolloutSink
    returns: ReturnScale

    def add_rollout(self, rollout: Batch) -> None:
        self.returns.update(rollout)
        self.buffer.add_rollout(rollout)

    def bind_writer(self, rollout: Batch) -> None:
        return None


class _Updater:
    """Makes updates on batches from replay. If the source allows it, it samples several batches at once."""

    def __init__(
        self, job: Job, learner: Learner, source: BatchSource[Replay], statistics: ReplayStatistics
    ) -> None:
        self._job, self._learner, self._source, self._statistics = job, learner, source, statistics
        self._train_mode = train_mode_for_replay(update.loss for update in job.updates)
        self.stretch, self._checks_each_update = Stretch(), True
        self._plain = learner if isinstance(learner, PlainLearner) and not source.is_prioritized else None
        can_sample_ahead = source.rows and not source.is_prioritized  # priorities change with each update
        self._max_batches = most = _batches_per_sample(job) if can_sample_ahead else 1
        self._rows = torch.arange(most * (source.rows or 1), device=job.settings.run.device).view(most, -1)

    def check_once_a_stretch(self, collector: BaseCollector | None = None) -> None:
        """Shares the stretch with those of the updates and the collector that no user's code can outdate."""
        job, policy = self._job, self._learner.policy
        if job.settings.run.device != "cpu" or job.ranks.is_distributed or not is_built_in(self._learner):
            return
        has_own_encoder = bool(find_encoders(update.loss for update in job.updates))  # calibrating runs it
        if not has_own_encoder:
            self._checks_each_update = False
            for update in job.updates:
                update.share_stretch(self.stretch)
        # A policy with a user's encoder acts on a tape, which passes its guard before each rollout.
        if collector and (not has_own_encoder or (isinstance(policy, nn.Module) and find_encoders([policy]))):
            collector.stretch = self.stretch

    def learn(self, done: Round, updates_before: int, updates: int) -> None:
        """Makes this many `updates`, and adds them to `done`."""
        phases, first = self._job.phases, updates_before + 1
        end = first + updates
        while first < end:
            with phases["sample"]:
                if first == 1 and not self._statistics.is_calibrated:
                    self._calibrate()
                if (count := min(end - first, self._max_batches)) > 1:
                    count = min(count, self._statistics.updates_at_one_scale(first))
                batches = self._sample(first, count)
            with phases["update"], self._train_mode:
                done.learn(self._learner, batches)
                if self._source.is_prioritized:
                    self._prioritize(done)
            first += count

    def options_of(self, first: int, count: int) -> list[Options]:
        """Returns the options of `count` updates from number `first` on, or none if any needs `learn`."""
        if not (self._plain and self._statistics.are_unchanged_by(first, count)):
            return []
        options = list(map(self._plain.options_of, range(first, first + count)))
        return [] if None in options else options

    def bind(self, options: list[Options]) -> BoundUpdates | None:
        """Returns the calls that `learn` would make for updates with these options, or None if it cannot."""
        assert self._plain
        phases, bound = self._job.phases, BoundUpdates(updates=len(options))
        if self._checks_each_update:
            bound.calls.append(bound.metrics.clear)
        for start in range(0, len(options), self._max_batches):
            count = min(self._max_batches, len(options) - start)
            if (sampling := self._source.bind(count)) is None:
                return None
            calls, data = sampling
            bound.calls += phases["sample"].around(calls + self._statistics.bind_scaling(data["reward"]))
            bound.samples += data["reward"].numel()
            for own, lines in itertools.groupby(range(count), options[start:].__getitem__):
                first, *others = lines
                rows = None if count == 1 else self._rows[first : first + 1 + len(others)]
                if self._checks_each_update:
                    bound.calls.append(functools.partial(self._feed, data, rows, own, bound.metrics))
                elif stepping := self._plain.update.bind(data, rows, **own or {}):
                    bound.calls += phases["update"].around(stepping[0])
                    bound.metrics |= stepping[1]
                else:
                    return None
        return bound

    def _feed(self, data: Batch, rows: Tensor | None, options: Options, metrics: Metrics) -> None:
        """Calls the update as `learn` would, so with its guard and its audits, and adds to `metrics`."""
        assert self._plain
        with self._job.phases["update"], self._train_mode:
            metrics |= Batches(dict(data), rows).feed(self._plain.update, **options or {})

    def _calibrate(self) -> None:
        self._statistics.calibrate(self._source.sample)
        for update in self._job.updates:
            update.move_targets()  # target networks have statistics too

    def _sample(self, first: int, count: int) -> Batches:
        data = self._source.sample(count)
        data["reward"] = reward = self._statistics.scaled_reward(data, first, count)
        rows = None if count == 1 else self._rows[:count]
        return Batches(data, rows, reward.numel() // count, first)

    def _prioritize(self, done: Round) -> None:
        if "error" not in done.metrics:
            raise UsageError("Prioritized replay needs each row's absolute error, as the metric `error`.")
        errors = done.metrics["error"].nan_to_num(0, 0).clamp(max=1e20)  # the trainer reports divergence
        self._source.prioritize(errors)


def _batches_per_sample(job: Job) -> int:
    """Returns how many batches to sample at once, so that they all stay in the cache."""
    room = _BYTES_SAMPLED_AT_ONCE if job.settings.run.device == "cpu" else _BYTES_SAMPLED_FOR_A_DEVICE
    size = 2 * job.settings.require(SampleSettings).batch_size * max(spaces.bytes_in(job.env_space), 16)
    return min(max(room // size, 1), multi_step_graph.MAX_STEPS)
