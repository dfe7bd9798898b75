"""argparse, with one-line errors that suggest the nearest flag."""

import argparse
import re
import typing
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from paceline.errors import UsageError, nearest


def whole_number(text: str) -> int:
    """Takes `1e5` and `100_000` too."""
    if not float(text).is_integer():
        raise ValueError
    return int(float(text))


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str) -> None:
        # No abbreviations: a new flag would make them ambiguous, and break scripts.
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(
            f"paceline {command}", None, description, formatter_class=formatter, allow_abbrev=False
        )
        self._negative_number_matcher = re.compile(r"-\.?\d")  # argparse's own misses -1e-3
        self._own_name: Callable[[str], str] = str
        self.explain_unknown: Callable[[str], str] = lambda name: ""
        """Why a setting has no flag here, if that is known."""
        self._advice = ""  # for when an argument seems to be missing

    def error(self, message: str) -> NoReturn:
        advice = self._advice if re.search("required: [A-Z]", message) else ""
        raise UsageError(f"{message[0].upper()}{message[1:]}.{advice} See {self.prog} --help.")

    def read(self, arguments: Sequence[str]) -> dict[str, Any]:
        """Parse, taking `--num_envs` for `--num-envs`."""
        spelled = [re.sub(r"^--[^=]+", lambda flag: flag[0].replace("_", "-"), word) for word in arguments]
        flags = list(self._option_string_actions)
        for flag in (word.partition("=")[0] for word in spelled if word.startswith("--")):
            if flag not in flags:
                meant = self._own_name(flag[2:].replace("-", "_"))
                hint = self.explain_unknown(meant) or nearest(f"--{meant.replace('_', '-')}", flags)
                raise UsageError(f"Unknown flag {flag}.{hint} See {self.prog} --help.")
        greedy = [
            f for f in flags if f in spelled and self._option_string_actions[f].nargs in ("+", "*", "?")
        ]
        self._advice = f" {greedy[0]} takes what follows it as its value, so put it last." if greedy else ""
        return vars(self.parse_args(spelled))

    def add_settings(self, settings: Any) -> None:
        """A flag for each field. Values stay text, for `Settings.read`; those not given are left out."""
        group, defaults, kinds = (
            self.add_argument_group("settings"),
            settings(),
            typing.get_type_hints(settings),
        )
        self._own_name = settings.own_name
        for key, described in settings.described().items():
            name, kind, default = key.replace("_", "-"), kinds[key], getattr(defaults, key)
            shown = " ".join(map(str, default)) if isinstance(default, tuple) else str(default).lower()
            text = described["help"].replace("%", "%%") + (
                "" if default in (None, {}, ()) else f" (default: {shown})"
            )
            options: dict[str, Any] = {"help": text, "default": argparse.SUPPRESS, "metavar": "X"}
            if kind in (bool, bool | None):
                options |= {"nargs": "?", "const": True, "metavar": "true|false"}
                hidden: dict[str, Any] = {"default": argparse.SUPPRESS, "help": argparse.SUPPRESS}
                group.add_argument(f"--no-{name}", dest=key, action="store_false", **hidden)
            elif isinstance(default, tuple | dict):
                options["nargs"] = "+"
            group.add_argument(f"--{name}", **options)
