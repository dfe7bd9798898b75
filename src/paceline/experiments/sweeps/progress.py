"""One display for all of a sweep's runs: bars on a terminal, plain lines anywhere else."""

import datetime
import logging
import sys
import time
from collections.abc import Sequence
from typing import Any

from paceline.errors import printable
from paceline.experiments.sweeps.runner import Order
from paceline.store import result_file
from paceline.store.metrics_file import METRICS, last_lines

log = logging.getLogger("paceline")

_SECONDS_BETWEEN_LINES, _SECONDS_BETWEEN_LOOKS = 30.0, 0.25
_MOST_BARS = 16


class SweepProgress:
    def __init__(self, total: int, quiet: bool) -> None:
        self._total, self._quiet = total, quiet
        self._ended = self._failed = self._kept = 0
        self._started = self._printed_at = self._looked_at = time.monotonic()
        self._bars: Any = None
        self._bar_of: dict[str, Any] = {}
        if not quiet and sys.stderr.isatty():
            from rich.console import Console
            from rich.progress import BarColumn, Progress, TextColumn

            columns = (TextColumn("{task.description}", markup=False), BarColumn(), "{task.fields[status]}")
            self._bars = Progress(
                *columns, console=Console(stderr=True), refresh_per_second=4, transient=True
            )
            self._overall = self._bars.add_task("all runs", total=total, status="starting")
            self._bars.start()

    def show(self, running: Sequence[Order]) -> None:
        now = time.monotonic()
        is_due = now - self._printed_at > _SECONDS_BETWEEN_LINES
        if self._quiet or not (now - self._looked_at > _SECONDS_BETWEEN_LOOKS if self._bars else is_due):
            return
        self._looked_at = self._printed_at = now
        states = {order.name: _state_of(order) for order in running}
        done = self._ended + sum(share for share, _ in states.values())
        left: object = "?"
        if done > self._kept:
            left = datetime.timedelta(
                seconds=round((now - self._started) * (self._total - done) / (done - self._kept))
            )
        failed = f", {self._failed:,} failed" * bool(self._failed)
        status = f"{self._ended:,}/{self._total:,} runs{failed}, {len(running):,} going, {left} left"
        if not self._bars:
            print(status, file=sys.stderr, flush=True)
            return
        self._bars.update(self._overall, completed=done, status=status)
        for name, (share, text) in states.items():
            if name not in self._bar_of and len(self._bar_of) < _MOST_BARS:
                self._bar_of[name] = self._bars.add_task(name, total=1, status="")
            if name in self._bar_of:
                self._bars.update(self._bar_of[name], completed=share, status=text)

    def end(self, order: Order, has_failed: bool, is_kept: bool) -> None:
        self._ended += 1
        self._failed += has_failed
        self._kept += is_kept
        if order.name in self._bar_of:
            self._bars.remove_task(self._bar_of.pop(order.name))
        if not (self._quiet or has_failed or is_kept):
            result = result_file.read(order.folder)
            score = "finished" if result.get("mean_return") is None else f"return {result['mean_return']:.5g}"
            early = (
                f", stopped at step {result['steps']:,}" * (0 < result["steps"] < order.needs.steps)
                if result
                else ""
            )
            self._print(f"[{self._ended}/{self._total}] {order.name}: {score}{early}")

    def warn(self, text: str) -> None:
        if self._bars:  # logging would write through them
            self._print(text)
        else:
            log.warning("%s", text)

    def close(self) -> None:
        if self._bars:
            self._bars.stop()
        if self._kept and not self._quiet:
            self._print(f"{self._kept:,} of the runs had finished before, and were kept.")

    def _print(self, text: str) -> None:
        print(printable(text), file=sys.stderr, flush=True)


def _state_of(order: Order) -> tuple[float, str]:
    """The share that is done, and that in words."""
    if not (lines := last_lines(order.folder / METRICS)):
        return 0.0, "starting"
    returns = [
        x for line in lines for key in ("episode_return", "eval_return") if (x := line.get(key)) is not None
    ]
    text = f"{lines[-1]['step']:,} steps" + (f"  return {returns[-1]:.5g}" if returns else "")
    return min(lines[-1]["step"] / order.needs.steps, 1.0), text
