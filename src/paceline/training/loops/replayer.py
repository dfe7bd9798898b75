"""Updates on batches from a buffer: what the replay loop and the offline loop share."""

import typing

import torch

from paceline import spaces
from paceline.errors import UsageError
from paceline.replay import PrioritizedSampler, ReplayBuffer, UniformSampler
from paceline.replay.device import DeviceReplay
from paceline.settings import NetSettings, ReplaySettings, Settings
from paceline.settings.learning import SampleSettings
from paceline.training.batches import Batches
from paceline.training.job import Job
from paceline.training.loops.statistics import ReplayStatistics
from paceline.training.protocols import Learner, Round
from paceline.update import phases

_KEYS = ("obs", "action", "reward", "next_obs", "discount", "weight")
_BYTES_SAMPLED_AT_ONCE = 2**18
_BYTES_SAMPLED_FOR_A_DEVICE = 2**28


def transition_buffer(
    settings: Settings, job: Job, capacity: int | None = None, frame_stack: int = 1
) -> ReplayBuffer:
    sample, updates = settings.require(SampleSettings), max(settings.planned_updates, 1)
    if (replay := settings.find(ReplaySettings)) and replay.device_replay:
        run, gamma = settings.run, settings.require(NetSettings).gamma
        both_spaces = job.env_space, job.action_space
        rows = replay.buffer.buffer_size or 0
        ring = DeviceReplay(
            rows, run.num_envs, both_spaces, run.device, sample.n_step, gamma, sample.batch_size
        )
        return typing.cast(ReplayBuffer, ring)  # it has all that the loops use of one
    by_priority = PrioritizedSampler(sample.priority_alpha, sample.priority_beta, anneal_over=updates)
    return job.buffer(
        by_priority if sample.prioritized else UniformSampler(),
        capacity,
        n_step=sample.n_step,
        gamma=settings.require(NetSettings).gamma,
        frame_stack=frame_stack,
        batch_size=sample.batch_size,
    )


class Replayer:
    """A `transition_buffer`'s batches are sampled several at once. Any other's are passed on as they come."""

    def __init__(
        self, job: Job, learner: Learner, buffer: ReplayBuffer, scale_rewards: bool, transitions: bool
    ) -> None:
        self._job, self._learner, self._buffer, self._transitions = job, learner, buffer, transitions
        self.statistics = ReplayStatistics(learner.calibrate, scale_rewards)
        self._prioritized = isinstance(buffer.sampler, PrioritizedSampler)
        self._size = size = buffer.batch_size or 1
        # Priorities change with each update, and large batches would push each other out of the cache.
        room = _BYTES_SAMPLED_AT_ONCE if job.settings.run.device == "cpu" else _BYTES_SAMPLED_FOR_A_DEVICE
        fitting = room // (2 * size * max(spaces.bytes_in(job.env_space), 16))
        self._most_together = most = (
            min(max(fitting, 1), phases.MOST_STEPS) if transitions and not self._prioritized else 1
        )
        self._rows = torch.arange(most * size, device=job.settings.run.device).view(most, -1)

    def learn(self, done: Round, updates_before: int, count: int) -> None:
        """Make `count` updates, and add them to `done`."""
        phases, first = self._job.phases, updates_before + 1
        end = first + count
        while first < end:
            with phases["sample"]:
                if first == 1:
                    self._calibrate()
                together = min(end - first, self._most_together, self.statistics.updates_at_one_scale(first))
                batches, index = self._sample(first, together)
            with phases["update"]:
                done.learn(self._learner, batches)
                if self._prioritized:
                    self._prioritize(index, done)
            first += together

    def _calibrate(self) -> None:
        self.statistics.calibrate(self._buffer.sample)
        for update in self._job.updates:
            update.move_targets()  # they have statistics too

    def _sample(self, first: int, count: int) -> tuple[Batches, torch.Tensor | None]:
        if self._transitions:
            sampled = self._buffer.sample_over_last(count * self._size, ("action",))
            data, size = {key: sampled[key] for key in _KEYS if key in sampled}, self._size
        else:
            sampled = data = self._buffer.sample()
            size = data["reward"].numel()
        data["reward"] = self.statistics.scaled_reward(sampled, first, count)
        return Batches(data, None if count == 1 else self._rows[:count], size, first), sampled.get("index")

    def _prioritize(self, index: torch.Tensor | None, done: Round) -> None:
        if "error" not in done.metrics:
            raise UsageError("Prioritized replay needs each row's absolute error, as the metric `error`.")
        errors = done.metrics["error"].nan_to_num(0, 0).clamp(max=1e20)  # the trainer reports divergence
        self._buffer.update_priority(index, errors)
