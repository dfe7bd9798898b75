"""The loop of algorithms that learn from a dataset."""

from collections.abc import Iterator

import torch

from paceline import datasets, tree
from paceline.settings import DatasetSettings, NetSettings, Settings
from paceline.training.job import Job
from paceline.training.loops.replayer import Replayer, transition_buffer
from paceline.training.protocols import Learner, Round, Stateful

_UPDATES_IN_A_ROUND = 10


class OfflineLoop:
    """A step is an update, on a batch like `ReplayLoop`'s. It needs `NetSettings` and `DatasetSettings`."""

    def __init__(self, settings: Settings, job: Job, learner: Learner) -> None:
        name = settings.require(DatasetSettings).dataset or ""
        dataset = datasets.Dataset(name, job.env_space, job.action_space, any(settings.observation_keys))
        self.collector = None
        self.buffer = transition_buffer(settings, job, dataset.steps + dataset.episodes)
        for episode in dataset:
            self.buffer.add_rollout(tree.map_leaves(lambda array: torch.from_numpy(array)[:, None], episode))
        scale_rewards = settings.require(NetSettings).normalize_reward
        self._replayer = Replayer(job, learner, self.buffer, scale_rewards, transitions=True)
        self._steps = settings.run.steps
        self.parts: dict[str, Stateful] = {"statistics": self._replayer.statistics}

    def rounds(self, step: int, updates: int) -> Iterator[Round]:
        for start in range(step, self._steps, _UPDATES_IN_A_ROUND):
            done = Round(min(_UPDATES_IN_A_ROUND, self._steps - start))
            self._replayer.learn(done, start, done.steps)
            yield done
