"""Reads an env's source for state that all envs of a process would share, however late in a run.

A rehearsal shows only what the first steps do. This looks for the usual ways to change a module's or a
class's variables, and errs towards finding one, which costs only speed.
"""

import ast
import functools
import re
from collections.abc import Iterator

_MUTATORS = frozenset(
    "append appendleft extend extendleft insert add update setdefault pop popleft popitem remove discard "  # noqa: SIM905
    "clear sort reverse rotate fill put put_nowait get_nowait send".split()
)
_MUTATING_FUNCTIONS = ("next", "setattr", "delattr", "heappush", "heappop", "shuffle", "copyto")
_STATEFUL_MAKERS = frozenset({"default_rng", "RandomState", "Random", "Generator", "count", "cycle", "iter"})
_GLOBAL_RNG = re.compile(r"(numpy\.)?random\.(?!default_rng$|bit_generator$)[a-z]\w*|torch\.rand\w*")
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


@functools.lru_cache(maxsize=256)
def find_in(code: str) -> str | None:
    """Returns what this module's functions do that ties envs together, as the end of a sentence."""
    module = _Module(ast.parse(code))
    return next((found for function in _functions_in(module.tree) for found in module.scan(function)), None)


class _Module:
    """Knows what a module's names stand for."""

    def __init__(self, tree: ast.Module) -> None:
        self.tree, nodes = tree, list(ast.walk(tree))
        self._modules: dict[str, str] = {}
        self._imported: dict[str, str] = {}
        for node in nodes:
            if isinstance(node, ast.Import):
                for alias in node.names:
                    package = alias.name.partition(".")[0]
                    self._modules[alias.asname or package] = alias.name if alias.asname else package
            elif isinstance(node, ast.ImportFrom):
                self._imported |= {x.asname or x.name: f"{node.module}.{x.name}" for x in node.names}
        classes = [node for node in nodes if isinstance(node, ast.ClassDef)]
        assigned = {x.attr for node in nodes for x in _targets_of(node) if isinstance(x, ast.Attribute)}
        self._of_classes = {name for own in classes for name, _ in _variables_of(own)} - assigned
        makers = _STATEFUL_MAKERS | {own.name for own in classes if _changes_itself(own)}
        self._stateful = {
            name
            for scope in (tree, *classes)
            for name, value in _variables_of(scope)
            if isinstance(value, ast.Call) and _path_of(value.func)[-1] in makers
        }

    def scan(self, function: ast.AST) -> Iterator[str]:
        """Yields each way in which a function, or one within it, shares state."""
        nodes = list(ast.walk(function))
        own = {node.arg for node in nodes if isinstance(node, ast.arg)} - {"cls"}
        own |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
        for node in nodes:
            if isinstance(node, ast.Global):
                yield f"changes the global variable {node.names[0]}"
            if isinstance(node, ast.Name | ast.Attribute):
                root, *rest = path = _path_of(node)
                full = ".".join([self._modules.get(root) or self._imported.get(root, ""), *rest])
                if root not in own and _GLOBAL_RNG.fullmatch(full):
                    yield f"draws from a global random number generator, with {ast.unparse(node)}"
                if path[-1] in self._stateful and self._is_shared(path, own):
                    yield f"uses {ast.unparse(node)}, which all envs share"
            if (changed := _changed_by(node)) and self._is_shared(path := _path_of(changed), own):
                is_librarys_function = (
                    isinstance(node, ast.Call) and len(path) == 1 and path[0] in self._modules
                )
                if not is_librarys_function:  # such as np.append
                    yield f"changes {ast.unparse(changed)}, which all envs share"

    def _is_shared(self, path: list[str], own: set[str]) -> bool:
        root, first = path[0], path[1] if len(path) > 1 else ""
        if root == "self":
            return first == "__class__" or first in self._of_classes
        return bool(root) and root not in own


def _changed_by(node: ast.AST) -> ast.expr | None:
    """Returns the object that this node changes in place, if it does."""
    if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
        return node.value
    if isinstance(node, ast.Call) and node.args and _path_of(node.func)[-1] in _MUTATING_FUNCTIONS:
        return node.args[0]
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in _MUTATORS:
        return node.func.value
    return None


def _changes_itself(kind: ast.ClassDef) -> bool:
    """Returns whether a class's instances change after they are built."""
    methods = [x for x in _functions_in(kind) if not getattr(x, "name", "").endswith("_init__")]
    changed = (_changed_by(node) for method in methods for node in ast.walk(method))
    return any(_path_of(one)[0] == "self" for one in changed if one)


def _path_of(node: ast.expr) -> list[str]:
    """Returns the names in `a.b[i].c`. The first is empty if it is a value that was just made."""
    if isinstance(node, ast.Attribute):
        return [*_path_of(node.value), node.attr]
    if isinstance(node, ast.Subscript):
        return _path_of(node.value)
    if isinstance(node, ast.Call) and (called := _path_of(node.func)) in (["type"], ["globals"]):
        return called
    return [node.id if isinstance(node, ast.Name) else ""]


def _functions_in(scope: ast.AST) -> Iterator[ast.AST]:
    """Yields the outermost functions. Other code runs only on import, alike in every process."""
    for child in ast.iter_child_nodes(scope):
        yield from [child] if isinstance(child, _FUNCTIONS) else _functions_in(child)


def _variables_of(scope: ast.AST) -> Iterator[tuple[str, ast.expr]]:
    for statement in ast.iter_child_nodes(scope):
        if isinstance(statement, ast.Assign | ast.AnnAssign) and (value := statement.value):
            yield from ((x.id, value) for x in _targets_of(statement) if isinstance(x, ast.Name))


def _targets_of(node: ast.AST) -> list[ast.expr]:
    """Returns what an assignment binds anew."""
    if not isinstance(node, ast.Assign | ast.AnnAssign):
        return []
    targets = node.targets if isinstance(node, ast.Assign) else [node.target]
    return [part for target in targets for part in getattr(target, "elts", [target])]
