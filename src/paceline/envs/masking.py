"""The transform that puts a single agent's action masks into its observation."""

import dataclasses
import functools
from collections.abc import Callable

from gymnasium import Space
from gymnasium.spaces import Dict
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from paceline import spaces, tree
from paceline.envs import arrays, masks
from paceline.envs.base import BatchedEnv
from paceline.envs.teams.roster import roster_of
from paceline.envs.transforms import MapObservation, Transform
from paceline.errors import UsageError
from paceline.tree import Path, Tree

Ask = Callable[[int | None], Tree]


def with_masks(wanted: bool | None, env: BatchedEnv) -> BatchedEnv:
    """Applies the setting `action_masks`. For several agents, `Seating` does."""
    if roster_of(env.observation_space):
        return env
    simulators = env.innermost_env
    if simulators.mask_reader:  # a ready env may have been in an earlier run
        simulators.mask_reader = None
    if wanted is False or not masks.lacks_mask(env.observation_space, env.action_space):
        return env
    if path := masks.observed_mask(env.observation_space, env.action_space):
        space = spaces.pack(_with(spaces.unpack(env.observation_space), masks.mask_space(env.action_space)))
        return MapObservation(functools.partial(_with_entry, path), space)(env)

    ask = _asker(simulators)
    if not (wanted or ask):
        simulators.mask_reader = masks.MaskReader()
        return env
    if not simulators.reads_info or env.action_space != simulators.action_space:
        cause = "a transform changes its actions" if simulators.reads_info else "it shows no info"
        raise UsageError(
            f"The env's action masks cannot be read, since {cause}. Put them in a Dict observation, as "
            "action_mask, or give --no-action-masks."
        )
    return _WithMask(ask)(env)


class _WithMask(Transform):
    """It shares the env's arrays, and the simulators write the masks as they step."""

    def __init__(self, ask: Ask | None) -> None:
        self._ask = ask

    def _spaces(self) -> tuple[Space, Space]:
        space, action_space = self.env.observation_space, self.env.action_space
        parts = spaces.unpack(space) if isinstance(space, Dict) else {masks.OBSERVATION: space}
        return spaces.pack(_with(parts, masks.mask_space(action_space))), action_space

    def _attach(self) -> None:
        out, space = self.out, masks.mask_space(self.action_space)
        current, following = (arrays.place(spaces.zeros(space, self.num_envs), self.device) for _ in range(2))
        self.out = dataclasses.replace(
            out, obs=_with(out.obs, current), next_obs=_with(out.next_obs, following)
        )
        self.innermost_env.mask_reader = masks.MaskWriter(self.action_space, current, following, self._ask)


def _with(obs: Tree, mask: Tree) -> Tree:
    return {**(obs if tree.is_mapping(obs) else {masks.OBSERVATION: obs}), spaces.ACTION_MASK: mask}


def _with_entry(path: Path, obs: Tree) -> Tree:
    return _with(obs, tree.get(obs, path) != 0)


def _asker(simulators: BatchedEnv) -> Ask | None:
    """Returns a function that calls `action_masks()` in one env, or in all, if they have that method."""
    vector = getattr(simulators.layers()[0], "unwrapped", None)
    if isinstance(vector, SyncVectorEnv | AsyncVectorEnv):
        has_method = all(vector.call("has_wrapper_attr", masks.METHOD))
        return (lambda _: vector.call(masks.METHOD)) if has_method else None
    try:
        methods = simulators.get_attr(masks.METHOD)
    except AttributeError:
        return None
    if not all(map(callable, methods)):
        return None
    return lambda index: methods[index or 0]()  # a batched simulator has one method for all its envs
