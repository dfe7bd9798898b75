"""Saves how some objects' attributes have changed since the objects were built, and restores that.

Only changes are saved. So large constants cost no room, and a constant that the user edits before resuming
takes effect. An object that the constructor made is changed in place, so it stays shared.
"""

import collections
import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TypedDict

import gymnasium
import numpy as np

from paceline.envs.state import introspection, safe_values
from paceline.envs.state.decoding import ValueDecoder
from paceline.envs.state.encoding import ValueEncoder, ValueInfo, container_kind, is_rng
from paceline.envs.state.introspection import SIMULATOR_PACKAGES, package_of
from paceline.envs.state.object_graph import CONTENT, NO_INFO, SMALL_BYTES, Cache, ObjectGraph, Part
from paceline.envs.state.restore_report import RestoreReport

MAX_BYTES = 2**28  # of changed values, for one tracker
_BUFFERS = re.compile(r"[^.]+\.(out\.|_action$)")  # the arrays that every `BatchedEnv` has
# Locks and files have no bearing on an env's steps, so no warning names them.
_SYSTEM_PACKAGES = {"_thread", "threading", "weakref", "_io", "tempfile", "multiprocessing"}


class SavedAttributes(TypedDict):
    """Holds a tracker's state as a checkpoint stores it, by path and then by part."""

    digests: dict[str, dict[str, int]]
    """Has the digest of each part of each object that is still in use."""
    changed: dict[str, dict[str, tuple]]
    """Has a changed part's initial digest, followed by its encoded value if that could be saved."""
    deleted: dict[str, list[str]]
    """Lists the attributes that each object was built with, but no longer has."""
    made: list[tuple]
    """Is the encoder's table of the objects that were made after the constructor."""
    hidden: list[str]
    """Names the attributes that hold opaque objects and deserve a warning."""
    is_whole: bool
    """Is true if no attribute at all holds an opaque object."""


