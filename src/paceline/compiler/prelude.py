"""Restates functions of Python in the compiled subset. They are compiled, never called.

Raising `NotImplementedError` means that the real function must be called for such arguments. Any other
error leaves the step to Python.
"""

import copy
import functools
import logging
import math
import operator
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np

Item = TypeVar("Item")
Function = TypeVar("Function", bound=Callable[..., object])
Array = np.ndarray

SUBSTITUTES: dict[object, types.FunctionType] = {}
"""Has the functions by those that they replace. A method's key is its class and its name."""


def replaces(*originals: object) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        assert isinstance(function, types.FunctionType)
        SUBSTITUTES.update(dict.fromkeys(originals, function))
        return function

    return register


@replaces(list)
def _list(items: Iterable[Any] = (), /) -> list[object]:
    return [item for item in items]  # noqa: C416


@replaces((list, "extend"))
def _extend(target: list[Item], items: Iterable[Item], /) -> None:
    for item in list(items):
        target.append(item)


def contains(items: Iterable[object], wanted: object) -> bool:
    if isinstance(items, Array):
        return bool((items == wanted).any())
    return any(item == wanted for item in items)


@replaces(sum)
def _sum(items: Iterable[float], /, start: float = 0) -> float:
    for item in items:
        start = start + item
    return start


@replaces(any)
def _any(items: Iterable[object], /) -> bool:
    for item in items:  # noqa: SIM110
        if item:
            return True
    return False


@replaces(all)
def _all(items: Iterable[object], /) -> bool:
    for item in items:  # noqa: SIM110
        if not item:
            return False
    return True


@replaces(next)
def _next(items: Iterable[object], default: object = ..., /) -> object:
    for item in items:
        return item
    assert default is not ...
    return default


@replaces(min)
def _min(*values: Any, key: Callable[[Any], float] | None = None, default: object = ...) -> object:
    return _best(values[0] if len(values) == 1 else values, key, default, False)


@replaces(max)
def _max(*values: Any, key: Callable[[Any], float] | None = None, default: object = ...) -> object:
    return _best(values[0] if len(values) == 1 else values, key, default, True)


def _best(items: Iterable[Any], key: Callable[[Any], float] | None, best: object, is_max: bool) -> object:
    record = None
    for item in items:
        score = item if key is None else key(item)
        if record is None or (score > record if is_max else score < record):
            best, record = item, score
    assert best is not ...
    return best


@replaces(sorted)
def _sorted(items: Iterable[Any], /, *, key: Callable[[Any], float], reverse: bool = False) -> list[object]:
    listed = list(items)
    return [listed[i] for i in order_of([key(item) for item in listed], reverse)]


def order_of(keys: list[float], reverse: bool) -> list[int]:
    """Is called rather than compiled."""
    return sorted(range(len(keys)), key=keys.__getitem__, reverse=reverse)


@replaces((list, "sort"))
def _sort_list(items: list[Item], /, *, key: Callable[[Item], float], reverse: bool = False) -> None:
    items[:] = sorted(items, key=key, reverse=reverse)


@replaces(operator.itemgetter)
def _itemgetter(key: object, /) -> Callable[[Any], object]:
    return lambda items: items[key]


@replaces(iter)
def _iter(items: Iterable[Item], /) -> Iterator[Item]:
    return (item for item in items)


@replaces(map)
def _map(function: Callable[..., object], /, *iterables: Iterable[object]) -> Iterator[object]:
    return (function(*items) for items in zip(*iterables, strict=False))


@replaces(filter)
def _filter(function: Callable[[Item], object] | None, items: Iterable[Item], /) -> Iterator[Item]:
    return (item for item in items if (item if function is None else function(item)))


@replaces(functools.reduce)
def _reduce(
    function: Callable[[Any, Any], object], items: Iterable[object], total: object = ..., /
) -> object:
    for item in items:
        total = item if total is ... else function(total, item)
    assert total is not ...
    return total


@replaces(divmod)
def _divmod(a: float, b: float, /) -> tuple[float, float]:
    return a // b, a % b


@replaces(pow)
def _pow(a: float, b: float, /) -> float:
    return a**b


@replaces(logging.Logger.debug)
def _debug(logger: logging.Logger, *_: object) -> None:
    if logger.isEnabledFor(10):
        raise RuntimeError("writes to a log. Raise the logger's level")


@replaces(logging.Logger.info)
def _info(logger: logging.Logger, *_: object) -> None:
    if logger.isEnabledFor(20):
        raise RuntimeError("writes to a log. Raise the logger's level")


@replaces(logging.debug)
def _root_debug(*_: object) -> None:
    logging.root.debug("")


@replaces(logging.info)
def _root_info(*_: object) -> None:
    logging.root.info("")


@replaces(math.radians)
def _radians(x: float, /) -> float:
    return float(x) * (math.pi / 180)


@replaces(copy.copy, copy.deepcopy, np.copy, (Array, "copy"))
def _copy(a: object, /) -> Array:
    if not isinstance(a, Array):
        raise NotImplementedError
    return np.array(a)
