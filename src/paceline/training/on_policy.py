"""The loop of algorithms that learn from each rollout once and then drop it."""

from collections.abc import Iterator, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor

from paceline import tree
from paceline.collect import Collector
from paceline.collect.columns import Rollout
from paceline.envs import BatchedEnv
from paceline.nn import StochasticPolicy
from paceline.training.run import Run


class OnPolicyAgent(Protocol):
    policy: StochasticPolicy

    def learn(self, rollout: Rollout, remaining: float) -> Mapping[str, Tensor | float]:
        """Learn from a rollout. `remaining` falls from 1 to 0 over the run."""


def train_on_policy(agent: OnPolicyAgent, env: BatchedEnv, rollout_steps: int, run: Run) -> None:
    collector = Collector(env, agent.policy, rollout_steps)
    encoder, device = agent.policy.encoder, torch.device(run.settings.device)
    # Raw observations may be of any scale, so the first rollout only calibrates the normaliser.
    calibrated = encoder.normalizer is None
    while run.step < run.settings.steps:
        rollout = tree.map_leaves(lambda x: x.to(device) if isinstance(x, Tensor) else x, collector.collect())
        rows = valid_rows(rollout)
        metrics = agent.learn(rollout, 1 - run.step / run.settings.steps) if calibrated and len(rows) else {}
        # Only now, so that the loss saw the same features as the policy that acted.
        if encoder.normalizer is not None:
            encoder.update(tree.map_leaves(lambda x: x.flatten(0, 1)[rows], rollout["obs"]))  # noqa: B023
        calibrated = True
        run.advance(len(rows), collector.episodes, metrics)


def valid_rows(rollout: Rollout) -> Tensor:
    """The indices of real transitions, once time and env are flattened into one axis."""
    return rollout["valid"].flatten().nonzero().squeeze(1)


def minibatches(data: dict[str, Any], rows: Tensor, size: int, epochs: int) -> Iterator[dict[str, Any]]:
    """Shuffle `rows` of `[T, N, ...]` data into batches of `size`, `epochs` times over.

    All have one shape, so that one compiled graph serves: the last is topped up with rows seen already.
    """
    flat = [leaf.flatten(0, 1) for leaf in tree.leaves(data)]
    total = len(flat[0])
    size = min(size, total)
    for _ in range(epochs):
        if len(rows) == size == total:  # order does not matter within a batch
            yield tree.unflatten(data, flat)
            continue
        wanted = -(-len(rows) // size) * size
        order = rows[torch.randperm(len(rows), device=rows.device)].repeat(-(-wanted // len(rows)))[:wanted]
        for chosen in order.view(-1, size):
            yield tree.unflatten(data, [leaf.index_select(0, chosen) for leaf in flat])
