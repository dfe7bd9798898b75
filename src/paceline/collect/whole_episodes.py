"""Collects whole episodes, and lays them out one to a column."""

from collections.abc import Callable

import numpy as np
import torch

from paceline.collect.columns import Rollout
from paceline.collect.episodes import Episodes
from paceline.envs import BatchedEnv
from paceline.envs.arrays import Array
from paceline.specs import tree
from paceline.specs.tree import Tree


def collect_whole(
    env: BatchedEnv, until_an_end: Callable[[], tuple[Rollout, Episodes]], count: int
) -> tuple[Rollout, Episodes]:
    """Returns the first `count` episodes. The envs take their numbers in turn, however long each one is."""
    current = np.arange(env.num_envs)  # It holds the number of each env's current episode.
    pieces, ended, during, finished = [], [], [], []
    while current.min() < count:
        piece, episodes = until_an_end()
        pieces.append(piece)
        ended.append(episodes)
        during.append(current.copy())
        finished.append(current[rows := episodes.env_ids - env.first_env_id])
        current[rows] += env.num_envs
    order = np.argsort(np.concatenate(finished))[:count]
    return _by_episode(pieces, during, count), Episodes.join(ended)[order]


def _by_episode(pieces: list[Rollout], numbers: list[np.ndarray], count: int) -> Rollout:
    """Rearranges rollouts so that column `i` is episode `i`, from its start, with zeros after its end.

    `numbers[p][env]` is the episode that the env was on throughout piece `p`.
    """
    valid = np.concatenate([piece["valid"].cpu().numpy() for piece in pieces])
    episode = np.repeat(numbers, [len(piece["valid"]) for piece in pieces], axis=0)
    env, time = np.nonzero((valid & (episode < count)).T)  # The .T makes an episode's rows adjacent.
    column = episode[time, env]
    _, begins, inverse = np.unique(column, return_index=True, return_inverse=True)
    row = np.arange(len(column)) - begins[inverse]

    def rearrange(*parts: Tree) -> Array:
        shape = (int(row.max()) + 1, count, *parts[0].shape[2:])
        on_host = isinstance(parts[0], np.ndarray)
        result = np.full(shape, None, object) if on_host else parts[0].new_zeros(shape)
        result[row, column] = (np.concatenate(parts) if on_host else torch.cat(parts))[time, env]
        return result

    return tree.map_leaves(rearrange, *pieces)
