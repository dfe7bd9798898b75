"""The work that a run of ours has done, by its own log. Whole processes use this, so it imports no torch."""

import json


def lines_of(folder):
    """The complete lines of `metrics.jsonl` so far."""
    path = folder / "metrics.jsonl"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def counts_of(folder):
    """Env steps, optimiser steps, and the rows that those learnt from."""
    lines, updates, rows = lines_of(folder), 0, 0
    for line in lines:
        if line["updates"] > updates:
            # The log has rows only as a rate.
            rows += (line["updates"] - updates) * round(
                line["samples_per_second"] / line["updates_per_second"]
            )
            updates = line["updates"]
    return {"steps": lines[-1]["step"], "updates": updates, "rows": rows}
