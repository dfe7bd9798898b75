"""Allocates a rollout's arrays, and copies an env's outputs into them in as few calls as possible."""

import numpy as np
import torch

from paceline.envs import Step, arrays
from paceline.envs.arrays import Array
from paceline.specs import tree
from paceline.specs.tree import Tree

Rollout = dict[str, Tree]
Copies = tuple[list[tuple[Tree, Tree]], list[tuple[Tree, Tree]]]
"""Lists the `(column, row)` pairs for which to do `column[t] = row` before each step, and after it."""


class StepRecorder:
    """Records an env's `out`. Small arrays that share a block are copied as one, and split up at the end."""

    def __init__(self, out: Step) -> None:
        names = ["obs", "next_obs", "reward", "terminated", "truncated", "valid"]
        optional = {"score": out.score is not out.reward, "info": out.info, "outcomes": out.outcomes}
        names += [name for name, is_present in optional.items() if is_present]
        self._rows = {name: getattr(out, name) for name in names}
        self._leaves = [(path[0] == "obs", row, arrays.block_of(row)) for path, row in tree.items(self._rows)]
        self._blocks = {id(place[0]): place[0] for _, _, place in self._leaves if place}

    def begin(self, steps: int) -> Copies:
        """Allocates a rollout's columns, and returns the copies that fill them."""
        # A step's observation is the one that the step before left, so the records start one row early.
        self._records = {key: empty_column(block, steps + 1) for key, block in self._blocks.items()}
        copies: Copies = ([], [])
        before, after = copies
        for key, record in self._records.items():
            record[0] = self._blocks[key]
            after.append((record[1:], self._blocks[key]))
        self._columns = [None if place else empty_column(row, steps) for _, row, place in self._leaves]
        for column, (is_obs, row, place) in zip(self._columns, self._leaves, strict=True):
            if not place:
                (before if is_obs else after).append((column, row))
        return copies

    def for_refilling(self, columns: Rollout) -> tuple[Rollout, Copies]:
        """Returns columns like those of an earlier `finish`, and the copies that overwrite them."""
        pairs = [(path[0] == "obs", tree.get(columns, path), row) for path, row in tree.items(self._rows)]
        before = [(column, row) for is_obs, column, row in pairs if is_obs]
        if len(columns["reward"]) > 1:
            return columns, (before, [(column, row) for is_obs, column, row in pairs if not is_obs])
        # A single step's results can be read where the env wrote them.
        results = {name: rows for name, rows in self._rows.items() if name != "obs"}
        return columns | tree.map_leaves(lambda row: row[None], results), (before, [])

    def finish(self, steps: int) -> Rollout:
        """Returns the first `steps` rows of each column."""
        columns = []
        for column, (is_obs, row, place) in zip(self._columns, self._leaves, strict=True):
            if column is not None:
                columns.append(column[:steps])
            elif place:
                block, offset = place
                start, strides = offset + (0 if is_obs else len(block)), (len(block), *row.strides)
                view = np.ndarray((steps, *row.shape), row.dtype, self._records[id(block)], start, strides)
                columns.append(view.copy())
        self._columns, self._records = [], {}
        return tree.unflatten(self._rows, columns)


def empty_column(row: Array, steps: int) -> Tree:
    """Returns room for `steps` arrays like `row`."""
    if isinstance(row, np.ndarray):
        return np.empty((steps, *row.shape), row.dtype)
    return row.new_empty((steps, *row.shape))


def blank_column(row: Array, steps: int) -> Array:
    """Returns a column filled with a value that cannot be mistaken for data: NaN, -1 or None."""
    column = as_tensor(empty_column(row, steps))
    if isinstance(column, np.ndarray):
        return column
    return column.fill_(torch.nan if column.is_floating_point() else -1 if column.dtype.is_signed else 0)


def as_tensor(array: Array) -> Array:
    """Returns a tensor that shares the array's memory. Python objects stay in their NumPy array."""
    return torch.from_numpy(array) if isinstance(array, np.ndarray) and array.dtype != object else array