class Tracker:
    """Saves and restores the changes to an `ObjectGraph`, which it builds from the same arguments."""

    def __init__(
        self, roots: Sequence[object], cache: Cache, others: Iterable[object] = (), only_numbers: bool = False
    ) -> None:
        self.graph = ObjectGraph(roots, cache, others, only_numbers)
        self.cost = sum(5 + info.bytes // 1000 for info in self.graph.initial_infos())
        """Estimates the microseconds that `save` takes. It is not timed, so that runs are repeatable."""
        # A replay may change these, and an env may have hundreds, so they are kept here and not in each save.
        encoder = ValueEncoder(self.graph.paths, self.graph.packages, for_digest=False)
        self._initial_arrays = {
            path: encoder.encode_content(value)
            for path, value in self.graph.objects.items()
            if type(value) is np.ndarray and value.dtype.kind in "biuf" and value.nbytes <= SMALL_BYTES
        }

    def initial_digests(self) -> dict[str, int]:
        """Returns the digest that each of the user's attributes had when the tracker was made."""
        parts = ((path, *pair) for path, own in self.graph.initial_parts.items() for pair in own.items())
        return {label: part.digest for path, name, part in parts for label in self._labels(path, name)}

    def has_root_of(self, path: str) -> bool:
        return _root_of(path) in self.graph.objects or f"class {_root_of(path)}" in self.graph.objects

    def save(self, cache: Cache) -> SavedAttributes:
        graph, room = self.graph, MAX_BYTES
        encoder = ValueEncoder(graph.paths, graph.packages, for_digest=False)
        saved = SavedAttributes(
            digests={}, changed={}, deleted={}, made=encoder.made, hidden=[], is_whole=not graph.only_numbers
        )
        for path, parts in graph.reachable_parts(cache).items():
            initial = graph.initial_parts[path]
            saved["digests"][path] = {name: part.digest for name, part in parts.items()}
            if not container_kind(graph.objects[path]) and (deleted := initial.keys() - parts.keys()):
                saved["deleted"][path] = sorted(deleted)
            for name, value in graph.values_of(path).items():
                (digest, info), initial_digest = parts[name], _digest(initial, name)
                if info.opaque_classes:
                    saved["is_whole"] = False
                    if set(map(package_of, info.opaque_classes)) - SIMULATOR_PACKAGES - _SYSTEM_PACKAGES:
                        saved["hidden"] += self._labels(path, name)
                # Any other small container is saved even if it has not changed, since a replay may change it.
                is_small = name == CONTENT and info.bytes <= SMALL_BYTES and path not in self._initial_arrays
                if digest == initial_digest and not (is_small and self._is_savable(path, name, info)):
                    continue
                change: tuple = (initial_digest,)
                if self._is_savable(path, name, info) and info.bytes <= room:
                    room -= info.bytes
                    change += (encoder.encode_content(value) if name == CONTENT else encoder.encode(value),)
                saved["changed"].setdefault(path, {})[name] = change
        return saved

    def restore(self, saved: SavedAttributes, cache: Cache, has_new_arguments: bool = False) -> RestoreReport:
        """Restores `saved`. With `has_new_arguments`, parts that are now built differently stay so."""
        graph = self.graph
        report = RestoreReport(
            is_whole=saved["is_whole"] and not has_new_arguments, hidden=list(saved["hidden"])
        )
        live = {path: graph.parts_of(path, cache) for path in saved["digests"] if path in graph.objects}
        decoder = ValueDecoder(saved["made"], graph.objects, lambda name: self._classes[name])
        # Objects that the env has made may refer to each other, so all are made anew if any differs.
        remakes_all = any(
            _refers_to_made(change) and _digest(live[path], name) != saved["digests"][path][name]
            for path in live
            for name, change in saved["changed"].get(path, {}).items()
        )
        for path, digests in saved["digests"].items():
            changes = saved["changed"].get(path, {})
            if path not in live:
                has_changed = any(change[0] != digests[name] for name, change in changes.items())
                report.is_whole &= self._is_rng_of_space(path) and not has_changed
                report.lost += self._labels(path, CONTENT) if has_changed else []
                continue
            owner, parts, initial = graph.objects[path], live[path], graph.initial_parts[path]
            if type(owner) is dict and CONTENT in parts and CONTENT not in digests:
                parts = self._restore_keys(path, owner)
            for name, digest in digests.items():
                change = changes.get(name, (digest,))
                is_same = _digest(parts, name) == digest
                if is_same and not (remakes_all and _refers_to_made(change)):
                    continue
                if change[0] == digest != _digest(initial, name) and self._is_rng_of_space(f"{path}.{name}"):
                    continue
                labels = self._labels(path, name)
                report.differed |= not is_same and bool(labels)
                is_rebuilt = change[0] not in (None, _digest(initial, name))
                if is_rebuilt and has_new_arguments:
                    continue
                if is_rebuilt and change[0] == digest and not is_rng(owner):
                    report.is_whole = False
                    if name not in initial or self._is_savable(path, name, initial[name].info):
                        report.rebuilt += labels
                elif not (self._restore_part(path, name, digest, change, parts, decoder) or is_same):
                    report.is_whole = False
                    report.lost += labels
            if CONTENT not in digests and not has_new_arguments:
                self._delete_extra_attributes(path, saved, parts)
        cache.clear()
        return report

    def restore_numbers(self, saved: SavedAttributes, cache: Cache) -> RestoreReport:
        """Restores only single numbers, which fit a batch of any size."""
        numbers: SavedAttributes = {**saved, "digests": {}, "changed": {}, "deleted": {}}
        lost = []
        for path, changes in saved["changed"].items():
            for name, change in changes.items():
                if len(change) > 1 and isinstance(change[1], int | float):
                    numbers["digests"].setdefault(path, {})[name] = saved["digests"][path][name]
                    numbers["changed"].setdefault(path, {})[name] = change
                elif change[0] != saved["digests"][path][name]:
                    lost += self._labels(path, name)
        return RestoreReport.join(
            [self.restore(numbers, cache, has_new_arguments=True), RestoreReport(lost=lost)]
        )

    def _is_rng_of_space(self, path: str) -> bool:
        """A space makes its RNG when asked, as a transform may ask the first env's in each process."""
        owner, _, name = path.rpartition(".")
        return name == "_np_random" and isinstance(self.graph.objects.get(owner), gymnasium.Space)

    def _restore_keys(self, path: str, owner: dict[str, object]) -> dict[str, Part]:
        """Gives a dict the named keys that it was built with again, and returns its parts."""
        if CONTENT not in (initial := self.graph.initial_values[path]):
            values = {key: owner.get(key, value) for key, value in initial.items()}
            owner.clear()
            owner.update(values)
        return self.graph.parts_of(path, {})

    def _restore_part(
        self,
        path: str,
        name: str,
        digest: int,
        change: tuple,
        live: Mapping[str, Part],
        decoder: ValueDecoder,
    ) -> bool:
        """Gives a part its saved value, and returns whether that was possible."""
        owner, initial_values = self.graph.objects[path], self.graph.initial_values[path]
        if not self._may_replace(path, name, live):
            return False
        decoder.allows_text = lambda inner, text: self._allows_text(path, name + inner, text)
        try:
            if len(change) == 1 and _digest(self.graph.initial_parts[path], name) != digest:
                return False
            if name == CONTENT:
                decoder.fill(owner, change[1] if len(change) > 1 else self._initial_arrays[path])
                return True
            value = decoder.decode(change[1]) if len(change) > 1 else initial_values[name]
            has_fixed_arrays = _is_internal(owner) or isinstance(owner, gymnasium.Space)
            if has_fixed_arrays and _array_layout(value) != _array_layout(initial_values.get(name)):
                return False  # compiled kernels trust their arrays' sizes
            if isinstance(owner, dict):
                owner[name] = value
            else:
                introspection.set_attribute(owner, name, value)
        except ValueDecoder.ERRORS:
            return False
        return True

    def _may_replace(self, path: str, name: str, live: Mapping[str, Part]) -> bool:
        """Returns false for a method, a handle or a path, and for a container that was built with a path."""
        graph, owner = self.graph, self.graph.objects[path]
        if name == CONTENT:
            return bool(container_kind(owner)) and self._is_savable(path, name, graph.content_info(path))
        if isinstance(owner, dict):
            is_settable = name in live
        else:
            is_settable = not container_kind(owner) and introspection.may_set(owner, name)
        if not is_settable:
            return False
        if name in live:
            info = live[name].info
        else:
            inherited = getattr(owner if isinstance(owner, type) else type(owner), name, None)
            info = graph.part_for(None if hasattr(type(inherited), "__get__") else inherited, False, {}).info
        held = set(info.references) - set(graph.roots)
        inside = [part.info for inner in held for part in graph.initial_parts.get(inner, {}).values()]
        inside += map(graph.content_info, held & graph.tables)
        texts = {text for one in inside for text in one.texts}
        holds_no_path = all(safe_values.may_restore_text("", text, self._literals) for text in texts)
        return holds_no_path and self._is_savable(path, name, info)

    def _delete_extra_attributes(self, path: str, saved: SavedAttributes, live: Mapping[str, Part]) -> None:
        """Deletes what the run had deleted or a replay has added. What the constructor has gained stays."""
        added = live.keys() - saved["digests"][path].keys() - self.graph.initial_parts[path].keys()
        for name in added | (live.keys() & saved["deleted"].get(path, ())):
            if name != CONTENT and self._may_replace(path, name, live):
                introspection.delete_attribute(self.graph.objects[path], name)

    def _is_savable(self, path: str, name: str, info: ValueInfo) -> bool:
        if info is NO_INFO:
            return True
        is_data = info.is_savable and "" not in info.references and not safe_values.names_a_resource(name)
        return is_data and all(self._allows_text(path, name, text) for text in info.texts)

    def _allows_text(self, path: str, name: str, text: str) -> bool:
        # A container may always get back text that it was built with, such as a board's "." and "#".
        if name == CONTENT and text in self._initial_texts.get(path.partition("[")[0], ()):
            return True
        return safe_values.may_restore_text(f"{path.partition('.')[2]}.{name}", text, self._literals)

    def _labels(self, path: str, name: str) -> list[str]:
        """Returns a part's name for messages in a list, which is empty for Paceline's own parts."""
        if _is_internal(self.graph.objects.get(_root_of(path))) or _BUFFERS.match(path):
            return []
        return [f"{path}.{name}".removeprefix("class ").rstrip(".")]

    @functools.cached_property
    def _classes(self) -> dict[str, type]:
        return self.graph.creatable_classes()

    @functools.cached_property
    def _literals(self) -> set[str]:
        return introspection.string_literals(tuple(x.__code__ for x in self.graph.functions()))

    @functools.cached_property
    def _initial_texts(self) -> dict[str, set[str]]:
        """Holds the text that each container, with the containers inside it, was built with."""
        found = collections.defaultdict[str, set[str]](set)
        for path, parts in self.graph.initial_parts.items():
            if CONTENT in parts:
                found[path.partition("[")[0]] |= parts[CONTENT].info.texts
        return found


def _root_of(path: str) -> str:
    return path.partition(".")[0].partition("[")[0]


def _digest(parts: Mapping[str, Part], name: str) -> int | None:
    return parts[name].digest if name in parts else None


def _refers_to_made(encoded: object) -> bool:
    """Returns whether an encoded value refers to the table of objects made after the constructor."""
    if not isinstance(encoded, tuple | list):
        return False
    is_reference = len(encoded) == 2 and type(encoded[0]) is str and encoded[0] == "made"
    return is_reference or any(_refers_to_made(item) for item in encoded if isinstance(item, tuple | list))


def _is_internal(owner: object) -> bool:
    return package_of(type(owner)) == "paceline"


def _array_layout(value: object) -> tuple[tuple[int, ...], np.dtype] | None:
    return (value.shape, value.dtype) if isinstance(value, np.ndarray) else None
