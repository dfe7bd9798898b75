"""Finds the syntax tree of a function, and tells whose code it is."""

import ast
import dis
import functools
import linecache
import sysconfig
import types
from collections.abc import Iterator

Definition = ast.FunctionDef | ast.Lambda

_FOREIGN_PACKAGES = {
    "numpy",
    "scipy",
    "pandas",
    "torch",
    "jax",
    "sklearn",
    "matplotlib",
    "pygame",
    "networkx",
}
_SCOPES = (ast.FunctionDef, ast.Lambda, ast.ClassDef)


def is_foreign(function: object) -> bool:
    """Returns whether this is anything but a function whose source the compiler should follow."""
    if not isinstance(function, types.FunctionType):
        return True
    file, package = function.__code__.co_filename, str(function.__module__).partition(".")[0]
    is_standard = file.startswith((sysconfig.get_path("stdlib"), "<frozen")) and "-packages" not in file
    is_generated = file == "<string>" and function.__name__.startswith("__")  # as a dataclass's methods are
    return is_standard or is_generated or package in _FOREIGN_PACKAGES


def name_of(function: object) -> str:
    name = getattr(function, "__qualname__", None) or getattr(function, "__name__", type(function).__name__)
    module = getattr(function, "__module__", None)
    return name if module in (None, "builtins") else f"{module}.{name}".replace("numpy.", "np.")


def definition_of(function: types.FunctionType) -> Definition | None:
    """Returns None if there is no source, or if the file has changed since it was imported."""
    code = function.__code__
    linecache.checkcache(code.co_filename)
    return _definition(code, "".join(linecache.getlines(code.co_filename, function.__globals__)))


@functools.cache
def _definition(code: types.CodeType, source: str) -> Definition | None:
    places = {(line, column) for line, _, column, _ in code.co_positions()}
    found = [
        x
        for x in _definitions(source).get(code.co_firstlineno, ())
        if getattr(x, "name", "<lambda>") == code.co_name
    ]
    if len(found) > 1:  # Several lambdas share the line.
        found = [x for x in found if any(_start_of(part) in places for part in ast.walk(x) if part is not x)]
    return found[-1] if found and _is_source_of(found[-1], code) else None


def _start_of(node: ast.AST) -> tuple[int, int]:
    return getattr(node, "lineno", -1), getattr(node, "col_offset", -1)


@functools.cache
def _definitions(source: str) -> dict[int, list[Definition]]:
    found: dict[int, list[Definition]] = {}
    try:
        tree = ast.parse(source)
    except SyntaxError:
        return found
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            first = min(x.lineno for x in (node, *getattr(node, "decorator_list", ())))
            found.setdefault(first, []).append(node)
    return found


def _is_source_of(node: Definition, code: types.CodeType) -> bool:
    """Returns whether the code has the constants and operators of the source. pytest rewrites asserts."""
    tree = _WithoutAsserts().visit(ast.parse(ast.unparse(node)))
    compiled = compile(ast.fix_missing_locations(tree), "", "exec", dont_inherit=True)
    *_, own = (x for x in compiled.co_consts if isinstance(x, types.CodeType))
    return set(_operations(own)) <= set(_operations(code))


class _WithoutAsserts(ast.NodeTransformer):
    def visit_Assert(self, node: ast.Assert | ast.Nonlocal) -> ast.Pass:
        return ast.Pass()

    visit_Nonlocal = visit_Assert  # It would not compile outside its function.


def _operations(code: types.CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        is_number = instruction.opname.startswith("LOAD_") and type(instruction.argval) in (int, float)
        if instruction.opname == "BINARY_OP" or (is_number and "CONST" in instruction.opname):
            yield instruction.argrepr


@functools.cache
def assigned_names(node: Definition) -> frozenset[str]:
    """Returns the names of a function's own variables."""
    names = {argument.arg for argument in ast.walk(node.args) if isinstance(argument, ast.arg)}
    outer, pending = set[str](), list[ast.AST](node.body if isinstance(node.body, list) else [node.body])
    while pending:
        match part := pending.pop():
            case ast.Global() | ast.Nonlocal():
                outer.update(part.names)
            case ast.Name(ctx=ast.Store() | ast.Del()):
                names.add(part.id)
            case ast.FunctionDef() | ast.MatchAs() if part.name:
                names.add(part.name)
            case ast.alias():
                names.add(part.asname or part.name.partition(".")[0])
        if isinstance(part, ast.comprehension):
            pending += [part.iter, *part.ifs]
        elif not isinstance(part, _SCOPES):
            pending += ast.iter_child_nodes(part)
    return frozenset(names - outer)
