"""Settings: frozen dataclasses, filled by one reader from keywords, flags and files alike."""

import dataclasses
import decimal
import math
import numbers
import os
import types
import typing
from collections.abc import Mapping
from typing import Any, Literal, Self

from paceline.errors import UsageError, nearest

_TRUE, _FALSE, _NONE = (
    ("true", "yes", "on", "1"),
    ("false", "no", "off", "0"),
    ("none", "null", "auto", "~", ""),
)


def setting(
    default: Any, help: str, *, least: float = -math.inf, most: float = math.inf, above: float = -math.inf
) -> Any:
    """A field, with its line in `--help` and the range that its numbers must lie in."""
    metadata = {"help": help, "least": least, "most": most, "above": above}
    if isinstance(default, dict):
        return dataclasses.field(default_factory=default.copy, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """What every algorithm has."""

    steps: int = setting(100_000, "env steps to train for, over all envs", least=1)
    seed: int = setting(0, "the seed that all random streams come from", least=0)
    device: str = setting("auto", "where to train: cpu, cuda, cuda:1, or auto for the best one present")
    threads: int | None = setting(
        None, "torch's CPU threads; auto is 1 for small networks", least=1, most=1024
    )
    compile: bool | None = setting(
        None, "compile the update; auto does when the run is long enough to repay it"
    )
    num_envs: int = setting(8, "envs that step side by side", least=1)
    workers: int = setting(0, "processes that step the envs; 0 steps them in this one", least=0)
    step_timeout: float | None = setting(None, "seconds after which a silent worker is an error", above=0)
    env_kwargs: dict[str, Any] = setting({}, "arguments of the env's constructor, as name=value ...")
    pixels: bool = setting(False, "observe a dmc/ task through its camera")
    action_repeat: int = setting(1, "simulator steps that each action is held for", least=1)
    step_limit: int | None = setting(None, "truncate episodes after this many steps", least=1)
    frame_stack: int = setting(1, "how many of the latest observations the policy sees", least=1, most=1000)
    eval_episodes: int = setting(10, "episodes of the evaluation after training", least=0)
    log_every: int | None = setting(
        None, "steps between lines of metrics.jsonl; auto is 1% of the run", least=1
    )

    @classmethod
    def read(cls, values: Mapping[str, Any]) -> Self:
        """Build settings from Python values or from text, such as `"3e-4"`. Anything amiss is an error."""
        fields = {field.name: field for field in dataclasses.fields(cls)}
        kinds = typing.get_type_hints(cls)
        parsed = {}
        for name, value in values.items():
            if name not in fields:
                raise UsageError(f"Unknown setting {name!r}.{nearest(name, fields)}")
            try:
                parsed[name] = _convert(value, kinds[name], fields[name].metadata)
            except (ValueError, ArithmeticError):
                wanted = _describe(kinds[name], fields[name].metadata)
                raise UsageError(f"{name} must be {wanted}, not {value!r:.80}.") from None
        return cls(**parsed)


def _convert(value: Any, kind: Any, limits: Mapping[str, Any]) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    word = value.strip().lower() if isinstance(value, str) else value
    if origin is types.UnionType:
        return (
            None
            if value is None or (isinstance(word, str) and word in _NONE)
            else _convert(value, arguments[0], limits)
        )
    if origin is tuple:
        parts = word.strip("[]()").replace(",", " ").split() if isinstance(word, str) else value
        return tuple(
            _convert(part, arguments[0], limits)
            for part in (parts if isinstance(parts, list | tuple) else [parts])
        )
    if origin is dict and (isinstance(value, Mapping) or value is None or word == ""):
        return dict(value or {})
    if origin is Literal and word in arguments:
        return word
    if kind is bool and (word := str(word).lower()) in _TRUE + _FALSE:
        return word in _TRUE
    if kind is str and (isinstance(value, str | os.PathLike) or type(value).__name__ == "device"):
        return str(value)
    if kind in (int, float) and isinstance(value, str | numbers.Real) and not isinstance(value, bool):
        number = decimal.Decimal(str(value).strip())
        in_range = (
            math.isfinite(number) and limits["least"] <= number <= limits["most"] and number > limits["above"]
        )
        if in_range and (kind is float or number == int(number)):
            return kind(number)
    raise ValueError


def _describe(kind: Any, limits: Mapping[str, Any]) -> str:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:
        return f"{_describe(arguments[0], limits)}, or none"
    if origin is tuple:
        return f"a list, each entry {_describe(arguments[0], limits)}"
    if origin is Literal:
        return " or ".join(arguments)
    nouns = {
        int: "a whole number",
        float: "a number",
        bool: "true or false",
        str: "text",
        dict: "names with values",
    }
    phrases = {"above": "above", "least": "of at least", "most": "at most"}
    bounds = [f" {phrase} {limits[key]:g}" for key, phrase in phrases.items() if math.isfinite(limits[key])]
    return nouns[origin or kind] + " and".join(bounds)
