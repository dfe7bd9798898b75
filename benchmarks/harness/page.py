"""The tables and the chart of docs/performance.md, from the rows of the record."""

import collections
import statistics

from benchmarks.harness import chart
from benchmarks.harness.cells import COLUMNS, TORCHRL, WHOLE_RUNS
from benchmarks.harness.figures import fill, table, times
from benchmarks.harness.server import ROOT

PAGE = ROOT / "docs/performance.md"
SUITE = (
    "envs",
    "bookkeeping",
    "non-tensor",
    "collectors",
    "into-replay",
    "estimators",
    "losses",
    "replay-sample",
    "replay-populate",
    "replay-extend",
    "storage-writes",
    "serialisation",
    "modules",
    "dreamer",
)
"""The groups that are modelled on TorchRL's own benchmarks. Some time only the overhead around an env that
does nothing, so a mean over them would say little about training."""


def write(rows):
    groups = {group: {} for group in (WHOLE_RUNS, *SUITE)}
    for name, row in rows.items():
        group, _, own_name = name.partition(": ")
        groups.setdefault(group, {})[own_name] = row

    whole_runs = groups[WHOLE_RUNS]
    parts = {
        group: speed_ups
        for group in SUITE
        if (speed_ups := [x for row in groups[group].values() if (x := row["speed_ups"].get(TORCHRL))])
    }
    sections = [f"### {group}\n\n{_table(own, COLUMNS)}" for group, own in groups.items() if own]

    fill(PAGE, "training", _table(whole_runs, COLUMNS[:-1]) if whole_runs else "Not measured yet.")
    fill(PAGE, "summary", f"{_summary(parts)}\n\n{_runs(groups)}")
    fill(PAGE, "rows", "\n\n".join(sections))
    if whole_runs:
        chart.draw(PAGE.with_name("speed.png"), {name: row["speed_ups"] for name, row in whole_runs.items()})


def _table(rows, columns):
    used = [column for column in columns if any(column in row["cells"] for row in rows.values())]
    lines = [[name, *(row["cells"].get(column, "") for column in used)] for name, row in rows.items()]
    return table(["row", *used], lines)


def _summary(parts):
    lines = [
        [
            f"[{group}](#{group})",
            str(len(values)),
            *(times(measure(values)) for measure in (statistics.geometric_mean, min, max)),
        ]
        for group, values in parts.items()
    ]
    return table(["group", "rows with TorchRL", "geometric mean", "lowest", "highest"], lines)


def _runs(groups):
    """Which rows were measured where and when. The run that has the most is left for last, as the rest."""
    runs = collections.defaultdict(collections.Counter)
    for group, rows in groups.items():
        for row in rows.values():
            runs[row["run"]][group] += 1

    paragraphs, ordered = [], sorted(runs, key=lambda run: runs[run].total())
    for run in ordered[:-1]:
        own = [
            group + f" ({count} of {len(groups[group])} rows)" * (count < len(groups[group]))
            for group, count in runs[run].items()
        ]
        paragraphs.append(f"Measured {run}: {', '.join(own)}.")
    paragraphs += [f"{'The rest were measured' if paragraphs else 'Measured'} {run}." for run in ordered[-1:]]
    return "\n\n".join(paragraphs)
