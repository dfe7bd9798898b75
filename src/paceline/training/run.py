"""A run folder while it is being written: `config.yaml`, `metrics.jsonl` and the checkpoints."""

import collections
import dataclasses
import itertools
import json
import math
import re
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from paceline.collect import Episodes
from paceline.errors import TrainingError, UsageError
from paceline.nn import StochasticPolicy
from paceline.training.checkpoint import CHECKPOINTS, FORMAT_VERSION, save_checkpoint
from paceline.training.config_file import config_text
from paceline.training.progress import Progress
from paceline.training.settings import Settings

CONFIG, METRICS = "config.yaml", "metrics.jsonl"
_RECENT_EPISODES = 20


def require_free(out: Path) -> None:
    if any((out / name).exists() for name in (CONFIG, METRICS, CHECKPOINTS)):
        raise UsageError(f"{out} already holds a run. Choose another --out, or remove that folder first.")
    if out.exists() and not out.is_dir():
        raise UsageError(f"{out} is a file. --out names the folder to write the run into.")


class Run:
    """Claims the folder `out`, or with None a new one under `runs/`, and records what a loop reports."""

    def __init__(
        self, out: Path | None, algorithm: str, env_name: str, settings: Settings, quiet: bool
    ) -> None:
        heading = {"format_version": FORMAT_VERSION, "algorithm": algorithm, "env": env_name}
        text = config_text(heading | dataclasses.asdict(settings))
        title = f"{algorithm}-{re.sub(r'[^A-Za-z0-9_]+', '-', env_name.rpartition(':')[2]).strip('-')}"
        try:
            self.path = out or _new_folder(title)
            self.path.mkdir(parents=True, exist_ok=True)
            with (self.path / CONFIG).open("x", encoding="utf-8") as file:  # of two runs, only one gets it
                file.write(text)
        except OSError as error:
            require_free(out or Path("runs", title))
            raise UsageError(f"Cannot write the run to {out or 'runs'}: {error.strerror}.") from None
        self.settings = settings
        self.step = 0
        self._metrics = (self.path / METRICS).open("w", encoding="utf-8", buffering=1)
        self._progress = Progress(title, settings.steps, quiet)
        self._recent: collections.deque[float] = collections.deque(maxlen=_RECENT_EPISODES)
        self._unlogged: list[Episodes] = []
        self._started = self._logged_at = time.monotonic()
        self._logged_step = 0

    def advance(self, steps: int, episodes: Episodes, metrics: Mapping[str, Tensor | float]) -> None:
        """Count `steps` more env steps, the episodes that ended in them, and the latest update's metrics."""
        self.step += steps
        if not math.isfinite(float(metrics.get("loss", 0.0))):
            raise TrainingError(
                f"The loss is {float(metrics['loss'])} at step {self.step:,}. Try a lower --lr."
            )
        self._unlogged.append(episodes)
        self._recent.extend(episodes.returns[-_RECENT_EPISODES:].tolist())
        if (
            self.step - self._logged_step >= (self.settings.log_every or 1)
            or self.step >= self.settings.steps
        ):
            self._log(metrics)
        self._progress.show(self.step, sum(self._recent) / len(self._recent) if self._recent else None)

    def save(self, policy: StochasticPolicy) -> None:
        save_checkpoint(self.path, self.step, policy)

    def close(self) -> None:
        self._progress.close()
        self._metrics.close()

    def _log(self, metrics: Mapping[str, Tensor | float]) -> None:
        now, episodes = time.monotonic(), Episodes.join(self._unlogged)
        line: dict[str, Any] = {
            "step": self.step,
            "time": round(now - self._started, 3),
            "steps_per_second": round((self.step - self._logged_step) / max(now - self._logged_at, 1e-9)),
            "episodes": len(episodes),
        }
        if episodes:
            line |= {"episode_return": episodes.returns.mean(), "episode_length": episodes.lengths.mean()}
        line |= {name: float(value) if math.isfinite(value) else None for name, value in metrics.items()}
        self._metrics.write(json.dumps(line) + "\n")
        self._unlogged, self._logged_at, self._logged_step = [], now, self.step


def _new_folder(title: str) -> Path:
    Path("runs").mkdir(exist_ok=True)
    for number in itertools.count(1):
        try:
            (path := Path("runs", f"{title}-{number}")).mkdir()
        except FileExistsError:
            continue
        return path
    raise AssertionError
