"""Builds, reads, changes and iterates over tuples, lists, dicts, deques and sets.

A new list or dict lives in registers while its length and keys are known. All others are Python's own.
"""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence

from paceline.compiler import arrays, indexing, journal, objects
from paceline.compiler.code import Ref
from paceline.compiler.flow import Flow
from paceline.compiler.journal import Change
from paceline.compiler.objects import Keywords, fixed_items
from paceline.compiler.profiles import CONTAINERS, MAPPINGS, SEQUENCES, Profile
from paceline.compiler.values import (
    ABSENT,
    ITERATORS,
    NONE,
    VIEWS,
    Array,
    Const,
    Container,
    NotNative,
    Number,
    Object,
    Record,
    Value,
    is_absent,
    kind_of,
)

_CHANGING = {
    *("append", "appendleft", "extend", "extendleft", "insert", "pop", "popleft", "popitem", "remove"),
    *("clear", "sort", "reverse", "rotate", "add", "discard", "update", "setdefault", "difference_update"),
    *("__setitem__", "__delitem__", "__ior__", "__isub__", "__iand__", "__ixor__", "__imul__"),
}
_READING = {"copy", "count", "index", "union", "intersection", "difference", "issubset", "issuperset"}
_READING |= {"isdisjoint", "most_common"}


@dataclasses.dataclass
class Items:
    """Gives the items of an iterable by their positions. The length may change while it is iterated over."""

    length: Callable[[], Ref]
    item: Callable[[Ref], Value]
    is_uniform: bool = True
    """Is true if an item costs no more to get when its position is not known."""


def new_list(c: Flow, items: Sequence[Value]) -> Value:
    if c.site not in c.knowledge.escaping:
        return _virtual(c, list, Record(list, tuple(items)))
    real = _new_real(c, [], c.call("i64", "@PyList_New", 0))
    for item in items:
        objects.expect(c, real.option.items, item)
        _require_success(c, c.call("i32", "@PyList_Append", real.pointer, objects.box(c, item)))
    return real


def new_dict(c: Flow) -> Value:
    if c.site not in c.knowledge.escaping:
        return _virtual(c, dict, Record((), ()))
    return _new_real(c, {}, c.call("i64", "@PyDict_New"))


def _virtual(c: Flow, kind: type, content: Record) -> Container:
    c.variables[container := Container(kind, c.site)] = content
    return container


def _new_real(c: Flow, example: object, pointer: Ref) -> Object:
    return Object(c.knowledge.profile(c.site).observe(example), journal.keep(c, pointer))


def _require_success(c: Flow, status: Ref) -> Ref:
    c.require(c.compare("sle", 0, status, "i32"))
    return c.compare("ne", status, 0, "i32")


def length(c: Flow, value: Value) -> Ref:
    if isinstance(value, Object) and value.option.is_container:
        return c.call("i64", "@PyObject_Size", value.pointer)
    return items_of(c, value).length()


def items_of(c: Flow, value: Value) -> Items:
    match value:
        case Array():
            c.require(bool(value.shape))
            return Items(lambda: value.shape[0], lambda i: arrays.unwrapped(c, arrays.row(c, value, i)))
        case Container() if value.kind is dict:
            return items_of(
                c, Record(tuple, tuple(objects.constant(c, x) for x in objects.content(c, value).kind))
            )
        case Container() | Record() if fixed_items(c, value) is not None:
            current = functools.partial(fixed_items, c, value)
            return Items(lambda: len(current() or ()), lambda i: _pick(c, current() or (), i), False)
        case Record() if value.kind is range:
            start, stop, step = (indexing.whole_number(c, x) for x in value.items)
            count = indexing.count_between(c, start, stop, step)
            return Items(lambda: count, lambda i: Number(int, c.add(start, c.multiply(i, step))))
        case Record() if value.kind in ITERATORS + VIEWS:
            return _combined_items(c, value)
        case Object() if value.option.is_container:
            return _real_items(c, value)
        case Const() if isinstance(value.value, str | type):
            return items_of(c, objects.constant(c, tuple(value.value)))  # type: ignore[arg-type]
    raise NotNative


def _combined_items(c: Flow, value: Record) -> Items:
    first = items_of(c, source := value.items[0])
    if value.kind == "keys":
        return first
    if value.kind is reversed:
        count = first.length()
        return Items(
            lambda: count, lambda i: first.item(c.subtract(c.subtract(count, 1), i)), first.is_uniform
        )
    if value.kind is zip:
        parts = [first, *(items_of(c, x) for x in value.items[1:])]

        def shortest() -> Ref:
            lengths = [part.length() for part in parts]
            return functools.reduce(lambda a, b: c.choose(c.compare("slt", b, a), b, a), lengths)

        is_uniform = all(part.is_uniform for part in parts)
        return Items(shortest, lambda i: Record(tuple, tuple(part.item(i) for part in parts)), is_uniform)

    def item(index: Ref) -> Value:
        if value.kind is enumerate:
            number = Number(int, c.add(indexing.whole_number(c, value.items[1]), index))
            return Record(tuple, (number, first.item(index)))
        entry = c.select(functools.partial(get_item, c, source), key := first.item(index))
        return entry if value.kind == "values" else Record(tuple, (key, entry))

    return Items(first.length, item, first.is_uniform)


