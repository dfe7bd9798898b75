"""What both Dreamers do around their losses."""

from collections.abc import Sequence
from typing import Any

from gymnasium import Space
from torch import Tensor, nn
from torch.optim import Optimizer

from paceline import seeding
from paceline.algorithms.dreamer import video
from paceline.algorithms.dreamer.sequences import as_observations, without_policy_state
from paceline.algorithms.dreamer.world import WorldModel
from paceline.errors import import_extra
from paceline.nn.latent.policy import LatentPolicy
from paceline.replay import ReplayBuffer, SharedStorage, SliceSampler
from paceline.training.loops.replay import CollectingAgent
from paceline.training.loops.statistics import ReplayStatistics
from paceline.training.task import Task
from paceline.training.trainer import Run
from paceline.update.update import Update

_SIZES = (
    "normalize_obs",
    "units",
    "encoder_layers",
    "convolutions",
    "depth",
    "actor_layers",
    "memory_size",
    "latents",
    "rssm_units",
)
_PREFETCHED = 2


class WorldAgent(CollectingAgent):
    def __init__(
        self, observation_space: Space, action_space: Space, settings: Any, reward_outputs: int, **form: Any
    ) -> None:
        super().__init__(observation_space, action_space, settings)
        self.policy = LatentPolicy(
            observation_space, action_space, **{name: getattr(settings, name) for name in _SIZES}, **form
        )
        self.world = WorldModel(self.policy, settings, reward_outputs).to(settings.device)
        self.policy.to(settings.device)
        self.statistics = ReplayStatistics(self.policy.encoder.update, settings.normalize_reward)
        self._films = settings.video and bool(self.policy.encoder.images)
        self._latest: dict[str, Any] = {}
        if self._films:
            import_extra("imageio", "video")

    def learn(self, batch: dict[str, Any], run: Run) -> dict[str, Tensor]:
        raise NotImplementedError

    def update_for(
        self, name: str, loss: nn.Module, optimizer: Optimizer, targets: Sequence[Any] = (), **options: Any
    ) -> Update:
        settings = self.settings
        options |= {"targets": targets, "mode": settings.compile_mode}
        return self.make_update(
            loss.to(settings.device), optimizer, name in settings.compile_losses, **options
        )

    def make_buffer(self, capacity: int, storage: SharedStorage | None = None) -> ReplayBuffer:
        settings = self.settings
        return ReplayBuffer(
            capacity,
            storage,
            SliceSampler(settings.sequence_length - 1, across_episodes=True),
            seed=seeding.derive(settings.seed, "replay"),
            batch_size=settings.batch_size,
            prefetch=_PREFETCHED,
            device=None if settings.device == "cpu" else settings.device,
            on_write=without_policy_state,
            on_sample=as_observations,
        )

    def train(self, task: Task, run: Run) -> None:
        def film() -> None:
            if self._films and self._latest:
                video.save(self.world, self._latest, run.path / "dreams.gif")

        run.on_save.append(film)
        super().train(task, run)

    def replay(self, buffer: ReplayBuffer, run: Run, updates: int) -> None:
        for _ in range(updates):
            self._replay_once(buffer, run)

    def _replay_once(self, buffer: ReplayBuffer, run: Run) -> None:
        with run.phases["sample"]:
            if not run.updates:
                self.statistics.calibrate(buffer.sample)
            batch = buffer.sample()
            run.count_updates(1, batch["first"].numel())
            batch["reward"] = self.statistics.scaled_reward(batch, run.updates)
            batch["action"] = self.policy.actor.to_vector(batch["action"])
        self.metrics |= self.learn(batch, run)
        self._latest = batch
