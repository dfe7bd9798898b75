"""The figures that docs/performance.md shows, kept so that a few rows can be measured without all the rest.

Each row has its `cells` as the page shows them, our `speed_ups` over each peer at its best,
and its `run`: where and when it was measured.
"""

import datetime
import json

from benchmarks.harness import cells
from benchmarks.harness.server import ROOT

PATH = ROOT / "benchmarks/figures.json"


def read():
    """By its name, each row that has been measured."""
    if not PATH.exists():
        return {}
    kept = json.loads(PATH.read_text())
    return {name: row | {"run": kept["runs"][row["run"]]} for name, row in kept["rows"].items()}


def entry(result, machine):
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    run = (
        f"on {datetime.date.today()}, on {machine['cores']} cores ({machine['processor']}) "
        f"and {machine['gpu'] or 'no GPU'}, with {versions}"
    )
    speed_ups = {
        name: round(side["speed_up"], 3) for name, (_, side) in cells.best_of_each_peer(result).items()
    }
    return {"cells": cells.of_row(result), "speed_ups": speed_ups, "run": run}


def write(rows):
    """One line a row, so that a diff shows which were measured."""
    runs = list(dict.fromkeys(row["run"] for row in rows.values()))
    lines = [
        f"{json.dumps(name)}: {json.dumps(row | {'run': runs.index(row['run'])}, ensure_ascii=False)}"
        for name, row in rows.items()
    ]
    PATH.write_text(f'{{"runs": {json.dumps(runs, indent=1)},\n"rows": {{\n' + ",\n".join(lines) + "\n}}\n")
