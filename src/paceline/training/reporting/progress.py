"""Showing how a run is going: a bar on a terminal, plain lines anywhere else."""

import datetime
import sys
import time
from typing import Any

from paceline.errors import printable

_SECONDS_BETWEEN_LINES = 30.0


class Progress:
    def __init__(self, title: str, total: int, quiet: bool, start: int, notes: list[str]) -> None:
        self._total, self._quiet, self._start = total, quiet, start
        self._started = self._printed_at = time.monotonic()
        self._printed_tenth = 10 * start // total
        self._bar: Any = None
        if not quiet:
            print(*map(printable, notes), sep="\n", file=sys.stderr)
        if start and not quiet:
            print(f"Going on from step {start:,}.", file=sys.stderr)
        if not quiet and sys.stderr.isatty():
            from rich.console import Console
            from rich.progress import BarColumn, Progress, TextColumn

            columns = (TextColumn("{task.description}", markup=False), BarColumn(), "{task.fields[status]}")
            self._bar = Progress(
                *columns,
                console=Console(stderr=True),
                refresh_per_second=4,
                redirect_stdout=sys.stdout.isatty(),
            )
            self._task = self._bar.add_task(title, total=total, status="starting")
            self._bar.start()

    def show(self, step: int, mean_return: float | None, success_rate: float | None) -> None:
        now, tenth = time.monotonic(), 10 * step // self._total
        line_is_due = tenth > self._printed_tenth or now - self._printed_at > _SECONDS_BETWEEN_LINES
        if self._quiet or not (self._bar or line_is_due):
            return
        speed = (step - self._start) / max(now - self._started, 1e-9)
        left = datetime.timedelta(seconds=round(max(self._total - step, 0) / speed)) if speed else "?"
        shown = "-" if mean_return is None else f"{mean_return:.5g}"
        shown += "" if success_rate is None else f"  success {success_rate:.0%}"
        status = f"{step:,}/{self._total:,} steps  return {shown}  {speed:,.0f} steps/s  {left} left"
        if self._bar:
            self._bar.update(self._task, completed=step, status=status)
        else:
            print(status, file=sys.stderr, flush=True)
            self._printed_at, self._printed_tenth = now, tenth

    def close(self) -> None:
        if self._bar:
            self._bar.stop()


class EvaluationProgress:
    """Called with the episodes that have ended, it says so now and then."""

    def __init__(self, total: int) -> None:
        self._total, self._printed_at = total, time.monotonic()
        print(f"Evaluating {total:,} episodes.", file=sys.stderr, flush=True)

    def __call__(self, ended: int) -> None:
        if time.monotonic() - self._printed_at > _SECONDS_BETWEEN_LINES / 3:
            print(f"{ended:,}/{self._total:,} episodes", file=sys.stderr, flush=True)
            self._printed_at = time.monotonic()
