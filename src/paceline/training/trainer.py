"""A run while it goes on: it counts what a loop reports, and logs, evaluates and saves when those are due."""

import contextlib
import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

from torch import Tensor

from paceline.collect import Episodes, streams
from paceline.errors import TrainingError, UsageError
from paceline.replay import ReplayBuffer
from paceline.replay.increments import Increments
from paceline.store import checkpoints, policy_file, state_file
from paceline.store.metrics_file import METRICS
from paceline.store.run_folder import RunFolder
from paceline.training import backends
from paceline.training.callback import Callback, EndedEarly, LiveRun
from paceline.training.evaluations import Evaluations
from paceline.training.reporting.dashboards import open_dashboards
from paceline.training.reporting.metrics_log import MetricsLog, numbers
from paceline.training.reporting.profiling import Phases, Profiler
from paceline.training.reporting.progress import Progress
from paceline.training.signals import StopRequests

log = logging.getLogger("paceline")


class Run:
    """If `folder` holds the run already, this goes on from its newest checkpoint that is intact."""

    def __init__(
        self,
        folder: RunFolder,
        agent: Any,
        evaluations: Evaluations | None,
        quiet: bool,
        callback: Callback | None = None,
    ) -> None:
        self.path, self._folder, self._agent, self._evaluations = folder.path, folder, agent, evaluations
        self.settings = settings = agent.settings
        self._latest, self._resumed = _to_resume_from(self.path) if folder.exists else (None, {})
        self.step, self.updates, self.samples, self._score = self._resumed.get("counts", (0, 0, 0, None))
        if self.step > settings.steps and self._resumed["steps"] > settings.steps:
            raise UsageError(
                f"The run is at step {self.step:,} already. steps is the total, so it must be above that."
            )
        self.phases = Phases()
        self.on_save: list[Callable[[], Any]] = []
        self._collector: Any = None
        self._callback, self._live = callback, LiveRun(self.path, agent.policy.deterministic())
        self._replay: Increments | None = None
        self._saved_step, self._saved_at = self.step, time.monotonic()
        self._profiler = Profiler(settings, self.path / "profile", self.phases) if settings.profile else None
        self._stop = StopRequests(settings.stop_timeout, lambda: self.step > self._saved_step)
        with self._writing():
            config = folder.write_config(settings)
            for later in checkpoints.saved(self.path):
                if int(later.name) > self.step:
                    checkpoints.remove(later)
            self._log = MetricsLog(self.path / METRICS, self._resumed.get("log"))
            self._dashboards = open_dashboards(self.path, config, self.step)
        self._progress = Progress(folder.title, settings.steps, quiet, self.step, agent.backends[0])

    @property
    def remaining(self) -> float:
        """Falls from 1 to 0 over the run."""
        return max(1 - self.step / self.settings.steps, 0.0)

    @property
    def has_changed_envs(self) -> bool:
        return bool(self._live._attributes)

    def begin(self, collector: Any = None, buffer: ReplayBuffer | None = None, rows: bool = True) -> None:
        """The loop is about to start with these. They are part of every checkpoint, and are restored here."""
        self._collector, self._replay = collector, None if buffer is None else Increments(buffer, rows)
        self._live._collector = collector
        if self._profiler:
            self._profiler.collector = collector
        if collector is not None:
            collector.keep_journal()
        resumed, self._resumed = self._resumed, {}
        if not (resumed and self._latest):
            return
        self._agent.load_state(resumed["agent"])
        if self._replay and (self._latest / checkpoints.REPLAY).exists():
            self._replay.load(self._latest / checkpoints.REPLAY)
        if (
            collector is not None
            and self.remaining
            and (reason := collector.go_on_from(resumed["collector"]))
        ):
            log.warning("Resuming with fresh episodes, so not exactly as an unbroken run: %s.", reason)
        for name, value in resumed.get("env_attributes", {}).items():
            self._live.set_attr(name, value)
        streams.set_random_streams(resumed["streams"])

    def count_updates(self, updates: int, rows: int) -> None:
        """`rows`: in all of them."""
        self.updates += updates
        self.samples += rows

    def advance(self, steps: int, episodes: Episodes | None, metrics: Mapping[str, Tensor | float]) -> None:
        """Count `steps` more env steps, the episodes that ended in them, and the latest update's metrics."""
        settings, before = self.settings, self.step
        self.step += steps
        last = before < settings.steps <= self.step

        def passed(interval: int | None) -> bool:
            return interval is not None and self.step // interval > before // interval

        if not math.isfinite(metrics.get("loss", 0.0)):
            terms = [name for name, x in numbers(metrics).items() if x is None and name != "loss"]
            raise self._diverged(
                f"The loss is {float(metrics['loss'])}" + f" (see {', '.join(terms)})" * bool(terms)
            )
        if episodes:
            self._log.add(episodes)
        evaluated = self._evaluate(passed(settings.eval_every), last)
        self._score = (
            evaluated.get("eval_return", self._score) if self._evaluations else self._log.recent_return
        )
        if evaluated or passed(settings.log_every) or last:
            self._write_line({**metrics, **evaluated})
        overdue = time.monotonic() - self._saved_at > 60 * settings.checkpoint_minutes
        if (
            passed(settings.checkpoint_every)
            or last
            or overdue
            or self._stop.received
            or self._live._stopping
        ):
            with self.phases["checkpoint"]:
                self._stop.be_patient()
                self.save()
        if self._stop.received:
            log.warning("Stopped at step %s. To go on: paceline resume %s", f"{self.step:,}", self.path)
            self._stop.obey()
        if self._profiler and self.updates:
            self._profiler.step()
        shown = self._log.recent_return
        self._progress.show(self.step, self._score if shown is None else shown)
        if self._live._stopping:
            raise EndedEarly

    def save(self, whole: bool = True) -> None:
        """Write a checkpoint: of everything, or of the policy alone. Weights that are not finite raise."""
        if not all(parameter.isfinite().all() for parameter in self._agent.policy.parameters()):
            raise self._diverged("The policy's weights are not finite")
        if self.step == self._saved_step and checkpoints.folder_of(self.path, self.step).exists():
            return
        with self._writing(), checkpoints.writing(self.path, self.step, self._score, self._latest) as folder:
            checkpoints.write_synced(folder / checkpoints.POLICY, policy_file.to_bytes(self._agent.policy))
            if whole:
                self._note_backend()
                self._save_state(folder)
        self._saved_step, self._saved_at = self.step, time.monotonic()
        if whole:
            self._latest = checkpoints.folder_of(self.path, self.step)
            with self._writing():
                checkpoints.prune(self.path, self.settings.keep_checkpoints)
                for also in self.on_save:
                    also()

    def __enter__(self) -> Self:
        self._stop.__enter__()
        return self

    def __exit__(self, error: object, *_: object) -> None:
        self._stop.__exit__()
        self._progress.close()
        self._log.close()
        for dashboard in self._dashboards:
            dashboard.close(failed=error is not None)
        if self._profiler:
            self._profiler.close(failed=error is not None)

    def _note_backend(self) -> None:
        """If the updates have fallen back to another, a resumed run has to take that one too."""
        if (taken := backends.naming(self.settings, self._agent.backends[0])) != self.settings:
            self.settings = taken
            self._folder.write_config(taken)

    def _save_state(self, folder: Path) -> None:
        # Workers that write into replay have to pause. Any others that are at work may go on.
        with self._collector.idle() if self.settings.background else contextlib.nullcontext():
            state = {
                "steps": self.settings.steps,
                "counts": (self.step, self.updates, self.samples, self._score),
                "agent": self._agent.state(),
                "collector": self._collector and self._collector.position(),
                "streams": streams.random_streams(),
                "log": self._log.state(),
                "env_attributes": self._live._attributes,
            }
            checkpoints.write_synced(folder / checkpoints.STATE, state_file.to_bytes(state))
            if self._replay and self.settings.save_replay:
                self._replay.save(
                    folder / checkpoints.REPLAY, self._latest and self._latest / checkpoints.REPLAY
                )

    def _evaluate(self, due: bool, last: bool) -> dict[str, float]:
        if not self._evaluations:
            return {}
        with self.phases["evaluate"]:
            if due:
                self._evaluations.request(self.step)
            return self._evaluations.take(wait=last)

    def _write_line(self, metrics: dict[str, Any]) -> None:
        if self._collector is not None:
            metrics |= {"policy_lag": self._collector.lag, "restarts": self._collector.restarts}
        with self._writing():
            counts = {"steps": self.step, "updates": self.updates, "samples": self.samples}
            self._live.metrics = line = self._log.write(counts, self.phases.seconds(), metrics)
            for dashboard in self._dashboards:
                dashboard.write(line)
        if self._callback:
            try:
                self._callback(self._live)
            except Exception:  # as Optuna prunes. This is between rounds, so everything can be kept
                self.save()
                raise

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise TrainingError(
                f"Cannot write to {self.path}: {error.strerror or error}. Its checkpoints are intact; "
                "once that is mended, `paceline resume` goes on from the last."
            ) from None

    def _diverged(self, what: str) -> TrainingError:
        return TrainingError(
            f"{what} at step {self.step:,}, update {self.updates:,}. The last good checkpoint, of step "
            f"{self._saved_step:,}, is kept in {self.path}. Try a lower learning rate."
        )


def _to_resume_from(run: Path) -> tuple[Path | None, dict[str, Any]]:
    """None if the run was stopped before its first whole checkpoint, and so starts again."""
    whole = [path for path in checkpoints.saved(run) if checkpoints.was_whole(path)]
    if found := checkpoints.newest_intact(whole, whole=True):
        return found, state_file.read(found / checkpoints.STATE)
    if whole:
        raise UsageError(
            f"Every checkpoint of {run} is damaged, so it cannot be resumed. Nothing was changed."
        )
    return None, {}
