"""Scoring a policy.

Taking the first episodes to end would favour short ones. So episode `i` is given to env `i % num_envs`
beforehand, and whatever an env does after its share is ignored.
"""

import logging
from collections.abc import Callable
from typing import Any

import numpy as np

from paceline.collect.collector import Collector
from paceline.collect.episodes import Episodes
from paceline.envs import BatchedEnv, statistics
from paceline.errors import require_count

log = logging.getLogger("paceline")

_CHUNK = 100  # steps between looks at the episodes' lengths
MOST_STEPS = 100_000

Watch = Callable[[int, int], None]
"""A function that is told repeatedly how many episodes have ended, and the length of the longest open one."""


def evaluate(
    env: Any,
    policy: Callable[..., Any] | None,
    episodes: int = 10,
    *,
    seed: int | None = None,
    max_steps: int = MOST_STEPS,
) -> list[float]:
    """Run `episodes` fresh episodes and return the return of each.

    Args:
        env: a batched env, or anything that `make_env` takes.
        policy: as for `Collector`; None acts at random.
        seed: seeds the env first.
        max_steps: an episode that is still going after this many is cut there, with a warning.
    """
    return played_episodes(env, policy, episodes, seed, max_steps).returns.tolist()


def played_episodes(
    env: Any,
    policy: Callable[..., Any] | None,
    episodes: int,
    seed: int | None,
    max_steps: int = MOST_STEPS,
    watch: Watch | None = None,
) -> Episodes:
    require_count("episodes", episodes)
    require_count("max_steps", max_steps)
    if seed is not None and isinstance(env, BatchedEnv):
        env.seed(seed)
    with Collector(env, policy, seed=seed) as collector, statistics.as_trained(collector.env, policy):
        return _played(collector, episodes, max_steps, watch)


def _played(collector: Collector, episodes: int, max_steps: int, watch: Watch | None) -> Episodes:
    env = collector.env
    finished: list[Episodes] = []
    numbers: list[int] = []
    turn = np.arange(env.num_envs)  # the episode that each env is on
    lengths = np.zeros(env.num_envs, np.int64)
    has_warned = False
    while (busy := turn < episodes).any():
        collector.collect(min(_CHUNK, max_steps - int(lengths[busy].max())), stop_at_episode_end=True)
        ended = collector.episodes
        so_far, lengths = collector.episode_tracker.in_progress()
        if (overdue := np.flatnonzero(busy & (lengths >= max_steps))).size:
            if not has_warned:
                log.warning(
                    "An episode had not ended after %d steps, and was cut there. If this env's episodes "
                    "never end, give it a time limit, as training's --step-limit does.",
                    max_steps,
                )
            has_warned = True
            cut = Episodes(so_far[overdue], lengths[overdue], overdue + env.first_env_id)
            ended = Episodes.join([ended, cut])
            collector.reset()
            lengths[:] = 0
        finished.append(ended)
        for index in (ended.env_ids - env.first_env_id).tolist():
            numbers.append(int(turn[index]))
            turn[index] += env.num_envs
        if watch:
            watch(sum(number < episodes for number in numbers), int(lengths[busy].max()))
    return Episodes.join(finished)[np.argsort(numbers)[:episodes]]
