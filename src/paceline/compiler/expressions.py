"""Writes the code of expressions, and of assignments to names, attributes and items."""

import ast
import builtins
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

from paceline.compiler import containers, objects, operators, sources
from paceline.compiler.calls import Calls, Closure, Frame
from paceline.compiler.code import Ref
from paceline.compiler.flow import Place
from paceline.compiler.operators import OPERATORS
from paceline.compiler.sources import Definition
from paceline.compiler.values import (
    ABSENT,
    NONE,
    SPENT,
    Const,
    Container,
    Generator,
    Number,
    Object,
    Record,
    Value,
    is_iterator,
    options_of,
)

Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp

# A message points at the user's line that led into these modules.
_HELPERS = ("paceline.", "gymnasium.spaces", "gymnasium.core", "gymnasium.logger", "gymnasium.utils")
_CONVERSIONS = {ord("s"): str, ord("r"): repr, ord("a"): ascii}


class Expressions(Calls):
    """Evaluates expressions in the current `frame`."""

    frame: Frame

    def for_each(self, iterable: Value, write_body: Callable[[Value], None]) -> None:
        raise NotImplementedError

    @contextlib.contextmanager
    def inside(self, frame: Frame) -> Iterator[None]:
        outer, self.frame = self.frame, frame
        try:
            yield
        finally:
            self.frame = outer

    @contextlib.contextmanager
    def at(self, node: ast.expr | ast.stmt) -> Iterator[None]:
        before, function = (self.site, self.where), self.frame.function
        self.site = (*self.frame.site, id(node))
        if not str(function.__module__).startswith(_HELPERS):
            self.where = Place(sources.file_of(function), node.lineno)
        try:
            yield
        finally:
            self.site, self.where = before

    def value(self, node: ast.expr | None) -> Value:
        if node is None:
            return NONE
        with self.at(node):
            return self._evaluate(node)

    def _evaluate(self, node: ast.expr) -> Value:
        match node:
            case ast.Constant():
                return objects.constant(self, node.value)
            case ast.Name():
                value = self.present(self._variable(node.id), node.id)
                if any(map(is_iterator, options_of(value))) and not self.frame.is_prelude:
                    self.assign_name(node.id, self.select(lambda x: SPENT if is_iterator(x) else x, value))
                return value
            case ast.Attribute():
                return self.present(
                    self.attribute(self.value(node.value), self.mangled(node.attr)), node.attr
                )
            case ast.Subscript():
                return self.get_item(self.value(node.value), self.value(node.slice))
            case ast.Slice():
                return Record(slice, (self.value(node.lower), self.value(node.upper), self.value(node.step)))
            case ast.BinOp():
                return self.operate(OPERATORS[type(node.op)], self.value(node.left), self.value(node.right))
            case ast.UnaryOp(op=ast.Not()):
                return Number(bool, self.negate(self.condition(node.operand)))
            case ast.UnaryOp():
                return self.operate(OPERATORS[type(node.op)], self.value(node.operand))
            case ast.BoolOp():
                return self._short_circuit(isinstance(node.op, ast.And), node.values, self.value)
            case ast.Compare():
                return self._comparisons(self.value(node.left), node.ops, node.comparators)
            case ast.IfExp():
                then, otherwise = (functools.partial(self.value, x) for x in (node.body, node.orelse))
                return self.if_else(self.condition(node.test), then, otherwise)
            case ast.Call():
                return self._call(node)
            case ast.NamedExpr():
                self.assign(node.target, value := self.value(node.value))
                return value
            case ast.Tuple() | ast.List() | ast.Set():
                return self._sequence(node)
            case ast.Dict():
                return self._dict(node)
            case ast.GeneratorExp():
                return self._generator(node)
            case ast.ListComp() | ast.SetComp() | ast.DictComp():
                return self._comprehension(node)
            case ast.Yield() if self.frame.consume:
                self.frame.consume(self.value(node.value))
                return NONE
            case ast.Lambda():
                return self.closure(node)
            case ast.JoinedStr():
                return self.invoke(
                    self.attribute(Const(""), "join"), [Record(tuple, tuple(map(self.value, node.values)))]
                )
            case ast.FormattedValue():
                value = self.value(node.value)
                value = (
                    value
                    if node.conversion < 0
                    else self.invoke(Const(_CONVERSIONS[node.conversion]), [value])
                )
                return self.invoke(
                    Const(format),
                    [value, self.value(node.format_spec or ast.Constant("", lineno=node.lineno))],
                )
        self.leave(f"has the expression `{ast.unparse(node):.40}`. Write it in plainer steps")

    def condition(self, node: ast.expr) -> Ref:
        if isinstance(node, ast.BoolOp):
            is_and = isinstance(node.op, ast.And)
            return self.truth(
                self._short_circuit(is_and, node.values, lambda x: Number(bool, self.condition(x)))
            )
        with self.at(node):
            return self.truth(self.value(node))

    def truth(self, value: Value) -> Ref:
        def test(one: Value) -> Value:
            method = self.own_method(one, "__bool__") or self.own_method(one, "__len__")
            return Number(bool, operators.truth(self, self.invoke(method, [one]) if method else one))

        return operators.truth(self, self.select(test, value))

    def _short_circuit(
        self, is_and: bool, nodes: Sequence[ast.expr], evaluate: Callable[[ast.expr], Value]
    ) -> Value:
        first = evaluate(nodes[0])
        if len(nodes) == 1:
            return first
        goes_on = self.truth(first) if is_and else self.negate(self.truth(first))
        if isinstance(first, Number) and first.kind is bool:
            first = Number(bool, not is_and)
        return self.if_else(goes_on, lambda: self._short_circuit(is_and, nodes[1:], evaluate), lambda: first)

    def _comparisons(self, left: Value, ops: Sequence[ast.cmpop], nodes: Sequence[ast.expr]) -> Value:
        op, node = ops[0], nodes[0]
        is_literal = isinstance(op, ast.In | ast.NotIn) and isinstance(node, ast.Set)
        right = (
            Record(tuple, tuple(map(self.value, getattr(node, "elts", ()))))
            if is_literal
            else self.value(node)
        )
        if isinstance(op, ast.Is | ast.IsNot):
            result = self.select(functools.partial(operators.is_same, self), left, right)
        elif isinstance(op, ast.In | ast.NotIn):
            result = self.contains(right, left)
        else:
            result = self.operate(OPERATORS[type(op)], left, right)
        if isinstance(op, ast.IsNot | ast.NotIn):
            result = Number(bool, self.negate(self.truth(result)))
        if len(ops) == 1:
            return result
        return self.if_else(
            self.truth(result), lambda: self._comparisons(right, ops[1:], nodes[1:]), lambda: result
        )

    def mangled(self, name: str) -> str:
        *outer, _ = (part for part in self.frame.function.__qualname__.split(".") if part != "<locals>")
        is_private = name.startswith("__") and not name.endswith("__") and outer
        return f"_{outer[-1].lstrip('_')}{name}" if is_private else name

    def _owner_of(self, name: str) -> Frame | None:
        frame: Frame | None = self.frame
        while frame and name not in frame.names:
            frame = frame.parent
        return frame

    def _variable(self, name: str) -> Value:
        function = self.frame.function
        if frame := self._owner_of(name):
            return self.variables.get((frame, name), ABSENT)
        if name in function.__code__.co_freevars:
            index = function.__code__.co_freevars.index(name)
            example = (function.__closure__ or ())[index].cell_contents
            if name == "__class__" and isinstance(self.frame.callee, Const):
                return Const(example)
            return self.closure_variable(self._cell(index), (id(function.__code__), name), example)
        if name in function.__globals__:
            return self.global_variable(function.__globals__, name)
        self.require(name != "NotImplemented", "returns NotImplemented")
        return objects.constant(self, vars(builtins)[name]) if name in vars(builtins) else ABSENT

    def _cell(self, index: int) -> Ref:
        if not isinstance(callee := self.frame.callee, Object):
            return self.address_of((self.frame.function.__closure__ or ())[index])
        return self.call(
            "i64", "@PyTuple_GetItem", self.call("i64", "@PyFunction_GetClosure", callee.pointer), index
        )

    def assign(self, target: ast.expr, value: Value) -> None:
        if not isinstance(target, ast.Name | ast.Attribute):
            [value] = self._listed([value])
        match target:
            case ast.Name():
                self.assign_name(target.id, value)
            case ast.Attribute():
                self.set_attribute(self.value(target.value), self.mangled(target.attr), value)
            case ast.Subscript():
                container, index = self.value(target.value), self.value(target.slice)
                with self.at(target):
                    self.set_item(container, index, value)
            case ast.Tuple() | ast.List():
                if any(isinstance(x, ast.Starred) for x in target.elts):
                    value = self.invoke(Const(tuple), [value])
                self.select(functools.partial(self._assign_each, target.elts), value)

    def _assign_each(self, targets: Sequence[ast.expr], value: Value) -> None:
        stars = [index for index, target in enumerate(targets) if isinstance(target, ast.Starred)]
        items = list(self._all_items(value) if stars else self.unpack(value, len(targets)))
        for star in stars:
            self.require((end := star + len(items) - len(targets) + 1) >= star)
            items[star:end] = [containers.new_list(self, items[star:end])]
        for target, item in zip(targets, items, strict=True):
            self.assign(target.value if isinstance(target, ast.Starred) else target, item)

    def assign_name(self, name: str, value: Value) -> None:
        code = self.frame.function.__code__
        if frame := self._owner_of(name):
            self.variables[frame, name] = value
        elif name in code.co_freevars:
            self.sets_globals = True
            self.set_field(self._cell(code.co_freevars.index(name)), "cell_contents", (id(code), name), value)
        else:
            self.set_global(self.frame.function.__globals__, name, value)

    def closure(self, node: Definition) -> Closure:
        names = [x.arg for x in (*node.args.posonlyargs, *node.args.args)]
        given = [*zip(names[::-1], node.args.defaults[::-1], strict=False)]
        given += [
            (x.arg, default)
            for x, default in zip(node.args.kwonlyargs, node.args.kw_defaults, strict=True)
            if default
        ]
        defaults = {name: self.value(default) for name, default in given}
        is_known = self.attempt(lambda: Const([objects.known(self, x) for x in defaults.values()]))
        self.require(bool(is_known), "defines a function whose defaults vary. Pass those as arguments")
        self.frame.capture()
        return Closure(node, self.frame, defaults)

    def _all_items(self, value: Value) -> Sequence[Value]:
        if not isinstance(value, Record):
            self.leave("unpacks with * a sequence whose length varies. Index it instead")
        return value.items

    def _call(self, node: ast.Call) -> Value:
        function, groups, keywords = self.value(node.func), list[Value](), dict[str, Value]()
        if isinstance(function, Const) and function.value is super and not node.args:
            frame = self.frame
            while frame.parent:
                frame = frame.parent
            return self.select(
                lambda kind: Record(super, (kind, frame.first_argument)), self._variable("__class__")
            )
        for argument in node.args:
            if isinstance(argument, ast.Starred):
                groups.append(self.invoke(Const(tuple), [self.value(argument.value)]))
            else:
                groups.append(Record(tuple, (self.value(argument),)))
        for keyword in node.keywords:
            value = self.value(keyword.value)
            keywords |= {keyword.arg: value} if keyword.arg else self.as_keywords(value)

        def call(*tuples: Value) -> Value:
            return self.invoke(function, [x for one in tuples for x in self._all_items(one)], keywords)

        return self.select(call, *groups)

    def _sequence(self, node: ast.Tuple | ast.List | ast.Set) -> Value:
        if not any(isinstance(x, ast.Starred) for x in node.elts):
            items = tuple(map(self.value, node.elts))
            result = containers.new_list(self, items) if isinstance(node, ast.List) else Record(tuple, items)
            return self.invoke(Const(set), [result]) if isinstance(node, ast.Set) else result
        append = functools.partial(self._append, result := containers.new_list(self, ()))
        for part in node.elts:
            if isinstance(part, ast.Starred):
                self.for_each(self.value(part.value), append)
            else:
                append(self.value(part))
        return (
            result
            if isinstance(node, ast.List)
            else self.invoke(Const(set if isinstance(node, ast.Set) else tuple), [result])
        )

    def _append(self, target: Value, item: Value) -> None:
        assert isinstance(target, Container | Object)
        containers.call_method(self, target, "append", [item], {})

    def _dict(self, node: ast.Dict) -> Value:
        table = containers.new_dict(self)
        for key, value in zip(node.keys, node.values, strict=True):
            if key is None:
                self.invoke(self.attribute(table, "update"), [self.value(value)])
            else:
                self.set_item(table, self.value(key), self.value(value))
        return table

    def _comprehension(self, node: Comprehension) -> Value:
        if isinstance(node, ast.DictComp):
            table = containers.new_dict(self)
            self._generator(node).run(lambda pair: self.set_item(table, *self.unpack(pair, 2)))
            return table
        self._generator(node).run(functools.partial(self._append, result := containers.new_list(self, ())))
        return self.invoke(Const(set), [result]) if isinstance(node, ast.SetComp) else result

    def _generator(self, node: Comprehension) -> Generator:
        outer, first = self.frame, self.value(node.generators[0].iter)
        names = frozenset(
            x.id for part in node.generators for x in ast.walk(part.target) if isinstance(x, ast.Name)
        )
        frame = Frame(outer.function, outer.callee, names, outer.site, outer)

        def run(consume: Callable[[Value], None]) -> None:
            def write(parts: Sequence[ast.comprehension], tests: Sequence[ast.expr]) -> None:
                if tests:
                    self.if_else(self.condition(tests[0]), lambda: write(parts, tests[1:]), lambda: None)
                elif parts:
                    iterable = first if parts[0] is node.generators[0] else self.value(parts[0].iter)
                    self.for_each(iterable, functools.partial(take, parts))
                else:
                    results = [node.key, node.value] if isinstance(node, ast.DictComp) else [node.elt]
                    values = tuple(map(self.value, results))
                    consume(Record(tuple, values) if values[1:] else values[0])

            def take(parts: Sequence[ast.comprehension], item: Value) -> None:
                self.assign(parts[0].target, item)
                write(parts[1:], parts[0].ifs)

            with self.inside(frame):
                write(node.generators, ())
            self.forget(frame)

        return Generator(run)

    def forget(self, frame: Frame) -> None:
        """Drops a frame's variables, so that no later branch has to carry them."""
        for name in () if frame.is_captured else frame.names:
            self.variables.pop((frame, name), None)
