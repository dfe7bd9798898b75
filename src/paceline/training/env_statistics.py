"""The statistics of a run's normalising wrappers, as its policy files and its evaluations get them."""

import contextlib
import logging
from collections.abc import Iterator

from paceline.envs import BatchedEnv, own_rewards, statistics
from paceline.envs.statistics import Statistics, wrapper_of
from paceline.envs.transforms import MapObservation
from paceline.errors import UsageError, WorkerError
from paceline.training.protocols import AnyCollector

log = logging.getLogger("paceline")


class EnvStatistics:
    """Holds those of the training envs, pooled. It is empty unless they have a wrapper that normalises."""

    def __init__(self) -> None:
        self._collector: AnyCollector | None = None
        self._latest: Statistics = {}
        self._measured_at, self._collects = 0, False
        self.initial: Statistics = {}
        """Those that a warm start has given the training envs."""

    def follow(self, collector: AnyCollector, env: BatchedEnv) -> None:
        """`env` is like the collector's envs. If it has no statistics, they are never asked for any."""
        self._collects = True
        if any(env.in_each_process(statistics.measure)):
            self._collector = collector

    def current(self) -> Statistics:
        """Returns those that go with the policy as it is now."""
        collector = self._collector
        if collector and collector.steps_collected != self._measured_at:
            with contextlib.suppress(WorkerError, UsageError):  # after a worker's failure, the last must do
                self.adopt(statistics.pooled(collector.in_each_process(statistics.measure)))
        return self._latest

    def adopt(self, stored: Statistics) -> None:
        """Takes these for the current ones, until the envs take another step."""
        self._latest = stored
        self._measured_at = self._collector.steps_collected if self._collector else 0

    def start_from(self, stored: Statistics) -> None:
        """Has the training envs go on from another run's statistics."""
        collector = self._collector
        own = statistics.pooled(collector.in_each_process(statistics.measure)) if collector else {}
        if not self._collects:  # an offline run only evaluates
            self.adopt(stored)
        elif missing := statistics.of_observations(stored).keys() - own.keys():
            raise UsageError(
                f"The run to start from saw observations through {wrapper_of(min(missing))}, which this "
                "run's training envs lack. Add that wrapper, or leave out --init-from."
            )
        if collector and stored:
            collector.in_each_process(statistics.assign, stored)
            self.initial = stored
            self.adopt(stored)


@contextlib.contextmanager
def evaluating(env: BatchedEnv, trained: Statistics) -> Iterator[BatchedEnv]:
    """Yields `env` as a policy is to be scored in it: with the `trained` statistics, and whole games."""
    own = statistics.pooled(env.in_each_process(_begin_evaluation))
    with statistics.frozen(env, trained) if own else contextlib.nullcontext():
        yield _with_missing_normalizer(env, trained, own)
    env.in_each_process(_end_evaluation)


def warn_of_unknown(env: BatchedEnv, trained: Statistics) -> None:
    """Warns if the env normalises observations by statistics that the policy's file does not have."""
    own = statistics.pooled(env.in_each_process(statistics.measure))
    for name in statistics.of_observations(own).keys() - trained.keys():
        log.warning(
            "The env is wrapped in %s, but the policy was stored without statistics for it. They start "
            "afresh, so the policy may see other numbers than it was trained on.",
            wrapper_of(name),
        )


def _begin_evaluation(env: BatchedEnv) -> list[tuple[str, statistics.Moments]]:
    own_rewards.play_whole_games(env.layers(), True)
    return statistics.measure(env)


def _end_evaluation(env: BatchedEnv) -> None:
    own_rewards.play_whole_games(env.layers(), False)


def _with_missing_normalizer(env: BatchedEnv, trained: Statistics, own: Statistics) -> BatchedEnv:
    for name, moments in statistics.of_observations(trained).items():
        if name in own:
            continue
        if not moments.formula:
            raise UsageError(
                f"The policy saw observations through {wrapper_of(name)}, which this env lacks. "
                "Give it the wrappers that the training env had."
            )
        env = MapObservation(moments.normalize)(env)
    return env