def _real_items(c: Flow, value: Object) -> Items:
    is_list, size, source = value.option.kind in (list, tuple), length(c, value), value.pointer
    if value.option.kind not in SEQUENCES:
        source = journal.keep(c, c.call("i64", "@PySequence_List", source))
    profile = value.option.keys if value.option.kind in MAPPINGS else value.option.items

    def current_length() -> Ref:
        now = length(c, value)
        c.require(is_list or c.compare("eq", now, size))
        return now

    def item(index: Ref) -> Value:
        return objects.read(c, journal.keep(c, c.call("i64", "@PySequence_GetItem", source, index)), profile)

    return Items(current_length, item)


def _pick(c: Flow, items: Sequence[Value], index: Ref) -> Value:
    c.require(bool(items))
    return c.branch(
        [(c.compare("eq", index, i), functools.partial(items.__getitem__, i)) for i in range(len(items))]
    )


def _known_key(c: Flow, container: Container, key: Value) -> object:
    try:
        return objects.known(c, key)
    except NotNative:
        c.make_real(container)


def get_item(c: Flow, value: Value, index: Value) -> Value:
    if isinstance(value, Array):
        return indexing.get(c, value, index)
    if isinstance(value, Container) and value.kind is dict:
        c.require(not is_absent(found := lookup(c, value, index)), "raises KeyError")
        return found
    is_slice = isinstance(index, Record) and index.kind is slice
    if (items := fixed_items(c, value)) is not None:
        if not is_slice:
            return _pick(c, items, indexing.position(c, indexing.whole_number(c, index), len(items)))
        part = items[objects.known(c, index)]
        return new_list(c, part) if isinstance(value, Container) else Record(tuple, part)
    if not (isinstance(value, Object) and value.option.is_container) or (
        is_slice and value.option.kind is tuple
    ):
        raise NotNative
    key = objects.box(c, index)
    if value.option.kind is collections.defaultdict:
        with c.only_if(c.negate(contains(c, value, index))):
            journal.make_room(c)
            journal.note(c, Change.ENTRY, value.pointer, key, 0)
    pointer = journal.keep(c, c.call("i64", "@PyObject_GetItem", value.pointer, key))
    return Object(value.option, pointer) if is_slice else objects.read(c, pointer, _profile_of(value, index))


def lookup(c: Flow, table: Container | Object, key: Value) -> Value:
    """Returns a dict's entry, or `ABSENT`."""
    if isinstance(table, Object):
        profile = _profile_of(table, key)
        pointer = c.call("i64", "@PyDict_GetItemWithError", table.pointer, objects.box(c, key))

        def absent() -> Value:
            c.require(c.compare("eq", c.call("i64", "@PyErr_Occurred"), 0))
            return ABSENT

        return c.if_else(c.compare("eq", pointer, 0), absent, lambda: objects.read(c, pointer, profile))
    entries = dict(zip((content := objects.content(c, table)).kind, content.items, strict=True))
    if isinstance(key, Number) and key.dtype.kind == "i" and all(type(x) is int for x in entries):
        index = indexing.whole_number(c, key)
        cases = [(c.compare("eq", index, x), functools.partial(entries.get, x)) for x in entries]
        return c.branch([*cases, (True, lambda: ABSENT)])
    return entries.get(_known_key(c, table, key), ABSENT)


def _profile_of(container: Object, key: Value) -> Profile:
    if container.option.kind in MAPPINGS and isinstance(key, Const) and type(key.value) is str:
        profile = container.option.entries[key.value]
        if not profile.options and key.value in container.option.example:
            profile.observe(container.option.example[key.value])
        return profile
    return container.option.items


def contains(c: Flow, container: Value, item: Value) -> Ref:
    if isinstance(container, Container) and container.kind is dict:
        found = c.select(lambda x: Number(bool, not is_absent(x)), lookup(c, container, item))
        assert isinstance(found, Number)
        return found.ref
    if not (isinstance(container, Object) and container.option.is_container):
        raise NotNative
    return _require_success(c, c.call("i32", "@PySequence_Contains", container.pointer, objects.box(c, item)))


def set_item(c: Flow, container: Value, index: Value, value: Value) -> None:
    if isinstance(container, Array):
        return indexing.put(c, container, index, value)
    if isinstance(container, Container):
        return _set_virtual(c, container, index, value)
    if not (isinstance(container, Object) and container.option.is_container):
        raise NotNative
    option, is_slice = container.option, isinstance(index, Record) and index.kind is slice
    if not is_slice:
        objects.expect(c, option.items, value)
    if option.kind in MAPPINGS:
        objects.expect(c, option.keys, index)
        objects.expect(c, _profile_of(container, index), value)
    if option.kind is collections.OrderedDict or is_slice:
        call_method(c, container, "__setitem__", [index, value], {})
    elif option.kind in MAPPINGS:
        journal.set_entry(c, container.pointer, objects.box(c, index), objects.box(c, value))
    else:
        key, item = objects.box(c, index), objects.box(c, value)
        old = journal.keep(c, c.call("i64", "@PyObject_GetItem", container.pointer, key))
        journal.make_room(c)
        _require_success(c, c.call("i32", "@PyObject_SetItem", container.pointer, key, item))
        journal.note(c, Change.ENTRY, container.pointer, key, old)
    return None


