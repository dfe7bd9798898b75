"""Defines the transforms with which a run fits an env to its networks."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box

from paceline.envs.arrays import Array, namespace
from paceline.envs.base import BatchedEnv
from paceline.envs.teams.team_spec import team_spec_of
from paceline.envs.transforms.base import Transform, replace_leaves
from paceline.envs.transforms.control import MapAction, same_action
from paceline.envs.transforms.observation import ObservationTransform
from paceline.errors import UsageError
from paceline.specs import column_names, observation_encoding, observation_keys, spaces, text, tree
from paceline.specs.observation_keys import Keys
from paceline.specs.tree import Path, Tree

if TYPE_CHECKING:
    from paceline.envs.bound import BoundStep


def with_only_keys(actor_keys: Keys, critic_keys: Keys, env: BatchedEnv) -> BatchedEnv:
    """Returns `env` with only the observation keys that the actor or the critic reads."""
    if team_spec_of(env.observation_space):  # each group's networks pick their own keys
        return env
    actor, critic = observation_keys.actor_critic_paths(env.observation_space, actor_keys, critic_keys)
    paths = list(dict.fromkeys(actor + critic))
    is_all = len(paths) == len(tree.leaves(env.out.obs))
    return env if is_all else _Narrowed(paths)(env)


def with_action_bounds(bounds: Sequence[float], env: BatchedEnv) -> BatchedEnv:
    """Narrows the env's action Box to `bounds`: the lowest and the highest, or one number for both sides."""
    space = env.action_space
    if not (isinstance(space, Box) and space.dtype.kind == "f"):
        raise UsageError(f"action_bounds needs continuous actions in one Box, but the env's are {space}.")
    low = np.maximum(space.low, -bounds[0] if len(bounds) == 1 else bounds[0])
    high = np.minimum(space.high, bounds[-1])
    if len(bounds) > 2 or not (low < high).all():
        raise UsageError(
            f"action_bounds must be one number above 0, or the lowest and then the highest, within {space}."
        )
    narrowed = column_names.copied_to(Box(low, high, dtype=space.dtype.type), space)
    return MapAction(same_action, narrowed)(env)


def with_text_as_bytes(env: BatchedEnv) -> BatchedEnv:
    return _TextAsBytes()(env) if spaces.has_text(env.observation_space) else env


def with_info(keys: Sequence[str], env: BatchedEnv) -> BatchedEnv:
    """Adds the numbers that a run tracks for its `info_keys` to each step's `info`, and so to rollouts."""
    lacking = [key for key in keys if key not in env.out.info]
    return _WithInfo(lacking)(env) if lacking and not team_spec_of(env.observation_space) else env


class _WithInfo(Transform):
    """Copies tracked outcomes into `out.info`."""

    def __init__(self, keys: Sequence[str]) -> None:
        self._keys = keys

    def _attach(self) -> None:
        added = {key: namespace(self.out.reward).zeros_like(self.out.reward) for key in self._keys}
        self.out.info = self.out.info | added
        self._copies = [(array, self.out.outcomes[f"info/{key}"]) for key, array in added.items()]

    def _step(self, action: Tree, mask: Array | None) -> None:
        self.env.step(action, mask)
        for array, outcome in self._copies:
            array[...] = outcome

    def _bind_step(self, action: Tree) -> "BoundStep":
        from paceline.jit.copies import copying

        return self._bind_around([], action, [copying(*pair) for pair in self._copies], "_copies")


class _Narrowed(Transform):
    """Keeps only the observation's leaves at `paths`. It shares the env's arrays, so it copies nothing."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths = paths

    def _spaces(self) -> tuple[Space, Space]:
        return observation_keys.narrow_space(self.env.observation_space, self._paths), self.env.action_space

    def _attach(self) -> None:
        self.env.check_only(self._paths)
        self.out.obs = observation_keys.prune(self.out.obs, self._paths)
        self.out.next_obs = observation_keys.prune(self.out.next_obs, self._paths)


class _TextAsBytes(ObservationTransform):
    """Encodes each text in an observation as bytes."""

    def output_space(self, space: Space) -> Space:
        parts = spaces.unpack(space)
        self._texts = {path: text.TextBytes(leaf) for path, leaf in tree.items(parts) if text.is_text(leaf)}
        return spaces.pack(replace_leaves(parts, list(self._texts), lambda path, _: self._texts[path]))

    def apply(self, obs: Tree) -> Tree:
        return replace_leaves(obs, list(self._texts), self._encode)

    def _encode(self, path: Path, texts: np.ndarray) -> np.ndarray:
        return text.encode(texts, self._texts[path].shape[0], observation_encoding.key_of(path))
