"""Reads and sets the attributes of objects, classes and modules, as Python looks them up."""

import enum
import functools
import inspect
import types
from collections.abc import Callable, Sequence

from paceline.compiler import draws, journal, library, objects, sources
from paceline.compiler.code import Ref
from paceline.compiler.flow import Cached, Flow
from paceline.compiler.journal import Change
from paceline.compiler.objects import Keywords
from paceline.compiler.profiles import MISSING, Profile
from paceline.compiler.values import (
    ABSENT,
    Array,
    Const,
    Number,
    Object,
    Record,
    Value,
    is_absent,
    kind_of,
)

_METHODS = (types.FunctionType, types.MethodDescriptorType, types.WrapperDescriptorType)


def bound(function: object, owner: Value) -> Record:
    """Returns a bound method. One that is written in C goes by its name."""
    return Record(types.MethodType, (Const(function), owner))


def class_attribute(kind: type, name: str, after: type | None = None) -> object:
    bases = kind.__mro__[kind.__mro__.index(after) + 1 if after else 0 :]
    return next((vars(base)[name] for base in bases if name in vars(base)), MISSING)


class Attributes(Flow):
    """Writes the code for attributes. What has been read is remembered until its name is next set."""

    def invoke(self, function: Value, arguments: Sequence[Value], keywords: Keywords | None = None) -> Value:
        raise NotImplementedError

    def attribute(self, owner: Value, name: str) -> Value:
        """Returns `ABSENT` where there is no such attribute."""
        return self.select(functools.partial(self._attribute, name), owner)

    def _attribute(self, name: str, owner: Value) -> Value:
        if isinstance(owner, Const):
            return self._of_constant(owner, name)
        if isinstance(owner, Record) and owner.kind is super:
            after, instance = objects.known(self, owner.items[0]), owner.items[1]
            return self.select(
                lambda x: self._of_class(x, name, class_attribute(kind_of(x), name, after)), instance
            )
        kind = kind_of(owner)
        self.require(name != "__dict__", "uses __dict__. Name the attributes instead")
        if name == "__class__":
            return Const(kind)
        if isinstance(owner, Object) and not owner.option.is_container and kind not in draws.KINDS:
            return self._of_instance(owner, name)
        if not hasattr(kind, name):
            return ABSENT
        fields = ("start", "stop", "step") if kind in (range, slice) else getattr(kind, "_fields", ())
        if isinstance(owner, Record) and name in fields:
            return owner.items[fields.index(name)]
        if isinstance(owner, Number | Array) and (found := library.array_attribute(self, owner, name)):
            return found
        if isinstance(owner, Record) and _is_own_code(class_attribute(kind, name)):
            return self._of_class(owner, name, class_attribute(kind, name))
        if callable(getattr(kind, name)):
            return bound(name, owner)
        return objects.call_and_read(self, Const(getattr), [owner, Const(name)], {})

    def _of_constant(self, owner: Const, name: str) -> Value:
        value, found = owner.value, getattr(owner.value, name, MISSING)
        if isinstance(value, types.ModuleType) and name in vars(value):
            return self.global_variable(vars(value), name)
        if isinstance(value, enum.Enum) and _is_own_code(inherited := class_attribute(type(value), name)):
            return self._of_class(owner, name, inherited)
        if name.startswith("__"):
            return objects.constant(self, found)
        self.require(not isinstance(value, types.FunctionType), "keeps a variable on a function")
        is_class = isinstance(value, type) and not isinstance(value, enum.EnumType)
        if is_class and found is class_attribute(value, name) and not hasattr(found, "__get__"):
            return self._class_variable(value, name)
        return objects.constant(self, found)

    def require_plain_data(self, value: Value) -> None:
        package = value.option.kind.__module__.partition(".")[0] if isinstance(value, Object) else None
        advice = "Make NumPy arrays of the data in __init__ or reset(), and use those"
        self.require(package not in ("pandas", "polars", "torch"), f"uses {package}. {advice}")

    def _of_instance(self, owner: Object, name: str) -> Value:
        self.require_plain_data(owner)
        kind, inherited = owner.option.kind, class_attribute(owner.option.kind, name)
        self.require(sources.is_foreign(kind.__getattribute__), "reads an object with a __getattribute__")
        if not kind.__dictoffset__ or inspect.isdatadescriptor(inherited):
            return self._of_class(owner, name, inherited)
        example = vars(owner.option.example).get(name, MISSING)
        own = self._entry(owner.pointer, lambda: self._dict_of(owner), name, (kind,), example)
        return self.select(lambda x: self._of_class(owner, name, inherited) if is_absent(x) else x, own)

    def _of_class(self, owner: Value, name: str, inherited: object) -> Value:
        """Returns what an instance gets from its class, which is `inherited` for now."""
        kind = kind_of(owner)
        is_overridden = inherited is not class_attribute(kind, name)  # as when `super()` is asked
        if not hasattr(type(inherited), "__get__"):
            self.require(not is_overridden, "reads a class's variable through super()")
            found = self._class_variable(kind, name)
            return self.select(lambda x: self._fall_back(owner, name) if is_absent(x) else x, found)
        if not is_overridden:
            self._require_same(self._look_up(kind, name), inherited)
        if isinstance(inherited, _METHODS):
            return bound(inherited if isinstance(inherited, types.FunctionType) else name, owner)
        if isinstance(inherited, staticmethod | classmethod):
            return objects.constant(self, inherited.__get__(None, kind))
        if isinstance(inherited, property) and _is_own_code(inherited):
            return self.invoke(Const(inherited.fget), [owner])
        self.require(not callable(inherited), f"calls {name}, whose decorator cannot be compiled. Remove it")
        self.require(not isinstance(inherited, functools.cached_property), "fills a cached property")
        example = getattr(objects.examples(self, owner)[0], name, MISSING)
        return self._field(objects.box(self, owner), name, (kind,), example)

    def _fall_back(self, owner: Value, name: str) -> Value:
        fallback = class_attribute(kind_of(owner), "__getattr__")
        return ABSENT if fallback is MISSING else self.invoke(Const(fallback), [owner, Const(name)])

    def _class_variable(self, kind: type, name: str) -> Value:
        key, fetch = Cached(id(kind), name), functools.partial(self._look_up, kind, name)
        return self._read(key, fetch, (kind, type), class_attribute(kind, name))

    def _look_up(self, kind: type, name: str) -> Ref:
        return self.call("i64", "@_PyType_Lookup", self.address_of(kind), objects.literal(name))

    def _require_same(self, pointer: Ref, function: object) -> None:
        """Has the code compiled anew if a function that it contains has been replaced."""
        with self.only_if(self.compare("ne", pointer, self.address_of(function))):
            objects.miss(self, 0, Profile(self.knowledge))
            self.place(self.new_label())

    def global_variable(self, namespace: dict[str, object], name: str) -> Value:
        """Imported modules, and all that NumPy and `math` have, are taken to stay what they are."""
        value, table = namespace[name], self.address_of(namespace)
        package = str(namespace.get("__name__")).partition(".")[0]
        if isinstance(value, types.ModuleType) or package in ("numpy", "math", "random", "paceline"):
            return objects.constant(self, value)
        if callable(value) and getattr(value, "__name__", None) == name:
            self._require_same(
                self.call("i64", "@PyDict_GetItemWithError", table, objects.literal(name)), value
            )
            return objects.constant(self, value)
        return self._entry(table, lambda: table, name, (table,), value)

    def closure_variable(self, cell: Ref, place: tuple[object, ...], example: object) -> Value:
        return self._field(cell, "cell_contents", place, example)

    def _entry(
        self, owner: Ref, table: Callable[[], Ref], name: str, place: tuple[object, ...], example: object
    ) -> Value:
        def fetch() -> Ref:
            return self.call("i64", "@PyDict_GetItemWithError", table(), objects.literal(name))

        return self._read(Cached(owner, name), fetch, place, example)

    def _field(self, owner: Ref, name: str, place: tuple[object, ...], example: object) -> Value:
        def fetch() -> Ref:
            return journal.keep(self, self.call("i64", "@PyObject_GetAttr", owner, objects.literal(name)))

        return self._read(Cached(owner, name), fetch, place, example)

    def _read(
        self, key: Cached, fetch: Callable[[], Ref], place: tuple[object, ...], example: object
    ) -> Value:
        if key not in self.variables:
            if not (profile := self.knowledge.profile(*place, key.name)).options or example is not MISSING:
                profile.observe(example)
            self.variables[key] = objects.read(self, fetch(), profile, may_be_absent=True)
        return self.variables[key]

    def _dict_of(self, owner: Object) -> Ref:
        if not isinstance(found := self.variables.get(key := Cached(owner.pointer, "__dict__")), Number):
            table = journal.keep(self, self.call("i64", "@PyObject_GenericGetDict", owner.pointer, 0))
            self.variables[key] = found = Number(int, table)
        return found.ref

    def set_attribute(self, owner: Value, name: str, value: Value) -> None:
        self.select(lambda one: self._set_attribute(one, name, value), owner)

    def _set_attribute(self, owner: Value, name: str, value: Value) -> None:
        if isinstance(owner, Const) and isinstance(owner.value, types.ModuleType):
            return self.set_global(vars(owner.value), name, value)
        if isinstance(owner, Const) and isinstance(owner.value, type) and name in vars(owner.value):
            self.sets_globals = True
            return self.set_field(self.address_of(owner.value), name, (owner.value, type), value)
        if not isinstance(owner, Object) or not isinstance(
            kind_of(owner).__setattr__, types.WrapperDescriptorType
        ):
            self.leave(f"sets {name} on an object that is not a plain instance")
        inherited = class_attribute(kind := owner.option.kind, name)
        if isinstance(inherited, property) and not sources.is_foreign(inherited.fset):
            self.invoke(Const(inherited.fset), [owner, value])
        elif isinstance(inherited, types.MemberDescriptorType):
            self.set_field(owner.pointer, name, (kind,), value)
        elif inspect.isdatadescriptor(inherited) or not kind.__dictoffset__:
            self.leave(f"sets {name} of a {kind.__name__}, which cannot be undone")
        else:
            self._set_entry(owner.pointer, self._dict_of(owner), name, (kind,), value)
        return None

    def set_global(self, namespace: dict[str, object], name: str, value: Value) -> None:
        self.sets_globals, table = True, self.address_of(namespace)
        self._set_entry(table, table, name, (table,), value)

    def _set_entry(self, owner: Ref, table: Ref, name: str, place: tuple[object, ...], value: Value) -> None:
        if self.variables.get(Cached(owner, name)) is not value:  # as after `self.array += 1`
            journal.set_entry(self, table, objects.literal(name), objects.box(self, value))
            self._remember(Cached(owner, name), place, value)

    def set_field(self, owner: Ref, name: str, place: tuple[object, ...], value: Value) -> None:
        new, key = objects.box(self, value), objects.literal(name)
        old = journal.keep(self, self.call("i64", "@PyObject_GetAttr", owner, key))
        journal.make_room(self)
        self.require(self.compare("eq", self.call("i32", "@PyObject_SetAttr", owner, key, new), 0, "i32"))
        journal.note(self, Change.ATTRIBUTE, owner, key, old)
        self._remember(Cached(owner, name), place, value)

    def _remember(self, key: Cached, place: tuple[object, ...], value: Value) -> None:
        objects.expect(self, self.knowledge.profile(*place, key.name), value)
        # Another address may be that of the same object.
        kept = {k: x for k, x in self.variables.items() if not (isinstance(k, Cached) and k.name == key.name)}
        self.variables = kept | {key: value}


def _is_own_code(member: object) -> bool:
    """Returns whether a member of a class is a method or property whose source can be compiled."""
    return not sources.is_foreign(member.fget if isinstance(member, property) else member)
