"""The loop of algorithms that collect into replay and learn from it: in turn, or both at once."""

import collections
import dataclasses
import math
import typing
from collections.abc import Iterator

from paceline.collect import MultiAsyncCollector, MultiSyncCollector
from paceline.collect.columns import Rollout
from paceline.errors import UsageError
from paceline.replay import ReplayBuffer
from paceline.settings import BufferSettings, NetSettings, ReplaySettings, Settings
from paceline.settings.shares import totals_of
from paceline.training.job import Job
from paceline.training.loops.replayer import Replayer
from paceline.training.loops.sources import WholeBatches
from paceline.training.loops.sourcing import online_source
from paceline.training.loops.statistics import ReplayStatistics, ReturnScale
from paceline.training.protocols import Kept, Learner, Round, Stateful


class ReplayLoop:
    """Collects into replay, and makes the updates that are due; with `background`, both at once.

    It needs `NetSettings`, `CollectSettings` and `ReplaySettings`. A batch has `obs`, `action`, `reward`,
    `next_obs` and `discount`, if prioritized `weight`, and with `info_keys` the first step's `info`.
    The loop scales its rewards, and now and then has the learner calibrate on it. It follows any
    `HindsightSettings` and `DemonstrationSettings`; and any `MemorySettings`, whose batches are
    `[sequences, steps]`, with observations for `QNetworks`' trunk.

    Args:
        buffer: one from `job.buffer` to use instead, whose batches are passed on whole. The loop then needs
            only `CollectSettings` and `BufferSettings`, and scales rewards only with `normalize_reward`.
        largest_return: scale rewards by the deviation of the discounted returns so far, or by more if that
            keeps them within this. By default they are scaled by their own root mean square.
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
        source = online_source(settings, job, returns) if buffer is None else WholeBatches(buffer)
        self.buffer = source.buffer
        self._filled = typing.cast(ReplayBuffer, _Counting(self.buffer, returns)) if returns else self.buffer
        statistics = ReplayStatistics(learner.calibrate, normalize_reward, returns)
        self._replayer = Replayer(job, learner, source, statistics)
        self._job, self._steps, self._ratio = job, settings.run.steps, totals_of(settings).update_ratio
        self._filling = filling = settings.require(BufferSettings)
        # Learning from random steps alone would undo what a warm start has brought.
        random_steps = 0 if settings.run.start.init_from else filling.warmup_steps
        warm_up = {"warmup_steps": random_steps, "warmup_hold": filling.warmup_hold}
        self.collector = job.collector(learner.policy, total_steps=self._steps, **warm_up)
        # The step after which updates fall due, and how many had been made by then.
        self._learning_from = Kept((filling.warmup_steps, 0))
        self._has_rows = False
        self.parts: dict[str, Stateful] = {
            "statistics": statistics,
            "learning_from": self._learning_from,
            **source.parts,
        }

    def rounds(self, step: int, updates: int) -> Iterator[Round]:
        collector = self.collector
        # If it was resumed without replay, no updates fall due while that is refilled.
        if step and not self._job.ranks.all_have(len(self.buffer)):
            self._learning_from.value = (self._collected() + self._filling.warmup_steps, updates)
        if self._filling.background and isinstance(collector, MultiSyncCollector | MultiAsyncCollector):
            return self._in_the_background(collector, step, updates)
        return self._in_turn(step, updates)

    def _in_turn(self, step: int, updates: int) -> Iterator[Round]:
        collector = self.collector
        while not collector.finished:
            with self._job.phases["collect"]:
                done = Round(collector.collect_into(self._filled), collector.episodes)
            step += done.steps
            if self._has_rows or self._job.ranks.all_have(self.buffer.can_be_sampled):
                self._has_rows = True
                self._replayer.learn(done, updates, self._due_by(step) - updates)
            elif step > self._learning_from.value[0]:
                # An agent that joins late gets no updates for the steps before that.
                self._learning_from.value = (step, updates)
            updates += done.updates
            yield done

    def _in_the_background(
        self, collector: MultiSyncCollector | MultiAsyncCollector, step: int, updates: int
    ) -> Iterator[Round]:
        phases, done = self._job.phases, Round()
        # At a checkpoint, collection was a little ahead.
        self._replayer.learn(done, updates, self._due_by(self._collected()) - updates)
        updates += done.updates
        least = max(self._learning_from.value[0] - collector.steps_collected, 0)
        collector.start(self.buffer, updates_per_step=self._ratio, min_steps=least)
        due = collector.updates()
        self._job.ranks.allow_long_wait()  # for the whole warm-up
        while True:
            with phases["wait" if updates else "warm_up"]:
                if not self._job.ranks.all_have(next(due, None) is not None):
                    break
            self._replayer.learn(done, updates, 1)
            updates += 1
            if updates % self._filling.publish_every == 0:
                # First, so that weights that have diverged never reach an env. The run is not over yet.
                done.steps = min(self._collected(), self._steps - 1) - step
                done.episodes = collector.episodes
                yield done
                step, done = step + done.steps, Round()
                with phases["publish"]:
                    collector.update_policy_weights()
        collections.deque(due, 0)  # another learner may have been due one update fewer
        collector.stop()
        done.steps, done.episodes = self._collected() - step, collector.episodes
        yield done

    def _collected(self) -> int:
        """In the background, each of several learners has its own estimate."""
        return self._job.ranks.least(self.collector.steps_collected)

    def _due_by(self, step: int) -> int:
        start, made = self._learning_from.value
        return math.floor(made + (step - start) * self._ratio)


@dataclasses.dataclass
class _Counting:
    """What a collector fills in place of a buffer, so that each rollout's returns are counted."""

    buffer: ReplayBuffer
    returns: ReturnScale

    def add_rollout(self, rollout: Rollout) -> None:
        self.returns.update(rollout)
        self.buffer.add_rollout(rollout)

    def rewriter(self, rollout: Rollout) -> None:
        return None
