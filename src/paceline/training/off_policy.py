"""The loops of algorithms that learn from replay: of what they collect, or of a dataset."""

import dataclasses
from typing import Any, Literal, Self

import torch
from gymnasium import Space

from paceline import datasets, seeding, spaces, tree
from paceline.errors import UsageError
from paceline.nn import Normalizer
from paceline.replay import PrioritizedSampler, ReplayBuffer, SharedStorage, UniformSampler
from paceline.training.agent import Agent, NetworkSettings
from paceline.training.run import Run
from paceline.training.settings import setting
from paceline.training.task import OnlineSettings, Task

_KEYS = ("obs", "action", "reward", "next_obs", "discount", "weight")
_CALIBRATION_BATCHES = 16
_UPDATES_BETWEEN_STATISTICS = 50
_UPDATES_BETWEEN_REPORTS = 10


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
class OffPolicySettings(ReplaySettings, OnlineSettings):
    steps: int = 50_000
    num_envs: int = 1
    rollout_steps: int = 8
    buffer_size: int | None = setting(
        None, "rows of replay; auto holds the whole run, up to a million, or 100,000 with images", least=2
    )
    warmup_steps: int = setting(1000, "random steps before learning starts", least=0)
    updates_per_step: float = setting(1.0, "updates for each env step", above=0)
    background: bool = setting(False, "have the workers fill replay while the learner trains")
    publish_every: int = setting(20, "in the background, updates between sending out the weights", least=1)

    @property
    def planned_updates(self) -> int:
        return int(max(self.steps - self.warmup_steps, 0) * self.updates_per_step)

    @classmethod
    def read(cls, values: Any) -> Self:
        settings = super().read(values)
        if settings.background and settings.collector == "local":
            if "collector" in values:
                raise UsageError("background needs workers to collect: use --collector sync or async.")
            return dataclasses.replace(settings, collector="async")
        return settings

    def resolved(self, observation_space: Space) -> Self:
        whole_run = min(2 * self.steps + 1000, 100_000 if spaces.has_images(observation_space) else 1_000_000)
        return dataclasses.replace(
            super().resolved(observation_space), buffer_size=self.buffer_size or whole_run
        )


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


class ReplayAgent(Agent):
    """Its loss reports each row's `error`, which becomes the row's priority."""

    def __init__(self, observation_space: Space, action_space: Space, settings: Any) -> None:
        super().__init__(observation_space, action_space, settings)
        self.rewards = Normalizer(1)
        self._reward_factor = 1.0
        self._metrics: dict[str, Any] = {}

    def learn(self, batch: dict[str, Any], update: int) -> dict[str, Any]:
        """Make update number `update`, counted from 1."""
        return self.update(batch)

    def make_buffer(self, capacity: int, shared: bool = False, frame_stack: int = 1) -> ReplayBuffer:
        settings = self.settings
        prioritized = PrioritizedSampler(
            settings.priority_alpha, settings.priority_beta, anneal_over=max(settings.planned_updates, 1)
        )
        return ReplayBuffer(
            capacity,
            SharedStorage() if shared else None,
            prioritized if settings.prioritized else UniformSampler(),
            settings.n_step,
            settings.gamma,
            seeding.derive(settings.seed, "replay"),
            frame_stack=frame_stack,
            batch_size=settings.batch_size,
            device=None if settings.device == "cpu" else settings.device,
        )

    def replay(self, buffer: ReplayBuffer, run: Run) -> None:
        """Sample a batch and learn from it."""
        for _ in range(0 if run.updates else _CALIBRATION_BATCHES):
            self._observe(buffer.sample())
        if not run.updates:
            self.update.move_targets()  # they have statistics too
        sampled = buffer.sample()
        run.updates += 1
        if run.updates % _UPDATES_BETWEEN_STATISTICS == 0:
            self._observe(sampled)
        batch = {key: sampled[key] for key in _KEYS if key in sampled}
        if self.settings.normalize_reward:
            batch["reward"] = batch["reward"] * self._reward_factor
        self._metrics |= self.learn(batch, run.updates)
        if self.settings.prioritized:  # a loss that is not finite is the run's to report
            buffer.update_priority(sampled["index"], self._metrics["error"].nan_to_num(0, 0).clamp(max=1e20))

    def _observe(self, batch: dict[str, Any]) -> None:
        """Statistics come from replay, since in the background the learner sees nothing else."""
        self.policy.encoder.update(batch["obs"])
        if self.settings.normalize_reward:
            # Their root mean square. Zeros are left out, or a sparse reward would be blown up.
            self.rewards.update(batch["reward"][batch["reward"] != 0])
            self._reward_factor = float(self.rewards.var + self.rewards.mean.square()) ** -0.5


class OffPolicyAgent(ReplayAgent):
    def train(self, task: Task, run: Run) -> None:
        settings = self.settings
        frames = (
            settings.frame_stack if settings.frame_stack > 1 else _frames_in(self.observation_space, settings)
        )
        buffer = self.make_buffer(settings.buffer_size, settings.background, frames)
        self.schedule(run.remaining)
        collector = task.collector(self.policy, settings.warmup_steps, settings.steps)
        (self._train_beside if settings.background else self._train_in_turn)(collector, buffer, run)

    def _train_in_turn(self, collector: Any, buffer: ReplayBuffer, run: Run) -> None:
        settings = self.settings
        while not collector.finished:
            steps = collector.collect_into(buffer)
            while run.updates + 1 <= (run.step + steps - settings.warmup_steps) * settings.updates_per_step:
                self.replay(buffer, run)
            run.advance(steps, collector.episodes, self._metrics)
            self._metrics |= self.schedule(run.remaining)

    def _train_beside(self, collector: Any, buffer: ReplayBuffer, run: Run) -> None:
        def report(most: int) -> None:
            run.advance(min(collector.steps_collected, most) - run.step, collector.episodes, self._metrics)
            self._metrics |= self.schedule(run.remaining)

        collector.start(buffer, updates_per_step=self.settings.updates_per_step)
        for _ in collector.updates():
            self.replay(buffer, run)
            if run.updates % self.settings.publish_every == 0:
                # First, so that weights that have diverged never reach an env. The run is not over yet.
                report(most=self.settings.steps - 1)
                collector.update_policy_weights()
        collector.stop()
        report(most=collector.steps_collected)


class OfflineAgent(ReplayAgent):
    def __init__(self, observation_space: Space, action_space: Space, settings: Any) -> None:
        super().__init__(observation_space, action_space, settings)
        dataset = datasets.Dataset(settings.dataset, observation_space, action_space)
        self.buffer = self.make_buffer(dataset.steps + dataset.episodes)
        for episode in dataset:
            self.buffer.add_rollout(tree.map_leaves(lambda array: torch.from_numpy(array)[:, None], episode))

    def train(self, task: Task, run: Run) -> None:
        while run.step < self.settings.steps:
            self._metrics |= self.schedule(run.remaining)
            for _ in range(updates := min(_UPDATES_BETWEEN_REPORTS, self.settings.steps - run.step)):
                self.replay(self.buffer, run)
            run.advance(updates, None, self._metrics)


def _frames_in(space: Space, settings: Any) -> int:
    """The Atari envs stack frames themselves."""
    shape = space.shape or ()
    return shape[0] if settings.preset == "atari" and spaces.is_image(space) and shape[1:3] == (84, 84) else 1
