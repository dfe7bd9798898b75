"""Defines the transforms that are functions of one observation."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple, flatten_space
from numpy.typing import DTypeLike

from paceline.envs.arrays import Array, cast, constant, may_be_set, namespace
from paceline.envs.convert import Mismatch, writer
from paceline.envs.transforms.base import Transform, missing_key_error, replace_leaves, select_paths
from paceline.errors import UsageError, require_count
from paceline.specs import spaces, tree
from paceline.specs.tree import Tree

if TYPE_CHECKING:
    from paceline.envs.bound import BoundStep

Keys = Sequence[str] | str | None


class ObservationTransform(Transform):
    """Transforms observations, also an episode's last. A subclass defines `output_space` and `apply`."""

    owns = ("obs", "next_obs")

    def output_space(self, space: Space) -> Space:
        """Returns the space of the results, given the space of the inputs. It is called once, first."""
        raise NotImplementedError

    def apply(self, obs: Tree) -> Tree:
        """Returns the results for a batch of observations of any size. It must not change `obs`."""
        raise NotImplementedError

    def _spaces(self) -> tuple[Space, Space]:
        return self.output_space(self.env.observation_space), self.env.action_space

    def _attach(self) -> None:
        if self.device is None:
            self._writers = {name: writer(getattr(self.out, name), ("obs",), True) for name in self.owns}

    def _reset(self, seeds: list[int] | None, mask: Array | None) -> None:
        self._write("obs", self.env.reset(seed=seeds, mask=mask))

    def _step(self, action: Tree, mask: Array | None) -> None:
        self.env.step(action, mask)
        self._apply_to_step(mask)

    def _bind_step(self, action: Tree) -> "BoundStep":
        return self._bind_around([], action, [self._apply_to_step])

    def _apply_to_step(self, mask: Array | None = None) -> None:
        inner = self.env.out
        self._write("next_obs", inner.next_obs)
        if mask is not None or self.device is not None:
            self._write("obs", inner.obs)
            return
        tree.map_leaves(np.copyto, self.out.obs, self.out.next_obs)
        if may_be_set(ended := inner.terminated | inner.truncated):
            fresh = self.apply(tree.map_leaves(lambda array: array[ended], inner.obs))
            tree.map_leaves(lambda own, new: own.__setitem__(ended, new), self.out.obs, fresh)

    def _write(self, name: str, obs: Tree) -> None:
        result = self.apply(obs)
        if self.device is not None:
            tree.map_leaves(lambda own, new: own.copy_(new.view(own.shape)), getattr(self.out, name), result)
            return
        try:
            self._writers[name](..., result)
        except Mismatch as mismatch:
            raise UsageError(f"{type(self).__name__}'s {mismatch} when batched.") from None


class MapObservation(ObservationTransform):
    """Applies `function` to each batch of observations. `space` describes one result, if that differs."""

    def __init__(self, function: Callable[[Tree], Tree], space: Space | None = None) -> None:
        self.function, self.space = function, space

    def output_space(self, space: Space) -> Space:
        return space if self.space is None else self.space

    def apply(self, obs: Tree) -> Tree:
        return self.function(obs)


class _LeafTransform(ObservationTransform):
    """Transforms each Box under `keys` separately, or without keys each Box that `_fits` accepts."""

    keys: Keys

    def _fits(self, leaf: Space) -> bool:
        raise NotImplementedError

    def _plan(self, leaf: Box) -> tuple[Box, Callable[[Array], Array]]:
        """Returns a leaf's new space, and the function that transforms a batch of the leaf."""
        raise NotImplementedError

    def output_space(self, space: Space) -> Space:
        parts = spaces.unpack(space)
        paths = select_paths(self, space, self.keys, self._fits)
        self._plans = {path: self._plan(tree.get(parts, path)) for path in paths}
        return spaces.pack(replace_leaves(parts, paths, lambda path, _: self._plans[path][0]))

    def apply(self, obs: Tree) -> Tree:
        return replace_leaves(obs, list(self._plans), lambda path, array: self._plans[path][1](array))


