"""Decides what a call becomes: the function's source in its place, machine code, or a call of Python's."""

import ast
import contextlib
import dataclasses
import functools
import inspect
import itertools
import types
from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn

import numpy as np

from paceline.compiler import (
    arrays,
    containers,
    draws,
    library,
    numpy_prelude,
    objects,
    operators,
    prelude,
    purity,
    sources,
)
from paceline.compiler.attributes import class_attribute
from paceline.compiler.flow import Edge
from paceline.compiler.objects import Keywords
from paceline.compiler.operations import Operations
from paceline.compiler.sources import Definition
from paceline.compiler.values import (
    NONE,
    Array,
    Const,
    Container,
    Generator,
    NotNative,
    Number,
    Object,
    Record,
    Site,
    Value,
    is_absent,
    is_array_like,
    kind_of,
    options_of,
)

FRAME_NUMBERS = itertools.count()

_MAX_DEPTH = 48
_METHODS_OF_BUILTINS: dict[object, str] = {
    len: "__len__",
    bool: "__bool__",
    float: "__float__",
    int: "__int__",
}
REMOVE_IT = "Remove it, or put it behind a flag that is off in training"
_REWRITE_IT = "Write it in plain Python or NumPy, or call it only in reset()"
_OUTPUTS = ("print", "io.", "_io.", "time.", "logging.", "warnings.", "_warnings.")


@dataclasses.dataclass(eq=False)
class Frame:
    """Is one call of a function, or one comprehension. Its variables' keys are `(frame, name)`."""

    function: types.FunctionType
    """Is the function whose source this is, or is in."""
    callee: Value
    names: frozenset[str]
    site: Site
    parent: "Frame | None" = None
    first_argument: Value = NONE
    returns: list[Edge] = dataclasses.field(default_factory=list)
    loops: list[tuple[list[Edge], list[Edge]]] = dataclasses.field(default_factory=list)
    """Has the edges of `break` and of `continue` for each loop that is being written."""
    number: int = dataclasses.field(default_factory=FRAME_NUMBERS.__next__)
    is_captured: bool = False
    consume: Callable[[Value], None] | None = None
    """Writes what is done with each value that the function yields."""

    @property
    def is_prelude(self) -> bool:
        return self.function.__module__ in (prelude.__name__, numpy_prelude.__name__)

    def capture(self) -> None:
        """Keeps the variables after the call, for a function or a generator that it has made."""
        self.is_captured = True
        if self.parent:
            self.parent.capture()


@dataclasses.dataclass(frozen=True, eq=False)
class Closure(Value):
    """Is a function that compiled code defines."""

    node: Definition
    frame: Frame
    defaults: Mapping[str, Value]


