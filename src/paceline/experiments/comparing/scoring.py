"""One number for a run."""

import dataclasses
import math
import statistics
from typing import Any, TypeGuard

from paceline.experiments.comparing.grouping import Run
from paceline.store import result_file
from paceline.store.metrics_file import METRICS, read_lines

_LATE = 0.9  # of the steps so far


@dataclasses.dataclass(frozen=True)
class Scored:
    run: Run
    score: float
    seconds: float
    is_finished: bool
    is_from_result: bool


def scored(run: Run, metric: str | None) -> Scored | None:
    """By its final evaluation, or else by the last tenth of its metrics. None if neither has the metric."""
    result = result_file.read(run.folder)
    if _is_number(score := result.get(metric or "mean_return")) and _is_number(result["seconds"]):
        return Scored(run, float(score), result["seconds"], is_finished=True, is_from_result=True)

    lines = read_lines(run.folder / METRICS) if (run.folder / METRICS).exists() else []
    for name in [metric] if metric else ["eval_return", "episode_return"]:
        if logged := [line for line in lines if _is_number(line.get(name))]:
            late = [line[name] for line in logged if line["step"] > _LATE * lines[-1]["step"]]
            planned = str(run.config.values.get("steps"))
            is_finished = bool(result) or not planned.isdecimal() or lines[-1]["step"] >= int(planned)
            return Scored(
                run, statistics.fmean(late or [logged[-1][name]]), lines[-1]["time"], is_finished, False
            )
    return None


def _is_number(value: Any) -> TypeGuard[float]:
    return isinstance(value, int | float) and math.isfinite(value)
