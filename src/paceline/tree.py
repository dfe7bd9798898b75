"""Nested mappings and tuples of arrays. Anything else, a list included, is a leaf."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

Tree = Any
Path = tuple[str | int, ...]


# Slow for an abstract class, and asked at every leaf.
_is_mapping_type: Callable[[type], bool] = functools.cache(lambda kind: issubclass(kind, Mapping))


def is_mapping(value: object) -> bool:
    return _is_mapping_type(type(value))


def map_leaves(function: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    """Apply `function` to each leaf of `tree` and to the leaves at the same place in `others`."""
    if isinstance(tree, tuple):
        return tuple(map_leaves(function, *parts) for parts in zip(tree, *others, strict=True))
    if _is_mapping_type(type(tree)):
        if not others:
            return {key: map_leaves(function, part) for key, part in tree.items()}
        return {key: map_leaves(function, part, *(o[key] for o in others)) for key, part in tree.items()}
    return function(tree, *others)


def items(tree: Tree, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yield each leaf with the keys that lead to it."""
    if isinstance(tree, tuple):
        for index, part in enumerate(tree):
            yield from items(part, (*path, index))
    elif is_mapping(tree):
        for key, part in tree.items():
            yield from items(part, (*path, key))
    else:
        yield path, tree


def leaves(tree: Tree) -> list[Any]:
    return [leaf for _, leaf in items(tree)]


def unflatten(like: Tree, values: list[Any]) -> Tree:
    """Arrange `values` as the leaves of `like` are arranged."""
    remaining = iter(values)
    return map_leaves(lambda _: next(remaining), like)


def get(tree: Tree, path: Path) -> Any:
    for key in path:
        tree = tree[key]
    return tree


def name(path: Path) -> str:
    """The dotted name that messages and files use for a leaf: `obs.camera`."""
    return ".".join(map(str, path))