class Calls(Operations):
    """Writes calls."""

    depth = 0

    def run(self, frame: Frame, node: Definition) -> Value:
        """Writes the body of a function whose parameters have been assigned."""
        raise NotImplementedError

    def invoke(self, function: Value, arguments: Sequence[Value], keywords: Keywords | None = None) -> Value:
        return self.select(lambda one: self._invoke(one, arguments, keywords or {}), function)

    def _invoke(self, function: Value, arguments: Sequence[Value], keywords: Keywords) -> Value:
        match function:
            case Record(types.MethodType, (method, owner)):
                return self.select(lambda x, y: self._invoke_method(x, y, arguments, keywords), method, owner)
            case Closure(node, outer, defaults):
                frame = Frame(outer.function, outer.callee, sources.assigned_names(node), self.site, outer)
                return self._inline(frame, node, defaults, arguments, keywords)
            case Object() if function.option.kind is types.FunctionType:
                return self._follow(function.option.example, function, arguments, keywords)
            case Object() if function.option.kind is functools.partial:
                first = self.unpack(self.attribute(function, "args"), len(function.option.example.args))
                named = {**self.as_keywords(self.attribute(function, "keywords")), **keywords}
                return self.invoke(self.attribute(function, "func"), [*first, *arguments], named)
            case Object() if special := self.own_method(function, "__call__"):
                return self.invoke(special, [function, *arguments], keywords)
            case Const(original):
                count, is_own = len(arguments), not sources.is_foreign(original)
                if (
                    is_own
                    and original not in prelude.SUBSTITUTES
                    and not purity.is_pure(original, count, keywords)
                ):
                    return self._follow(original, function, arguments, keywords)
                return self._for_each_type(
                    functools.partial(self._invoke_library, original), arguments, keywords
                )
        if isinstance(function, Object) and hasattr(cached := function.option.example, "__wrapped__"):
            self.leave(f"calls {sources.name_of(cached)}, whose decorator cannot be compiled. Remove it")
        self._refuse(f"a {kind_of(function).__name__}")

    def _refuse(self, name: str) -> NoReturn:
        advice = REMOVE_IT if name.startswith(_OUTPUTS) else _REWRITE_IT
        self.leave(f"calls {name}, which is outside the compiled subset. {advice}")

    def _for_each_type(
        self,
        write: Callable[[Sequence[Value], Keywords], Value],
        arguments: Sequence[Value],
        keywords: Keywords,
    ) -> Value:
        def with_plain(*values: Value) -> Value:
            return write(values[: len(arguments)], dict(zip(keywords, values[len(arguments) :], strict=True)))

        return self.select(with_plain, *arguments, *keywords.values())

    def _listed(self, arguments: Sequence[Value]) -> list[Value]:
        return [self.invoke(Const(list), [x]) if isinstance(x, Generator) else x for x in arguments]

    def _follow(
        self, function: types.FunctionType, callee: Value, arguments: Sequence[Value], keywords: Keywords
    ) -> Value:
        if sources.is_foreign(function):
            self._refuse(sources.name_of(function))
        if (node := sources.definition_of(function)) is None:
            self.leave(
                f"calls {function.__qualname__}, whose source is in no file, or has changed since its import"
            )
        given = function.__defaults__ or ()
        values = [objects.constant(self, x) for x in given]
        if given and isinstance(callee, Object):  # Each copy of the function has defaults of its own.
            values = list(self.unpack(self.attribute(callee, "__defaults__"), len(given)))
        self.require(
            not (function.__kwdefaults__ and isinstance(callee, Object)),
            "calls a closure with keyword defaults",
        )
        names = [x.arg for x in (*node.args.posonlyargs, *node.args.args)]
        defaults = dict(zip(names[len(names) - len(given) :], values, strict=True))
        defaults |= {name: objects.constant(self, x) for name, x in (function.__kwdefaults__ or {}).items()}
        site = self.site

        def write(consume: Callable[[Value], None] | None = None) -> Value:
            frame = Frame(function, callee, sources.assigned_names(node), site, consume=consume)
            return self._inline(frame, node, defaults, arguments, keywords)

        return Generator(write) if inspect.isgeneratorfunction(function) else write()

    def _inline(
        self,
        frame: Frame,
        node: Definition,
        defaults: Keywords,
        arguments: Sequence[Value],
        keywords: Keywords,
    ) -> Value:
        self.require(
            self.depth < _MAX_DEPTH and frame.site.count(frame.site[-1]) < 7, "recurses. Write a loop instead"
        )
        if (given := _bind(node.args, defaults, arguments, keywords)) is None:
            if frame.is_prelude:
                raise NotNative
            self.leave("raises TypeError")
        for name, value in given.items():
            self.variables[frame, name] = (
                value if isinstance(value, Value) else library.NATIVES[dict](self, **value)
            )
        frame.first_argument = arguments[0] if arguments else NONE
        self.depth += 1
        try:
            return self.run(frame, node)
        finally:
            self.depth -= 1

    def as_keywords(self, table: Value) -> Keywords:
        if isinstance(table, Container):
            return dict(zip((found := objects.content(self, table)).kind, found.items, strict=True))
        reason = "passes a dict with ** whose keys vary. Name the arguments"
        if not isinstance(table, Object):
            self.leave(reason)
        names = list(objects.examples(self, table)[0])
        self.require(self.compare("eq", containers.length(self, table), len(names)), reason)
        return {name: self.get_item(table, Const(name)) for name in names}

    def unpack(self, value: Value, count: int) -> Sequence[Value]:
        def as_tuple(one: Value) -> Record:
            items = containers.items_of(self, one)
            self.require(self.compare("eq", items.length(), count), "unpacks the wrong number of values")
            return Record(tuple, tuple(items.item(index) for index in range(count)))

        result = self.select(
            lambda x: self.attempt(as_tuple, x) or self.leave("unpacks what is not a sequence"), value
        )
        assert isinstance(result, Record)
        return result.items

    def _invoke_library(
        self, function: Callable[..., object], arguments: Sequence[Value], keywords: Keywords
    ) -> Value:
        if function is next and not isinstance(arguments[0], Generator):
            self.leave("advances an iterator, which cannot be undone. Keep an index instead")
        if function not in prelude.SUBSTITUTES:
            arguments = self._listed(arguments)
        if isinstance(target := keywords.get("out"), Array) and "where" not in keywords:
            others = {name: x for name, x in keywords.items() if name != "out"}
            return operators.store_in_place(self, target, self.invoke(Const(function), arguments, others))
        if isinstance(target, Array) and isinstance(function, np.ufunc):
            containers.save_content(self, target)
            return self.call_python(function, arguments, keywords)
        is_pure = purity.is_pure(function, len(arguments), keywords)
        if is_pure and sources.is_numpys(function) and any(map(is_array_like, arguments)):
            return self.call_python(function, arguments, keywords)
        ways = [self._special, self._native, self._substitute]
        for way in [self.fold, *ways] if is_pure else ways:
            if result := self.attempt(way, function, arguments, keywords):
                return result
        if not is_pure:
            self._refuse(sources.name_of(function))
        return self.call_python(function, self._listed(arguments), keywords)

    def _special(
        self, function: Callable[..., object], arguments: Sequence[Value], keywords: Keywords
    ) -> Value:
        """Writes the functions that may need the user's own code."""
        if function in (getattr, hasattr, setattr):
            if not isinstance(arguments[1], Const):
                self.leave("computes the name of an attribute. Keep such values or methods in a dict")
            return self._by_name(function, arguments[0], arguments[1].value, *arguments[2:])
        if function in purity.CHANGING_THE_FIRST:
            containers.save_content(self, arguments[0])
            return self.call_python(function, arguments, keywords)
        if function is abs:
            return self.operate(operators.ABSOLUTE, *arguments)
        if function is super and len(arguments) == 2:
            return Record(super, tuple(arguments))
        if arguments and (method := self.own_method(arguments[0], _METHODS_OF_BUILTINS.get(function, ""))):
            return self.invoke(method, arguments)
        if isinstance(function, type):
            return self._construct(function, arguments, keywords)
        raise NotNative

    def _by_name(self, function: object, owner: Value, name: str, value: Value | None = None) -> Value:
        if function is setattr and value:
            self.set_attribute(owner, name, value)
            return NONE
        found = self.attribute(owner, name)
        if function is hasattr:
            return self.select(lambda x: Number(bool, not is_absent(x)), found)
        return (
            self.select(lambda x: value if is_absent(x) else x, found) if value else self.present(found, name)
        )

    def _construct(self, kind: type, arguments: Sequence[Value], keywords: Keywords) -> Value:
        if not keywords and len(getattr(kind, "_fields", "")) == len(arguments) > 0:
            return Record(kind, tuple(arguments))
        start = class_attribute(kind, "__init__")
        is_dataclass = sources.is_foreign(start) and dataclasses.is_dataclass(kind)
        is_compiled = hasattr(kind, "__post_init__") if is_dataclass else not sources.is_foreign(start)
        if class_attribute(kind, "__new__") is not object.__new__ or not is_compiled:
            raise NotNative
        instance = objects.call_and_read(self, Const(object.__new__), [Const(kind)], {})
        if not is_dataclass:
            self.invoke(Const(start), [instance, *arguments], keywords)
            return instance
        given = inspect.signature(kind).bind(*arguments, **keywords).arguments
        for field in dataclasses.fields(kind):
            if field.name in given:
                self.set_attribute(instance, field.name, given.pop(field.name))
            elif field.default_factory is not dataclasses.MISSING:
                self.set_attribute(instance, field.name, self.invoke(Const(field.default_factory), []))
            elif field.default is not dataclasses.MISSING:
                self.set_attribute(instance, field.name, objects.constant(self, field.default))
        self.invoke(self.attribute(instance, "__post_init__"), list(given.values()))
        return instance

    def present(self, value: Value, name: str) -> Value:
        if not any(map(is_absent, options_of(value))):
            return value
        return self.select(
            lambda x: self.leave(f"uses {name}, which does not exist") if is_absent(x) else x, value
        )

    def _native(self, function: object, arguments: Sequence[Value], keywords: Keywords) -> Value:
        if isinstance(function, np.ufunc) and len(arguments) == function.nin and not keywords:
            return arrays.as_operands(self, functools.partial(arrays.apply_ufunc, self, function), *arguments)
        try:
            inspect.signature(write := library.NATIVES[function]).bind(self, *arguments, **keywords)
        except (KeyError, TypeError):
            raise NotNative from None
        return write(self, *arguments, **keywords)

    def _substitute(self, key: object, arguments: Sequence[Value], keywords: Keywords) -> Value:
        if (function := prelude.SUBSTITUTES.get(key)) is None:
            raise NotNative
        return self._follow(function, Const(function), arguments, keywords)

    def _invoke_method(
        self, method: Value, owner: Value, arguments: Sequence[Value], keywords: Keywords
    ) -> Value:
        is_named = isinstance(method, Const) and (
            isinstance(method.value, str) or kind_of(owner) in draws.KINDS
        )
        if not (isinstance(method, Const) and is_named):
            return self.invoke(method, [owner, *arguments], keywords)
        name = getattr(method.value, "__name__", method.value)
        return self._for_each_type(
            functools.partial(self._invoke_c_method, owner, name), self._listed(arguments), keywords
        )

    def _invoke_c_method(
        self, owner: Value, name: str, arguments: Sequence[Value], keywords: Keywords
    ) -> Value:
        kind = np.ndarray if isinstance(owner, Number) and not owner.is_python else kind_of(owner)
        if result := self.attempt(self._substitute, (kind, name), [owner, *arguments], keywords):
            return result
        if kind is np.ndarray and name in purity.ARRAY_FUNCTIONS:
            renamed = {{"min": "a_min", "max": "a_max"}.get(key, key): x for key, x in keywords.items()}
            return self.invoke(Const(purity.ARRAY_FUNCTIONS[name]), [owner, *arguments], renamed)
        if isinstance(owner, Object) and kind in draws.KINDS:
            drawn = self.attempt(draws.draw, self, owner, name, arguments, keywords)
            if not drawn and kind is np.random.Generator:
                self.python_calls.setdefault(self.where, f"a generator's {name}")
            return drawn or draws.draw_in_python(self, owner, name, arguments, keywords)
        is_container = isinstance(owner, Container) or (
            isinstance(owner, Object) and owner.option.is_container
        )
        if is_container and (
            result := self.attempt(containers.call_method, self, owner, name, arguments, keywords)
        ):
            return result
        if kind is np.ufunc and name == "at":
            containers.save_content(self, arguments[0])
            return self.call_python(name, [owner, *arguments], keywords)
        if kind is object or (name == "__init__" and not arguments):
            return NONE
        if not purity.is_pure_method(kind, name) or "out" in keywords:
            self._refuse(f"{kind_of(owner).__name__}.{name}")
        with contextlib.suppress(NotNative):
            return self.fold(getattr(objects.known(self, owner), name), arguments, keywords)
        return self.call_python(name, [owner, *arguments], keywords)


def _bind(
    parameters: ast.arguments, defaults: Keywords, arguments: Sequence[Value], keywords: Keywords
) -> dict[str, Value | Keywords] | None:
    """Returns the value of each parameter, or None if the call does not fit."""
    by_position = [x.arg for x in (*parameters.posonlyargs, *parameters.args)]
    by_name = [x.arg for x in (*parameters.args, *parameters.kwonlyargs)]
    given: dict[str, Value | Keywords] = dict(zip(by_position, arguments, strict=False))
    spare, unknown = (
        arguments[len(by_position) :],
        {name: x for name, x in keywords.items() if name not in by_name},
    )
    if (
        (spare and not parameters.vararg)
        or (unknown and not parameters.kwarg)
        or given.keys() & keywords.keys() - unknown.keys()
    ):
        return None
    given = {**defaults, **given, **{name: x for name, x in keywords.items() if name in by_name}}
    if not given.keys() >= {*by_position, *by_name}:
        return None
    if parameters.vararg:
        given[parameters.vararg.arg] = Record(tuple, tuple(spare))
    return given | ({parameters.kwarg.arg: unknown} if parameters.kwarg else {})
