"""Finds the syntax tree of a function, and tells whose code it is."""

import ast
import dis
import functools
import inspect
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
_FOUND: dict[types.CodeType, Definition | None] = {}
_SCOPES = (ast.FunctionDef, ast.Lambda, ast.ClassDef)


def file_of(function: types.FunctionType) -> str:
    """Returns where a function is defined. Code that was pickled for a worker has lost its file's name."""
    file = function.__code__.co_filename
    return str(function.__globals__.get("__file__", file)) if file == "<dynamic-code>" else file


def is_generated(function: object) -> bool:
    """Returns whether `dataclasses` has written this method."""
    return isinstance(function, types.FunctionType) and function.__code__.co_qualname.startswith(
        "__create_fn__"
    )


def is_foreign(function: object) -> bool:
    """Returns whether this is anything but a function whose source the compiler should follow."""
    if not isinstance(function, types.FunctionType):
        return True
    file, package = file_of(function), str(function.__module__).partition(".")[0]
    is_standard = file.startswith((sysconfig.get_path("stdlib"), "<frozen")) and "-packages" not in file
    return is_standard or is_generated(function) or package in _FOREIGN_PACKAGES


def is_numpys(function: object) -> bool:
    return str(getattr(function, "__module__", type(function).__module__)).startswith("numpy")


def name_of(function: object) -> str:
    name = getattr(
        function, "__name__" if inspect.isbuiltin(function) else "__qualname__", type(function).__name__
    )
    module = getattr(function, "__module__", None)
    return name if module in (None, "builtins") else f"{module}.{name}".replace("numpy.", "np.")


def definition_of(function: types.FunctionType) -> Definition | None:
    """Returns None if there is no source, or if the file has changed since it was imported."""
    if (code := function.__code__) not in _FOUND:  # The file may be edited while a run goes on.
        linecache.checkcache(file := file_of(function))
        _FOUND[code] = _definition(code, "".join(linecache.getlines(file, function.__globals__)))
    return _FOUND[code]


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
    """Tells if the code has the source's numbers, attributes and operators. pytest rewrites asserts."""
    tree = _WithoutAsserts().visit(ast.parse(ast.unparse(node)))
    compiled = compile(ast.fix_missing_locations(tree), "", "exec", dont_inherit=True)
    *_, own = (x for x in compiled.co_consts if isinstance(x, types.CodeType))
    return set(_operations(own)) <= set(_operations(code))


class _WithoutAsserts(ast.NodeTransformer):
    def visit_Assert(self, node: ast.Assert | ast.Nonlocal) -> ast.Pass:
        return ast.Pass()

    visit_Nonlocal = visit_Assert  # It would not compile outside its function.


def _operations(code: types.CodeType) -> Iterator[object]:
    for one in dis.get_instructions(code):
        is_number = "LOAD_CONST" in one.opname and type(one.argval) in (int, float)
        is_attribute = one.opname.endswith(("_ATTR", "_METHOD")) and not one.argval.startswith("__")
        if is_number or is_attribute or one.opname in ("BINARY_OP", "COMPARE_OP"):
            yield one.argval if is_attribute else (one.opname, one.argval)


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
