"""A run folder while it is being written: `config.yaml`, `metrics.jsonl` and the checkpoints."""

import collections
import contextlib
import itertools
import json
import math
import re
import shutil
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

from torch import Tensor

from paceline.collect import Episodes
from paceline.envs import sources
from paceline.errors import TrainingError, UsageError
from paceline.training.checkpoint import (
    CHECKPOINTS,
    FORMAT_VERSION,
    prune_checkpoints,
    require_known_format,
    save_checkpoint,
)
from paceline.training.config_file import config_text, read_config
from paceline.training.evaluations import Evaluations
from paceline.training.profiling import Phases, Profiler
from paceline.training.progress import Progress
from paceline.training.settings import Settings

CONFIG, METRICS = "config.yaml", "metrics.jsonl"
_RECENT_EPISODES = 20


def require_free(out: Path) -> None:
    if any((out / name).exists() for name in (CONFIG, METRICS, CHECKPOINTS)):
        raise UsageError(f"{out} already holds a run. Choose another --out, or remove that folder first.")
    if out.exists() and not out.is_dir():
        raise UsageError(f"{out} is a file. --out names the folder to write the run into.")


def read_run_config(path: Path) -> tuple[str, str, dict[str, Any]]:
    """The algorithm, the env and the settings in a config file. Only a run's own need name the first two."""
    values = read_config(path)
    require_known_format(values.pop("format_version", FORMAT_VERSION), path)
    return str(values.pop("algorithm", "")), str(values.pop("env", sources.UNNAMED)), values


