"""Encodes Python values as plain data, which `decoding` turns back into them.

An encoded value is a number, text, None, or a tuple that starts with a tag. Mutable objects keep their
identity: `("built", path)` is one that the env had when it was built, and `("made", index)` is an entry
`(kind, content)` in a table of those that it has made since.
"""

import collections
import datetime
import decimal
import enum
import fractions
import itertools
import logging
import marshal
import pathlib
import random
import re
import sys
import types
import zlib
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, cast

import gymnasium
import numpy as np

from paceline.envs.state import kinds

if TYPE_CHECKING:  # a worker whose envs do without torch never imports it
    import torch

MOST_VALUES = 200_000  # in one attribute, of those that take some microseconds each to encode
_SMALL_BYTES = 1024  # larger arrays stay arrays, which a checkpoint holds as they are
_MOST_BASE_BYTES = 2**16

CONTAINERS = {kind.__name__: kind for kind in (list, set, dict, collections.OrderedDict, collections.Counter)}
FACTORIES = {kind.__name__: kind for kind in (int, float, bool, list, dict, set)}
FROM_TEXT: dict[type, Callable[[str], object]] = {
    complex: complex,
    decimal.Decimal: decimal.Decimal,
    fractions.Fraction: fractions.Fraction,
    datetime.date: datetime.date.fromisoformat,
    datetime.datetime: datetime.datetime.fromisoformat,
}
_NUMBERS = {type(None), bool, float}
_STATELESS = (
    *kinds.FUNCTIONS,
    *(type, types.ModuleType, pathlib.PurePath, logging.Logger, re.Pattern, np.dtype, np.ufunc),
    *(bytes, slice, type(...), gymnasium.envs.registration.EnvSpec),
)
_STATELESS_IN_TORCH_OR_NUMBA = ("device", "dtype", "Size", "CPUDispatcher")


def kind_of(value: object) -> str | None:
    """Returns the name of a kind of container, array or generator that can be filled in place."""
    kind = type(value)
    if CONTAINERS.get(kind.__name__) is kind or kind in (collections.deque, collections.defaultdict):
        return kind.__name__
    if kind is np.ndarray:
        return "array"
    if kind in (np.random.Generator, np.random.RandomState, random.Random):
        return kind.__name__
    if torch := sys.modules.get("torch"):
        if kind is torch.Generator:
            return "torch.Generator"
        if isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_meta:
            return "tensor"
    return None


def is_generator(value: object) -> bool:
    return kind_of(value) in ("Generator", "RandomState", "Random", "torch.Generator")


class TooLarge(Exception):
    """A value has so many parts, as a log of every step does, that saving it would slow the run."""


