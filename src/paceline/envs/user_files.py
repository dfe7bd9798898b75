"""Finds the user's own files behind `file.py:name` or `module:name`, without running any of them."""

import ast
import collections
import dataclasses
import functools
import importlib.machinery
import os
import re
import sys
import sysconfig
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path

_NOT_THE_USERS = (Path(sysconfig.get_path("stdlib")).resolve(), Path(__file__).resolve().parents[1])
_MODULE = re.compile(r"(\w+(?:\.\w+)*):[\w.]+|(\w+(?:\.\w+)+)")
_DATA_FILE = re.compile(r"[^\n\0]{1,200}\.[A-Za-z]\w{0,11}")
_WRITES = re.compile(r"\.(write\w*|save\w*|dump|to_csv|touch)\(|FileHandler\(|open\(.*'[awx]b?\+?'")
_READS = re.compile(r"(\w*_)?(open|load\w*|(im)?read\w*|genfromtxt|fromfile|from_xml_path)")
_WRITING_MODE = re.compile(r"[bt]?([awx][bt]?\+?|r[bt]?\+)[bt]?")
_BUILDS_A_PATH = ("Path", "join", "joinpath", "with_name", "str", "abspath", "expanduser", "resolve")
_IS_MAIN = "__name__ == '__main__'"


@dataclasses.dataclass(frozen=True)
class Source:
    """Describes a Python file. Its `code` has one layout, and no comments, docstrings or main block."""

    code: str
    imports: tuple[str, ...] = ()
    """Names the modules that the file may import. Relative imports begin with dots."""
    file_names: tuple[str, ...] = ()
    """Holds the file's strings that could name a file that it reads."""
    writes_files: bool = False
    inputs: frozenset[str] = frozenset()
    """Holds, if the file writes files, the strings and variables that it only uses to read a file."""


def files_behind(reference: str) -> tuple[dict[Path, Source], list[Path]]:
    """Returns the user's modules that the reference imports, however deeply, and the data that they name."""
    sources = sources_behind(reference.rpartition(":")[0])
    named = (
        folder / name
        for path, source in sources.items()
        for name in source.file_names
        for folder in (path.parent, Path.cwd())
    )
    data = {path.resolve() for path in named if is_readable_file(path)}
    return sources, sorted(path for path in data if path.suffix != ".py")


def is_readable_file(path: Path) -> bool:
    """Returns whether the path is a readable file. It accepts any text, even text too long for a path."""
    return os.path.isfile(path) and os.access(path, os.R_OK)  # noqa: PTH113


def arguments_not_written(reference: str, kwargs: Mapping[str, object]) -> list[object]:
    """Returns the arguments, without those that the user's code may take as the path of a file to write."""
    sources = files_behind(reference)[0].values()
    writers = [source for source in sources if source.writes_files]
    return [x for name, x in kwargs.items() if not writers or any(name in own.inputs for own in writers)]


def sources_behind(where: str) -> dict[Path, Source]:
    """Returns `file.py` or `package.module`, and all that it imports, leaving out what is installed."""
    if where.endswith(".py"):
        pending = [Path(where).expanduser().resolve()]
        search = [*sys.path, str(pending[0].parent)]
    else:
        search = [*sys.path, str(Path.cwd())]
        pending = list(_files_of(where, search))
    found: dict[Path, Source] = {}
    while pending:
        if (path := pending.pop()) in found or not is_readable_file(path):
            continue
        found[path] = _parse(path.read_bytes())
        for name in found[path].imports:
            if level := len(name) - len(name.lstrip(".")):
                pending += _files_of(name[level:], [str(path.joinpath(*[".."] * level).resolve())], True)
            else:
                pending += _files_of(name, search)
    return found


