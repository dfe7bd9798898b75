"""Saves what some objects' attributes have become since they were built, and puts that back.

Only what has changed is saved. So large constants cost no room, and a constant that the user edits before
resuming takes effect. An object that the constructor made is changed in place, so it stays shared.
"""

import collections
import functools
import marshal
import re
import sys
import types
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypedDict

import gymnasium
import numpy as np

from paceline.envs.state import kinds
from paceline.envs.state.decoding import Decoder
from paceline.envs.state.outcome import Outcome
from paceline.envs.state.values import Encoder, TooLarge, is_generator, kind_of

MOST_BYTES = 2**28  # of changed values, for one `Tracker`
_MOST_BUILT, _LONG = 20_000, 1000  # objects that keep their identity; entries of a container that do
_SMALL_BYTES = 4096
_BUFFERS = re.compile(r"[^.]+\.(out\.|_action$)")  # the arrays that every `BatchedEnv` has
_CONTENT = ""  # the name of the one part of an array, a generator or a container

# What these hold is either brought back by replaying the episode, or has no bearing on the env's steps.
_EXPECTED_PACKAGES = kinds.SIMULATOR_PACKAGES | {
    "_thread",
    "threading",
    "weakref",
    "_io",
    "tempfile",
    "multiprocessing",
}


class Saved(TypedDict):
    digests: dict[str, dict[str, int]]
    """The checksum of each part of each built object that is still in use, by the object's path."""
    changed: dict[str, dict[str, tuple]]
    """For a part: its digest when it was built, and then its encoded value unless that could not be saved."""
    deleted: dict[str, list[str]]
    """The attributes that each object was built with, but no longer has."""
    made: list[tuple]
    hidden: list[str]
    """The attributes whose state cannot be seen, and that the user should hear of."""
    is_whole: bool
    """Whether nothing at all is hidden."""


class Part(NamedTuple):
    """The checksum of an attribute or of a container's content, and the encoder that went through it."""

    digest: int
    seen: Encoder | None  # None for a plain number


Cache = dict[int, Part]
"""Holds the `Part`s of large objects, which several envs may share. It is valid until an env steps."""


