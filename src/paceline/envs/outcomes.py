"""Records the numbers that an env reports in `info`, and that count at an episode's end."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from paceline.envs.convert import Mismatch
from paceline.specs import tree
from paceline.specs.tree import Tree

if TYPE_CHECKING:
    from torch import Tensor

SUCCESS = "success_rate"

KeysByMetric = Mapping[str, tuple[str, ...]]
"""Maps each metric to the keys of `info` that it may be under."""


def keys_by_metric(info_keys: Sequence[str]) -> KeysByMetric:
    return {SUCCESS: ("is_success", "success")} | {f"info/{key}": (key,) for key in info_keys}


class OutcomeWriter:
    """Fills an array for each metric from the latest `info`, with NaN where that has no such entry.

    Any step may be an episode's last, since a transform can cut it short.
    """

    def __init__(self, keys: KeysByMetric) -> None:
        self.keys = keys
        self._outermost = {part for own in keys.values() for key in own for part in (key, key.split(".")[0])}
        self.has_written = False
        self.latest: Tree = {}

    def write(self, arrays: dict[str, np.ndarray], index: int | tuple[int, int], info: Tree) -> None:
        if self._has_outcomes(info):
            for metric, array in arrays.items():
                array[index] = self._number(metric, self._entry(metric, info)[0])

    def write_batch(
        self, arrays: dict[str, np.ndarray], info: Tree, rows: slice | np.ndarray = slice(None)
    ) -> None:
        """Writes from an `info` of arrays, which have an entry for each of `rows`."""
        if not self._has_outcomes(info):
            return
        for metric, array in arrays.items():
            values, present = self._entry(metric, info)
            if not (isinstance(values, np.ndarray) and values.dtype.kind in "biuf" and values.ndim == 1):
                is_batch = isinstance(values, np.ndarray | list | tuple) and len(values) == len(array[rows])
                values = [self._number(metric, value) for value in (values if is_batch else [values])]
            array[rows] = values if present is None else np.where(present, values, np.nan)

    def write_tensors(self, arrays: dict[str, "Tensor"], info: Tree) -> None:
        """Writes from an `info` of tensors, without a device sync."""
        if not self._has_outcomes(info):
            return
        for metric, array in arrays.items():
            values = self._entry(metric, info)[0]
            if hasattr(values, "detach") and values.numel() in (1, len(array)):
                array[...] = values.detach().reshape(-1).to(array)
            else:
                array[...] = array.new_full((), self._number(metric, values))

    def _has_outcomes(self, info: Tree) -> bool:
        """Returns whether this `info` or an earlier one has had any of the keys."""
        self.latest = info
        if not self.has_written:
            self.has_written = tree.is_mapping(info) and not self._outermost.isdisjoint(info)
        return self.has_written

    def _entry(self, metric: str, info: Tree) -> tuple[Tree, np.ndarray | None]:
        """Returns the entry under a dotted key, and a vector env's mask of the envs that have it."""
        for key in self.keys[metric]:
            inner = info
            while tree.is_mapping(inner) and key not in inner and "." in key:
                outer, _, key = key.partition(".")
                inner = inner.get(outer)
            if tree.is_mapping(inner) and key in inner:
                return inner[key], inner.get(f"_{key}")
        return None, None

    def _number(self, metric: str, value: Tree) -> float:
        number = number_of(value)
        # The user did not ask for success, so whatever an env keeps under that name is no error.
        if number is None and metric != SUCCESS:
            raise Mismatch(
                f"info[{self.keys[metric][0]!r}] is {value!r:.60}, but info_keys logs single numbers"
            )
        return math.nan if number is None else number


def number_of(value: Tree) -> float | None:
    """Returns `value` as a float: NaN for None, and None for anything else that is not one number."""
    if value is None:
        return math.nan
    if math.prod(getattr(value, "shape", (0,))) == 1:
        value = value.item()
    return float(value) if isinstance(value, int | float) else None


def names_in(info: Tree) -> set[str]:
    """Returns the keys of `info` that `info_keys` could name."""
    entries = tree.items(info) if tree.is_mapping(info) else []
    return {tree.name(path) for path, _ in entries if not str(path[-1]).startswith("_")}
