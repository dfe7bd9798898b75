"""Two commits, measured in turn, as a table for a pull request."""

import dataclasses
import io
import math
import statistics
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from benchmarks.harness.bench import OURS
from benchmarks.harness.figures import duration, figure, table
from benchmarks.harness.measure import by_module, samples_in_turn
from benchmarks.harness.server import KEPT, ROOT, RowError, Server

THRESHOLD = 0.05
_ATTEMPTS = 3
_STANDARD_ERRORS = 2.0


@dataclasses.dataclass
class Comparison:
    """Of one row. An attempt is the samples of the head and of the base, from one pair of processes."""

    attempts: list = dataclasses.field(default_factory=list)

    @property
    def change(self):
        """In speed. Samples are compared with their neighbours in time."""
        return math.expm1(statistics.median(self._medians()))

    @property
    def noise(self):
        """The uncertainty of that: from the scatter of samples, or between processes if that is more."""
        ratios, medians = [x for attempt in self.attempts for x in _log_ratios(*attempt)], self._medians()
        deviation = 1.48 * statistics.median(abs(x - statistics.median(ratios)) for x in ratios)
        of_median = 1.25 * deviation / math.sqrt(len(ratios))
        return math.expm1(max(_STANDARD_ERRORS * of_median, (max(medians) - min(medians)) / 2))

    @property
    def is_suspect(self):
        """Whether every attempt so far is past the threshold, in one direction."""
        changes = [math.expm1(median) for median in self._medians()]
        return min(changes) > THRESHOLD or max(changes) < -THRESHOLD

    @property
    def verdict(self):
        if not (self.is_suspect and abs(self.change) > self.noise):
            return ""
        return "improved" if self.change > 0 else "worsened"

    def _medians(self):
        return [statistics.median(_log_ratios(*attempt)) for attempt in self.attempts]


def _log_ratios(head, base):
    return [math.log(theirs / ours) for ours, theirs in zip(head, base, strict=True)]


def checkout(reference):
    """The commit's files, kept so that its compiled kernels are too."""
    found = subprocess.run(
        ["git", "rev-parse", "--verify", "--quiet", "--end-of-options", f"{reference}^{{commit}}"],
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    if found.returncode:
        sys.exit(f"error: git knows no commit {reference!r}. Give one, as in BASE=main.")
    if not (root := KEPT / found.stdout.strip()).exists():
        KEPT.mkdir(exist_ok=True)
        files = subprocess.check_output(["git", "archive", root.name], cwd=ROOT)
        with tarfile.open(fileobj=io.BytesIO(files)) as archive:
            archive.extractall(partial := tempfile.mkdtemp(dir=KEPT), filter="data")
        Path(partial).rename(root)
    return root


def compare(head_rows, base_rows, base, pace):
    """For each row that both have, a `Comparison`, or the text of an error.

    One process may be a few percent faster than another for as long as it lives. So a row that seems to have
    changed is measured again, in new ones.
    """
    results = {name: Comparison() for name in head_rows if name in base_rows}
    rows = {name: head_rows[name] for name in results}
    for attempt in range(1, _ATTEMPTS + 1):
        for together in by_module(rows):
            with Server() as ours, Server(base) as theirs:
                for name in together:
                    print(f"{name} (attempt {attempt})", file=sys.stderr)
                    sides = {"here": (ours, head_rows[name]), "on the base": (theirs, base_rows[name])}
                    if isinstance(samples := _attempt(name, sides, pace), str):
                        results[name] = samples
                    else:
                        results[name].attempts.append(samples)
        rows = {name: row for name, row in rows.items() if getattr(results[name], "is_suspect", False)}
    return results


def _attempt(name, sides, pace):
    for where, (server, row) in sides.items():
        try:
            opened = server("open", row["module"], name, ["ours"])
        except RowError as error:
            print(error, file=sys.stderr)
            return f"failed {where}"
    try:
        return samples_in_turn([(server, OURS) for server, _ in sides.values()], pace, opened["rounds"])
    except RowError as error:
        print(error, file=sys.stderr)
        return "failed while it was timed"


def report(results, head_rows, base_rows, reference):
    measured = {name: result for name, result in results.items() if isinstance(result, Comparison)}
    flagged = {name: result for name, result in measured.items() if result.verdict}
    verdicts = [result.verdict for result in flagged.values()]
    parts = [
        f"### Benchmarks against `{reference}`",
        f"Rows: {len(measured)}. Improved: **{verdicts.count('improved')}**. "
        f"Worsened: **{verdicts.count('worsened')}**. A change is flagged if it is past "
        f"{THRESHOLD:.0%} in {_ATTEMPTS} pairs of processes, and past the noise beside it.",
    ]
    parts += [_table(flagged)] if flagged else []
    lists = {
        "New": [name for name in head_rows if name not in base_rows],
        "Removed": [name for name in base_rows if name not in head_rows],
        "Not measured": [f"{name} ({why})" for name, why in results.items() if name not in measured],
    }
    parts += [
        f"{title}:\n" + "\n".join(f"- {name}" for name in names) for title, names in lists.items() if names
    ]
    parts += [f"<details><summary>All rows</summary>\n\n{_table(measured)}\n\n</details>"] if measured else []
    return "\n\n".join(parts) + "\n"


def _table(results):
    rows = []
    for name, result in results.items():
        head, base = ([x for attempt in result.attempts for x in attempt[side]] for side in (0, 1))
        change = f"{result.change:+.1%} ± {result.noise:.1%}"
        rates = [figure(1 / statistics.median(samples)) for samples in (head, base)]
        shown = f"**{change}, {result.verdict}**" if result.verdict else change
        rows.append([name, duration(max(head)), duration(statistics.fmean(head)), *rates, shown])
    return table(["name", "max", "mean", "ops/s", "ops/s on the base", "change"], rows)
