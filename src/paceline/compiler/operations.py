"""Decides what an operator or an index becomes: the user's special method, machine code, or Python's."""

import collections
import operator
from collections.abc import Callable, Sequence

import numpy as np

from paceline.compiler import (
    arrays,
    containers,
    numpy_prelude,
    objects,
    operators,
    prelude,
    purity,
    scalars,
    sources,
)
from paceline.compiler.attributes import Attributes, class_attribute
from paceline.compiler.objects import Keywords
from paceline.compiler.operators import Operator
from paceline.compiler.values import (
    NONE,
    Array,
    Const,
    Container,
    NotNative,
    Number,
    Object,
    Record,
    Value,
    is_array_like,
    kind_of,
)

_REFLECTED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}


class Operations(Attributes):
    """Writes operators, and the calls of Python's own functions that they fall back on."""

    def attempt(
        self, write: Callable[..., Value | None], *arguments: object, **keywords: object
    ) -> Value | None:
        """Returns None, and leaves no code, if there is no machine code for these arguments."""
        take_back = self.checkpoint()
        try:
            return write(*arguments, **keywords) or NONE
        except NotNative:
            take_back()
            return None

    def own_method(self, owner: Value, name: str) -> Const | None:
        """Returns a special method, if it is one whose source can be compiled."""
        may_have_one = isinstance(owner, Object) or (isinstance(owner, Record) and owner.is_tuple)
        found = class_attribute(kind_of(owner), name) if may_have_one else None
        return None if sources.is_foreign(found) else Const(found)

    def call_python(
        self, function: Callable[..., object] | str, arguments: Sequence[Value], keywords: Keywords
    ) -> Value:
        for value in (*arguments, *keywords.values()):
            is_function = not isinstance(value, Array) and any(map(callable, objects.examples(self, value)))
            is_harmless = isinstance(value, Const) and purity.is_pure(value.value, 1, ())
            self.require(
                not is_function or is_harmless, "passes a function to one that is not compiled. Write a loop"
            )
        if str(getattr(function, "__module__", "")).startswith(("numpy", "scipy", "gymnasium", "copy")):
            self.python_calls.setdefault(self.where, sources.name_of(function))
        if function in purity.FINITE_ITERATORS:
            return objects.call_and_read(self, Const(_as_list_of), [Const(function), *arguments], keywords)
        return objects.call_and_read(
            self, function if isinstance(function, str) else Const(function), arguments, keywords
        )

    def fold(self, function: Callable[..., object], arguments: Sequence[Value], keywords: Keywords) -> Value:
        """Calls a pure function now, if its arguments are known."""
        is_numpys = sources.is_numpys(function)
        given = [objects.known(self, x, is_numpys) for x in arguments]
        named = {name: objects.known(self, x, is_numpys) for name, x in keywords.items()}
        has_own_code = not all(map(sources.is_foreign, (*given, *named.values())))
        if has_own_code or function in (
            np.zeros,
            np.empty,
            np.ones,
            np.full,
            np.empty_like,
            np.random.default_rng,
        ):
            raise NotNative
        return arrays.folded(self, scalars.evaluate(self, function, *given, **named))

    def operate(self, op: Operator, *values: Value) -> Value:
        def apply(*plain: Value) -> Value:
            if method := self.own_method(plain[0], f"__{op.name}__"):
                return self.invoke(method, plain)
            if plain[1:] and (
                method := self.own_method(plain[1], f"__{_REFLECTED.get(op.name, 'r' + op.name)}__")
            ):
                return self.invoke(method, plain[::-1])
            found = (
                None if any(map(is_array_like, plain)) else self.attempt(operators.apply, self, op, *plain)
            )
            return found or self.call_python(op.function, plain, {})

        return self.select(apply, *values)

    def operate_in_place(self, op: Operator, target: Value, value: Value) -> Value:
        def apply(one: Value, other: Value) -> Value:
            if isinstance(one, Array):
                return operators.store_in_place(self, one, self.operate(op, one, other))
            is_list, name = kind_of(one) in (list, collections.deque), f"__i{op.name}__"
            gives_array = is_list and (
                isinstance(other, Array) or is_array_like(other)
            )  # NumPy is asked first.
            if gives_array or not hasattr(kind_of(one), name):
                return self.operate(op, one, other)
            if not (is_list and op.name == "add"):
                return self.invoke(self.attribute(one, name), [other])
            self.invoke(self.attribute(one, "extend"), [other])
            return one

        return self.select(apply, target, value)

    def get_item(self, container: Value, index: Value) -> Value:
        def get(one: Value, key: Value) -> Value:
            self.require_plain_data(one)
            if method := self.own_method(one, "__getitem__"):
                return self.invoke(method, [one, key])
            self.require(not (isinstance(one, Const) and one.value is None), "indexes None")
            is_row = isinstance(one, Object) and one.option.kind is type(np.r_)
            found = self.attempt(self.invoke, Const(numpy_prelude.join_row), [key]) if is_row else None
            found = found or self.attempt(containers.get_item, self, one, key)
            found = found or self.attempt(self.fold, operator.getitem, [one, key], {})
            return found or self.call_python(operator.getitem, [one, key], {})

        return self.select(get, container, index)

    def set_item(self, container: Value, index: Value, value: Value) -> None:
        def put(one: Value, key: Value) -> None:
            if method := self.own_method(one, "__setitem__"):
                self.invoke(method, [one, key, value])
            elif not self.attempt(containers.set_item, self, one, key, value):
                self.leave(
                    f"cannot set these items of a {kind_of(one).__name__}. Use a plain array, list or dict"
                )

        self.select(put, container, index)

    def contains(self, container: Value, item: Value) -> Value:
        def test(one: Value, wanted: Value) -> Value:
            if method := self.own_method(one, "__contains__"):
                return self.invoke(Const(bool), [self.invoke(method, [one, wanted])])
            if isinstance(one, Array | Record) or (isinstance(one, Container) and one.kind is list):
                return self.invoke(Const(prelude.contains), [one, wanted])
            found = self.attempt(lambda: Number(bool, containers.contains(self, one, wanted)))
            return found or self.invoke(Const(operator.contains), [one, wanted])

        return self.select(test, container, item)


def _as_list_of(
    function: Callable[..., Sequence[object]], *arguments: object, **keywords: object
) -> list[object]:
    return list(function(*arguments, **keywords))
