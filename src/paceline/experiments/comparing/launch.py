"""From run folders to a `Comparison`."""

import collections
import itertools
import math
import os
import statistics
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from paceline.errors import UsageError, nearest
from paceline.experiments.comparing import estimates, reports
from paceline.experiments.comparing.comparison import Comparison, GroupScore, Improvement
from paceline.experiments.comparing.grouping import Run, labelled_runs, short_names
from paceline.experiments.comparing.scoring import Scored, scored
from paceline.files import StrPath
from paceline.store import result_file
from paceline.store.metrics_file import METRICS, read_lines

Members = dict[str, list[Scored]]
"""A group's runs, by env."""
Bounds = Mapping[str, Sequence[float]]

_FEWEST_RUNS = 5
_MOST_GROUPS_FOR_ALL_PAIRS = 6


def compare(
    runs: StrPath | Iterable[StrPath],
    out: StrPath | Iterable[StrPath] | None = None,
    *,
    metric: str | None = None,
    bounds: Bounds | None = None,
    ignore: str | Iterable[str] = (),
) -> Comparison:
    """Group runs by the settings that differ, and estimate how well each group does, with intervals.

    Args:
        runs: run folders, or folders that hold them.
        out: files to write the result to: `.md`, `.csv`, `.json`, or an `.html` report with curves.
        metric: a key of `result.json`, such as `success_rate`; or else of `metrics.jsonl`, averaged over a
            run's last tenth. Higher is taken to be better. By default, the final evaluation's mean return.
        bounds: for each env, the scores that count as 0 and 1 when envs are pooled, such as those of random
            and expert play. By default, those of its worst and best run.
        ignore: settings that may differ within a group, such as an `init_from` for each seed.
    """
    files = reports.checked([out] if isinstance(out, str | os.PathLike) else out or [])
    ignored = [name.replace("-", "_") for name in ([ignore] if isinstance(ignore, str) else ignore)]
    groups, notes = _grouped(labelled_runs(runs, ignored), metric)
    envs = list(dict.fromkeys(env for members in groups.values() for env in members))
    scales = _scales(groups, envs, bounds or {})

    by_env, pairs = list[GroupScore](), list[Improvement]()
    is_pooled = len(envs) > 1 and all(len(members) == len(envs) for members in groups.values())
    for env in envs:
        own = {label: {env: members[env]} for label, members in groups.items() if env in members}
        by_env += (ranked := _ranked(own, env, {}))
        pairs += [] if is_pooled else _improvements(ranked, own)
    overall = by_env
    if is_pooled:
        overall = _ranked(groups, None, scales)
        pairs = _improvements(overall, groups)
        spans = ", ".join(f"{env} {low:.4g} to {high:.4g}" for env, (low, high) in scales.items())
        notes.append(f"Normalised, 0 to 1 is: {spans}.")
    elif len(envs) > 1:
        notes.append("Not every group was run on every env, so the envs are not pooled.")
    if any(group.too_few_runs for group in overall):
        notes.append(
            f"With under {_FEWEST_RUNS} runs in a group, or only one for an env, there are "
            "too few runs to tell: the intervals are too narrow. Add seeds."
        )

    comparison = Comparison(metric or "return", overall, by_env, pairs, notes)
    for file in files:
        reports.write(comparison, file)
    return comparison


