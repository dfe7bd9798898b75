"""Rollouts from a policy and a batched env, in this process."""

from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np
import torch

from paceline import seeding, tree
from paceline.collect.columns import Rollout, as_tensor, column_for, episodes_as_columns
from paceline.collect.episodes import Episodes, EpisodeTracker
from paceline.collect.policy_actor import Memory, PolicyActor
from paceline.envs import BatchedEnv, arrays, make_env
from paceline.envs.arrays import Array
from paceline.envs.random_actions import RandomActor
from paceline.errors import EnvDataError, UsageError, require_count
from paceline.nn.cpu_actor import cpu_actor


class Collector:
    """Steps an env with a policy, and returns what happened as a dict of `[steps, num_envs, ...]` tensors.

    Episodes, and a recurrent policy's state, carry on from one rollout to the next.

    Args:
        env: a batched env, or anything that `make_env` takes. The collector closes only what it built.
        policy: a callable from a batch of observations to actions, or to a dict that holds `"action"` and
            anything else to record. None acts at random. If it has a method `initial_state(num_envs)`, it
            is called as `policy(obs, state)` and returns the next state under `"state"`.
        steps: per env, in each rollout.
        seed: of random actions and built-in policies' sampling. By default it follows from the env's.
    """

    def __init__(
        self, env: Any, policy: Callable[..., Any] | None = None, steps: int = 128, *, seed: int | None = None
    ) -> None:
        if policy is not None and not callable(policy):
            raise UsageError(f"policy must be callable, or None for random actions, not {policy!r:.80}.")
        self.steps = require_count("steps", steps)
        self._policy = policy
        self._actor: Any = None
        self._starts: Array = None  # the envs whose next observation starts an episode
        self._owns_env = isinstance(env, type) or not hasattr(env, "step")
        self.env = env if isinstance(env, BatchedEnv) else make_env(env, seed=seed)
        self._random = np.random.default_rng(
            seeding.derive(self.env.seeds if seed is None else seed, "actions")
        )
        self._version = -1
        self._ticks = -1
        self._tracker = EpisodeTracker(self.env.num_envs, self.env.first_id, self.env.device)
        self._env_ids = arrays.place(self.env.first_id + np.arange(self.env.num_envs), self.env.device)
        out = self.env.out
        names = ["obs", "next_obs", "reward", "terminated", "truncated", "valid"]
        names += ["score"] * (out.score is not out.reward) + ["info"] * bool(out.info)
        self._layout = {name: getattr(out, name) for name in names}
        self._rows, self._obs_count = tree.leaves(self._layout), len(tree.leaves(out.obs))

    @property
    def policy(self) -> Callable[..., Any] | None:
        return self._policy

    @policy.setter
    def policy(self, policy: Callable[..., Any] | None) -> None:
        """Act with another policy from the next rollout on. Episodes carry on, but memory starts afresh."""
        self._policy, self._actor = policy, None
        self._memory = Memory(policy, self.env) if hasattr(policy, "initial_state") else None

    @property
    def episodes(self) -> Episodes:
        """The episodes that ended in the last rollout."""
        return self._tracker.finished

    def reset(self) -> None:
        """Drop the episodes in progress: the next rollout starts new ones."""
        self._ticks = -1

    def collect(self, steps: int | None = None, *, stop_at_episode_end: bool = False) -> Rollout:
        """Return the next rollout, which is the caller's to keep.

        Args:
            steps: its length, if not the usual one.
            stop_at_episode_end: end it early, after the first step at which any episode ends.
        """
        steps = self.steps if steps is None else require_count("steps", steps)
        env = self.env
        if env.ticks != self._ticks:  # the first time; after an error; or someone else has used the env
            self._start_episodes()
        self._ticks = -1
        self._version += 1
        with torch.no_grad():
            columns = self._fill(steps, stop_at_episode_end)
        ended, valid = columns["terminated"] | columns["truncated"], columns["valid"]
        self._tracker.update(columns.pop("score", columns["reward"]), ended, valid)
        starts = arrays.namespace(ended).concatenate([self._starts[None], ended | ~valid])
        self._starts, self._ticks = starts[-1], env.ticks
        columns["first"] = starts[:-1] & valid
        columns["env_id"] = arrays.cast(valid, np.int64)
        columns["env_id"][:] = self._env_ids
        columns["policy_version"] = arrays.namespace(valid).full_like(columns["env_id"], self._version)
        return tree.map_leaves(as_tensor, columns)

    def collect_episodes(self, count: int) -> Rollout:
        """Return exactly `count` whole episodes, one to a column, padded at the end with rows not `valid`.

        The envs start afresh, and each contributes an equal share, so short episodes are not favoured.
        """
        require_count("count", count)
        self.reset()
        turn = np.arange(self.env.num_envs)  # the episode that each env is on
        pieces, ended, numbers = [], [], []
        while turn.min() < count:
            pieces.append(self.collect(stop_at_episode_end=True))
            ended.append(self.episodes)
            numbers.append((turn.copy(), turn[ended[-1].env_ids - self.env.first_id]))
            turn[ended[-1].env_ids - self.env.first_id] += self.env.num_envs
        order = np.argsort(np.concatenate([finished for _, finished in numbers]))[:count]
        self._tracker.show(Episodes.join(ended)[order])
        return episodes_as_columns(pieces, [turns for turns, _ in numbers], count)

    def close(self) -> None:
        if self._owns_env:
            self.env.close()

    def __iter__(self) -> Iterator[Rollout]:
        while True:
            yield self.collect()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start_episodes(self) -> None:
        env = self.env
        env.reset()
        self._starts = arrays.place(np.ones(env.num_envs, bool), env.device)
        self._tracker = EpisodeTracker(env.num_envs, env.first_id, env.device)
        self.policy = self._policy

    def _new_actor(self) -> Any:
        if self.policy is None:
            return RandomActor(self.env, self._random)
        fast = self.env.device is None and cpu_actor(self.policy, self.env.out.obs, self._random)
        return fast or PolicyActor(self.policy, self.env, self._memory)

    def _fill(self, steps: int, stop_at_episode_end: bool) -> Rollout:
        if self._actor is None or not self._actor.is_current():
            self._actor = self._new_actor()
        out, actor = self.env.out, self._actor
        actor.begin(steps)
        pairs = [(column_for(row, steps), row) for row in self._rows]
        before, after = pairs[: self._obs_count], pairs[self._obs_count :]
        act, step, recurrent = actor.act, self.env.step, self._memory is not None
        for t in range(steps):
            for column, row in before:
                column[t] = row
            action = act(t)
            try:
                step(action)
            except EnvDataError as error:
                raise _blame(error, action) from None
            for column, row in after:
                column[t] = row
            if recurrent:
                actor.finish_step()
            if stop_at_episode_end and (out.terminated.any() or out.truncated.any()):
                break
        rollout = tree.unflatten(self._layout, [column for column, _ in pairs]) | actor.columns
        return rollout if t + 1 == steps else tree.map_leaves(lambda column: column[: t + 1], rollout)


def _blame(error: EnvDataError, action: Any) -> Exception:
    floats = (arrays.host_floats(leaf) for leaf in tree.leaves(action))
    if any(array is not None and not np.isfinite(array).all() for array in floats):
        return UsageError(f"The policy chose an action that is not finite, and the env followed. {error}")
    return error
