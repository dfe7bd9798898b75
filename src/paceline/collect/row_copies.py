"""Copies between fixed arrays and the current step's row of a rollout's columns, within a `CallList`."""

from collections.abc import Sequence

import numpy as np

from paceline import jit
from paceline.jit.calls import BoundKernel, Call
from paceline.replay import addresses


class RowCopies:
    """Has `calls` that do `column[t[0]] = row` for each of `rows`, or with `reads` the reverse.

    The calls go by a table of addresses, so a new rollout's columns need no new calls.
    """

    def __init__(self, t: np.ndarray, rows: Sequence[np.ndarray], reads: bool = False) -> None:
        self.rows, self._t, self._reads = rows, t, reads
        self._is_plain = [row.flags.c_contiguous and not row.dtype.hasobject for row in rows]
        plain = [row for row, is_plain in zip(rows, self._is_plain, strict=True) if is_plain]
        self._table = np.array([(0, row.ctypes.data, row.nbytes) for row in plain], np.int64)
        self._others: list[tuple[np.ndarray, np.ndarray]] = []
        self.calls: list[Call] = [BoundKernel(_copy, self._table, t, reads, owners=rows)] if plain else []
        self.calls += [self._copy_others] if len(plain) < len(rows) else []

    def point_at(self, columns: Sequence[np.ndarray]) -> None:
        """Takes a contiguous column for each row. The caller keeps those alive, and `t` within them."""
        self._others, starts = [], []
        for column, row, is_plain in zip(columns, self.rows, self._is_plain, strict=True):
            if is_plain:
                assert column.flags.c_contiguous and column.nbytes == len(column) * row.nbytes
                starts.append(column.ctypes.data)
            else:
                self._others.append((column, row))
        if starts:
            self._table[:, 0] = starts

    def _copy_others(self) -> None:
        for column, row in self._others:
            if self._reads:
                row[...] = column[self._t[0]]
            else:
                column[self._t[0]] = row


def _copy_rows(table: np.ndarray, t: np.ndarray, reads: bool) -> None:
    for i in range(len(table)):
        in_column, row, size = table[i, 0] + t[0] * table[i, 2], table[i, 1], table[i, 2]
        addresses.copy(row if reads else in_column, in_column if reads else row, size)


_copy = jit.outer_kernel(_copy_rows, [addresses], _nrt=False)
