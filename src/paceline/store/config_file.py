"""Reading and writing config files. Reading one builds only text, lists and dicts, so it runs no code."""

import json
import os
import re
from pathlib import Path
from typing import Any

import yaml

from paceline.errors import UsageError
from paceline.plain_values import composed, explained, guess_value, mapping_of, problem, value_of

_MAX_BYTES = 100_000
_QUICK_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)


def read_config(path: str | os.PathLike[str], quickly: bool = False) -> dict[str, Any]:
    """The settings in a YAML or JSON file. Values stay text, for `Settings.read` to judge by their type.

    `quickly` takes libyaml's parser, which is ten times as fast but explains mistakes less well.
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
        root = composed(_as_yaml(content), _QUICK_LOADER if quickly else yaml.BaseLoader)
        if root is None:
            return {}
        if not isinstance(root, yaml.MappingNode):
            raise problem(root, "a config file holds lines of the form `name: value`")
        return mapping_of(root, _name_of_setting, _value_of_setting)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UsageError(f"{path}, line {line}: {explained(error)}.") from None
    except yaml.YAMLError:
        raise UsageError(f"{path} is not a text file, or is not UTF-8. Save it as UTF-8.") from None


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


def _as_yaml(content: bytes) -> bytes | str:
    """JSON is YAML once it has no tabs and no escaped halves of characters."""
    try:
        values = json.loads(content, object_pairs_hook=_once_each)
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError):
        return content
    return json.dumps(values, ensure_ascii=False, indent=1)


def _once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    names = [name for name, _ in pairs]
    if repeated := [name for name in set(names) if names.count(name) > 1]:
        raise UsageError(f"In the config file, {repeated[0]} is set a second time.")
    return dict(pairs)


def _name_of_setting(key: yaml.Node) -> str:
    return re.sub(r"[- ]", "_", key.value.strip().lstrip("-").lower())


def _value_of_setting(node: yaml.Node) -> Any:
    if not isinstance(node, yaml.ScalarNode):
        return value_of(node)
    return node.value if node.value or node.style else None