class Tracker:
    """Follows `roots`, their classes and all that they hold, from their state when this is made.

    Args:
        others: objects that the roots refer to, but that another tracker follows.
        only_numbers: follow only the roots' own numbers.
    """

    def __init__(
        self, roots: Sequence[object], cache: Cache, others: Iterable[object] = (), only_numbers: bool = False
    ) -> None:
        self._only_numbers = only_numbers
        self._packages = {"gymnasium", "paceline", "torch"} | {
            kinds.package_of(base) for root in roots for base in type(root).__mro__ if hasattr(base, "step")
        }
        self._built: dict[str, object] = {}
        self._first_values: dict[str, dict[str, object]] = {}
        self._paths = {id(other): "" for other in others}
        self._tables: set[str] = set()  # the paths of large containers of nothing but plain values
        self._register(roots)
        self._roots = list(self._built)
        self._register_below(self._roots)
        for kind in kinds.own_classes(self._built.values()):
            if kinds.attributes_of(kind) and self._add(path := f"class {kind.__name__}", kind):
                self._roots.append(path)
                self._register_below([path])
        self._first_values = {path: self._parts_of(one) for path, one in self._built.items()}
        self._first: dict[str, dict[str, Part]] = {}
        self._first = {path: self._look_at(path, cache) for path in self._built}
        self.cost = sum(5 + (x.seen.bytes // 1000 if x.seen else 0) for x in self._all(self._first))
        """An estimate of the microseconds that `save` takes. It is not timed, so that runs are repeatable."""

    def functions(self) -> Iterator[types.FunctionType]:
        """Yields the user's own functions that the objects hold, or have as methods."""
        held = [value for parts in self._first_values.values() for value in parts.values()]
        for owner in [*kinds.own_classes(self._built.values()), *held]:
            yield from (x for x in kinds.functions_of(owner) if not kinds.is_library(str(x.__module__)))

    def look_at(self, value: object, cache: Cache) -> Part:
        """Looks at a value that need not belong to the roots."""
        return self._look(value, kind_of(value) is not None, cache)

    def first_digests(self) -> dict[str, int]:
        """Returns the digest that each of the user's attributes had when this was made."""
        parts = ((path, name, part) for path, parts in self._first.items() for name, part in parts.items())
        return {label: part.digest for path, name, part in parts for label in self._names(path, name)}

    def hidden_packages(self) -> set[str]:
        """Returns the packages of the objects whose state could not be seen when this was made."""
        hidden = (kind for part in self._all(self._first) if part.seen for kind in part.seen.hidden)
        return set(map(kinds.package_of, hidden))

    def has_root_of(self, path: str) -> bool:
        return _root_of(path) in self._built or f"class {_root_of(path)}" in self._built

    def save(self, cache: Cache) -> Saved:
        encoder, room = Encoder(self._paths, self._packages, for_digest=False), MOST_BYTES
        saved = Saved(
            digests={}, changed={}, deleted={}, made=encoder.made, hidden=[], is_whole=not self._only_numbers
        )
        for path, parts in self._in_use(cache).items():
            owner, first = self._built[path], self._first[path]
            saved["digests"][path] = {name: part.digest for name, part in parts.items()}
            if not kind_of(owner) and (deleted := first.keys() - parts.keys()):
                saved["deleted"][path] = sorted(deleted)
            for name, value in self._parts_of(owner).items():
                digest, seen = parts[name]
                if seen and seen.hidden:
                    saved["is_whole"] = False
                    if any(kinds.package_of(kind) not in _EXPECTED_PACKAGES for kind in seen.hidden):
                        saved["hidden"] += self._names(path, name)
                was = first[name].digest if name in first else None
                size = seen.bytes if seen else 0
                # A small container is saved even if it is as it was built, since a replay may change it.
                if digest == was and (
                    name != _CONTENT or size > _SMALL_BYTES or not self._is_savable(path, name, seen)
                ):
                    continue
                change: tuple = (was,)
                if self._is_savable(path, name, seen) and size <= room:
                    room -= size
                    change = was, encoder.content(value) if name == _CONTENT else encoder.encode(value)
                saved["changed"].setdefault(path, {})[name] = change
        return saved

    def restore(self, saved: Saved, cache: Cache, has_new_arguments: bool = False) -> Outcome:
        """Puts `saved` back. With `has_new_arguments`, what the constructor has changed stays."""
        outcome = Outcome(is_whole=saved["is_whole"] and not has_new_arguments, hidden=list(saved["hidden"]))
        live = {path: self._look_at(path, cache) for path in saved["digests"] if path in self._built}
        decoder = Decoder(saved["made"], self._built, lambda name: self.classes[name])
        # Objects that the env has made may refer to each other, so all are made anew if any differs.
        remakes = any(
            _holds_made(change) and _digest(live[path], name) != saved["digests"][path][name]
            for path in live
            for name, change in saved["changed"].get(path, {}).items()
        )
        for path, digests in saved["digests"].items():
            if path not in live:
                outcome.is_whole = False
                outcome.lost += self._names(path, _CONTENT) if self._has_changes(saved, path) else []
                continue
            if (
                type(owner := self._built[path]) is dict
                and _CONTENT in live[path]
                and _CONTENT not in digests
            ):
                live[path] = self._with_first_keys(path, owner)
            for name, digest in digests.items():
                change = saved["changed"].get(path, {}).get(name, (digest,))
                is_same = _digest(live[path], name) == digest
                if is_same and not (remakes and _holds_made(change)):
                    continue
                outcome.differed |= not is_same and bool(self._names(path, name))
                is_rebuilt = _digest(self._first[path], name) != change[0] and change[0] is not None
                if is_rebuilt and has_new_arguments:
                    continue
                if is_rebuilt and change[0] == digest and not is_generator(self._built[path]):
                    outcome.is_whole = False
                    is_data = self._is_savable(path, name, self._first[path].get(name, Part(0, None)).seen)
                    outcome.rebuilt += self._names(path, name) if is_data else []
                elif not (self._put_back(path, name, digest, change, live[path], decoder) or is_same):
                    outcome.is_whole = False
                    outcome.lost += self._names(path, name)
            if _CONTENT not in digests and not has_new_arguments:
                self._remove_others(path, saved, live[path])
        cache.clear()
        return outcome

    def restore_numbers(self, saved: Saved, cache: Cache) -> Outcome:
        """Restores only single numbers, which fit a batch of any size."""
        numbers = Saved(digests={}, changed={}, deleted={}, made=[], hidden=saved["hidden"], is_whole=False)
        lost = []
        for path, changes in saved["changed"].items():
            for name, change in changes.items():
                if len(change) > 1 and isinstance(change[1], int | float):
                    numbers["digests"].setdefault(path, {})[name] = saved["digests"][path][name]
                    numbers["changed"].setdefault(path, {})[name] = change
                elif change[0] != saved["digests"][path][name]:
                    lost += self._names(path, name)
        return Outcome.join([self.restore(numbers, cache, has_new_arguments=True), Outcome(lost=lost)])

    def _with_first_keys(self, path: str, owner: dict) -> dict[str, Part]:
        """Gives a dict the keys that it was built with again, and returns a new look at it."""
        if _CONTENT not in (first := self._first_values[path]):
            values = {key: owner.get(key, value) for key, value in first.items()}
            owner.clear()
            owner.update(values)
        return self._look_at(path, {})

    def _put_back(
        self, path: str, name: str, digest: int, change: tuple, live: Mapping[str, Part], decoder: Decoder
    ) -> bool:
        """Returns whether the part now has its saved value."""
        owner = self._built[path]
        if not self._may_replace(path, name, live):
            return False
        decoder.allows_text = lambda inner, text: self._allows_text(path, name + inner, text)
        try:
            if name == _CONTENT:
                decoder.fill(owner, change[1])
                return True
            if len(change) > 1:
                value = decoder.decode(change[1])
            elif _digest(self._first[path], name) == digest:
                value = self._first_values[path][name]
            else:
                return False
            is_sized = _is_internal(owner) or isinstance(owner, gymnasium.Space)
            if is_sized and _layout(value) != _layout(self._first_values[path].get(name)):
                return False  # compiled kernels trust their arrays' sizes
            if isinstance(owner, dict):
                owner[name] = value
            else:
                kinds.set_attribute(owner, name, value)
        except Decoder.ERRORS:
            return False
        return True

    def _may_replace(self, path: str, name: str, live: Mapping[str, Part]) -> bool:
        """A method, a handle or a path is never replaced, nor a container that was built with one inside."""
        owner = self._built[path]
        if name == _CONTENT:
            return bool(kind_of(owner)) and self._is_savable(path, name, self._look(owner, True, {}).seen)
        if isinstance(owner, dict):
            seen = live[name].seen if name in live else None
            is_free = name in live
        else:
            inherited = getattr(owner if isinstance(owner, type) else type(owner), name, None)
            inherited = None if hasattr(type(inherited), "__get__") else inherited
            seen = live[name].seen if name in live else self._look(inherited, False, {}).seen
            is_free = not kind_of(owner) and kinds.may_set(owner, name)
        held = set(seen.built if seen else ()) - set(self._roots)
        inside = [*self._all({inner: self._first.get(inner, {}) for inner in held})]
        inside += [self._look(self._built[inner], True, {}) for inner in held & self._tables]
        texts = {text for part in inside if part.seen for text in part.seen.texts}
        holds_paths = not all(kinds.may_restore_text("", text, self._own_words) for text in texts)
        return is_free and self._is_savable(path, name, seen) and not holds_paths

    def _remove_others(self, path: str, saved: Saved, live: Mapping[str, Part]) -> None:
        """Removes what the run had deleted or a replay has added. What the constructor has gained stays."""
        added = live.keys() - saved["digests"][path].keys() - self._first[path].keys()
        for name in added | (live.keys() & saved["deleted"].get(path, ())):
            if name != _CONTENT and self._may_replace(path, name, live):
                kinds.delete_attribute(self._built[path], name)

    def _is_savable(self, path: str, name: str, seen: Encoder | None) -> bool:
        if seen is None:
            return True
        is_data = seen.is_savable and "" not in seen.built and not kinds.names_a_resource(name)
        return is_data and all(self._allows_text(path, name, text) for text in seen.texts)

    def _allows_text(self, path: str, name: str, text: str) -> bool:
        """A container may always get back text that it was built with, such as a board's "." and "#"."""
        if name == _CONTENT and text in self._first_texts.get(path.partition("[")[0], ()):
            return True
        return kinds.may_restore_text(f"{path.partition('.')[2]}.{name}", text, self._own_words)

    @functools.cached_property
    def _own_words(self) -> set[str]:
        return set().union(*(kinds.words_in(function.__code__) for function in self.functions()))

    @functools.cached_property
    def _first_texts(self) -> dict[str, set[str]]:
        """Holds the text that each container was built with, together with the containers inside it."""
        found: dict[str, set[str]] = collections.defaultdict(set)
        for path, parts in self._first.items():
            if _CONTENT in parts and (seen := parts[_CONTENT].seen):
                found[path.partition("[")[0]] |= seen.texts
        return found

    def _has_changes(self, saved: Saved, path: str) -> bool:
        changes = saved["changed"].get(path, {})
        return any(change[0] != saved["digests"][path][name] for name, change in changes.items())

    def _names(self, path: str, name: str) -> list[str]:
        """Returns what to call a part in a message. Paceline's own parts go unmentioned."""
        root = self._built.get(_root_of(path))
        if (root is not None and _is_internal(root)) or _BUFFERS.match(path):
            return []
        return [f"{path}.{name}".removeprefix("class ").rstrip(".")]

    def _register(self, roots: Sequence[object]) -> None:
        counts = collections.Counter[str]()
        for root in roots:
            name = type(root).__name__
            if self._add(f"{name}#{counts[name]}" if counts[name] else name, root):
                counts[name] += 1

    def _add(self, path: str, value: object) -> bool:
        if id(value) in self._paths or path in self._built:
            return False
        self._paths[id(value)], self._built[path] = path, value
        return True

    def _register_below(self, paths: Sequence[str]) -> None:
        pending = collections.deque(paths)
        while pending and len(self._built) < _MOST_BUILT:
            pending += self._register_inside(pending.popleft())

    def _register_inside(self, path: str) -> list[str]:
        """Registers the mutable objects that this one holds, and returns their paths."""
        owner, parts = self._built[path], self._parts_of(self._built[path])
        is_container = _CONTENT in parts and isinstance(owner, list | dict)
        if is_container and not _holds_arrays(owner) and len(_packed(owner)) > _SMALL_BYTES:
            self._tables.add(path)
            return []
        inside = [(f"{path}.{name}", value) for name, value in parts.items() if name != _CONTENT]
        if _CONTENT in parts and isinstance(owner, list | dict | collections.deque) and len(owner) <= _LONG:
            values = owner.values() if isinstance(owner, dict) else owner
            inside = [(f"{path}[{index}]", value) for index, value in enumerate(values)]
        found = []
        for place, value in inside:  # which grows
            if isinstance(value, tuple) and len(value) <= _LONG:
                inside += [(f"{place}[{index}]", item) for index, item in enumerate(value)]
            elif (kind_of(value) or kinds.is_simple(type(value), self._packages)) and self._add(place, value):
                found.append(place)
        return found

    def _parts_of(self, owner: object) -> dict[str, object]:
        """A small dict that was built with names for keys is like an object, whose attributes those are."""
        if not kind_of(owner):
            parts = kinds.attributes_of(owner)
            return (
                {k: x for k, x in parts.items() if type(x) in (int, float)} if self._only_numbers else parts
            )
        first = self._first_values.get(self._paths[id(owner)])
        if type(owner) is dict and 0 < len(owner) <= 100:
            has_names = all(type(key) is str and key.isidentifier() for key in owner)
            if has_names and (first is None or list(first) == list(owner)):
                return dict(owner)
        return {_CONTENT: owner}

    def _in_use(self, cache: Cache) -> dict[str, dict[str, Part]]:
        found: dict[str, dict[str, Part]] = {}
        pending = list(self._roots)
        while pending:
            if (path := pending.pop()) in self._built and path not in found:
                found[path] = self._look_at(path, cache)
                pending += [inner for part in found[path].values() if part.seen for inner in part.seen.built]
        return found

    def _look_at(self, path: str, cache: Cache) -> dict[str, Part]:
        parts = self._parts_of(self._built[path])
        if path in self._tables and (packed := _packed(self._built[path])):
            return {_CONTENT: self._look_at_table(path, packed)}
        return {name: self._look(value, name == _CONTENT, cache) for name, value in parts.items()}

    def _look_at_table(self, path: str, packed: bytes) -> Part:
        """Only a table that has changed is gone through in Python."""
        digest = zlib.crc32(packed)
        if path in self._first and self._first[path][_CONTENT].digest != digest:
            return Part(digest, self._look(self._built[path], True, {}).seen)
        unseen = Encoder({}, (), for_digest=True)
        unseen.bytes = len(packed)
        return Part(digest, unseen)

    def _look(self, value: object, is_content: bool, cache: Cache) -> Part:
        if value is None or type(value) in (bool, float):
            return Part(zlib.crc32(repr(value).encode()), None)
        if is_content and id(value) in cache:
            return cache[id(value)]
        seen = Encoder(self._paths, self._packages, for_digest=True)
        try:
            encoded = seen.content(value) if is_content else seen.encode(value)
        except (RecursionError, TooLarge):
            encoded, seen.is_savable, seen.made, seen.hidden = None, False, [], [type(value)]
        part = Part(zlib.crc32(ascii((encoded, seen.made)).encode()), seen)
        seen.forget()
        if is_content and seen.bytes > 8 * _LONG and not seen.built:
            cache[id(value)] = part
        return part

    @staticmethod
    def _all(looks: Mapping[str, Mapping[str, Part]]) -> Iterator[Part]:
        return (part for parts in looks.values() for part in parts.values())

    @functools.cached_property
    def classes(self) -> dict[str, type]:
        """Holds those that a restore may make instances of: the env's files name them, or it holds one."""
        found: dict[str, type] = {"SimpleNamespace": types.SimpleNamespace}
        held = [kind for part in self._all(self._in_use({})) if part.seen for kind in part.seen.classes]
        pending = [*held, *(type(one) for one in self._built.values() if not kind_of(one))]
        visited: set[type] = set()
        while pending:
            if (kind := pending.pop(0)) in visited or not kinds.may_create(kind, self._packages):
                continue
            visited.add(kind)
            found.setdefault(kind.__qualname__, kind)
            named = [x for function in kinds.functions_of(kind) for x in kinds.used_by(function).values()]
            if not kinds.is_library(kind.__module__):  # a helper or a table there may pick the class
                named += getattr(sys.modules.get(kind.__module__), "__dict__", {}).values()
            pending += [x for x in (*named, *vars(kind).values(), *kind.__bases__) if isinstance(x, type)]
        return found


def _holds_arrays(container: object) -> bool:
    items = container.values() if isinstance(container, dict) else container
    return isinstance(items, Iterable) and any(
        isinstance(part, np.ndarray)
        for item in items
        for part in (item if type(item) in (list, tuple) else [item])
    )


def _packed(value: object) -> bytes:
    """Returns bytes to take a container's digest of, or none if it holds more than plain values."""
    try:
        return marshal.dumps(value, 2) if isinstance(value, list | dict) else b""
    except ValueError:
        return b""


def _root_of(path: str) -> str:
    return path.partition(".")[0].partition("[")[0]


def _digest(parts: Mapping[str, Part], name: str) -> int | None:
    return parts[name].digest if name in parts else None


def _holds_made(encoded: object) -> bool:
    """Whether an encoded value refers to the table of made objects."""
    if not isinstance(encoded, tuple | list):
        return False
    return (len(encoded) == 2 and type(encoded[0]) is str and encoded[0] == "made") or any(
        _holds_made(item) for item in encoded if isinstance(item, tuple | list)
    )


def _is_internal(owner: object) -> bool:
    return kinds.package_of(type(owner)) == "paceline"


def _layout(value: object) -> tuple | None:
    return (value.shape, value.dtype) if isinstance(value, np.ndarray) else None
