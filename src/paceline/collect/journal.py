"""Putting envs back where they were, with no help from them: by taking the same actions again.

While a run is short, that is every action since the envs were seeded, which suits any deterministic env.
After that, it is each env's actions since its last reset, from the random state that it had then.
"""

import operator
from typing import Any

import numpy as np

from paceline import seeding, tree
from paceline.envs import BatchedEnv
from paceline.tree import Tree

WHOLE_RUN_STEPS = 250_000
_LONGEST_EPISODE, _MOST_KEPT_STEPS = 100_000, 10_000_000
_PIECES_BEFORE_JOINING = 256


class Journal:
    def __init__(self, env: BatchedEnv) -> None:
        self._env = env
        env.episode_streams("keep")
        self.begin()

    def begin(self) -> None:
        """The envs are about to be reset."""
        env = self._env
        self._origin = (
            {"seeds": env.seeds, "streams": seeding.global_streams()} if env.awaits_seeded_reset else None
        )
        self._pieces: list[tuple[Tree, np.ndarray]] = []
        self._ages = np.zeros(env.num_envs, np.int64)  # steps since each env's reset, before the last pieces
        self._joined = self._rows = 0

    def add(self, action: Tree, starts: np.ndarray) -> None:
        """`starts[t]`: the envs that began an episode after step `t`."""
        self._pieces.append((tree.map_leaves(np.array, action), starts))
        self._rows += len(starts)
        if (
            len(self._pieces) > _PIECES_BEFORE_JOINING
            or (self._rows - self._joined) * len(self._ages) > WHOLE_RUN_STEPS
        ):
            self._join()

    def state(self) -> dict[str, Any]:
        self._join()
        env = self._env
        return {
            "origin": self._origin,
            "actions": self._pieces[0][0] if self._pieces else None,
            "ages": self._ages.copy(),
            "streams": env.episode_streams("get"),
            "obs": tree.map_leaves(np.array, env.out.obs),
        }

    def replay(self, state: dict[str, Any]) -> str | None:
        """Bring fresh envs to where `state` was taken. Returns why not, if that fails."""
        env, origin, actions, ages = self._env, state["origin"], state["actions"], state["ages"]
        rows = 0 if actions is None else len(tree.leaves(actions)[0])
        if origin:
            seeding.set_global_streams(origin["streams"])
            env.reset(seed=origin["seeds"])
        elif not (state["streams"] and (env.partial_step or ages.min() == ages.max())):
            return "this kind of env cannot be taken back to the start of an episode"
        elif ages.max() > rows:
            return "an episode was too long to keep"
        else:
            env.episode_streams("set", state["streams"])
            env.reset()
        for t in range(0 if origin else rows - ages.max(), rows):
            action, begun = tree.map_leaves(operator.itemgetter(t), actions), ages >= rows - t
            env.step(action, None if origin or begun.all() else begun)
        if not all(tree.leaves(tree.map_leaves(np.array_equal, env.out.obs, state["obs"]))):
            return "the same actions led to other observations"
        self._origin, self._ages, self._joined, self._rows = origin, ages, rows, rows
        self._pieces = [(actions, np.zeros((0, len(ages)), bool))] if rows else []
        return None

    def _join(self) -> None:
        """Make one piece of them all, and drop what will not be needed."""
        if not self._pieces:
            return
        actions = tree.map_leaves(
            lambda *parts: np.concatenate(parts), *(action for action, _ in self._pieces)
        )
        if len(starts := np.concatenate([starts for _, starts in self._pieces])):
            self._ages = np.where(starts.any(0), starts[::-1].argmax(0), self._ages + len(starts))
        if self._rows * len(self._ages) > WHOLE_RUN_STEPS:
            self._origin = None
        if self._origin is None:
            longest = min(_LONGEST_EPISODE, _MOST_KEPT_STEPS // len(self._ages))
            dropped = self._rows - min(int(self._ages.max()), longest, self._rows)
            actions, self._rows = (
                tree.map_leaves(lambda column: column[dropped:], actions),
                self._rows - dropped,
            )
        self._pieces, self._joined = [(actions, starts[:0])], self._rows