class Run:
    """Claims the folder `out`, or with None a new one under `runs/`, and records what a loop reports.

    It saves `policy`, and asks for `evaluations`, whenever those are due.
    """

    def __init__(
        self,
        out: Path | None,
        algorithm: str,
        env_name: str,
        settings: Settings,
        policy: Any,
        evaluations: Evaluations | None,
        quiet: bool,
    ) -> None:
        heading = {"format_version": FORMAT_VERSION, "algorithm": algorithm, "env": env_name}
        values = {name: getattr(settings, name) for name in settings.described()}
        code = [
            name for name, described in settings.described().items() if described["code"] and values[name]
        ]
        text = config_text(heading | values | {name: sources.name_of(values[name]) for name in code})
        title = f"{algorithm}-{re.sub(r'[^A-Za-z0-9_]+', '-', env_name.rpartition(':')[2]).strip('-')}"
        try:
            self.path = out or _new_folder(title)
            self.path.mkdir(parents=True, exist_ok=True)
            with (self.path / CONFIG).open("x", encoding="utf-8") as file:  # of two runs, only one gets it
                file.write(text)
        except OSError as error:
            require_free(out or Path("runs", title))
            raise UsageError(f"Cannot write the run to {out or 'runs'}: {error.strerror}.") from None
        self.settings, self._policy, self._evaluations = settings, policy, evaluations
        self.step, self.updates, self.samples = 0, 0, 0
        self.phases = Phases()
        self.on_save: list[Callable[[], Any]] = []
        self._profiler = Profiler(settings, self.path / "profile", self.phases) if settings.profile else None
        self._collector: Any = None
        self._saved_step: int | None = None
        self._shown_return: float | None = None
        self._metrics = (self.path / METRICS).open("w", encoding="utf-8", buffering=1)
        self._progress = Progress(title, settings.steps, quiet)
        self._recent: collections.deque[float] = collections.deque(maxlen=_RECENT_EPISODES)
        self._unlogged: list[Episodes] = []
        self._started = self._logged_at = time.monotonic()
        self._logged = self._counts()

    @property
    def remaining(self) -> float:
        """Falls from 1 to 0 over the run."""
        return max(1 - self.step / self.settings.steps, 0.0)

    def watch(self, collector: Any) -> None:
        """Report this collector's lag and restarts, and profile it."""
        self._collector = collector
        if self._profiler:
            self._profiler.collector = collector

    def count_update(self, rows: int) -> None:
        self.updates += 1
        self.samples += rows

    def advance(self, steps: int, episodes: Episodes | None, metrics: Mapping[str, Tensor | float]) -> None:
        """Count `steps` more env steps, the episodes that ended in them, and the latest update's metrics."""
        settings, before = self.settings, self.step
        self.step += steps

        def passed(interval: int | None) -> bool:
            return interval is not None and self.step // interval > before // interval

        if not math.isfinite(metrics.get("loss", 0.0)):
            terms = [name for name, x in _numbers(metrics).items() if x is None and name != "loss"]
            raise self.diverged(
                f"The loss is {float(metrics['loss'])}" + f" (see {', '.join(terms)})" * bool(terms)
            )
        if episodes:
            self._unlogged.append(episodes)
            self._recent.extend(episodes.returns[-_RECENT_EPISODES:].tolist())
            self._shown_return = statistics.fmean(self._recent)
        last, evaluated = before < settings.steps <= self.step, {}
        if self._evaluations:
            with self.phases["evaluate"]:
                if passed(settings.eval_every):
                    self._evaluations.request(self.step)
                evaluated = self._evaluations.take(wait=last)
            self._shown_return = (
                self._shown_return if self._recent else evaluated.get("eval_return", self._shown_return)
            )
        if evaluated or passed(settings.log_every) or last:
            self._log({**metrics, **evaluated})
        if passed(settings.checkpoint_every):
            with self.phases["checkpoint"]:
                self.save()
        if self._profiler and self.updates:
            self._profiler.step()
        self._progress.show(self.step, self._shown_return)

    def save(self) -> None:
        """Write a checkpoint, unless this step has one. Weights that are not finite raise instead."""
        if not all(parameter.isfinite().all() for parameter in self._policy.parameters()):
            raise self.diverged("The policy's weights are not finite")
        if self._saved_step != self.step:
            save_checkpoint(self.path, self.step, self._policy)
            prune_checkpoints(self.path, self.settings.keep_checkpoints)
            self._saved_step = self.step
            for also in self.on_save:
                also()

    def discard(self) -> None:
        """Remove what this has written, so that the folder can be used again."""
        shutil.rmtree(self.path / CHECKPOINTS, ignore_errors=True)
        for name in (CONFIG, METRICS):
            (self.path / name).unlink()
        with contextlib.suppress(OSError):
            self.path.rmdir()

    def diverged(self, what: str) -> TrainingError:
        return TrainingError(
            f"{what} at step {self.step:,}, update {self.updates:,}. The last good checkpoint, of step "
            f"{self._saved_step or 0:,}, is kept in {self.path}. Try a lower learning rate."
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        self._progress.close()
        self._metrics.close()
        if self._profiler:
            self._profiler.close(failed=error is not None)

    def _counts(self) -> collections.Counter[str]:
        counts = {"steps": self.step, "updates": self.updates, "samples": self.samples}
        return collections.Counter(counts) + self.phases.seconds()

    def _log(self, metrics: Mapping[str, Tensor | float]) -> None:
        now, episodes, counts = time.monotonic(), Episodes.join(self._unlogged), self._counts()
        new, seconds = counts - self._logged, max(now - self._logged_at, 1e-9)
        line: dict[str, Any] = {
            "step": self.step,
            "time": round(now - self._started, 3),
            "updates": self.updates,
        }
        line |= {
            f"{name}_per_second": round(new[name] / seconds, 1) for name in ("steps", "samples", "updates")
        }
        line |= {"updates_per_step": new["updates"] / max(new["steps"], 1)}
        line |= {f"{name}_seconds": round(new[name], 4) for name in self.phases}
        if self._collector is not None:
            line |= {"policy_lag": self._collector.lag, "restarts": self._collector.restarts}
        line["episodes"] = len(episodes)
        if episodes:
            line |= {"episode_return": episodes.returns.mean(), "episode_length": episodes.lengths.mean()}
        self._metrics.write(json.dumps(line | _numbers(metrics)) + "\n")
        self._unlogged, self._logged_at, self._logged = [], now, counts


def _numbers(metrics: Mapping[str, Tensor | float]) -> dict[str, float | None]:
    """The metrics that are single numbers, with None for any that JSON cannot hold."""
    single = {name: float(x) for name, x in metrics.items() if not getattr(x, "ndim", 0)}
    return {name: x if math.isfinite(x) else None for name, x in single.items()}


def _new_folder(title: str) -> Path:
    Path("runs").mkdir(exist_ok=True)
    for number in itertools.count(1):
        try:
            (path := Path("runs", f"{title}-{number}")).mkdir()
        except FileExistsError:
            continue
        return path
    raise AssertionError
