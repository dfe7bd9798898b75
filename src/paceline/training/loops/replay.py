"""The loop of algorithms that collect into replay and learn from it: in turn, or both at once."""

import dataclasses
import math
from typing import Any, Self

from gymnasium import Space

from paceline import spaces
from paceline.errors import UsageError
from paceline.replay import ReplayBuffer, SharedStorage
from paceline.settings.fields import setting
from paceline.training.agent import Agent
from paceline.training.task import OnlineSettings, Task
from paceline.training.trainer import Run


@dataclasses.dataclass(frozen=True, kw_only=True)
class CollectingSettings(OnlineSettings):
    num_envs: int = 1
    rollout_steps: int = 8
    buffer_size: int | None = setting(
        None, "rows of replay; auto is a million, or as many observations as take 3 GB", least=2
    )
    warmup_steps: int = setting(1000, "random steps before learning starts", least=0)
    warmup_hold: int = setting(1, "steps that each of those actions is held for, on average", least=1)
    background: bool = setting(False, "have the workers fill replay while the learner trains")
    save_replay: bool = setting(
        True, "keep replay in checkpoints; without it, a resumed run refills it first"
    )
    publish_every: int = setting(20, "in the background, updates between sending out the weights", least=1)

    @property
    def update_ratio(self) -> float:
        """Updates for each env step."""
        raise NotImplementedError

    @property
    def planned_updates(self) -> int:
        return int(max(self.steps - self.warmup_steps, 0) * self.update_ratio)

    @classmethod
    def defaults(cls, given: dict[str, Any], env: Any, device: str) -> dict[str, Any]:
        """`background` and `collector` follow each other, unless both are given."""
        defaults = super().defaults(given, env, device)
        chosen = cls.read(defaults | given)
        if "collector" in given:
            return defaults | ({"background": False} if chosen.collector == "local" else {})
        return defaults | {"collector": "async" if chosen.background else "local"}

    def resolved(self, observation_space: Space) -> Self:
        if self.background and self.collector == "local":
            raise UsageError("background needs workers to collect: use --collector sync, async or ray.")
        size = spaces.bytes_in(observation_space)
        fitting = min(max(3 * 10**9 // max(size, 1), 1000), 10**6)
        return dataclasses.replace(
            super().resolved(observation_space), buffer_size=self.buffer_size or fitting
        )


class CollectingAgent(Agent):
    KEPT = ("learning_from",)

    learning_from: tuple[int, int]
    """The step after which updates fall due, and how many had been made by then."""

    def make_buffer(self, capacity: int, storage: SharedStorage | None = None) -> ReplayBuffer:
        raise NotImplementedError

    def replay(self, buffer: ReplayBuffer, run: Run, updates: int) -> None:
        """Learn from so many batches. Count them in `run`, and leave what they report in `metrics`."""
        raise NotImplementedError

    def train(self, task: Task, run: Run) -> None:
        settings = self.settings
        buffer = self.make_buffer(settings.buffer_size, SharedStorage() if settings.background else None)
        self.learning_from = (settings.warmup_steps, 0)
        collector = task.collector(
            self.policy,
            warmup_steps=settings.warmup_steps,
            warmup_hold=settings.warmup_hold,
            total_steps=settings.steps,
        )
        run.begin(collector, buffer)
        if not run.remaining:
            return
        if run.step and not len(buffer):  # resumed without replay: no updates are owed for the refill
            self.learning_from = (collector.steps_collected + settings.warmup_steps, run.updates)
        self.metrics |= self.schedule(run.remaining)
        (self._train_beside if settings.background else self._train_in_turn)(collector, buffer, run)

    def _train_in_turn(self, collector: Any, buffer: ReplayBuffer, run: Run) -> None:
        while not collector.finished:
            with run.phases["collect"]:
                steps = collector.collect_into(buffer)
            self._catch_up(run.step + steps, buffer, run)
            run.advance(steps, collector.episodes, self.metrics)
            self.metrics |= self.schedule(run.remaining)

    def _catch_up(self, step: int, buffer: ReplayBuffer, run: Run) -> None:
        start, made = self.learning_from
        if (due := math.floor(made + (step - start) * self.settings.update_ratio) - run.updates) > 0:
            self.replay(buffer, run, due)

    def _train_beside(self, collector: Any, buffer: ReplayBuffer, run: Run) -> None:
        def report(most: int) -> None:
            run.advance(min(collector.steps_collected, most) - run.step, collector.episodes, self.metrics)
            self.metrics |= self.schedule(run.remaining)

        self._catch_up(
            collector.steps_collected, buffer, run
        )  # at a checkpoint, collection was a little ahead
        least = max(self.learning_from[0] - collector.steps_collected, 0)
        collector.start(buffer, updates_per_step=self.settings.update_ratio, min_steps=least)
        due = collector.updates()
        while True:
            with run.phases["wait" if run.updates else "warm_up"]:
                if next(due, None) is None:
                    break
            self.replay(buffer, run, 1)
            if run.updates % self.settings.publish_every == 0:
                # First, so that weights that have diverged never reach an env. The run is not over yet.
                report(most=self.settings.steps - 1)
                with run.phases["publish"]:
                    collector.update_policy_weights()
        collector.stop()
        report(most=collector.steps_collected)
