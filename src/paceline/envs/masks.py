"""Reads action masks that an env gives elsewhere than under the observation's key `action_mask`.

Networks, replay and exported files all look for a mask under that key, so a run copies any other mask there.
Only playing can show that `info` has masks. Until then a run watches for one, and raises `MaskFound`.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, MultiBinary

from paceline.envs.arrays import put
from paceline.envs.convert import Mismatch, blaming, fit
from paceline.errors import EnvDataError, MaskFound
from paceline.specs import spaces, tree
from paceline.specs.tree import Path, Tree

if TYPE_CHECKING:
    from torch import Tensor

METHOD = "action_masks"

_INFO_KEYS = frozenset({spaces.ACTION_MASK, METHOD})
_NAMES_OF_MASKS = re.compile(r"action_?masks?|(legal|valid|avail|available)_?(action|move)s?(_?mask)?", re.I)

Info = Mapping[str, Tree]
MaskGetter = Callable[[int | None], Tree]
"""Calls `action_masks()` in the env of this index, or with None in the whole batch."""
Rows = Iterable[tuple[int, int]] | None
"""Pairs each row of a batched `info` with its env. None means that each env is in its own row."""


def option_count(action_space: Space) -> int:
    """Returns the number of entries in a mask of these actions: 0 if they are all continuous."""
    return sum(int(sizes.sum()) for sizes, _ in spaces.choice_parts(action_space).values())


def lacks_mask(observation_space: Space, action_space: Space) -> bool:
    """Returns whether the actions could be masked, and the observation has no `action_mask`."""
    return option_count(action_space) > 0 and not spaces.has_action_mask(observation_space)


def mask_space(action_space: Space) -> Box:
    return Box(0, 1, (option_count(action_space),), np.int8)


def with_mask(obs: Tree, mask: Tree) -> Tree:
    return spaces.as_dict(obs) | {spaces.ACTION_MASK: mask}


def with_added_mask(observation_space: Space, action_space: Space) -> Space:
    mask = spaces.AddedMask(option_count(action_space), not isinstance(observation_space, Dict))
    return spaces.pack(with_mask(spaces.unpack(observation_space), mask))


def mask_in(info: object) -> Tree | None:
    """Returns the mask in one env's `info`, if there is one."""
    if type(info) is not dict and not isinstance(info, Mapping):  # The second check is slow.
        return None
    return info[spaces.ACTION_MASK] if spaces.ACTION_MASK in info else info.get(METHOD)


def observed_mask(observation_space: Space, action_space: Space) -> Path | None:
    """Returns the path of an entry such as `legal_actions`, whose name, size and bounds make it a mask."""
    for path, leaf in tree.items(spaces.unpack(observation_space)):
        is_binary = isinstance(leaf, MultiBinary) or (
            isinstance(leaf, Box) and (leaf.low == 0).all() and (leaf.high == 1).all()
        )
        is_named = path and path != (spaces.ACTION_MASK,) and _NAMES_OF_MASKS.fullmatch(str(path[-1]))
        if is_named and is_binary and leaf.shape == (option_count(action_space),):
            return path
    return None


class MaskLayout:
    """Turns a mask, in any of the forms that envs give, into one flat array with 1 for each legal option."""

    def __init__(self, action_space: Space) -> None:
        self._space = action_space
        self._options = {path: int(x.sum()) for path, (x, _) in spaces.choice_parts(action_space).items()}
        self._all_legal = np.ones(option_count(action_space), np.int8)

    def flat(self, mask: Tree | None) -> np.ndarray:
        """Returns the flat mask. All options are legal without a mask, or in a part that a dict omits."""
        if mask is None:
            return self._all_legal
        shape = self._all_legal.shape
        if type(mask) is not np.ndarray or mask.shape != shape or mask.dtype.kind not in "biu":
            mask = fit(self._concatenate(mask), shape, np.dtype(float), ("info['action_mask']",))
            if not ((mask >= 0) & np.isfinite(mask)).all():  # as in a mask that is added to the logits
                raise Mismatch(f"info['action_mask'] holds {mask.min()}, but must be 1 if legal, and else 0")
        return mask.astype(bool)

    def _concatenate(self, mask: Tree) -> Tree:
        if tree.is_mapping(mask):
            return np.concatenate([self._part(mask, path, size) for path, size in self._options.items()])
        if isinstance(mask, tuple | list) and len(mask) and not np.isscalar(mask[0]):
            parts = [np.ravel(x) for x in tree.leaves(tuple(mask)) if x is not None]
            return np.concatenate(parts)
        return mask.ravel() if isinstance(mask, np.ndarray) else mask

    def _part(self, mask: Tree, path: Path, size: int) -> np.ndarray:
        if not (isinstance(self._space, Dict) and mask.keys() <= self._space.keys()):
            raise Mismatch(
                f"info['action_mask'] has the keys {list(mask)}, but the actions are {self._space}"
            )
        try:
            part = tree.get(mask, path)
        except KeyError:
            part = None
        return np.ones(size) if part is None else np.ravel(self._concatenate(part))


