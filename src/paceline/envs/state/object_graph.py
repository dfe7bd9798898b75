"""Gives a path to each mutable object that some roots were built with, and takes digests of their parts.

A part is an attribute of an object, an entry of a small dict with named keys, or the whole content of any
other container, array or RNG.
"""

import collections
import marshal
import sys
import types
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from paceline.envs.state import introspection
from paceline.envs.state.encoding import TooLarge, ValueEncoder, ValueInfo, container_kind

CONTENT = ""
"""Is the name of the only part of a container, an array or an RNG."""
SMALL_BYTES = 4096

_MAX_OBJECTS = 20_000  # that get a path, and so keep their identity
_MAX_ENTRIES = 1000  # of a container whose entries get paths
_MAX_NAMED_KEYS = 100
_MIN_CACHED_BYTES = 8000


class Part(NamedTuple):
    """Holds the digest of a part's value, and what encoding the value has shown."""

    digest: int
    info: ValueInfo


Cache = dict[int, Part]
"""Holds the digests of large objects, which several envs may share, by id. It is valid until an env steps."""

NO_INFO = ValueInfo()


class ObjectGraph:
    """Holds `roots`, their classes and all mutable objects below them, as they are when this is made.

    Args:
        others: objects that the roots refer to, but that belong to another graph. Their path is empty.
        only_numbers: whether the only parts are the roots' own numbers.
    """

    def __init__(
        self, roots: Sequence[object], cache: Cache, others: Iterable[object] = (), only_numbers: bool = False
    ) -> None:
        self.only_numbers = only_numbers
        env_classes = (base for root in roots for base in type(root).__mro__ if hasattr(base, "step"))
        self.packages = {"gymnasium", "paceline", "torch", *map(introspection.package_of, env_classes)}
        self.objects: dict[str, object] = {}
        self.paths = {id(other): "" for other in others}
        self.tables: set[str] = set()
        """Holds the paths of large containers of plain values, whose digests `marshal` takes quickly."""
        self.initial_values: dict[str, dict[str, object]] = {}
        self.initial_parts: dict[str, dict[str, Part]] = {}

        counts = collections.Counter[str]()
        for root in roots:
            name = vars(type(root)).get("STORED_AS", type(root).__name__)
            counts[name] += self._add(f"{name}#{counts[name]}" if counts[name] else name, root)
        self.roots = list(self.objects)
        self._add_below(self.roots)
        for kind in introspection.user_classes(self.objects.values()):
            if introspection.state_of(kind) and self._add(path := f"class {kind.__name__}", kind):
                self.roots.append(path)
                self._add_below([path])
        self.initial_values = {path: self.values_of(path) for path in self.objects}
        self.initial_parts = {path: self.parts_of(path, cache) for path in self.objects}

    def initial_infos(self) -> Iterator[ValueInfo]:
        return (part.info for parts in self.initial_parts.values() for part in parts.values())

    def functions(self) -> list[types.FunctionType]:
        """Returns the user's own functions that the objects hold, or have as methods."""
        held = [value for values in self.initial_values.values() for value in values.values()]
        return introspection.user_functions([*introspection.user_classes(self.objects.values()), *held])

    def values_of(self, path: str) -> dict[str, object]:
        """Returns the present value of each part of the object at `path`."""
        owner = self.objects[path]
        if not container_kind(owner):
            state = introspection.state_of(owner).items()
            return {name: x for name, x in state if not self.only_numbers or type(x) in (int, float)}
        if type(owner) is dict and 0 < len(owner) <= _MAX_NAMED_KEYS:
            has_names = all(type(key) is str and key.isidentifier() for key in owner)
            if has_names and list(owner) == list(self.initial_values.get(path, owner)):
                return dict(owner)
        return {CONTENT: owner}

    def parts_of(self, path: str, cache: Cache) -> dict[str, Part]:
        """Returns the present digest of each part of the object at `path`."""
        if path in self.tables and (packed := _marshal(self.objects[path])):
            digest = zlib.crc32(packed)
            # Only a table that has changed is encoded in Python, which is slow.
            if path in self.initial_parts and self.initial_parts[path][CONTENT].digest != digest:
                return {CONTENT: Part(digest, self.content_info(path))}
            return {CONTENT: Part(digest, ValueInfo(bytes=len(packed)))}
        return {name: self.part_for(x, name == CONTENT, cache) for name, x in self.values_of(path).items()}

    def reachable_parts(self, cache: Cache) -> dict[str, dict[str, Part]]:
        """Returns the parts of each object that the roots still lead to."""
        found: dict[str, dict[str, Part]] = {}
        pending = list(self.roots)
        while pending:
            if (path := pending.pop()) in self.objects and path not in found:
                found[path] = self.parts_of(path, cache)
                pending += [inner for part in found[path].values() for inner in part.info.references]
        return found

    def content_info(self, path: str) -> ValueInfo:
        return self.part_for(self.objects[path], True, {}).info

    def digest_of(self, value: object, cache: Cache) -> int:
        return self.part_for(value, bool(container_kind(value)), cache).digest

    def part_for(self, value: object, is_content: bool, cache: Cache) -> Part:
        """Takes the digest of any value, or with `is_content` of what a container holds."""
        if value is None or type(value) in (bool, float):
            return Part(zlib.crc32(repr(value).encode()), NO_INFO)
        if is_content and id(value) in cache:
            return cache[id(value)]
        encoder = ValueEncoder(self.paths, self.packages, for_digest=True)
        info = encoder.info
        try:
            encoded = encoder.encode_content(value) if is_content else encoder.encode(value), encoder.made
        except (RecursionError, TooLarge):
            encoded, info.is_savable, info.opaque_classes = (None, []), False, [type(value)]
        part = Part(zlib.crc32(ascii(encoded).encode()), info)
        if is_content and info.bytes > _MIN_CACHED_BYTES and not info.references:
            cache[id(value)] = part
        return part

    def creatable_classes(self) -> dict[str, type]:
        """Returns the classes that a restore may instantiate: the env holds one, or its files name them."""
        found: dict[str, type] = {"SimpleNamespace": types.SimpleNamespace}
        parts = [part for own in self.reachable_parts({}).values() for part in own.values()]
        pending = [kind for part in parts for kind in part.info.classes]
        pending += [type(one) for one in self.objects.values() if not container_kind(one)]
        visited: set[type] = set()
        for kind in pending:  # the list grows
            if kind in visited or not introspection.may_create(kind, self.packages):
                continue
            visited.add(kind)
            found.setdefault(kind.__qualname__, kind)
            functions = introspection.functions_of(kind)
            named = [x for function in functions for x in introspection.variables_used_by(function).values()]
            if not introspection.is_library(kind.__module__):  # a helper or a table there may pick the class
                named += getattr(sys.modules.get(kind.__module__), "__dict__", {}).values()
            pending += [x for x in (*named, *vars(kind).values(), *kind.__bases__) if isinstance(x, type)]
        return found

    def _add(self, path: str, value: object) -> bool:
        """Gives `value` the path, and returns true, unless it has one or the path is taken."""
        if id(value) in self.paths or path in self.objects:
            return False
        self.paths[id(value)], self.objects[path] = path, value
        return True

    def _add_below(self, paths: Sequence[str]) -> None:
        pending = collections.deque(paths)
        while pending and len(self.objects) < _MAX_OBJECTS:
            pending += self._add_children(pending.popleft())

    def _add_children(self, path: str) -> list[str]:
        """Adds the mutable objects that the object at `path` holds, and returns their paths."""
        owner, values = self.objects[path], self.values_of(path)
        children = [(f"{path}.{name}", value) for name, value in values.items() if name != CONTENT]
        if CONTENT in values and isinstance(owner, list | dict | collections.deque):
            entries = owner.values() if isinstance(owner, dict) else owner
            if not _holds_arrays(entries) and len(_marshal(owner)) > SMALL_BYTES:
                self.tables.add(path)
            elif len(owner) <= _MAX_ENTRIES:
                children = [(f"{path}[{index}]", value) for index, value in enumerate(entries)]
        added = []
        for child, value in children:  # the list grows
            if isinstance(value, tuple) and len(value) <= _MAX_ENTRIES:
                children += [(f"{child}[{index}]", item) for index, item in enumerate(value)]
            elif container_kind(value) or introspection.is_simple(type(value), self.packages):
                added += [child] if self._add(child, value) else []
        return added


def _holds_arrays(entries: Iterable[object]) -> bool:
    rows = (entry if type(entry) is list or type(entry) is tuple else [entry] for entry in entries)
    return any(isinstance(item, np.ndarray) for row in rows for item in row)


def _marshal(value: object) -> bytes:
    """Returns a list or a dict as bytes, or no bytes if it holds more than plain values."""
    try:
        return marshal.dumps(value, 2) if isinstance(value, list | dict) else b""
    except ValueError:
        return b""
