"""Reading and writing config files. Reading one builds only text, lists and dicts, so it runs no code."""

import os
import re
from pathlib import Path
from typing import Any

import yaml

from paceline.errors import UsageError
from paceline.plain_values import guess_value

_MAX_BYTES = 100_000
_MAX_DEPTH = 20


def read_config(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The settings in a YAML or JSON file. Values stay text, for `Settings.read` to judge by their type.

    YAML's own guesses are not used: it takes `3e-4` for text, `010` for 8 and `no` for false.
    """
    path = Path(path).expanduser()
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"Cannot read the config file {path}: {error.strerror}.") from None
    if len(content) > _MAX_BYTES:
        raise UsageError(f"{path} is over {_MAX_BYTES:,} bytes, too large for a config file.")
    try:
        text = _decode(content)
        if text.lstrip().startswith("{"):
            text = text.replace("\t", " ")  # JSON may be indented with tabs; YAML may not
        _check_shape(text)
        root = yaml.compose(text, yaml.BaseLoader)
        if root is None:
            return {}
        if not isinstance(root, yaml.MappingNode):
            raise _problem(root, "a config file holds lines of the form `name: value`")
        return _mapping(root, top=True)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UsageError(f"{path}, line {line}: {error.problem}.") from None
    except yaml.YAMLError:
        raise UsageError(f"{path} is not a text file. Save it as UTF-8.") from None


def config_text(values: dict[str, Any]) -> str:
    try:
        return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1000)
    except yaml.YAMLError as error:
        raise UsageError(
            f"env_kwargs must be plain data, to be kept in config.yaml, but holds {error.args[-1]!r:.80}. "
            "Pass a function that builds the env instead."
        ) from None


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.Node:
        return self.represent_scalar(
            "tag:yaml.org,2002:str", text, None if guess_value(text) == text else "'"
        )

    def represent_row(self, values: Any) -> yaml.Node:
        return self.represent_sequence("tag:yaml.org,2002:seq", values, flow_style=True)


_Dumper.add_representer(str, _Dumper.represent_text)
_Dumper.add_representer(tuple, _Dumper.represent_row)


def _decode(content: bytes) -> str:
    if content[:2] in (b"\xff\xfe", b"\xfe\xff"):
        encoding = "utf-16"
    elif b"\0" in content[:2]:
        encoding = "utf-16-be" if content[0] == 0 else "utf-16-le"
    else:
        encoding = "utf-8-sig"
    try:
        return content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content[: error.start].count(b"\n")
        mark = yaml.Mark("", 0, line, 0, None, 0)
        raise yaml.MarkedYAMLError(
            problem="this is not UTF-8; save the file as that", problem_mark=mark
        ) from None


def _check_shape(text: str) -> None:
    """Refuse what could make a small file expand without end, before anything is built from it."""
    depth = 0
    for event in yaml.parse(text, yaml.BaseLoader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > _MAX_DEPTH:
            raise _problem(event, f"values are nested more than {_MAX_DEPTH} deep")
        if isinstance(event, yaml.AliasEvent):
            raise _problem(event, "aliases (*name) are not supported; write the value out")
        if getattr(event, "tag", None):
            raise _problem(event, "tags (!name) are not supported; write a plain value")


def _mapping(node: yaml.MappingNode, top: bool) -> dict[str, Any]:
    result = {}
    for key, value in node.value:
        if not isinstance(key, yaml.ScalarNode):
            raise _problem(key, "a name must be plain text")
        name = re.sub(r"[- ]", "_", key.value.strip().lstrip("-").lower()) if top else _text(key)
        if name in result:
            raise _problem(key, f"{name} is set a second time")
        result[name] = _text(value) if top and isinstance(value, yaml.ScalarNode) else _untyped(value)
    return result


def _untyped(node: yaml.Node) -> Any:
    if isinstance(node, yaml.MappingNode):
        return _mapping(node, top=False)
    if isinstance(node, yaml.SequenceNode):
        return [_untyped(item) for item in node.value]
    return _text(node) if getattr(node, "style", None) else guess_value(node.value)


def _text(node: yaml.Node) -> str:
    """JSON writes an emoji as two escapes, which PyYAML leaves apart."""
    return node.value.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")


def _problem(where: Any, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=where.start_mark)