class Cast(_LeafTransform):
    """Converts Boxes to a NumPy `dtype`."""

    def __init__(self, dtype: DTypeLike, keys: Keys = None) -> None:
        self.dtype: np.dtype = np.dtype(dtype)
        self.keys = keys

    def _fits(self, leaf: Space) -> bool:
        return isinstance(leaf, Box)

    def _plan(self, leaf: Box) -> tuple[Box, Callable[[Array], Array]]:
        if self.dtype.kind in "iu":
            limits = np.iinfo(self.dtype)
            if (leaf.low < limits.min).any() or (leaf.high > limits.max).any():
                raise UsageError(f"Cast needs a wider dtype, since {self.dtype} cannot hold {leaf}.")
        with np.errstate(over="ignore"):
            space = Box(leaf.low.astype(self.dtype), leaf.high.astype(self.dtype), dtype=self.dtype.type)
        return space, lambda array: cast(array, self.dtype)


class Grayscale(_LeafTransform):
    """Turns `[..., height, width, 3]` images into `[..., height, width]` brightness (ITU-R BT.601)."""

    def __init__(self, keys: Keys = None) -> None:
        self.keys = keys

    def _fits(self, leaf: Space) -> bool:
        return isinstance(leaf, Box) and len(leaf.shape) >= 3 and leaf.shape[-1] == 3

    def _plan(self, leaf: Box) -> tuple[Box, Callable[[Array], Array]]:
        weights = _Constant(np.array([0.299, 0.587, 0.114], np.float32))

        def grey(images: Array) -> Array:
            pixels = cast(images, np.float32).reshape(-1, 3)
            return _cast_back(leaf, (pixels @ weights.on_device_of(images)).reshape(images.shape[:-1]))

        return Box(leaf.low.min(), leaf.high.max(), leaf.shape[:-1], leaf.dtype.type), grey


class Resize(_LeafTransform):
    """Resizes images by averaging over the area that each new pixel covers."""

    channels: str | None = None  # a run sets it from `read_as`

    def __init__(self, height: int, width: int | None = None, keys: Keys = None) -> None:
        width = height if width is None else width
        self.size, self.keys = (require_count("height", height), require_count("width", width)), keys

    def _fits(self, leaf: Space) -> bool:
        if self.keys is None:
            return isinstance(leaf, Box) and (spaces.is_image(leaf) or len(leaf.shape) >= 3)
        return isinstance(leaf, Box) and len(leaf.shape) >= 2

    def _plan(self, leaf: Box) -> tuple[Box, Callable[[Array], Array]]:
        colour = leaf.shape[-1:] if spaces.channels_last(leaf.shape, self.channels) else ()
        *frames, height, width = leaf.shape[: len(leaf.shape) - len(colour)]
        shape, channels = (*frames, *self.size, *colour), math.prod(colour)
        rows = _Constant(_area_weights(height, self.size[0]))
        columns = _Constant(np.kron(_area_weights(width, self.size[1]).T, np.eye(channels, dtype=np.float32)))

        def resize(images: Array) -> Array:
            planes = cast(images, np.float32).reshape(-1, height, width * channels)
            resized = rows.on_device_of(images) @ planes @ columns.on_device_of(images)
            return _cast_back(leaf, resized.reshape(len(images), *shape))

        return Box(leaf.low.min(), leaf.high.max(), shape, leaf.dtype.type), resize


class Select(ObservationTransform):
    """Keeps only the entries `keys` of a dict observation."""

    def __init__(self, *keys: str) -> None:
        self.keys = keys

    def output_space(self, space: Space) -> Space:
        if not self.keys:
            raise UsageError("Select needs at least one key.")
        return spaces.pack(self.apply(_require_entries(self, space, self.keys)))

    def apply(self, obs: Tree) -> Tree:
        return {key: obs[key] for key in self.keys}