def _files_of(module: str, search: list[str], is_relative: bool = False) -> Iterator[Path]:
    """Yields the user's files that importing the module runs: those of its packages, and then its own."""
    parts = module.split(".")
    if is_relative:
        yield Path(search[0], "__init__.py")
    elif parts[0] in sys.stdlib_module_names:
        return
    # A package that was installed as editable may be on no path.
    loaded = None if is_relative else getattr(sys.modules.get(parts[0]), "__spec__", None)
    for part in filter(None, parts):
        spec, loaded = loaded or importlib.machinery.PathFinder.find_spec(part, search), None
        if spec is None or (spec.origin and not _is_user_file(Path(spec.origin).resolve())):
            return
        if spec.origin and spec.origin.endswith(".py"):
            yield Path(spec.origin).resolve()
        is_namespace = spec.origin is None
        folders = [str(Path(folder, part)) for folder in search]
        search = folders if is_namespace else list(spec.submodule_search_locations or ())


def _is_user_file(path: Path) -> bool:
    is_installed = any(part.endswith("-packages") for part in path.parts)
    return not (is_installed or any(map(path.is_relative_to, _NOT_THE_USERS)))


def syntax_tree(content: bytes) -> ast.Module:
    """Parses a Python file, and leaves out its main block."""
    with warnings.catch_warnings(action="ignore"):  # importing it gives the same warnings
        tree = ast.parse(content)
    tree.body = [statement for statement in tree.body if not _runs_only_as_a_script(statement)]
    return tree


@functools.lru_cache(maxsize=4096)
def _parse(content: bytes) -> Source:
    try:
        return _describe(syntax_tree(content))
    except (SyntaxError, ValueError, RecursionError):
        return Source(repr(content))


def _describe(tree: ast.Module) -> Source:
    imports, strings = list[str](), list[str]()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imports += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            package = "." * node.level + (f"{node.module}." if node.module else "")
            imports += [package + alias.name for alias in node.names]
        elif isinstance(node, ast.Call) and "import_module" in ast.dump(node.func):
            imports += [str(first.value) for first in node.args[:1] if isinstance(first, ast.Constant)]
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            strings.append(node.value)
        elif isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            node.body = [statement for statement in node.body if not _is_docstring(statement)]
    code = ast.unparse(tree)
    imports += [match[1] or match[2] for text in strings if (match := _MODULE.fullmatch(text))]
    source = Source(code, tuple(dict.fromkeys(imports)), tuple(filter(_DATA_FILE.fullmatch, strings)))
    if not _WRITES.search(code):
        return source
    # Any other name may be that of its log, which differs from run to run.
    inputs = _names_only_read(tree)
    file_names = tuple(name for name in source.file_names if name in inputs)
    return dataclasses.replace(source, file_names=file_names, writes_files=True, inputs=inputs)


def _names_only_read(tree: ast.Module) -> frozenset[str]:
    """Returns the strings, variables and attributes whose every use ends in a call that reads a file."""
    parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
    uses = collections.defaultdict[str, list[ast.AST]](list)
    for node in parents:
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            uses[node.value].append(node)
        elif isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Load):
            uses[_last_name(node)].append(node)

    def is_read(node: ast.AST, followed: frozenset[str]) -> bool:
        parent = parents[node]
        if isinstance(parent, ast.Assign | ast.AnnAssign):
            targets = parent.targets if isinstance(parent, ast.Assign) else [parent.target]
            names = set(map(_last_name, targets))
            later = [use for name in names - followed for use in uses.get(name, ())]
            is_used = names <= uses.keys() - {""}
            return is_used and all(is_read(use, followed | names) for use in later)
        if isinstance(parent, ast.Call) and _last_name(parent.func) not in _BUILDS_A_PATH:
            return _only_reads(parent)
        is_part = isinstance(parent, ast.Call | ast.Attribute | ast.BinOp | ast.keyword)
        return is_part and is_read(parent, followed)

    return frozenset(name for name, own in uses.items() if all(is_read(use, frozenset()) for use in own))


def _only_reads(call: ast.Call) -> bool:
    arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
    modes = [str(argument.value) for argument in arguments if isinstance(argument, ast.Constant)]
    return bool(_READS.fullmatch(_last_name(call.func))) and not any(map(_WRITING_MODE.fullmatch, modes))


def _last_name(node: ast.AST) -> str:
    """Returns `load` for both `load` and `np.load`, and "" for what has no name."""
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""


def _runs_only_as_a_script(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and not statement.orelse and ast.unparse(statement.test) == _IS_MAIN


def _is_docstring(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