def _set_virtual(c: Flow, container: Container, index: Value, value: Value) -> None:
    before = objects.content(c, container)
    if container.kind is dict:
        entries = dict(zip(before.kind, before.items, strict=True)) | {_known_key(c, container, index): value}
        c.variables[container] = Record(tuple(entries), tuple(entries.values()))
        return
    if isinstance(index, Record):
        c.make_real(container)

    def replace(at: int) -> None:
        c.variables[container] = Record(list, (*before.items[:at], value, *before.items[at + 1 :]))

    at = indexing.position(c, indexing.whole_number(c, index), count := len(before.items))
    c.branch([(c.compare("eq", at, i), functools.partial(replace, i)) for i in range(count)])


def call_method(
    c: Flow, owner: Container | Object, name: str, arguments: Sequence[Value], keywords: Keywords
) -> Value:
    kind = kind_of(owner)
    if kind in MAPPINGS and name in VIEWS:
        return Record(name, (owner,))
    if kind in MAPPINGS and name == "get":
        default = arguments[1] if arguments[1:] else NONE
        found = c.select(functools.partial(lookup, c, owner), arguments[0])
        return c.select(lambda x: default if is_absent(x) else x, found)
    if isinstance(owner, Container):
        return _call_on_virtual(c, owner, name, arguments, keywords)
    if kind not in CONTAINERS or name not in _CHANGING | _READING:
        raise NotNative
    if name in ("append", "appendleft", "add", "insert", "setdefault"):
        objects.expect(c, owner.option.items, arguments[-1])
    if name == "append":
        return _append(c, owner, *arguments)
    if name == "add":
        journal.make_room(c)
        with c.only_if(c.negate(contains(c, owner, arguments[0]))):
            journal.note(c, Change.ADDED, owner.pointer, objects.box(c, arguments[0]))
    elif name in _CHANGING:
        save_content(c, owner)
    if name in ("pop", "popleft", "setdefault") and (kind not in MAPPINGS or not arguments[1:]):
        return objects.read(c, objects.call(c, name, [owner, *arguments], keywords), owner.option.items)
    if name == "copy" or name.startswith("__i"):
        return Object(owner.option, objects.call(c, name, [owner, *arguments], keywords))
    if name in _READING or name in ("pop", "popitem", "setdefault"):
        return objects.call_and_read(c, name, [owner, *arguments], keywords)
    objects.call(c, name, [owner, *arguments], keywords)
    return NONE


def _append(c: Flow, owner: Object, item: Value) -> Value:
    """Appends without copying the container, which may be long."""
    size = length(c, owner)

    def first() -> Number:
        return Number(int, journal.keep(c, c.call("i64", "@PySequence_GetItem", owner.pointer, 0)))

    may_drop = owner.option.kind is not list and c.compare("ne", size, 0)
    oldest = indexing.whole_number(c, c.if_else(may_drop, first, lambda: Number(int, 0)))
    journal.make_room(c)
    objects.call(c, "append", [owner, item], {})
    journal.note(c, Change.APPENDED, owner.pointer, size, oldest)
    return NONE


def save_content(c: Flow, container: Value) -> None:
    """Notes all that an array or a container holds, before Python changes it."""
    if isinstance(container, Array):
        arrays.before_change(c, container)
        return
    c.require(kind_of(container) in CONTAINERS, "changes an object in a way that cannot be undone")
    copy = objects.call(c, "copy", [container], {})
    journal.make_room(c)
    journal.note(c, Change.CONTENT, objects.box(c, container), copy)


def _call_on_virtual(
    c: Flow, owner: Container, name: str, arguments: Sequence[Value], keywords: Keywords
) -> Value:
    before = objects.content(c, owner)
    if name == "copy" and c.site not in c.knowledge.escaping:
        return _virtual(c, owner.kind, before)
    with contextlib.suppress(NotNative, IndexError, TypeError):
        if owner.kind is list and name in ("append", "insert", "pop", "reverse", "clear"):
            items, adds = list(before.items), name in ("append", "insert")
            positions = [objects.known(c, x) for x in arguments[: len(arguments) - adds]]
            result = getattr(items, name)(*positions, *arguments[len(positions) :])
            c.variables[owner] = Record(list, tuple(items))
            return result or NONE
    if name == "update" and all(isinstance(x, Container) and x.kind is dict for x in arguments):
        for other in (objects.content(c, x) for x in arguments if isinstance(x, Container)):
            keywords = {**dict(zip(other.kind, other.items, strict=True)), **keywords}
        for key, value in keywords.items():
            _set_virtual(c, owner, objects.constant(c, key), value)
        return NONE
    c.make_real(owner)
