"""Works out, from source alone, which expressions may stand for an object that all envs share.

Such an object starts as a variable of a module or a class, or as a default argument. It is followed through
assignments, loops, calls and shallow copies. Attributes and functions are known only by their names.
"""

import ast
import collections
import enum
from collections.abc import Collection, Iterator, Sequence

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_DISPLAYS = (ast.List, ast.Dict, ast.Set, ast.ListComp, ast.DictComp, ast.SetComp)
_CONTAINERS = ("list", "dict", "set", "deque", "defaultdict", "Counter", "array", "zeros", "ones", "full")
_SHALLOW_COPIES = ("copy", "list", "dict", "sorted", "reversed", "enumerate", "zip")


class Sharing(enum.IntEnum):
    """Says how much of a value all envs have in common."""

    NONE = 0
    ITEMS = 1
    """It is a shallow copy of a nested container."""
    VALUE = 2
    """It is shared, but may be a number, which `+=` does not change."""
    CONTAINER = 3
    NESTED = 4


class Function:
    """Holds an outermost function. The names of the functions within it count as its own."""

    def __init__(self, node: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda) -> None:
        self.node, self.nodes, self.name = node, list(ast.walk(node)), getattr(node, "name", "")
        self.parameters = [x.arg for x in (*node.args.posonlyargs, *node.args.args, *node.args.kwonlyargs)]
        own = [x.arg for x in self.nodes if isinstance(x, ast.arg)]
        own += [x.id for x in self.nodes if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store)]
        own += [x.name for x in self.nodes[1:] if isinstance(x, ast.FunctionDef)]
        self.locals = {name: Sharing.VALUE if name == "cls" else Sharing.NONE for name in own}

    @property
    def is_cached(self) -> bool:
        """Is true if every caller gets the same result, as from `functools.cache`."""
        return "self" not in self.parameters and bool({"cache", "lru_cache"} & _decorators_of(self.node))

    def defaults(self) -> Iterator[tuple[str, ast.expr]]:
        args = self.node.args
        yield from zip(
            reversed([x.arg for x in args.posonlyargs + args.args]), args.defaults[::-1], strict=False
        )
        yield from (
            (x.arg, value) for x, value in zip(args.kwonlyargs, args.kw_defaults, strict=True) if value
        )


class Aliases:
    """Follows shared objects through these modules. Parameters named in `arguments` are given one."""

    def __init__(self, modules: Sequence[ast.Module], arguments: Collection[str]) -> None:
        self.functions = {module: list(map(Function, functions_in(module))) for module in modules}
        self._globals = {name: _kind_of(x) for module in modules for name, x in variables_of(module)}
        self._members = collections.defaultdict(lambda: Sharing.NONE, {"__class__": Sharing.VALUE})
        """Has the attributes, and the results of functions."""
        self._callees = collections.defaultdict[str, list[Function]](list)
        functions = [function for own in self.functions.values() for function in own]
        for module in modules:
            self._add_classes(module)
        for function in functions:
            self._callees[function.name].append(function)
            function.locals |= {name: _kind_of(x) for name, x in function.defaults() if is_container(x)}
            function.locals |= {name: Sharing.NESTED for name in function.parameters if name in arguments}
            if function.is_cached:
                self._members[function.name] = Sharing.VALUE
        self._has_grown = True
        while self._has_grown:
            self._has_grown = False
            for function in functions:
                for node in function.nodes:
                    self._follow(node, function)

    def sharing_of(self, node: ast.expr, function: Function) -> Sharing:
        match node:
            case ast.Name(id=name):
                return function.locals.get(name, self._globals.get(name, Sharing.VALUE))
            case ast.Attribute(value=owner, attr=name):
                is_shared = self.sharing_of(owner, function)
                return max(
                    self._members[name], self._globals.get(name, Sharing.VALUE) if is_shared else Sharing.NONE
                )
            case ast.Subscript(value=whole, slice=ast.Slice()):
                return self._shallow_copy_of([whole], function)
            case ast.Subscript(value=whole):
                return _item_of(self.sharing_of(whole, function))
            case ast.IfExp(body=first, orelse=second):
                return max(self.sharing_of(first, function), self.sharing_of(second, function))
            case ast.BoolOp(values=values):
                return max(self.sharing_of(value, function) for value in values)
            case ast.Dict(keys=keys, values=values):  # as in {**DEFAULTS}
                return self._shallow_copy_of(
                    [x for key, x in zip(keys, values, strict=True) if not key], function
                )
            case ast.Call():
                return self._result_of(node, function)
        return Sharing.NONE

    def _result_of(self, call: ast.Call, function: Function) -> Sharing:
        name, owners = (
            path_of(call.func)[-1],
            [call.func.value] if isinstance(call.func, ast.Attribute) else [],
        )
        if name in ("type", "globals") and not owners:
            return Sharing.VALUE
        if name in _SHALLOW_COPIES:
            return self._shallow_copy_of(owners + call.args, function)
        if name == "choice":
            return _item_of(self._shallow_copy_of(call.args, function))
        if name in ("get", "values", "items") and owners:
            return _item_of(self.sharing_of(owners[0], function))
        return self._members[name] if name in self._callees else Sharing.NONE

    def _shallow_copy_of(self, sources: list[ast.expr], function: Function) -> Sharing:
        is_nested = any(self.sharing_of(x, function) in (Sharing.ITEMS, Sharing.NESTED) for x in sources)
        return Sharing.ITEMS if is_nested else Sharing.NONE

    def _add_classes(self, module: ast.Module) -> None:
        """Notes each class's constructor, and its variables, unless instances get their own of that name."""
        nodes = list(ast.walk(module))
        assigned = {x.attr for node in nodes for x in _targets_of(node) if isinstance(x, ast.Attribute)}
        for kind in (node for node in nodes if isinstance(node, ast.ClassDef)):
            for name, value in variables_of(kind):
                is_own = (
                    name in assigned or isinstance(value, ast.Constant) or name_called_by(value) == "field"
                )
                self._members[name] = max(self._members[name], Sharing.NONE if is_own else _kind_of(value))
            self._callees[kind.name] += [
                x for x in self.functions[module] if x.name == "__init__" and x.node in kind.body
            ]

    def _follow(self, node: ast.AST, function: Function) -> None:
        """Passes on the sharing of any value that this node assigns, returns or gives to a function."""
        match node:
            case ast.Assign(value=value) | ast.AnnAssign(value=ast.expr() as value):
                for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                    self._assign(target, value, function)
            case ast.NamedExpr(target=name, value=value):
                self._assign(name, value, function)
            case ast.For(target=target, iter=whole) | ast.comprehension(target=target, iter=whole):
                self._bind(target, _item_of(self.sharing_of(whole, function)), function)
            case ast.Return(value=ast.expr() as value):
                self._grow(self._members, function.name, self.sharing_of(value, function))
            case ast.Call() if (called := name_called_by(node)) != "__init__":  # which could be any class's
                for callee in self._callees.get(called, ()):
                    names = [x for x in callee.parameters if x not in ("self", "cls")]
                    given = [*zip(names, node.args, strict=False), *((x.arg, x.value) for x in node.keywords)]
                    for parameter, value in given:
                        if parameter and parameter in names:
                            self._grow(callee.locals, parameter, self.sharing_of(value, function))

    def _assign(self, target: ast.expr, value: ast.expr, function: Function) -> None:
        if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
            for part, own in zip(target.elts, value.elts, strict=False):
                self._assign(part, own, function)
        else:
            self._bind(target, self.sharing_of(value, function), function)

    def _bind(self, target: ast.expr, sharing: Sharing, function: Function) -> None:
        if isinstance(target, ast.Name):
            self._grow(function.locals, target.id, sharing)
        elif isinstance(target, ast.Attribute):
            self._grow(self._members, target.attr, sharing)
        for part in getattr(target, "elts", ()):
            self._bind(part, _item_of(sharing), function)

    def _grow(self, table: dict[str, Sharing], name: str, sharing: Sharing) -> None:
        if sharing > table[name]:
            table[name], self._has_grown = sharing, True