class MaskReader:
    """Receives each `info` of a batch. This base class only watches, and raises if it sees a mask."""

    reads_empty_info = False

    def after_reset(self, index: int, info: Info) -> None:
        if not _INFO_KEYS.isdisjoint(info) and mask_in(info) is not None:
            raise MaskFound

    def after_step(self, index: int, info: Info) -> None:
        self.after_reset(index, info)

    def after_batch(self, info: Info | list[Info], rows: Rows, is_step: bool) -> None:
        """Reads a vector env's `info`."""
        for one in [info, info.get("final_info")] if isinstance(info, Mapping) else info:
            if mask_in(one) is not None:
                raise MaskFound

    def after_tensors(self, info: Info, ended: "Tensor | None" = None) -> None:
        """Reads the `info` of a simulator on a device. `ended` is None after a reset."""
        self.after_batch(info, (), ended is not None)


class MaskWriter(MaskReader):
    """Writes the masks that go with `obs` and with `next_obs`. They come from `ask`, or else from `info`."""

    reads_empty_info = True

    def __init__(self, action_space: Space, current: Tree, following: Tree, ask: MaskGetter | None) -> None:
        self._flat, self.current, self.following = MaskLayout(action_space).flat, current, following
        self.ask = ask

    def after_reset(self, index: int, info: Info) -> None:
        self.current[index] = self._flat(self.ask(index) if self.ask else mask_in(info))

    def after_step(self, index: int, info: Info) -> None:
        mask = self._flat(self.ask(index) if self.ask else mask_in(info))
        self.current[index] = self.following[index] = mask

    def after_batch(self, info: Info | list[Info], rows: Rows, is_step: bool) -> None:
        asked = self.ask(None) if self.ask else None
        entries = info if isinstance(info, Mapping) else {}
        final = entries.get("final_info")
        with blaming("The vector env"):
            for row, env in enumerate(range(len(self.current))) if rows is None else rows:
                self.current[env] = self._flat(mask_of_row(info, row) if asked is None else asked[env])
                if is_step:
                    self.following[env] = self.current[env]
                    if final is not None and entries["_final_info"][row]:
                        self.following[env] = self._flat(mask_of_row(final, row))

    def after_tensors(self, info: Info, ended: "Tensor | None" = None) -> None:
        self.current[...] = self._tensor(self.ask(None) if self.ask else mask_in(info))
        if ended is not None:
            self.following[...] = self.current
            put(self.following, self._tensor(mask_in(info.get("final_info"))), ended)

    def _tensor(self, mask: Tree | None) -> "Tensor":
        if mask is None:
            return self.current.new_ones(self.current.shape)
        if not hasattr(mask, "to") or mask.shape != self.current.shape:
            raise EnvDataError(f"The simulator's mask must be a tensor of {list(self.current.shape)}.")
        return (mask != 0).to(self.current)


def mask_of_row(info: Info | list[Info], row: int) -> Tree | None:
    """Returns one env's mask, if it has one, from a vector env's `info`."""
    if not isinstance(info, Mapping):
        return mask_in(info[row])
    masks, present = mask_in(info), info.get(f"_{spaces.ACTION_MASK}", info.get(f"_{METHOD}"))
    if masks is None or (present is not None and not present[row]):
        return None
    if isinstance(masks, Mapping):  # Gymnasium adds `_key`, which says which envs have `key`
        masks = {key: part for key, part in masks.items() if not key.startswith("_")}
    return tree.map_leaves(lambda part: part[row], masks)
