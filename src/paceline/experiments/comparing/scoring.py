"""Gives each run one score: its final evaluation's, or the mean of the last tenth of its metrics."""

import collections
import dataclasses
import math
import statistics
from collections.abc import Iterator
from typing import TypeGuard

from paceline.experiments.comparing.grouping import Run
from paceline.store import result_file
from paceline.store.metrics_file import METRICS, read_lines

FINAL_EVALUATION = "result.json"

_LATE = 0.9  # of the steps so far


@dataclasses.dataclass(frozen=True)
class Scored:
    run: Run
    score: float
    seconds: float
    is_finished: bool
    source: str
    """`FINAL_EVALUATION`, or the key of `metrics.jsonl` whose last tenth was averaged."""


def scored_alike(runs: list[Run], metric: str | None) -> list[Scored | None]:
    """Scores a group's runs from the first source that most have. A run that lacks it gets None."""
    finals = [_by_result(run, metric) for run in runs]
    if all(finals):
        return finals
    options = [
        {one.source: one for one in [final, *_by_metrics(run, metric)] if one}
        for run, final in zip(runs, finals, strict=True)
    ]
    scorable = [own for own in options if own]
    finished = [own for own in scorable if any(one.is_finished for one in own.values())] or scorable
    counts = collections.Counter(source for own in finished for source in own)
    order = [FINAL_EVALUATION, *_keys_of(metric)]
    source = max(order, key=counts.__getitem__)
    # An unfinished run is left out later, with its own reason.
    return [own.get(source) or next((x for x in own.values() if not x.is_finished), None) for own in options]


def _keys_of(metric: str | None) -> list[str]:
    return [metric] if metric else ["eval_return", "episode_return"]


def _by_result(run: Run, metric: str | None) -> Scored | None:
    result = result_file.read(run.folder)
    if _is_number(score := result.get(metric or "mean_return")) and _is_number(result["seconds"]):
        return Scored(run, float(score), result["seconds"], True, FINAL_EVALUATION)
    return None


def _by_metrics(run: Run, metric: str | None) -> Iterator[Scored]:
    lines = read_lines(run.folder / METRICS) if (run.folder / METRICS).exists() else []
    planned = str(run.config.values.get("steps"))
    for name in _keys_of(metric):
        if logged := [line for line in lines if _is_number(line.get(name))]:
            late = [line[name] for line in logged if line["step"] > _LATE * lines[-1]["step"]]
            has_all_steps = not planned.isdecimal() or lines[-1]["step"] >= int(planned)
            is_finished = has_all_steps or bool(result_file.read(run.folder))
            yield Scored(
                run, statistics.fmean(late or [logged[-1][name]]), lines[-1]["time"], is_finished, name
            )


def _is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and math.isfinite(value)
