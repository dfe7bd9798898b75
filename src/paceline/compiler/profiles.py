"""Records the types that have been seen in each attribute, item and result, for code to be compiled for."""

import collections
import enum
import itertools
import types
from typing import Any

import numpy as np

MISSING = object()
"""Stands for an attribute, entry or variable that does not exist."""

DTYPES: dict[type, np.dtype] = {dtype.type: dtype for dtype in map(np.dtype, "?bBhHiIlLqQfd")}
DTYPES |= {bool: np.dtype(bool), int: np.dtype(int), float: np.dtype(float)}
SEQUENCES = (list, tuple, collections.deque)
MAPPINGS = (dict, collections.defaultdict, collections.OrderedDict, collections.Counter)
CONTAINERS = (*SEQUENCES, *MAPPINGS, set, frozenset)

_CONSTANTS = (types.NoneType, types.EllipsisType, types.ModuleType, type, enum.Enum, np.dtype)
_MAX_OPTIONS, _MAX_TEXTS, _MAX_PARTS, _MAX_DEPTH, _MAX_VISITS = 24, 8, 8, 16, 200
_ITEMS_BY_NESTING = (16, 4, 2, 1)  # Only so many are looked at. Others are learnt when the code meets them.


def is_constant(value: object) -> bool:
    """Returns whether code may be compiled for this very object."""
    if isinstance(value, types.FunctionType):
        return "<locals>" not in value.__qualname__  # Each env has its own copy of any other.
    is_routine = isinstance(value, types.BuiltinFunctionType) and bool(value.__module__)
    is_numpys = callable(value) and type(value).__module__.startswith("numpy") and hasattr(value, "__name__")
    return value is MISSING or isinstance(value, _CONSTANTS) or is_routine or is_numpys


def parts_of(value: Any) -> tuple[object, ...] | None:
    """Returns the parts of a value that is compiled as a `Record`."""
    if isinstance(value, types.MethodType):
        return value.__func__, value.__self__
    is_plain = type(value) is tuple and len(value) <= _MAX_PARTS
    return tuple(value) if is_plain or (isinstance(value, tuple) and hasattr(value, "_fields")) else None


class Option:
    """Is one type that a profile has seen, with all that its values have had in common."""

    def __init__(self, knowledge: "Knowledge", key: object, example: Any, keeps_constants: bool) -> None:
        self.key, self.kind, self.example = key, type(example), example
        is_whole_number = self.kind in DTYPES and DTYPES[self.kind].kind != "f"
        self.is_constant = is_constant(example) or key == (str, example if self.kind is str else None)
        """Is true if the example is the only value. Whole numbers count, since they may be sizes."""
        self.is_constant |= is_whole_number and keeps_constants and abs(int(example)) < 2**63
        self.is_array = isinstance(key, tuple) and key[0] is np.ndarray
        self.is_packed = True
        self.shape = [size if keeps_constants else None for size in example.shape] if self.is_array else []
        parts = parts_of(example)
        self.parts = None if parts is None else [Profile(knowledge, keeps_constants) for _ in parts]
        self.is_container = self.kind in CONTAINERS and parts is None
        if self.is_container:
            self.items, self.keys = Profile(knowledge), Profile(knowledge)
            self.entries: dict[str, Profile] = collections.defaultdict(lambda: Profile(knowledge, True))
            """Has the values of a dict by their keys, where those are texts."""


class Profile:
    """Holds the types that have been seen in one place."""

    def __init__(self, knowledge: "Knowledge", keeps_constants: bool = False) -> None:
        self._knowledge, self._keeps_constants = knowledge, keeps_constants
        self.options: dict[object, Option] = {}
        self.version = 0
        self.keeps_texts = True
        """Is true if each text that is seen becomes an option of its own, as suits the name of a mode."""
        self.read_in = -1
        """Is the number of the latest pass of the compiler that has relied on this profile."""

    def observe(self, value: object) -> Option:
        self._knowledge.visited.clear()
        return self._observe(value, 0, 0)

    def _observe(self, value: Any, depth: int, nesting: int) -> Option:
        key = self._key_of(value)
        if (option := self.options.get(key)) is None:
            option = Option(self._knowledge, key, value, self._keeps_constants)
            if len(self.options) < _MAX_OPTIONS:
                self.options[key] = option
                self._grow()
        if option.kind in DTYPES:
            if option.is_constant and value != option.example:
                option.is_constant = False
                self._grow()
        elif option.is_array:
            shape = [
                size if size == seen else None for size, seen in zip(value.shape, option.shape, strict=True)
            ]
            is_packed = option.is_packed and value.flags.c_contiguous
            if (shape, is_packed) != (option.shape, option.is_packed):
                option.shape, option.is_packed = shape, is_packed
                self._grow()
        elif not option.is_constant:
            option.example = value
            if depth < _MAX_DEPTH:
                self._look_inside(option, value, depth + 1, nesting)
        return option

    def _look_inside(self, option: Option, value: Any, depth: int, nesting: int) -> None:
        inner, most = list[tuple[Profile, object]](), _ITEMS_BY_NESTING[min(nesting, 3)]
        visited = self._knowledge.visited
        if option.parts is not None:
            inner += zip(option.parts, parts_of(value) or (), strict=True)
        elif option.kind in MAPPINGS:
            for key, item in itertools.islice(value.items(), most):
                inner += [(option.keys, key), (option.items, item)]
                inner += [(option.entries[key], item)] if type(key) is str else []
        elif option.is_container:
            inner += ((option.items, item) for item in itertools.islice(value, most))
        elif id(value) not in visited and len(visited) < _MAX_VISITS and not callable(value):
            visited.add(id(value))
            attributes = vars(value) if option.kind.__dictoffset__ else {}
            inner += ((self._knowledge.profile(option.kind, name), x) for name, x in attributes.items())
        for profile, item in inner:
            profile._observe(item, depth, nesting + option.is_container)  # noqa: SLF001

    def _key_of(self, value: Any) -> object:
        kind = type(value)
        if kind in DTYPES:
            return kind
        if kind is np.ndarray and value.dtype.type in DTYPES and value.dtype.isnative:
            return kind, value.dtype.char, value.ndim
        if kind is str:
            is_kept = self.keeps_texts and len(self.options) < _MAX_TEXTS
            return (kind, value) if is_kept or (kind, value) in self.options else kind
        if is_constant(value):
            return id(value)
        if kind is types.FunctionType:
            return kind, id(value.__code__)
        return kind if (parts := parts_of(value)) is None else (kind, len(parts))

    def _grow(self) -> None:
        self.version += 1
        self._knowledge.is_stale |= self.read_in == self._knowledge.passes


class Knowledge:
    """Holds all that one pass of the compiler hands to the next."""

    def __init__(self) -> None:
        self._profiles: dict[object, Profile] = {}
        self.escaping: set[object] = set()
        """Holds the expressions whose array, list or dict must be a real Python object."""
        self.visited: set[int] = set()
        self.passes = 0
        self.is_stale = True
        """Is true if more has been learnt than the latest pass knew."""

    def profile(self, *place: object, keeps_constants: bool = True) -> Profile:
        if place not in self._profiles:
            self._profiles[place] = Profile(self, keeps_constants)
        return self._profiles[place]

    def let_escape(self, site: object) -> None:
        self.is_stale |= site not in self.escaping
        self.escaping.add(site)
