"""Reads and writes config files. Reading one builds only plain values, so it runs no code."""

import json
import os
import re
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from paceline.errors import UsageError, printable
from paceline.specs import plain_values
from paceline.specs.plain_values import composed, explained, mapping_of, problem, value_of

_MAX_BYTES_WRITTEN = 2_000_000
_MAX_BYTES_READ = 8_000_000  # a file that gives each entry of a list a line is larger
_MAX_BYTES_READ_SLOWLY = 100_000
_MAX_ENTRIES = _MAX_BYTES_WRITTEN // 3  # each takes at least a digit, a comma and a space
_LONGEST_NOTE = 1000
_CHANGE = re.compile(r"^# Up to step ([\d,]+), (\w+) was (.*?)\.?\r?$", re.MULTILINE)
THREADS_NOTE = "The run chose threads: {} for its machine, so a resume may choose again."
_FIX = "Have the env load it from a file, or pass a function that builds the env."


def read_config(path: str | os.PathLike[str], quickly: bool = False) -> dict[str, Any]:
    """Returns the settings in a YAML or JSON file. Values stay text, for `Settings.read` to judge by type.

    `quickly` takes libyaml's parser, which is ten times as fast but explains mistakes less well.
    """
    path = Path(path).expanduser()
    return parse_config(_read_bytes(path), path, quickly)


def parse_config(content: bytes, path: Path, quickly: bool = False) -> dict[str, Any]:
    """Returns the settings in the content of the config file `path`."""
    try:
        return _parse(_as_yaml(content), quickly or len(content) > _MAX_BYTES_READ_SLOWLY)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UsageError(f"{path}, line {line}: {explained(error)}.") from None
    except yaml.YAMLError:
        raise UsageError(f"{path} is not a text file, or is not UTF-8. Save it as UTF-8.") from None


def read_noted_changes(path: Path) -> list[tuple[int, str, str]]:
    """Returns the step, the setting and its old value, for each change that a resume has noted."""
    notes = _CHANGE.findall(_read_bytes(path).decode(errors="replace"))
    return [(int(step.replace(",", "") or 0), name, old) for step, name, old in notes]


def has_note(path: Path, note: str) -> bool:
    return f"# {note}".encode() in _read_bytes(path)


def config_text(values: Mapping[str, object], notes: Sequence[str] = ()) -> str:
    """Returns a config file's text, with `notes` as comments. Raises for values that would not read back."""
    plain = {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}
    text = "".join(_format_setting(name, value) for name, value in plain.items())
    if len(text.encode()) > _MAX_BYTES_WRITTEN:
        raise _too_large_error(max(plain, key=lambda name: len(str(plain[name]))))
    lines = (shorten(" ".join(printable(note).split()), _LONGEST_NOTE) for note in notes)
    return text + "".join(f"# {line}\n" for line in lines)


def shorten(text: str, length: int) -> str:
    """Returns text cut to at most about `length`. A checksum of the whole keeps different texts apart."""
    if len(text) <= length:
        return text
    return f"{text[: length // 2]}... ({zlib.crc32(text.encode(errors='backslashreplace')):08x})"


def _read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_BYTES_READ + 1)
    except OSError as error:
        raise UsageError(f"Cannot read the config file {path}: {error.strerror}.") from None
    if len(content) > _MAX_BYTES_READ:
        raise UsageError(f"{path} is over {_MAX_BYTES_READ:,} bytes, too large for a config file.")
    return content


def _parse(content: bytes | str, quickly: bool) -> dict[str, object]:
    root = composed(content, quickly)
    if root is None:
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise problem(root, "a config file holds lines of the form `name: value`")
    values = mapping_of(root, _setting_name, _setting_value)
    for key, node in root.value:
        if _setting_name(key) == "vary" and isinstance(node, yaml.MappingNode):
            for _, choices in node.value:
                plain_values.require_one_kind_of_comma(choices)
    return values


def _format_setting(name: str, value: object) -> str:
    """Returns one setting's lines, having checked that they read back as its value."""
    require_small(name, value)
    try:
        text = plain_values.yaml_text({name: value})
        if isinstance(value, dict | list):
            [read] = _parse(text, quickly=True).values()
            if plain_values.yaml_text({name: read}) != text:
                raise yaml.YAMLError("a date, or a key that is neither text, a number nor a tuple")
    except yaml.YAMLError as error:
        is_unknown_type = isinstance(error, yaml.representer.RepresenterError)
        what = f"{error.args[-1]!r:.80}" if is_unknown_type else getattr(error, "problem", error)
        raise UsageError(
            f"{name} must be plain data, to be kept in config.yaml, but holds {what}. "
            "Pass a function that builds the env instead."
        ) from None
    return text


def require_small(name: str, value: object) -> None:
    """Raises for a value that would take minutes to write, or forever because it holds itself."""
    level, entries = [value], 0
    for _ in range(plain_values.MAX_DEPTH):
        containers = [one for one in level if isinstance(one, dict | list | tuple | set)]
        if (entries := entries + sum(map(len, containers))) > _MAX_ENTRIES:
            raise _too_large_error(name)
        if not containers:
            return
        level = [entry for one in containers for entry in (one.values() if isinstance(one, dict) else one)]
    raise UsageError(f"{name} is nested too deeply to be kept in config.yaml. {_FIX}")


def _too_large_error(name: str) -> UsageError:
    return UsageError(
        f"{name} is too large to be kept in config.yaml, which holds {_MAX_BYTES_WRITTEN:,} bytes. {_FIX}"
    )


def _as_yaml(content: bytes) -> bytes | str:
    """Returns JSON without the tabs and surrogate pairs that YAML refuses, and other content unchanged."""
    try:
        values = json.loads(content, object_pairs_hook=_dict_without_duplicates)
    except (ValueError, RecursionError):
        return content
    return json.dumps(values, ensure_ascii=False, indent=1)


def _dict_without_duplicates(pairs: list[tuple[str, object]]) -> dict[str, object]:
    values: dict[str, object] = {}
    for name, value in pairs:
        if name in values:
            raise UsageError(f"In the config file, {name} is set a second time.")
        values[name] = value
    return values


def _setting_name(key: yaml.Node) -> str:
    if not isinstance(key, yaml.ScalarNode):
        raise problem(key, "a name must be plain text")
    return re.sub(r"[- ]", "_", key.value.strip().lstrip("-").lower())


def _setting_value(node: yaml.Node) -> object:
    if not isinstance(node, yaml.ScalarNode):
        if not isinstance(value := value_of(node), list | dict):
            raise problem(node, "a setting takes no tag (!name); write a plain value")
        return value
    return node.value if node.value or node.style else None
