"""Writes the code of statements, and of whole functions."""

import ast
import functools
import importlib
import itertools
from collections.abc import Callable, Sequence

import numpy as np

from paceline.compiler import containers
from paceline.compiler.calls import FRAME_NUMBERS, REMOVE_IT, Frame
from paceline.compiler.code import RAISES, Cell, PathEnded, Ref
from paceline.compiler.containers import Items
from paceline.compiler.expressions import Expressions
from paceline.compiler.flow import Edge
from paceline.compiler.operators import OPERATORS
from paceline.compiler.profiles import Knowledge
from paceline.compiler.sources import Definition
from paceline.compiler.values import ABSENT, SPENT, Const, Generator, NotNative, Number, Value, kind_of

_JUMPS = (ast.Return, ast.Break, ast.Continue)
_MAX_LINES = 150_000
_MAX_UNROLLED, _MAX_UNROLLED_LIST = 16, 128
_MAX_TURNS = 10**7  # Compiled code cannot be interrupted, so an endless loop is left to Python.


class Interpreter(Expressions):
    """Compiles functions by running their source on values. Any line that it cannot compile gives up."""

    def __init__(self, knowledge: Knowledge) -> None:
        super().__init__(knowledge)
        self.frame, self.site = Frame(_nothing, Const(_nothing), frozenset(), ()), (0,)  # type: ignore[arg-type]
        self._copies = 1

    def run(self, frame: Frame, node: Definition) -> Value:
        with self.inside(frame):
            if isinstance(node, ast.Lambda):
                result = self.value(node.body)
            else:
                with self.ending_in(frame.returns):
                    self._block(node.body)
                result = self.join(frame.returns)
        self.forget(frame)
        return result

    def _block(self, statements: Sequence[ast.stmt]) -> None:
        for statement in statements:
            with self.at(statement):
                self.require(
                    len(self.lines) < _MAX_LINES, "makes too much code. Use arrays for its long lists"
                )
                take_back = self.checkpoint()
                try:
                    self._statement(statement)
                except PathEnded:
                    raise
                except Exception as error:
                    if isinstance(error, NotNative) and self.frame.is_prelude:
                        raise
                    take_back()
                    self.leave(f"is beyond the compiler ({error!r:.80}). Write it in plainer steps")

    def _statement(self, node: ast.stmt) -> None:
        match node:
            case ast.Expr():
                self.value(node.value)
            case ast.Assign() | ast.AnnAssign() if node.value:
                value = self.value(node.value)
                for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                    self.assign(target, value)
            case ast.AugAssign():
                self._update(node)
            case ast.Return():
                if isinstance(value := self.value(node.value), Generator):
                    self.frame.capture()
                self._jump(self.frame.returns, value)
            case ast.Break() | ast.Continue():
                self._jump(self.frame.loops[-1][isinstance(node, ast.Continue)])
            case ast.If():
                self.if_else(
                    self.condition(node.test),
                    lambda: self._block(node.body),
                    lambda: self._block(node.orelse),
                )
            case ast.For() | ast.While():
                self._loop(node)
            case ast.Match():
                self._match(self.value(node.subject), node.cases)
            case ast.Assert():
                reason = RAISES if self.frame.is_prelude else "fails an assertion"
                self.require(not __debug__ or self.condition(node.test), reason)
            case ast.Raise(exc=ast.Name("NotImplementedError")) if self.frame.is_prelude:
                raise NotNative
            case ast.Raise(exc=ast.Call(args=[ast.Constant(str(reason))])) if self.frame.is_prelude:
                self.leave(reason)
            case ast.Raise():
                self.leave("raises an exception")
            case ast.Try() if not node.finalbody or not any(isinstance(x, _JUMPS) for x in ast.walk(node)):
                self._block([*node.body, *node.orelse, *node.finalbody])  # Python runs any handler.
            case ast.With() if all(map(self._only_hides_warnings, node.items)):
                self._block(node.body)
            case ast.Delete():
                for target in node.targets:
                    self._delete(target)
            case ast.FunctionDef(decorator_list=[]):
                self.assign_name(node.name, self.closure(node))
            case ast.Import() | ast.ImportFrom(level=0):
                self._import(node)
            case ast.Pass() | ast.Global() | ast.Nonlocal() | ast.AnnAssign():
                pass
            case _:
                self.leave(f"has a kind of statement that is outside the compiled subset. {REMOVE_IT}")

    def _jump(self, edges: list[Edge], result: Value | None = None) -> None:
        edges.append(self.depart(result))
        raise PathEnded

    def _update(self, node: ast.AugAssign) -> None:
        op, target = OPERATORS[type(node.op)], node.target
        if isinstance(target, ast.Name):
            self.assign(target, self.operate_in_place(op, self.value(target), self.value(node.value)))
            return
        owner = self.value(target.value)
        if isinstance(target, ast.Attribute):
            before = self.present(self.attribute(owner, name := self.mangled(target.attr)), name)
            self.set_attribute(owner, name, self.operate_in_place(op, before, self.value(node.value)))
            return
        index = self.value(target.slice)
        with self.at(target):
            before = self.get_item(owner, index)
        self.set_item(owner, index, self.operate_in_place(op, before, self.value(node.value)))

    def _delete(self, target: ast.expr) -> None:
        if isinstance(target, ast.Subscript):
            self.invoke(self.attribute(self.value(target.value), "__delitem__"), [self.value(target.slice)])
        elif isinstance(target, ast.Name) and target.id in self.frame.names:
            self.assign_name(target.id, ABSENT)
        else:
            self.leave("deletes an attribute. Set it to None instead")

    def _import(self, node: ast.Import | ast.ImportFrom) -> None:
        for alias in node.names:
            if isinstance(node, ast.ImportFrom):
                module = Const(importlib.import_module(str(node.module)))
                self.assign_name(alias.asname or alias.name, self.attribute(module, alias.name))
            else:
                name = alias.name if alias.asname else alias.name.partition(".")[0]
                self.assign_name(alias.asname or name, Const(importlib.import_module(name)))

    def _only_hides_warnings(self, item: ast.withitem) -> bool:
        if not isinstance(call := item.context_expr, ast.Call) or "raise" in ast.unparse(call):
            return False
        return isinstance(function := self.value(call.func), Const) and function.value is np.errstate

    def _match(self, subject: Value, cases: Sequence[ast.match_case]) -> None:
        if cases:
            fits, guard = self._fits(subject, cases[0].pattern), cases[0].guard
            if guard:
                fits = self.truth(
                    self.if_else(
                        fits, lambda: Number(bool, self.condition(guard)), lambda: Number(bool, False)
                    )
                )
            self.if_else(fits, lambda: self._block(cases[0].body), lambda: self._match(subject, cases[1:]))

    def _fits(self, subject: Value, pattern: ast.pattern) -> Ref:
        match pattern:
            case ast.MatchValue():
                return self.truth(self.operate(OPERATORS[ast.Eq], subject, self.value(pattern.value)))
            case ast.MatchOr():
                return functools.reduce(self.either, [self._fits(subject, x) for x in pattern.patterns])
            case ast.MatchAs(pattern=None):
                if pattern.name:
                    self.assign_name(pattern.name, subject)
                return True
        self.leave("matches a pattern other than a value. Use if instead")

    def _loop(self, node: ast.For | ast.While) -> None:
        frame, breaks = self.frame, list[Edge]()

        def write_body(item: Value | None = None) -> None:
            continues: list[Edge] = []
            frame.loops.append((breaks, continues))
            try:
                with self.ending_in(continues):
                    if item and isinstance(node, ast.For):
                        self.assign(node.target, item)
                    self._block(node.body)
            finally:
                frame.loops.pop()
            self.join(continues)

        with self.ending_in(breaks):
            if isinstance(node, ast.For):
                self.for_each(self.value(node.iter), write_body)
            else:
                self._repeat(lambda _: self.condition(node.test), lambda _: write_body(), _MAX_TURNS)
            self._block(node.orelse)
        self.join(breaks)

    def for_each(self, iterable: Value, write_body: Callable[[Value], None]) -> None:
        consumer = self.frame

        def consume(item: Value) -> None:
            with self.inside(consumer):
                write_body(item)

        def iterate(one: Value) -> None:
            self.require(
                one is not SPENT, "uses an iterator twice, or one that a branch chose. Make it a list"
            )
            if isinstance(one, Generator):
                one.run(consume)
                return None
            try:
                items = containers.items_of(self, one)
            except NotNative:
                self.leave(f"iterates over a {kind_of(one).__name__}. Use a list, a range or an array")
            count, most = items.length(), _MAX_UNROLLED if items.is_uniform else _MAX_UNROLLED_LIST
            if not isinstance(count, str) and (count <= 2 or count * self._copies <= most):
                return self._unroll(items, int(count), write_body)
            return self._repeat(
                lambda i: self.compare("slt", i, items.length()), lambda i: write_body(items.item(i))
            )

        self.select(iterate, iterable)

    def _unroll(self, items: Items, count: int, write_body: Callable[[Value], None]) -> None:
        """Writes the body once for each item, so that each turn may have types and sizes of its own."""
        before, self._copies = self._copies, self._copies * max(count, 1)
        try:
            for index in itertools.takewhile(lambda i: i < int(items.length()), range(_MAX_UNROLLED_LIST)):
                write_body(items.item(index))
            self.require(int(items.length()) <= _MAX_UNROLLED_LIST)
        finally:
            self._copies = before

    def _repeat(
        self, goes_on: Callable[[Ref], Ref], write_body: Callable[[Ref], None], most: int = 0
    ) -> None:
        counter, ends = Cell(self, "i64", 0), list[Edge]()

        def write_turn() -> None:
            counter.set(self.add(index := counter.get(), 1))
            self.require(not most or self.compare("slt", index, most), "loops too long")
            self.if_else(goes_on(index), lambda: None, lambda: self._jump(ends))
            write_body(index)

        newest = next(FRAME_NUMBERS)
        self.loop(write_turn, lambda key: isinstance(key, tuple) and key[0].number < newest)
        self.join(ends)


def _nothing() -> None:
    """Is the function of the outermost frame."""
