"""Reading `metrics.jsonl`, which needs no torch, and taking it back to a step."""

import json
from pathlib import Path
from typing import Any

from paceline.errors import UsageError
from paceline.store.checkpoints import write_synced

METRICS = "metrics.jsonl"
_TAIL_BYTES = 2**13


def read_lines(path: Path) -> list[dict[str, Any]]:
    """Every whole line. The last may be half written, by a run that is going on or was killed."""
    try:
        texts = path.read_bytes().split(b"\n")
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    lines = []
    for number, text in enumerate(texts, 1):
        if line := _parsed(text):
            lines.append(line)
        elif text.strip() and number < len(texts):
            raise UsageError(
                f"{path}, line {number}, is damaged, or holds more than numbers. Delete that line."
            )
    return lines


def last_lines(path: Path) -> list[dict[str, Any]]:
    """The few that end the file, if it is there yet."""
    try:
        with path.open("rb") as file:
            file.seek(max(path.stat().st_size - _TAIL_BYTES, 0))
            return list(filter(None, map(_parsed, file.read().split(b"\n"))))
    except OSError:
        return []


def cut_after(path: Path, step: int) -> None:
    """Leave a file of its own at `path`, with the lines up to that step. Others' edits to those stay."""
    *texts, last = path.read_bytes().split(b"\n") if path.exists() else [b""]
    kept = []
    for text in [*texts, last] if _parsed(last) else texts:
        if (line := _parsed(text)) and line["step"] > step:
            break
        kept.append(text + b"\n")
    write_synced(partial := path.with_name(f".{path.name}"), b"".join(kept))
    partial.replace(path)


def _parsed(text: bytes) -> dict[str, Any] | None:
    try:
        line = json.loads(text)
        is_numbers = all(isinstance(value, int | float | None) for value in line.values())
        return line if is_numbers and line["step"] + line["time"] >= 0 else None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return None
