"""Reading `metrics.jsonl`, which needs no torch."""

import json
from pathlib import Path
from typing import Any

from paceline.errors import UsageError

METRICS = "metrics.jsonl"


def read_lines(path: Path) -> list[dict[str, Any]]:
    """Every whole line. The last may be half written, by a run that is going on or was killed."""
    try:
        *whole, _ = path.read_bytes().split(b"\n")
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    lines = []
    for number, text in enumerate(whole, 1):
        try:
            lines.append(line := json.loads(text))
            float(line["step"] + line["time"])
        except (ValueError, KeyError, TypeError):
            raise UsageError(f"{path}, line {number}, is damaged. Delete that line.") from None
    return lines
