"""The loop of algorithms that learn from a dataset."""

from collections.abc import Iterator

from paceline.settings import DatasetSettings, NetSettings, Settings
from paceline.training.job import Job
from paceline.training.loops.replayer import Replayer
from paceline.training.loops.sourcing import dataset_source
from paceline.training.loops.statistics import ReplayStatistics
from paceline.training.protocols import Learner, Round, Stateful

_UPDATES_IN_A_ROUND = 10


class OfflineLoop:
    """A step is an update, on a batch like `ReplayLoop`'s. It needs `NetSettings` and `DatasetSettings`."""

    def __init__(self, settings: Settings, job: Job, learner: Learner) -> None:
        self.collector = None
        source = dataset_source(settings, job, settings.require(DatasetSettings).dataset or "")
        self.buffer = source.buffer
        statistics = ReplayStatistics(learner.calibrate, settings.require(NetSettings).normalize_reward)
        self._replayer = Replayer(job, learner, source, statistics)
        self._steps = settings.run.steps
        self.parts: dict[str, Stateful] = {"statistics": statistics}

    def rounds(self, step: int, updates: int) -> Iterator[Round]:
        for start in range(step, self._steps, _UPDATES_IN_A_ROUND):
            done = Round(min(_UPDATES_IN_A_ROUND, self._steps - start))
            self._replayer.learn(done, start, done.steps)
            yield done
