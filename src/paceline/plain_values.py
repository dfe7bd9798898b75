"""Values typed as text, where no type is declared for them: the arguments of an env, say.

YAML's syntax is used, but not its guesses: it takes `3e-4` for text, `010` for 8 and `no` for false.
"""

import math
import re
from collections.abc import Callable
from typing import Any

import yaml

from paceline.errors import UsageError

_MAX_DEPTH = 20
_WORDS = {"true": True, "false": False, "none": None, "null": None, "~": None}
_AMBIGUOUS = {"yes": "true", "on": "true", "no": "false", "off": "false"}


def guess_value(text: str) -> Any:
    """The number, truth value or None that `text` spells; otherwise the text."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if re.fullmatch(r"[-+]?(0|[1-9]\d*(_\d+)*)", text):  # not 007, which is more likely a name
        return int(text)
    if re.fullmatch(r"[-+]?((\d+\.\d*|\.\d+)([eE][-+]?\d+)?|\d+[eE][-+]?\d+)", text):
        return float(text)
    return {".inf": math.inf, "-.inf": -math.inf}.get(text, text)


def value_of_flag(name: str, text: str) -> Any:
    """What follows `name=` on a command line. Only a list, a dict or quoted text has any syntax."""
    if not (text.startswith(("[", "{", '"', "'")) or text.lower() in _AMBIGUOUS):
        return guess_value(text)
    try:
        return value_of(composed(text))
    except yaml.YAMLError as error:
        raise UsageError(f"In {name}={text}: {explained(error)}. For text, write '{name}=\"...\"'.") from None


def composed(text: str | bytes, loader: Any = yaml.BaseLoader) -> Any:
    """Its YAML nodes. What could make a small file expand without end is refused first."""
    depth = 0
    for event in yaml.parse(text, loader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > _MAX_DEPTH:
            raise problem(event, f"values are nested more than {_MAX_DEPTH} deep")
        if isinstance(event, yaml.AliasEvent):
            raise problem(event, "aliases (*name) are not supported; write the value out")
        if getattr(event, "tag", None):
            raise problem(event, "tags (!name) are not supported; write a plain value")
    return yaml.compose(text, loader)


def value_of(node: yaml.Node) -> Any:
    if isinstance(node, yaml.MappingNode):
        return mapping_of(node, _key_of, value_of)
    if isinstance(node, yaml.SequenceNode):
        return [value_of(item) for item in node.value]
    if getattr(node, "style", None):
        return node.value
    if meant := _AMBIGUOUS.get(node.value.lower()):
        raise problem(node, f"{node.value} is ambiguous; write {meant}, or put it in quotes if it is text")
    return guess_value(node.value) if node.value else None


def mapping_of(
    node: yaml.MappingNode, read_key: Callable[[yaml.Node], Any], read_value: Callable[[yaml.Node], Any]
) -> dict[Any, Any]:
    result = {}
    for key, value in node.value:
        if not isinstance(key, yaml.ScalarNode):
            raise problem(key, "a name must be plain text")
        if (name := read_key(key)) in result:
            raise problem(key, f"{name} is set a second time")
        result[name] = read_value(value)
    return result


def problem(where: Any, text: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=text, problem_mark=where.start_mark)


def explained(error: yaml.YAMLError) -> str:
    text = getattr(error, "problem", None) or "it is not plain text"
    return "YAML takes spaces, not tabs" if "'\\t'" in text else text


def _key_of(node: yaml.Node) -> Any:
    """A whole number stays one, as the key of a table of costs does."""
    guess = None if getattr(node, "style", None) else guess_value(node.value)
    return guess if type(guess) is int else node.value