class Encoder:
    """Encodes any value. Where that could not be decoded again, `is_savable` becomes false.

    With `for_digest`, arrays and long lists are replaced by their checksums.
    """

    def __init__(self, paths: Mapping[int, str], packages: Collection[str], for_digest: bool) -> None:
        self._paths, self._packages, self._for_digest = paths, packages, for_digest
        self._indices: dict[int, tuple[int, object]] = {}  # the object is held, so that its id stays its own
        self._count = 0
        self.made: list[tuple] = []
        self.built: list[str] = []
        self.hidden: list[type] = []
        """The classes of the objects whose state cannot be seen."""
        self.classes: set[type] = set()
        self.texts: set[str] = set()
        """Whether these may be restored depends on the attribute, so `is_savable` leaves them aside."""
        self.is_savable, self.bytes = True, 0

    def encode(self, value: object) -> object:
        kind = type(value)
        if kind in _NUMBERS:
            return value
        if isinstance(value, int) and kind is int:
            if kinds.looks_like_a_pointer(value) or value.bit_length() > 10_000:
                return self._other(value, hex(value))
            return value
        if isinstance(value, str) and kind in (str, np.str_):
            self.texts.add(value)
            return str(value)
        if (path := self._paths.get(id(value))) is not None:
            self.built.append(path)
            return "built", path
        if id(value) in self._indices:
            return "made", self._indices[id(value)][0]
        self.classes.add(kind)
        if kind_of(value) or kinds.is_simple(kind, self._packages):
            index = len(self.made)
            self._indices[id(value)] = index, value
            self.made.append(())
            self.made[index] = self._made(value)
            return "made", index
        return self._immutable(value)

    def forget(self) -> None:
        """Lets go of the objects and their encodings, but keeps what was found out about them."""
        self.made, self._indices = [], {}

    def content(self, value: object) -> object:
        """Encodes what is inside something that has a `kind_of`."""
        match value:
            case dict():
                return self._all(value.keys()), self._all(value.values())
            case set():
                return sorted(self._all(value), key=repr)
            case list() | collections.deque():
                return self._all(value)
            case np.ndarray() if value.dtype.kind in "OU":
                return value.dtype.str, value.shape, self._all(value.ravel().tolist())
            case np.ndarray():
                self.is_savable &= is_numeric(value.dtype)
                return np.lib.format.dtype_to_descr(value.dtype), value.shape, self._raw(value)
            case np.random.Generator():
                return _listed({**value.bit_generator.state, "seeds": _seeds_of(value)})
            case np.random.RandomState():
                return _listed(value.get_state(legacy=False))
            case random.Random():
                return value.getstate()
        return self._content_in_torch(cast("torch.Tensor | torch.Generator", value))

    def _content_in_torch(self, value: "torch.Tensor | torch.Generator") -> object:
        import torch

        tensor = value.get_state() if isinstance(value, torch.Generator) else value.detach()
        raw = tensor.cpu().flatten().clone(memory_format=torch.contiguous_format).view(torch.int8).numpy()
        return str(tensor.dtype), tuple(tensor.shape), self._raw(raw), str(value.device)

    def _made(self, value: object) -> tuple:
        kind = kind_of(value)
        if kind is None:
            self.is_savable &= kinds.may_create(type(value), self._packages)
            attributes = kinds.attributes_of(value, whole=True)
            parts = [(name, self.encode(part)) for name, part in attributes.items()]
            return "object", type(value).__qualname__, parts
        detail: object = None
        if isinstance(value, collections.deque):
            detail = value.maxlen
        elif isinstance(value, collections.defaultdict):
            detail = getattr(value.default_factory, "__name__", None)
            self.is_savable &= FACTORIES.get(str(detail)) is value.default_factory
        elif isinstance(value, np.ndarray) and (view := self._view(value)):
            return view
        elif kind == "tensor":
            tensor = cast("torch.Tensor", value)
            self.is_savable &= not tensor.requires_grad
            if view := self._tensor_view(tensor):
                return view
        return kind, detail, self.content(value)

    def _view(self, array: np.ndarray) -> tuple | None:
        """Encodes a view as a part of its base, so that writing to one still changes the other."""
        base: object = array.base
        while isinstance(base, np.ndarray) and id(base) not in self._paths and base.base is not None:
            base = base.base
        if not isinstance(base, np.ndarray):  # a copy would come loose from memory that C writes to
            self.is_savable &= base is None or type(base).__name__ in ("bytes", "_MemInfo", "Tensor")
            return None
        if not (self._follows(base, base.nbytes) and base.flags.c_contiguous and is_numeric(base.dtype)):
            return None
        dtype, offset = np.lib.format.dtype_to_descr(array.dtype), array.ctypes.data - base.ctypes.data
        return "view", self.encode(base), (dtype, array.shape, offset, array.strides)

    def _tensor_view(self, tensor: "torch.Tensor") -> tuple | None:
        base = tensor._base  # noqa: SLF001
        if base is None or not self._follows(base, base.nbytes):
            return None
        if base.requires_grad or base.dtype != tensor.dtype or not base.is_contiguous():
            return None
        offset = tensor.storage_offset() - base.storage_offset()
        return "tensor view", self.encode(base), (tuple(tensor.shape), tensor.stride(), offset)

    def _follows(self, base: object, size: int) -> bool:
        """Returns whether a view is tied to this base. A large one that only the view holds is left out."""
        if id(base) in self._paths:
            return True
        return not self._for_digest and (id(base) in self._indices or size <= _MOST_BASE_BYTES)

    def _immutable(self, value: object) -> object:
        kind = type(value)
        match value:
            case enum.Enum() if value.name in type(value).__members__:
                return "enum", kind.__qualname__, value.name
            case enum.Flag():
                return "flags", kind.__qualname__, value.value
            case tuple() if kind is tuple or hasattr(kind, "_fields"):
                return "tuple", None if kind is tuple else kind.__qualname__, self._all(value)
            case frozenset():
                return "frozenset", self.content(set(value))
            case np.generic() if value.dtype.kind in "biufcmM":
                return "scalar", value.dtype.str, value.tobytes()
            case range():
                return "range", value.start, value.stop, value.step
            case datetime.timedelta() if kind is datetime.timedelta:
                return "timedelta", value.days, value.seconds, value.microseconds
            case itertools.count() if re.fullmatch(r"count\([-\d, ]+\)", repr(value)):
                return "count", *map(int, re.findall(r"-?\d+", repr(value)))
        if kind in FROM_TEXT:
            return "parsed", kind.__name__, str(value)
        if isinstance(value, (*kinds.FUNCTIONS, type, types.ModuleType)):
            named = getattr(value, "func", value)
            return self._other(value, str(getattr(named, "__qualname__", getattr(named, "__name__", ""))))
        if not (isinstance(value, _STATELESS) or kind.__name__ in _STATELESS_IN_TORCH_OR_NUMBA):
            self.hidden.append(kind)
        return self._other(value, str(value) if isinstance(value, bytes | pathlib.PurePath) else "")

    def _other(self, value: object, description: str) -> tuple:
        self.is_savable = False
        return "other", type(value).__name__, description

    def _all(self, values: Collection[object]) -> list:
        self.bytes += 8 * len(values)
        if len(values) > 64 and (depth := _depth_of_numbers(values)):
            if self._for_digest:
                return [zlib.crc32(marshal.dumps(list(values), 2))]
            return list(values) if depth == 1 else [("tuple", None, row) for row in values]
        self._count += len(values)
        if self._for_digest and self._count > MOST_VALUES:
            raise TooLarge
        return list(map(self.encode, values))

    def _raw(self, array: np.ndarray) -> object:
        if array.dtype.hasobject:
            return None
        raw = np.ascontiguousarray(array).reshape(-1).view(np.int8)
        self.bytes += raw.nbytes
        if self._for_digest:
            return zlib.crc32(raw.data)
        return raw.tobytes() if raw.nbytes <= _SMALL_BYTES else raw.copy()


def _depth_of_numbers(values: Collection) -> int | None:
    """Returns 1 if all are plain numbers, and 2 if all are tuples of those."""
    types_found = set(map(type, values))
    if types_found == {tuple}:
        return 2 if set(map(type, itertools.chain.from_iterable(values))) <= {*_NUMBERS, int} else None
    return 1 if types_found <= {*_NUMBERS, int} else None


def is_numeric(dtype: np.dtype) -> bool:
    """Returns whether no field of it holds objects or text."""
    return not (dtype.hasobject or re.search("'.[SU]", str(dtype.descr)))


def _seeds_of(generator: np.random.Generator) -> dict | None:
    """Returns what decides the generators that `spawn` makes next."""
    seeds = generator.bit_generator.seed_seq
    if not isinstance(seeds, np.random.SeedSequence):
        return None
    return {
        "entropy": list(map(int, np.array(seeds.entropy, object).flat)),
        "spawn_key": list(map(int, seeds.spawn_key)),
        "n_children_spawned": seeds.n_children_spawned,
    }


def _listed(state: object) -> object:
    """Returns a generator's state with lists for its arrays."""
    if isinstance(state, dict):
        return {key: _listed(part) for key, part in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state
