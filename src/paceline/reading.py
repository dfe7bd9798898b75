"""How the built-in networks read each part of an observation. This is the one place that decides.

A Box is one of these. Anything else numeric is bits, or is made one-hot.

- `vector`: flattened for the MLP.
- `grid`: through a CNN, each channel scaled to the range that it has been seen to have.
- `image`: through a CNN, divided by 255.
"""

from collections.abc import Mapping

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

from paceline import spaces, text, tree
from paceline.errors import UsageError, nearest
from paceline.tree import Path

VECTOR, GRID, IMAGE = "vector", "grid", "image"
BITS, ONE_HOT, TEXT = "bits", "one-hot", "text"

ReadAs = Mapping[str, str]
"""From a key, such as `obs` or `obs.arm.camera`, to its kind."""
BYTES_AS_IMAGES: ReadAs = {"*": IMAGE}
"""Each `uint8` picture is an image, and any other Box a vector. Runs that lack the setting read so."""

_SMALLEST_SIDE = 8
_SMALLEST_SIDE_UNLESS_BYTES = 32  # a board of a few numbers is learned sooner, and far faster, by an MLP
_SAID = {
    VECTOR: "a vector",
    GRID: "a grid (a CNN, on the range that is seen)",
    IMAGE: "an image (a CNN, on 0 to 255)",
    BITS: "bits",
    ONE_HOT: "one-hot",
    TEXT: "text",
}


def kinds(space: Space, read_as: ReadAs | None = None) -> dict[Path, str]:
    """Each leaf's. A Box that is not named is an image if it is a `uint8` picture, and else a vector."""
    named = _named(space, read_as or {})
    return {path: named.get(path) or _plain_kind(path, leaf) for path, leaf in _leaves(space).items()}


def pictures(space: Space, read_as: ReadAs | None = None) -> list[Path]:
    """The leaves that go through a CNN."""
    return [path for path, kind in kinds(space, read_as).items() if kind in (GRID, IMAGE)]


def decided(space: Space, given: ReadAs, frames: int = 1, only_bytes: bool = False) -> dict[str, str]:
    """For a run: `given`, and a kind for each other Box that could be read in more than one way.

    `frames` have been stacked along a first axis. With `only_bytes`, nothing else is taken for a grid.
    """
    named, found = _named(space, given), {}
    for path, leaf in _leaves(space).items():
        plain = _plain_kind(path, leaf)
        if isinstance(leaf, Box) and plain != BITS and len(leaf.shape) >= 2:
            is_grid = _looks_like_grid(leaf.shape[frames > 1 :], leaf.dtype, only_bytes)
            found[path] = plain if "*" in given else GRID if is_grid else VECTOR
    return {key_of(path): kind for path, kind in (found | named).items()}


def within(space: Space, read_as: ReadAs) -> dict[str, str]:
    """Of what has been `decided`, the entries for a part of that space."""
    keys = {"*", *map(key_of, _leaves(space))}
    return {key: kind for key, kind in read_as.items() if key in keys}


def summary(space: Space, read_as: ReadAs | None, reader: str = "Reading") -> str:
    leaves = _leaves(space)
    parts = [
        f"{key_of(path)} {'' if kind == TEXT else f'{list(leaves[path].shape or ())} '}as {_SAID[kind]}"
        for path, kind in kinds(space, read_as).items()
    ]
    return f"{reader} {', '.join(parts)}."


def require_numbers(space: Space, or_text: bool = False) -> None:
    leaves = _leaves(space)
    for path, leaf in leaves.items():
        if spaces.is_numeric(leaf) or (or_text and text.is_text(leaf)):
            continue
        numbers = [tree.name(other) for other in leaves if spaces.is_numeric(leaves[other])]
        has_keys = numbers and isinstance(space, Dict)
        mend = (
            f"Leave it out, with --actor-keys {' '.join(numbers)}" if has_keys else "Encode it in a wrapper"
        )
        raise UsageError(
            f"The built-in networks take numbers, but {key_of(path)} is {leaf!r:.80}. {mend}"
            f"{'; or read it with an --encoder of your own' * text.is_text(leaf)}."
        )


def key_of(path: Path) -> str:
    return tree.name(("obs", *path))


def sides_of(shape: tuple[int, ...]) -> tuple[int, ...]:
    """A picture's height and width."""
    return shape[-3:-1] if spaces.channels_last(shape) else shape[-2:]


def _leaves(space: Space) -> dict[Path, Space]:
    return dict(tree.items(spaces.unpack(space)))


def _plain_kind(path: Path, leaf: Space) -> str:
    if text.is_text(leaf):
        return TEXT
    if isinstance(leaf, Discrete | MultiDiscrete):
        return ONE_HOT
    if not isinstance(leaf, Box) or leaf.dtype == bool or path[:1] == (spaces.ACTION_MASK,):
        return BITS
    return IMAGE if spaces.is_image(leaf) else VECTOR


def _looks_like_grid(shape: tuple[int, ...], dtype: np.dtype, only_bytes: bool) -> bool:
    side = min(sides_of(shape)) if len(shape) >= 2 else 0
    if dtype == np.uint8 or only_bytes:
        return dtype == np.uint8 and side >= _SMALLEST_SIDE
    is_table = dtype.kind == "f" and len(shape) == 2  # such as a row of features for each object
    return side >= _SMALLEST_SIDE_UNLESS_BYTES and not is_table


def _named(space: Space, read_as: ReadAs) -> dict[Path, str]:
    leaves, found = _leaves(space), {}
    boxes = {
        key_of(path): path for path, leaf in leaves.items() if _plain_kind(path, leaf) in (VECTOR, IMAGE)
    }
    for key, kind in read_as.items():
        if BYTES_AS_IMAGES.get(key) == kind:
            continue
        if (path := boxes.get(key, boxes.get(f"obs.{key}"))) is None:
            known = ", ".join(boxes) or "none"
            raise UsageError(f"read_as names {key!r}, but the Boxes are: {known}.{nearest(key, boxes)}")
        if kind not in (VECTOR, GRID, IMAGE):
            raise UsageError(f"read_as takes vector, grid or image for {key}, not {kind!r}.")
        shape = leaves[path].shape or ()
        if kind != VECTOR and (
            len(shape) < 2 or min(sides_of(shape)) < (_SMALLEST_SIDE if kind == IMAGE else 2)
        ):
            raise UsageError(f"{key} has shape {list(shape)}, too small for the {kind} that read_as says.")
        found[path] = kind
    return found
