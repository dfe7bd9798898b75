"""Tells which functions compiled code may have Python call: those that change nothing, so need no undoing."""

import bisect
import builtins
import collections
import copy
import dataclasses
import enum
import heapq
import inspect
import itertools
import logging
import operator
from collections.abc import Collection

import numpy as np
from gymnasium import spaces
from gymnasium.wrappers.utils import create_zero_array

from paceline.compiler import prelude, sources

_BUILTINS = "abs all any bin bool chr complex dict divmod float format frozenset hash int isinstance len list"
_BUILTINS += " max min ord pow range repr round set sorted str sum tuple"
_OTHERS = {
    *(getattr(builtins, name) for name in _BUILTINS.split()),
    *(bisect.bisect_left, bisect.bisect_right, heapq.nsmallest, heapq.nlargest, copy.copy, copy.deepcopy),
    *(dataclasses.replace, dataclasses.asdict, dataclasses.astuple),
    *(collections.deque, collections.Counter, collections.OrderedDict, collections.defaultdict),
    *(operator.getitem, operator.contains, operator.add, operator.sub, operator.mul),
    *(create_zero_array, spaces.flatten, spaces.unflatten, prelude.order_of, logging.Logger.isEnabledFor),
}
CHANGING_THE_FIRST = {
    *(heapq.heappush, heapq.heappop, heapq.heapify, heapq.heapreplace, bisect.insort),
    *(np.put, np.place, np.putmask, np.fill_diagonal, np.copyto),
}
"""Has the functions that change their first argument, and nothing else."""
FINITE_ITERATORS = {
    *(itertools.product, itertools.combinations, itertools.permutations, itertools.pairwise),
    *(itertools.accumulate, itertools.chain, itertools.islice, itertools.zip_longest),
    *(np.ndindex, np.ndenumerate),
}
_PURE_MODULES = ("numpy", "math", "cmath", "statistics", "scipy.special", "scipy.linalg")
_CHANGING = (
    *("put", "place", "fill_diagonal", "copyto", "save", "load", "set", "from", "genfrom", "memmap"),
    *("nditer", "errstate", "printoptions"),
)
"""Has the starts of the names of those modules' functions that are not pure."""
_PURE_ARRAY_METHODS = {"view", "tolist", "tobytes", "item", "astype", "reshape", "copy", "flatten"}
_WAYS_TO_CHANGE = {"out", "copy", "overwrite_input", "overwrite_a", "overwrite_b"}

_METHOD_NAMES = "all any argmax argmin argsort argpartition clip cumprod cumsum diagonal dot max mean min"
_METHOD_NAMES += " nonzero prod ravel repeat round searchsorted squeeze std sum swapaxes take trace var"
ARRAY_FUNCTIONS = {name: getattr(np, name) for name in _METHOD_NAMES.split()}
"""Has the functions that are also methods of arrays."""


def is_pure(function: object, count: int, keywords: Collection[str]) -> bool:
    """Returns whether a call with this many arguments, and these keywords, changes nothing."""
    if isinstance(function, np.ufunc):
        return count <= function.nin and "out" not in keywords
    if function is np.random.default_rng:
        return count + len(keywords) == 1
    if function in _OTHERS or function in FINITE_ITERATORS or _makes_plain_data(function):
        return True
    module, name = f"{getattr(function, '__module__', None)}.", getattr(function, "__name__", "")
    if name == "contains" and module.startswith("gymnasium.spaces."):
        return True
    is_listed = module.startswith(tuple(f"{x}." for x in _PURE_MODULES)) and not module.startswith(
        "numpy.random"
    )
    if not is_listed or (
        name.startswith(_CHANGING) and not name.startswith(("setdiff", "setxor", "fromiter"))
    ):
        return False
    return _WAYS_TO_CHANGE.isdisjoint([*keywords, *_parameters(function)[:count]])


def is_pure_method(kind: type, name: str) -> bool:
    if issubclass(kind, np.ndarray | np.generic):
        return name in _PURE_ARRAY_METHODS
    if kind is np.ufunc:
        return name in ("reduce", "accumulate", "outer")
    return issubclass(kind, str | bytes | tuple | int | float | complex | range)


def _makes_plain_data(function: object) -> bool:
    if not isinstance(function, type):
        return False
    is_generated = sources.is_generated(inspect.getattr_static(function, "__init__"))
    is_dataclass = (
        is_generated and dataclasses.is_dataclass(function) and not hasattr(function, "__post_init__")
    )
    return is_dataclass or issubclass(function, enum.Enum) or hasattr(function, "_fields")


def _parameters(function: object) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values() if callable(function) else ()
        return [x.name for x in parameters if x.kind is not x.KEYWORD_ONLY]
    except ValueError:
        return []