def _grouped(runs: list[Run], metric: str | None) -> tuple[dict[str, Members], list[str]]:
    """By label; and notes on what is not as it should be."""
    scores = [scored(run, metric) for run in runs]
    if not any(scores):
        raise UsageError(_why_unscored(runs[0].folder, metric))
    groups: dict[str, Members] = collections.defaultdict(dict)
    envs = short_names({run.config.env for run in runs})
    for one in filter(None, scores):
        groups[one.run.label].setdefault(envs[one.run.config.env], []).append(one)

    left_out, repeated = list[Run](), list[Run]()
    for own in (own for members in groups.values() for own in members.values()):
        if any(one.is_finished for one in own):
            left_out += [one.run for one in own if not one.is_finished]
            own[:] = [one for one in own if one.is_finished]
        seeds = [one.run.config.values.get("seed") for one in own]
        repeated += [one.run for place, one in enumerate(own) if seeds[place] in seeds[:place]]
    kept = [one for members in groups.values() for own in members.values() for one in own]
    doubts = {
        f"Left out, for want of {metric or 'a return'}": [
            run for run, x in zip(runs, scores, strict=True) if not x
        ],
        "Left out, since they have not finished": left_out,
        "Scored as far as they have come, since none of their group has finished": [
            one.run for one in kept if not one.is_finished
        ],
        "Scored by the last tenth of their metrics, for want of a final evaluation. To score all alike, "
        "give --metric episode_return": [one.run for one in kept if not (one.is_from_result or metric)],
        "Counted, though they repeat a seed of their group, and so are not independent": repeated,
    }
    return groups, [f"{what}: {_listed(which)}." for what, which in doubts.items() if which]


def _listed(runs: list[Run]) -> str:
    return str(runs[0].folder) + f" and {len(runs) - 1:,} more" * (len(runs) > 1)


def _why_unscored(folder: Path, metric: str | None) -> str:
    if metric is None:
        return f"No run has a return yet, not even {folder}. Wait until an episode has ended."
    lines = read_lines(folder / METRICS) if (folder / METRICS).exists() else []
    known = sorted({*result_file.read(folder), *itertools.chain(*lines)} - {"returns"})
    return f"No run has {metric}.{nearest(metric, known) or f' {folder} has: ' + ', '.join(known) + '.'}"


def _scales(groups: dict[str, Members], envs: list[str], bounds: Bounds) -> dict[str, tuple[float, float]]:
    for env, ends in bounds.items():
        if env not in envs:
            raise UsageError(f"bounds names {env}, but the runs are on {', '.join(envs)}.")
        if not (len(ends) == 2 and -math.inf < ends[0] < ends[1] < math.inf):
            raise UsageError(f"The bounds of {env} must be a low score and a higher one, not {ends!r:.60}.")
    scales = {}
    for env in envs:
        scores = [one.score for members in groups.values() for one in members.get(env, ())]
        low, high = bounds.get(env, (min(scores), max(scores)))
        scales[env] = (low, high)
    return scales


def _scores(members: Members, scales: Bounds) -> list[np.ndarray]:
    found = []
    for env, own in sorted(members.items()):
        low, high = scales.get(env, (0, 1))
        scores = np.array([one.score for one in own])
        found.append((scores - low) / (high - low) if high > low else np.ones_like(scores))
    return found


def _ranked(groups: Mapping[str, Members], env: str | None, scales: Bounds) -> list[GroupScore]:
    found = []
    for label, members in groups.items():
        scores, every = _scores(members, scales), [one for _, own in sorted(members.items()) for one in own]
        found.append(
            GroupScore(
                label,
                env,
                len(every),
                *estimates.iqm_with_interval(scores),
                seconds=statistics.fmean(one.seconds for one in every),
                too_few_runs=len(every) < _FEWEST_RUNS or min(map(len, scores)) < 2,
                scores=np.concatenate(scores).tolist(),
                folders=[str(one.run.folder) for one in every],
            )
        )
    return sorted(found, key=lambda group: -group.iqm)


def _improvements(ranked: list[GroupScore], groups: Mapping[str, Members]) -> list[Improvement]:
    pairs = itertools.combinations(ranked, 2)
    found = []
    for one, other in (
        pairs if len(ranked) <= _MOST_GROUPS_FOR_ALL_PAIRS else itertools.islice(pairs, len(ranked) - 1)
    ):
        both = (_scores(groups[group.label], {}) for group in (one, other))
        probability, (low, high) = estimates.improvement_with_interval(*both)
        verdict = "better" if low > 0.5 else "worse" if high < 0.5 else "no clear difference"
        if one.too_few_runs or other.too_few_runs:
            verdict = "too few runs to tell"
        found.append(Improvement(one.label, other.label, one.env, probability, (low, high), verdict))
    return found
