"""The loop of algorithms that learn from each rollout once and then drop it."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from paceline import tree
from paceline.collect import Episodes
from paceline.collect.columns import Rollout
from paceline.training.agent import NetworkAgent
from paceline.training.task import Task
from paceline.training.trainer import Run
from paceline.update.step import Batch, batches_of


class OnPolicyAgent(NetworkAgent):
    def batches(self, rollout: Rollout) -> Iterable[Batch]:
        """What to update on, in turn, for this rollout."""
        raise NotImplementedError

    def learn(self, rollout: Rollout, run: Run) -> None:
        """Make this rollout's updates. Count them in `run`, and leave what they report in `metrics`."""
        for batch in self.batches(rollout):
            self.metrics |= self.update(batch)
            run.count_updates(1, batch["target"].numel())

    def train(self, task: Task, run: Run) -> None:
        collector, encoder, settings = task.collector(self.policy), self.policy.encoder, self.settings
        # Raw observations may be of any scale, so the first rollout only calibrates the normaliser.
        calibrated = encoder.normalizer is None or run.step > 0
        device = torch.device(settings.device)
        run.begin(collector)
        while run.step < settings.steps:
            with run.phases["collect"]:
                rollout, episodes = _collect(collector, settings.workers if settings.lags else 1)
                rollout = tree.map_leaves(lambda x: x.to(device) if isinstance(x, Tensor) else x, rollout)
            rows = valid_rows(rollout)
            self.metrics |= self.schedule(run.remaining)
            with run.phases["update"]:
                if calibrated and len(rows):
                    self.learn(rollout, run)
                # Only now, so that the loss saw the same features as the policy that acted.
                if encoder.normalizer is not None:
                    encoder.update(_only_rows(rollout["obs"], rows, rollout["valid"].numel()))
            calibrated = True
            run.advance(len(rows), episodes, self.metrics)


def _collect(collector: Any, count: int) -> tuple[Rollout, Episodes]:
    """`count` rollouts side by side, so that async workers give batches of the same size as sync ones."""
    if count == 1:
        return collector.collect(), collector.episodes
    rollouts, episodes = zip(*[(collector.collect(), collector.episodes) for _ in range(count)], strict=True)
    return tree.map_leaves(lambda *parts: torch.cat(parts, 1), *rollouts), Episodes.join(list(episodes))


def _only_rows(data: Any, rows: Tensor, total: int) -> Any:
    return data if len(rows) == total else tree.map_leaves(lambda leaf: leaf[rows], flattened(data))


def valid_rows(rollout: Rollout) -> Tensor:
    """The indices of real transitions, once time and env are flattened into one axis."""
    return rollout["valid"].flatten().nonzero().squeeze(1)


def flattened(data: dict[str, Any]) -> dict[str, Any]:
    return tree.map_leaves(lambda leaf: leaf.flatten(0, 1), data)


def minibatch_rows(rows: Tensor, total: int, size: int, epochs: int) -> Tensor:
    """Shuffle `rows`, which are among `total`, into lines of `size`, `epochs` times over.

    All have one length, so that one graph serves: an epoch's last is topped up with rows seen already.
    """
    if len(rows) == size == total:  # order does not matter within a batch
        return rows.repeat(epochs, 1)
    orders = torch.stack([torch.randperm(len(rows), device=rows.device) for _ in range(epochs)])
    if len(rows) % size:
        wanted = -(-len(rows) // size) * size
        orders = orders.repeat(1, -(-wanted // len(rows)))[:, :wanted]
    return (orders if len(rows) == total else rows[orders]).reshape(-1, size)


def minibatches(data: dict[str, Any], rows: Tensor, size: int, epochs: int) -> Iterator[Batch]:
    """Of `[T, N, ...]` data, as `minibatch_rows` chooses them."""
    flat = flattened(data)
    total = len(tree.leaves(flat)[0])
    if len(rows) == size == total:
        return itertools.repeat(flat, epochs)
    return batches_of(flat, minibatch_rows(rows, total, size, epochs))


def sequence_minibatches(data: dict[str, Any], length: int, size: int, epochs: int) -> Iterator[Batch]:
    """As `minibatches`, but of whole pieces of `length` steps: `[length, size // length, ...]`."""
    pieces = tree.map_leaves(lambda leaf: leaf.unflatten(0, (-1, length)).movedim(1, 2), data)
    rows = torch.arange(data["valid"].numel() // length, device=data["valid"].device)
    for batch in minibatches(pieces, rows, max(size // length, 1), epochs):
        yield tree.map_leaves(lambda leaf: leaf.transpose(0, 1), batch)