class Rename(ObservationTransform):
    """Renames entries of a dict observation, as in `Rename({"old": "new"})`."""

    def __init__(self, names: Mapping[str, str]) -> None:
        self.names = dict(names)

    def output_space(self, space: Space) -> Space:
        entries = _require_entries(self, space, list(self.names))
        if len(renamed := self.apply(entries)) < len(entries):
            raise UsageError(f"Rename({self.names}) would give two of {list(entries)} the same name.")
        return spaces.pack(renamed)

    def apply(self, obs: Tree) -> Tree:
        return {self.names.get(key, key): value for key, value in obs.items()}


class Flatten(ObservationTransform):
    """Joins all entries into one vector, with discrete entries one-hot, as `gymnasium.spaces.flatten` does.

    An action mask stays apart, so that it is still obeyed. The vector then goes under `"observation"`.
    """

    def output_space(self, space: Space) -> Space:
        parts = spaces.unpack(space)
        self._masked = spaces.has_action_mask(space)
        self._leaves = {p: leaf for p, leaf in tree.items(parts) if p != (spaces.ACTION_MASK,)}
        for path, leaf in self._leaves.items():
            if not spaces.is_numeric(leaf):
                raise UsageError(
                    f"Flatten cannot take {tree.name(path)!r}, which is {leaf}. Select the rest."
                )
        flat = flatten_space(Tuple(self._leaves.values()))
        assert isinstance(flat, Box)
        self._dtype = flat.dtype
        self._hot = {
            path: [_Constant(array) for array in spaces.one_hot_plan(leaf)]
            for path, leaf in self._leaves.items()
            if isinstance(leaf, Discrete | MultiDiscrete)
        }
        return Dict(observation=flat, action_mask=parts[spaces.ACTION_MASK]) if self._masked else flat

    def apply(self, obs: Tree) -> Tree:
        columns = []
        for path in self._leaves:
            array = tree.get(obs, path)
            array = array.reshape(len(array), -1)
            if path in self._hot:
                entry, value = (part.on_device_of(array) for part in self._hot[path])
                array = array[:, entry] == value
            columns.append(cast(array, self._dtype))
        flat = namespace(columns[0]).concatenate(columns, axis=1)
        return {"observation": flat, spaces.ACTION_MASK: obs[spaces.ACTION_MASK]} if self._masked else flat


class _Constant:
    """Holds an array that is copied to a device the first time that it is needed there."""

    def __init__(self, values: np.ndarray) -> None:
        self._values = values
        self._copies: dict[object, Array] = {}

    def on_device_of(self, array: Array) -> Array:
        if array.device not in self._copies:
            self._copies[array.device] = constant(self._values, array)
        return self._copies[array.device]


def _area_weights(old: int, new: int) -> np.ndarray:
    """Returns a `[new, old]` matrix of the share of each new pixel that each old pixel covers."""
    edges, starts = np.linspace(0, old, new + 1)[:, None], np.arange(old)
    overlap = np.minimum(edges[1:], starts + 1) - np.maximum(edges[:-1], starts)
    return (overlap.clip(0) * new / old).astype(np.float32)


def _cast_back(leaf: Box, values: Array) -> Array:
    """Returns `values` in the dtype of `leaf`: rounded for integers, and clipped to its bounds for floats."""
    if leaf.dtype.kind != "f":
        return cast(values.round(), leaf.dtype)
    return cast(values, leaf.dtype).clip(float(leaf.low.min()), float(leaf.high.max()))


def _require_entries(transform: Transform, space: Space, keys: Sequence[str]) -> dict[str, Tree]:
    """Returns the entries of a Dict space. Raises unless `space` is a Dict that has all of `keys`."""
    if not isinstance(space, Dict):
        raise UsageError(f"{type(transform).__name__} needs a Dict observation, but the env's is {space}.")
    for key in keys:
        if key not in space.spaces:
            raise missing_key_error(transform, key, list(space.spaces))
    return spaces.unpack(space)
