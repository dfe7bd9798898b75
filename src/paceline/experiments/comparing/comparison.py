"""What `compare` finds, and its tables."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from paceline.errors import printable

Table = list[list[str]]
"""Its first row is the head."""

_ALL_ENVS = "All envs, normalised"


@dataclasses.dataclass(frozen=True)
class GroupScore:
    """Runs that differ only in their seed; or with no `env`, those of several envs together."""

    label: str
    """The algorithm, and the settings that tell this group from the others."""
    env: str | None
    """None where scores are normalised and pooled over envs."""
    runs: int
    """The number of them."""
    iqm: float
    """The interquartile mean of the `scores`, in which each env weighs the same."""
    interval: tuple[float, float]
    """Its 95% bootstrap interval."""
    seconds: float
    """The mean time that a run trained for."""
    too_few_runs: bool
    """Whether there are too few for the interval to be trusted."""
    scores: list[float]
    """Each run's."""
    folders: list[str]
    """Each run's."""


@dataclasses.dataclass(frozen=True)
class Improvement:
    """How likely it is that a run of the group `label` beats one of the group `over`."""

    label: str
    over: str
    env: str | None
    probability: float
    interval: tuple[float, float]
    verdict: str
    """`"better"`, `"worse"`, `"no clear difference"`, `"too few runs to tell"` or `"not scored alike"`."""


@dataclasses.dataclass(frozen=True)
class Comparison:
    """What `compare` returns. Printed, it is the command's tables."""

    metric: str
    groups: list[GroupScore]
    """The best first. Each has `label`, `env`, `runs`, `iqm`, `interval`, `seconds`, `too_few_runs`, and its
    runs' `scores` and `folders`. If every group was run on every env, those are pooled, with no `env`."""
    by_env: list[GroupScore]
    """Each env's groups, in that env's own units."""
    improvements: list[Improvement]
    """For each pair of `groups`; or if there are over six, for the best and each other. Each has `label`,
    `over`, `env`, `probability`, `interval` and `verdict`."""
    notes: list[str]
    """What was left out, and what else a reader should know."""
    lower_is_better: bool = False
    """Whether that holds for `metric`. Where envs are pooled, 1 is still the better end of the scale."""

    def to_dict(self) -> dict[str, Any]:
        """As `compare --json` prints it."""
        return dataclasses.asdict(self)

    @property
    def rows(self) -> list[GroupScore]:
        # Any that are pooled, and then each env's.
        return [group for group in self.groups if group.env is None] + self.by_env

    def tables(self) -> dict[str, Table]:
        # By their titles.
        found: dict[str, Table] = {}
        for group in self.rows:
            head = ["group", "runs", "IQM", "95% interval", "time for a run"]
            doubt = ", too few runs" * group.too_few_runs
            row = [group.label, str(group.runs), _number(group.iqm), _span(group.interval) + doubt]
            title = f"{group.env or _ALL_ENVS}: {self.metric}"
            title += ", lower is better" * bool(self.lower_is_better and group.env)
            found.setdefault(title, [head]).append([*row, _duration(group.seconds)])
        for pair in self.improvements:
            head = ["a run of", "beats one of", "probability", "95% interval", "verdict"]
            row = [
                pair.label,
                pair.over,
                f"{pair.probability:.2f}",
                "{:.2f} to {:.2f}".format(*pair.interval),
            ]
            found.setdefault(f"{pair.env or _ALL_ENVS}: which is better", [head]).append([*row, pair.verdict])
        return found

    def __str__(self) -> str:
        parts = [f"{one_line(title)}\n{_aligned(table)}" for title, table in self.tables().items()]
        return "\n\n".join([*parts, "\n".join(map(one_line, self.notes))]).rstrip()


def one_line(text: str) -> str:
    return printable(text).replace("\n", r"\n")


def _aligned(table: Table) -> str:
    rows = [list(map(one_line, row)) for row in table]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def _span(ends: Sequence[float]) -> str:
    return " to ".join(map(_number, ends))


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