def path_of(node: ast.expr) -> list[str]:
    """Returns the names in `a.b[i].c`. The first is empty if it is a value that was just made."""
    if isinstance(node, ast.Attribute):
        return [*path_of(node.value), node.attr]
    if isinstance(node, ast.Subscript):
        return path_of(node.value)
    return [node.id if isinstance(node, ast.Name) else ""]


def name_called_by(node: ast.AST | None) -> str:
    """Returns `zeros` for `np.zeros(3)`, and "" for what is not a call."""
    return path_of(node.func)[-1] if isinstance(node, ast.Call) else ""


def functions_in(scope: ast.AST) -> Iterator[ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda]:
    """Yields the outermost functions. Other code runs only on import, alike in every process."""
    for child in ast.iter_child_nodes(scope):
        yield from [child] if isinstance(child, _FUNCTIONS) else functions_in(child)


def variables_of(scope: ast.AST) -> Iterator[tuple[str, ast.expr]]:
    """Yields the name and value of each variable of a module or a class, also under an `if` or a `try`."""
    for statement in ast.iter_child_nodes(scope):
        if isinstance(statement, ast.Assign | ast.AnnAssign) and (value := statement.value):
            yield from ((x.id, value) for x in _targets_of(statement) if isinstance(x, ast.Name))
        elif not isinstance(statement, (*_FUNCTIONS, ast.ClassDef)):
            yield from variables_of(statement)


def is_container(value: ast.AST) -> bool:
    if isinstance(value, ast.BinOp):  # as in [0] * 4
        return is_container(value.left) or is_container(value.right)
    return isinstance(value, _DISPLAYS) or name_called_by(value) in _CONTAINERS


def _kind_of(value: ast.expr) -> Sharing:
    """Returns the sharing of a variable that all envs can reach, from the expression that makes it."""
    if not is_container(value):
        return Sharing.VALUE
    is_array = name_called_by(value) in ("array", "zeros", "ones", "full")
    inside = ast.iter_child_nodes(value) if not is_array and not isinstance(value, ast.BinOp) else ()
    items = [x.value if isinstance(x, ast.keyword) else x for x in inside]
    return Sharing.NESTED if any(is_container(x) or name_called_by(x) for x in items) else Sharing.CONTAINER


def _item_of(whole: Sharing) -> Sharing:
    return Sharing.VALUE if whole else Sharing.NONE


def _decorators_of(node: ast.AST) -> set[str]:
    return {name_called_by(x) or path_of(x)[-1] for x in getattr(node, "decorator_list", ())}


def _targets_of(node: ast.AST) -> list[ast.expr]:
    """Returns what an assignment binds anew."""
    if not isinstance(node, ast.Assign | ast.AnnAssign):
        return []
    targets = node.targets if isinstance(node, ast.Assign) else [node.target]
    return [part for target in targets for part in getattr(target, "elts", [target])]
