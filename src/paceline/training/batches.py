"""Groups the batches of several updates, so that an `Update` can take all their steps in one call."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paceline.runtime import devices
from paceline.specs import tree
from paceline.update.step import Batch, Metrics, batches_of
from paceline.update.update import Update


class Batches:
    """Holds the batches of consecutive updates. Each line of `rows` picks one batch from `data`.

    Without `rows`, `data` itself is the only batch.

    Args:
        size: the samples in a batch, if they are not along its first axis alone.
        first: the first update's number in the run, counted from 1. The loop sets it.
    """

    def __init__(self, data: Batch, rows: Tensor | None = None, size: int = 0, first: int = 1) -> None:
        self.data = data
        """Is a dict of tensors. It may be overwritten after the updates, so copy what you keep."""
        self.rows = rows
        self.size = size or (len(tree.leaves(data)[0]) if rows is None else rows.shape[1])
        self.first = first
        """Is the first update's number."""

    @property
    def last(self) -> int:
        """Is the last update's number."""
        return self.first + len(self) - 1

    def feed(self, update: Update, **options: Any) -> Metrics:
        """Has `update` take a step on each batch, with these options, and returns the last step's metrics."""
        if self.rows is None:
            return update(self.data, **options)
        return update.over(self.data, self.rows, **options)

    def feed_each(self, update: Update, options_of: Callable[[int], dict[str, Any]]) -> Metrics:
        """Feeds each batch with the options for its update's number. Returns each metric's latest value."""
        parts = [(part, options_of(part.first)) for part in self.split(options_of)]
        turns = [(len(part), options) for part, options in parts]
        if self.rows is not None and (whole := update.in_one_graph(self.data, self.rows, turns)) is not None:
            return whole
        metrics: Metrics = {}
        for part, options in parts:
            metrics |= part.feed(update, **options)
        return metrics

    def split(self, key: Callable[[int], object]) -> Iterator["Batches"]:
        """Yields consecutive parts, within each of which `key(update number)` stays the same."""
        if self.rows is None:
            yield self
            return
        start = 0
        for _, numbers in itertools.groupby(range(self.first, self.last + 1), key):
            stop = start + len(list(numbers))
            yield Batches(self.data, self.rows[start:stop], self.size, self.first + start)
            start = stop

    def __len__(self) -> int:
        """Returns the number of batches."""
        return 1 if self.rows is None else self.rows.shape[0]

    def __iter__(self) -> Iterator[Batch]:
        """Yields each batch by itself, which is slower than `feed`."""
        return iter([self.data]) if self.rows is None else batches_of(self.data, self.rows)


def minibatches(
    data: Batch, valid: Tensor, size: int | None = None, epochs: int = 1, sequence_length: int | None = None
) -> Iterator[Batches]:
    """Shuffles the `valid` rows of `[T, N, ...]` data into batches of `size`, by default all, `epochs` times.

    An epoch's last batch is filled up with rows seen already, so that one graph serves all batches. With a
    `sequence_length`, a batch is `[sequence_length, size // sequence_length, ...]`, and has every row.
    """
    total = valid.numel()
    size = min(size or total, total)
    if sequence_length is None:
        flat, rows = flatten_steps(data), valid_rows(valid)
        is_one_batch = len(rows) == size == total and epochs == 1
        yield Batches(flat, None if is_one_batch else _shuffled_batches(rows, total, size, epochs))
        return

    pieces = tree.map_leaves(lambda leaf: leaf.unflatten(0, (-1, sequence_length)).movedim(1, 2), data)
    count, width = total // sequence_length, max(size // sequence_length, 1)
    lines = _shuffled_batches(torch.arange(count, device=valid.device), count, width, epochs)
    for batch in batches_of(flatten_steps(pieces), lines):
        yield Batches(tree.map_leaves(lambda leaf: leaf.transpose(0, 1), batch), size=sequence_length * width)


def valid_rows(valid: Tensor) -> Tensor:
    """Returns the indices of real transitions, once time and env are flattened into one axis."""
    if devices.is_all_true(valid):
        return torch.arange(valid.numel(), device=valid.device)
    if valid.is_cpu:  # NumPy takes a tenth of torch's time.
        return torch.from_numpy(np.flatnonzero(valid.numpy()))
    return valid.flatten().nonzero().squeeze(1)


def flatten_steps(data: tree.Tree) -> tree.Tree:
    return tree.map_leaves(lambda leaf: leaf.flatten(0, 1), data)


def _shuffled_batches(rows: Tensor, total: int, size: int, epochs: int) -> Tensor:
    """Returns `epochs` shuffles of `rows`, in lines of `size`. `rows` are a subset of `range(total)`."""
    if len(rows) == size == total:  # order does not matter within a batch
        return rows.expand(epochs, -1).contiguous()
    orders = torch.stack([torch.randperm(len(rows), device=rows.device) for _ in range(epochs)])
    if len(rows) % size:
        wanted = math.ceil(len(rows) / size) * size
        orders = orders.repeat(1, math.ceil(wanted / len(rows)))[:, :wanted]
    return (orders if len(rows) == total else rows[orders]).reshape(-1, size)
