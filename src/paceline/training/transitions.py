"""Agents that learn from single transitions in replay: of what they collect, or of a dataset."""

import dataclasses
import itertools
from typing import Any, Literal, Self

import torch
from gymnasium import Space

from paceline import datasets, seeding, spaces, tree
from paceline.errors import UsageError
from paceline.replay import PrioritizedSampler, ReplayBuffer, SharedStorage, UniformSampler
from paceline.settings.fields import setting
from paceline.training.agent import NetworkAgent, NetworkSettings
from paceline.training.loops.replay import CollectingAgent, CollectingSettings
from paceline.training.loops.statistics import ReplayStatistics
from paceline.training.task import Task
from paceline.training.trainer import Run

_KEYS = ("obs", "action", "next_obs", "discount", "weight")
_UPDATES_BETWEEN_REPORTS = 10
_BYTES_SAMPLED_AT_ONCE = 2**18


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReplaySettings(NetworkSettings):
    UPDATES_TO_REPAY_COMPILING = 10_000

    hidden: tuple[int, ...] = (128, 128)
    activation: Literal["tanh", "relu"] = "relu"
    batch_size: int = setting(128, "rows per update", least=1)
    n_step: int = setting(1, "steps of real reward in each target", least=1, most=1000)
    prioritized: bool = setting(False, "replay rows in proportion to their error")
    priority_alpha: float = setting(0.6, "how strongly priorities count", least=0)
    priority_beta: float = setting(
        0.4, "how far their bias is corrected at first; it rises to 1", least=0, most=1
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class OffPolicySettings(ReplaySettings, CollectingSettings):
    steps: int = 50_000
    num_envs: int = 1
    updates_per_step: float = setting(1.0, "updates for each env step", above=0)

    @property
    def update_ratio(self) -> float:
        return self.updates_per_step


@dataclasses.dataclass(frozen=True, kw_only=True)
class OfflineSettings(ReplaySettings):
    steps: int = setting(30_000, "updates to train for", least=1)
    dataset: str | None = setting(None, "a local Minari dataset: its id, or its folder")
    eval_every: int | None = setting(None, "updates between evaluations; auto is 10% of the run", least=1)

    @property
    def planned_updates(self) -> int:
        return self.steps

    def resolved(self, observation_space: Space) -> Self:
        if not self.dataset:
            raise UsageError(
                "Name the data to learn from: --dataset ID or FOLDER. `paceline record` makes one."
            )
        return dataclasses.replace(
            super().resolved(observation_space),
            dataset=str(datasets.locate(self.dataset)),
            eval_every=self.eval_every or max(self.steps // 10, 1),
        )


class ReplayAgent(NetworkAgent):
    """Its loss reports each row's `error`, which becomes the row's priority."""

    def __init__(self, observation_space: Space, action_space: Space, settings: Any) -> None:
        super().__init__(observation_space, action_space, settings)
        self.statistics = ReplayStatistics(
            lambda obs: self.policy.encoder.update(obs), settings.normalize_reward
        )
        # Priorities change with each update, and large batches would push each other out of the cache.
        fitting = _BYTES_SAMPLED_AT_ONCE // (
            2 * settings.batch_size * max(spaces.bytes_in(observation_space), 16)
        )
        self._most_together = most = 1 if settings.prioritized else max(fitting, 1)
        self._rows = torch.arange(most * settings.batch_size, device=settings.device).view(most, -1)

    def options_for(self, update: int) -> dict[str, Any]:
        """What `Update` is given for update number `update`, counted from 1."""
        return {}

    def most_together(self, update: int) -> int:
        """How many updates, from this one on, can be sampled for and made with nothing done between them."""
        return min(self._most_together, self.statistics.updates_with_one_scale(update))

    def learn(self, batches: dict[str, Any], updates: range) -> dict[str, Any]:
        """Make the updates with these numbers. `batches` has the rows of each, one batch after another."""
        if len(updates) == 1:
            return self.update(batches, **self.options_for(updates[0]))
        metrics: dict[str, Any] = {}
        done = 0
        for options, alike in itertools.groupby(updates, self.options_for):
            rows = self._rows[done : done + len(list(alike))]
            metrics |= self.update.over(batches, rows, **options)
            done += len(rows)
        return metrics

    def make_buffer(self, capacity: int, storage: SharedStorage | None = None) -> ReplayBuffer:
        settings = self.settings
        prioritized = PrioritizedSampler(
            settings.priority_alpha, settings.priority_beta, anneal_over=max(settings.planned_updates, 1)
        )
        return ReplayBuffer(
            capacity,
            storage,
            prioritized if settings.prioritized else UniformSampler(),
            settings.n_step,
            settings.gamma,
            seeding.derive(settings.seed, "replay"),
            frame_stack=self._stacked_frames(),
            batch_size=settings.batch_size,
            device=None if settings.device == "cpu" else settings.device,
        )

    def replay(self, buffer: ReplayBuffer, run: Run, updates: int) -> None:
        size, end = self.settings.batch_size, run.updates + updates + 1
        while (first := run.updates + 1) < end:
            with run.phases["sample"]:
                if first == 1:
                    self.statistics.calibrate(buffer.sample)
                    self.update.move_targets()  # they have statistics too
                count = min(end - first, self.most_together(first))
                sampled = buffer.sample_over_last(count * size, ("action",))
                run.count_updates(count, count * size)
                batches = {key: sampled[key] for key in _KEYS if key in sampled}
                batches["reward"] = self.statistics.scaled_reward(sampled, first, count)
            with run.phases["update"]:
                self.metrics |= self.learn(batches, range(first, first + count))
                if self.settings.prioritized:  # a loss that is not finite is the run's to report
                    errors = self.metrics["error"].nan_to_num(0, 0).clamp(max=1e20)
                    buffer.update_priority(sampled["index"], errors)

    def _stacked_frames(self) -> int:
        return 1


class OffPolicyAgent(ReplayAgent, CollectingAgent):
    def _stacked_frames(self) -> int:
        """The Atari envs stack frames themselves."""
        settings, space = self.settings, self.observation_space
        atari = (
            settings.preset == "atari" and spaces.is_image(space) and (space.shape or ())[:3] == (4, 84, 84)
        )
        return 4 if atari and settings.frame_stack == settings.action_repeat == 1 else settings.frame_stack


class OfflineAgent(ReplayAgent):
    def __init__(self, observation_space: Space, action_space: Space, settings: Any) -> None:
        super().__init__(observation_space, action_space, settings)
        dataset = datasets.Dataset(settings.dataset, observation_space, action_space)
        self.buffer = self.make_buffer(dataset.steps + dataset.episodes)
        for episode in dataset:
            self.buffer.add_rollout(tree.map_leaves(lambda array: torch.from_numpy(array)[:, None], episode))

    def train(self, task: Task, run: Run) -> None:
        run.begin(buffer=self.buffer, rows=False)
        while run.step < self.settings.steps:
            self.metrics |= self.schedule(run.remaining)
            updates = min(_UPDATES_BETWEEN_REPORTS, self.settings.steps - run.step)
            self.replay(self.buffer, run, updates)
            run.advance(updates, None, self.metrics)
