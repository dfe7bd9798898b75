"""Reads an env's source for state that all envs of a process would share, however late in a run.

A rehearsal shows only what the first steps do. This looks for the usual ways to change an object that all
envs can reach, and errs towards finding one, which costs only speed.
"""

import ast
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path

from paceline.envs import user_files
from paceline.envs.spreading import aliases
from paceline.envs.spreading.aliases import Aliases, Function, Sharing, name_called_by, path_of

_MUTATORS = frozenset(
    "append appendleft extend extendleft insert add update setdefault pop popleft popitem remove discard "  # noqa: SIM905
    "clear sort reverse rotate fill put put_nowait get_nowait send".split()
)
_MUTATING_FUNCTIONS = ("next", "setattr", "delattr", "heappush", "heappop", "shuffle", "copyto")
_STATEFUL_MAKERS = frozenset({"default_rng", "RandomState", "Random", "Generator", "count", "cycle", "iter"})
_GLOBAL_RNG = re.compile(r"(numpy\.)?random(\.(?!default_rng$|bit_generator$)[a-z]\w*)?|torch\.rand\w*")


def find_in(files: Iterable[Path], arguments: Collection[str] = ()) -> str | None:
    """Returns what ties envs together, in a clause that begins with its file's name.

    `arguments` names the keyword arguments for which every env is given the same object.
    """
    modules = {user_files.syntax_tree(path.read_bytes()): path.name for path in files}
    scanner = _Scanner(list(modules), arguments)
    return next(
        (f"{name} {found}" for module, name in modules.items() for found in scanner.scan(module)), None
    )


class _Scanner:
    """Knows what the names in some modules stand for."""

    def __init__(self, modules: list[ast.Module], arguments: Collection[str]) -> None:
        self._aliases = Aliases(modules, arguments)
        functions = [function for own in self._aliases.functions.values() for function in own]
        classes = [node for module in modules for node in ast.walk(module) if isinstance(node, ast.ClassDef)]
        variables = [pair for scope in (*modules, *classes) for pair in aliases.variables_of(scope)]
        self._variables = {name for name, _ in variables}
        self._makers = _makers_among(classes, functions)
        self._stateful = {name for name, value in variables if self._is_stateful(value)}
        """Names the objects that change whenever they are used, such as an RNG."""
        self._stateful |= {x.name for x in functions if x.is_cached and x.name in self._makers}

    def scan(self, module: ast.Module) -> Iterator[str]:
        """Yields each way in which the module's functions share state."""
        imports = dict(_imports_in(module))
        for function in self._aliases.functions[module]:
            for name, value in function.defaults():
                if self._is_stateful(value):
                    yield f"has a default for {name}, which all envs share"
            owners = {node.value for node in function.nodes if isinstance(node, ast.Attribute)}
            for node in function.nodes:
                if isinstance(node, ast.Global):
                    yield f"changes the global variable {node.names[0]}"
                if isinstance(node, ast.Name | ast.Attribute):
                    root, *rest = path_of(node)
                    imported = "" if root in function.locals else imports.get(root, "")
                    full = ".".join([imported or f".{root}", *rest])
                    if node not in owners and _GLOBAL_RNG.fullmatch(full):
                        yield f"draws from a global random number generator, with {ast.unparse(node)}"
                    if full.rpartition(".")[2] in self._stateful and self._is_shared(node, function):
                        yield f"uses {ast.unparse(node)}, which all envs share"
                if isinstance(node, ast.Call) and _lacks_its_rng(node, imports):
                    yield f"draws from a global random number generator, with {ast.unparse(node.func)}"
                if changed := self._shared_object_changed_by(node, function, imports):
                    yield f"changes {ast.unparse(changed)}, which all envs share"

    def _shared_object_changed_by(
        self, node: ast.AST, function: Function, imports: Mapping[str, str]
    ) -> ast.expr | None:
        if isinstance(node, ast.AugAssign):
            least = Sharing.VALUE if aliases.is_container(node.value) else Sharing.CONTAINER
            return node.target if self._aliases.sharing_of(node.target, function) >= least else None
        if not ((changed := _changed_by(node)) and self._is_shared(changed, function)):
            return None
        root, *rest = path_of(changed)
        is_module = imports.get(root) and "." not in imports[root] and self._variables.isdisjoint(rest)
        return None if isinstance(node, ast.Call) and is_module else changed  # as in np.append

    def _is_shared(self, node: ast.expr, function: Function) -> bool:
        return self._aliases.sharing_of(node, function) >= Sharing.VALUE

    def _is_stateful(self, value: ast.AST) -> bool:
        if isinstance(value, ast.Call):
            return name_called_by(value) in self._makers
        return aliases.is_container(value) and any(map(self._is_stateful, ast.iter_child_nodes(value)))


def _makers_among(classes: list[ast.ClassDef], functions: list[Function]) -> set[str]:
    """Names the classes and functions that make an object which changes as it is used."""
    makers = {*_STATEFUL_MAKERS, *(kind.name for kind in classes if _changes_itself(kind))}
    makers |= {x.name for x in functions if any(isinstance(y, ast.Nonlocal | ast.Yield) for y in x.nodes)}
    made_of = [(kind.name, path_of(base)[-1]) for kind in classes for base in kind.bases]
    for function in functions:
        results = [node.value for node in function.nodes if isinstance(node, ast.Return)]
        made_of += [(function.name, name_called_by(result)) for result in results]
    while more := {name for name, part in made_of if part in makers} - makers - {""}:
        makers |= more
    return makers - {""}


def _changed_by(node: ast.AST) -> ast.expr | None:
    """Returns the object that this node changes in place, if it does."""
    if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
        return node.value
    if isinstance(node, ast.Call) and node.args and name_called_by(node) in _MUTATING_FUNCTIONS:
        return node.args[0]
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in _MUTATORS:
        return node.func.value
    return None


def _changes_itself(kind: ast.ClassDef) -> bool:
    """Returns whether a class's instances change after they are built, or hold what does, such as an RNG."""
    for method in map(Function, aliases.functions_in(kind)):
        if method.name.endswith("_init__"):
            if any(name_called_by(node) in _STATEFUL_MAKERS for node in method.nodes):
                return True
        elif any(path_of(changed)[0] == "self" for changed in map(_changed_by, method.nodes) if changed):
            return True
    return False


def _lacks_its_rng(call: ast.Call, imports: Mapping[str, str]) -> bool:
    """Returns whether this may be SciPy's `rvs` or pandas's `sample`, which default to NumPy's global RNG."""
    *owner, name = path_of(call.func)
    is_of_table = "pandas" in imports.values() and owner and "space" not in owner[-1]
    draws = name == "rvs" or (name == "sample" and bool(is_of_table))
    return draws and all(keyword.arg != "random_state" for keyword in call.keywords)


def _imports_in(module: ast.Module) -> Iterator[tuple[str, str]]:
    """Yields each imported name, and the dotted path that it stands for."""
    for node in ast.walk(module):
        if isinstance(node, ast.Import):
            for alias in node.names:
                package = alias.name.partition(".")[0]
                yield alias.asname or package, alias.name if alias.asname else package
        elif isinstance(node, ast.ImportFrom):
            yield from ((x.asname or x.name, f"{node.module}.{x.name}") for x in node.names)
