"""Finds the user's own files behind `file.py:name` or `module:name`, without running any of them."""

import ast
import dataclasses
import functools
import importlib.machinery
import os
import re
import sys
import sysconfig
import warnings
from collections.abc import Iterator
from pathlib import Path

_NOT_THE_USERS = (Path(sysconfig.get_path("stdlib")).resolve(), Path(__file__).resolve().parents[1])
_MODULE = re.compile(r"(\w+(?:\.\w+)*):[\w.]+|(\w+(?:\.\w+)+)")
_DATA_FILE = re.compile(r"[^\n\0]{1,200}\.[A-Za-z]\w{0,11}")
_WRITES = re.compile(r"\.(write\w*|save\w*|dump|to_csv|touch)\(|FileHandler\(|open\(.*'[awx]b?\+?'")


@dataclasses.dataclass(frozen=True)
class Source:
    """What a Python file says. Its `code` has no comments or docstrings, and one layout."""

    code: str
    imports: tuple[str, ...] = ()
    """The modules that it may import. Those of relative imports begin with dots."""
    file_names: tuple[str, ...] = ()
    """The strings in it that could name a file that it reads."""


def behind(reference: str) -> tuple[dict[Path, Source], list[Path]]:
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
    """Any text may be tried as a path, even one that is too long to be one."""
    return os.path.isfile(path) and os.access(path, os.R_OK)  # noqa: PTH113


def writes_files(reference: str) -> bool:
    """Returns whether the user's code behind the reference has a call that writes a file."""
    return any(_WRITES.search(source.code) for source in behind(reference)[0].values())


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
        found[path] = _parsed(path.read_bytes())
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
        if spec is None or (spec.origin and not _is_the_users(Path(spec.origin).resolve())):
            return
        if spec.origin and spec.origin.endswith(".py"):
            yield Path(spec.origin).resolve()
        is_namespace = spec.origin is None
        folders = [str(Path(folder, part)) for folder in search]
        search = folders if is_namespace else list(spec.submodule_search_locations or ())


def _is_the_users(path: Path) -> bool:
    is_installed = any(part.endswith("-packages") for part in path.parts)
    return not (is_installed or any(map(path.is_relative_to, _NOT_THE_USERS)))


@functools.lru_cache(maxsize=4096)
def _parsed(content: bytes) -> Source:
    try:
        with warnings.catch_warnings(action="ignore"):  # importing it gives the same warnings
            return _source_of(ast.parse(content))
    except (SyntaxError, ValueError, RecursionError):
        return Source(repr(content))


def _source_of(tree: ast.Module) -> Source:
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
    # In a module that writes files, a name may be that of its log, which differs from run to run.
    file_names = () if _WRITES.search(code) else tuple(filter(_DATA_FILE.fullmatch, strings))
    return Source(code, tuple(dict.fromkeys(imports)), file_names)


def _is_docstring(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
