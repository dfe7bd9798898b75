"""Follows the variables through branches and loops, and merges their values where paths meet."""

import contextlib
import dataclasses
import functools
import linecache
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, NoReturn

from paceline.compiler.code import Cell, Code, PathEnded, Ref
from paceline.compiler.profiles import Knowledge, Profile
from paceline.compiler.values import (
    ABSENT,
    NONE,
    SPENT,
    Array,
    Const,
    Container,
    Either,
    Generator,
    Number,
    Object,
    Record,
    Site,
    Value,
    key_of,
    machine_type,
    options_of,
)

_MAX_TRIES = 12
_NOT_BUILT = "needs a list or dict that could not be built"

Variables = dict[object, Value]


class Place(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        path = Path(self.file)
        return f"{path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path}:{self.line}"


class Exit(NamedTuple):
    """Is a point at which the code gives up. With a `profile`, it has met a type that this lacks."""

    place: Place
    reason: str
    profile: Profile | None = None
    version: int = 0

    @property
    def is_outdated(self) -> bool:
        """Is true if the profile has grown, so that code compiled now might get further."""
        return self.profile is not None and self.profile.version != self.version

    def __str__(self) -> str:
        return f"{self.place} {self.reason}.\n    {linecache.getline(*self.place).strip()}".strip()


class Cached(NamedTuple):
    """Is the key of a variable that holds what has been read from an object, and could be read again."""

    pointer: Ref
    name: str


@dataclasses.dataclass
class Edge:
    """Is a jump whose target is yet to be written."""

    label: str
    variables: Variables
    result: Value
    is_live: bool = True


class Flow(Code):
    """Writes code with branches and loops. `variables` has the values at the point being written."""

    def __init__(self, knowledge: Knowledge) -> None:
        super().__init__()
        self.knowledge, self.variables = knowledge, Variables()
        self.site: Site = ()
        self.where = Place("", 0)
        """Is the line of the user's code that is being compiled."""
        self.exits = [Exit(self.where, "does something that was not compiled")] * 2  # 0 means success.
        self.python_calls: dict[Place, str] = {}
        """Names the functions for which there is no machine code, so that the code calls Python's."""
        self.sets_globals = False
        self.constants: list[object] = []
        """Keeps alive the objects whose addresses are in the code."""
        self._edges: list[Edge] = []

    def give_up(self, reason: str, profile: Profile | None = None) -> None:
        self.finish(len(self.exits))
        self.exits.append(Exit(self.where, reason, profile, profile.version if profile else 0))

    def address_of(self, constant: object) -> int:
        self.constants.append(constant)
        return id(constant)

    def checkpoint(self) -> Callable[[], None]:
        """Returns a function that takes back all that is written from now on."""
        lines, edges, variables, position = len(self.lines), len(self._edges), dict(self.variables), self.site

        def take_back() -> None:
            for edge in self._edges[edges:]:
                edge.is_live = False
            del self.lines[lines:], self._edges[edges:]
            self.variables, self.site = dict(variables), position

        return take_back

    def depart(self, result: Value | None = None) -> Edge:
        self.jump(label := self.new_label())
        self._edges.append(edge := Edge(label, dict(self.variables), result or NONE))
        return edge

    @contextlib.contextmanager
    def ending_in(self, edges: list[Edge]) -> Iterator[None]:
        """Adds the end of the block's code to `edges`, unless the code never gets there."""
        with contextlib.suppress(PathEnded):
            yield
            edges.append(self.depart())

    def join(self, edges: Sequence[Edge]) -> Value:
        """Goes on from where these edges meet, and returns their result."""
        if not (edges := [edge for edge in edges if edge.is_live]):
            raise PathEnded
        first, meeting, slots = edges[0], self.new_label(), dict[object, Slot]()
        self.variables = dict(first.variables)
        for edge in edges[1:]:
            for key in [*first.variables, *edge.variables]:
                if first.variables.get(key) is not edge.variables.get(key):
                    self.variables.pop(key, None)
                    if not isinstance(key, Cached) and key not in slots:
                        slots[key] = Slot(self)
        result = None if all(edge.result is first.result for edge in edges) else Slot(self)
        for edge in edges:
            self.place(edge.label)
            self._put(slots, edge.variables)
            if result:
                result.put(edge.result)
            self.jump(meeting)
        self.place(meeting)
        self._get(slots)
        return result.get() if result else first.result

    def branch(self, cases: Iterable[tuple[Ref, Callable[[], Value | None]]]) -> Value:
        """Writes each case for when its condition is the first that holds. The last must hold otherwise."""
        edges, before, cases = list[Edge](), self.variables, [x for x in cases if x[0] is not False]
        if cases[0][0] is True or len(cases) == 1:
            return cases[0][1]() or NONE
        for number, (condition, write) in enumerate(cases, 1):
            self.variables, following = dict(before), self.new_label()
            if not (is_last := number == len(cases) or condition is True):
                self.jump_unless(condition, following)
            with contextlib.suppress(PathEnded):
                edges.append(self.depart(write()))
            if is_last:
                break
            self.place(following)
        return self.join(edges)

    def if_else(
        self, condition: Ref, then: Callable[[], Value | None], otherwise: Callable[[], Value | None]
    ) -> Value:
        return self.branch([(condition, then), (True, otherwise)])

    def select(self, write: Callable[..., Value | None], *values: Value) -> Value:
        """Writes `write(*values)` for each type that the values may have, so that none is an `Either`."""
        for index, value in enumerate(values):
            if isinstance(value, Either):
                before, after = values[:index], values[index + 1 :]
                cases = [functools.partial(self.select, write, *before, x, *after) for x in value.options]
                return self.branch([(self.compare("eq", value.tag, i), x) for i, x in enumerate(cases)])
        return write(*values) or NONE

    def loop(self, write_body: Callable[[], None], outlasts: Callable[[object], bool]) -> None:
        """Repeats the body, which leaves by edges of its own. It is written anew until its types settle.

        `outlasts` tells whether a variable that the body first assigns may be used after that turn.
        """
        slots, forgotten, take_back = dict[object, Slot](), set[object](), self.checkpoint()
        for _ in range(_MAX_TRIES):
            entry = self.variables = {key: x for key, x in self.variables.items() if key not in forgotten}
            self._put(slots, entry)
            self.jump(top := self.new_label())
            self.place(top)
            self.variables, assumed = dict(entry), (len(forgotten), [x.summary() for x in slots.values()])
            self._get(slots)
            at_top = dict(self.variables)
            try:
                write_body()
            except PathEnded:
                return None
            for key in [*at_top, *self.variables]:
                value = self.variables.get(key)
                if value is at_top.get(key) or key in slots or key in forgotten:
                    continue
                if isinstance(key, Cached):
                    forgotten |= {key} & entry.keys()
                elif key in entry or (value and _is_data(value) and outlasts(key)):
                    slots[key] = Slot(self)
                    slots[key].put(entry.get(key, ABSENT))
            for leaf in [x for key in slots for x in _leaves(self.variables.get(key, ABSENT))]:
                if isinstance(leaf, Container) and leaf not in entry:  # Each turn makes a new one.
                    self.knowledge.let_escape(leaf.site)
                    return self.give_up(_NOT_BUILT)
            self._put(slots, self.variables)
            if assumed == (len(forgotten), [slot.summary() for slot in slots.values()]):
                return self.jump(top)
            take_back()
        self.leave("has a loop in which the types of the variables keep changing")

    def make_real(self, container: Container) -> NoReturn:
        """Has the next pass build this list or dict as a Python object. This pass cannot go on from here."""
        self.knowledge.let_escape(container.site)
        self.leave(_NOT_BUILT)

    def _put(self, slots: dict[object, "Slot"], variables: Variables) -> None:
        for key, slot in slots.items():
            if key in variables or not isinstance(key, Container):
                slot.put(variables.get(key, ABSENT))

    def _get(self, slots: dict[object, "Slot"]) -> None:
        for key, slot in slots.items():
            self.variables[key] = slot.get()
            if isinstance(key, Container) and isinstance(self.variables[key], Either):
                self.knowledge.let_escape(key.site)  # Its length, or its keys, depend on the path.


class Slot:
    """Holds a value that several paths give. It stays as well known as those values allow."""

    def __init__(self, code: Code) -> None:
        self._code, self._tag, self._variants = code, Cell(code, "i64"), dict[object, _Variant]()

    def put(self, value: Value) -> None:
        tag: Ref = 0
        # A generator needs registers that only its own path has.
        for number, option in enumerate(SPENT if isinstance(x, Generator) else x for x in options_of(value)):
            if (key := key_of(option)) not in self._variants:
                self._variants[key] = _Variant(self._code, option)
            self._variants[key].put(option)
            is_it = self._code.compare("eq", value.tag, number) if isinstance(value, Either) else True
            tag = self._code.choose(is_it, list(self._variants).index(key), tag)
        self._tag.set(tag)

    def get(self) -> Value:
        options = tuple(variant.get() for variant in self._variants.values())
        return options[0] if len(options) == 1 else Either(self._tag.get(), options)

    def summary(self) -> list[object]:
        """Returns something that changes whenever `get` would assume less."""
        return [variant.summary() for variant in self._variants.values()]


class _Variant:
    """Holds the registers for one of a slot's types."""

    def __init__(self, code: Code, first: Value) -> None:
        self._first, self._sites = first, frozenset[Site]()
        self._cells = [Cell(code, kind) for kind, _ in _registers(first)]
        self._known = [None if isinstance(ref, str) else ref for _, ref in _registers(first)]
        self._slots = [Slot(code) for _ in first.items] if isinstance(first, Record) else []

    def put(self, value: Value) -> None:
        for index, (_, ref) in enumerate(_registers(value)):
            self._cells[index].set(ref)
            if repr(ref) != repr(self._known[index]):
                self._known[index] = None
        if isinstance(value, Array):
            self._sites |= value.sites
        if isinstance(value, Record):
            for slot, item in zip(self._slots, value.items, strict=True):
                slot.put(item)

    def get(self) -> Value:
        refs = [cell.get() if x is None else x for cell, x in zip(self._cells, self._known, strict=True)]
        match first := self._first:
            case Number():
                return Number(first.kind, refs[0])
            case Object():
                return Object(first.option, refs[0])
            case Record():
                return Record(first.kind, tuple(slot.get() for slot in self._slots))
            case Array():
                data, owner, is_whole, is_packed, is_old, *sizes = refs
                shape, strides = tuple(sizes[: len(first.shape)]), tuple(sizes[len(first.shape) :])
                return Array(
                    first.dtype, data, shape, strides, owner, is_whole, is_packed, is_old, self._sites
                )
        return first

    def summary(self) -> object:
        return self._known.count(None), len(self._sites), [slot.summary() for slot in self._slots]


def _registers(value: Value) -> list[tuple[str, Ref]]:
    match value:
        case Number():
            return [(machine_type(value.dtype), value.ref)]
        case Object():
            return [("i64", value.pointer)]
        case Array():
            flags = [("i1", flag) for flag in (value.is_whole, value.is_packed, value.is_old)]
            sizes = [("i64", size) for size in (*value.shape, *value.strides)]
            return [("i64", value.data), ("i64", value.owner), *flags, *sizes]
    return []


def _leaves(value: Value) -> list[Value]:
    if isinstance(value, Either | Record):
        return [
            x for part in (value.options if isinstance(value, Either) else value.items) for x in _leaves(part)
        ]
    return [value]


def _is_data(value: Value) -> bool:
    return all(isinstance(leaf, Const | Number | Array | Object) for leaf in _leaves(value))
