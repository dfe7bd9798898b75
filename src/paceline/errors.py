"""The errors that Paceline raises on purpose."""

import difflib
import importlib
import numbers
import re
import shlex
from collections.abc import Iterable, Sequence
from types import ModuleType

_CLOSE = 0.75


class PacelineError(Exception):
    """The base of Paceline's errors. The command prints one's message, without a traceback."""


class UsageError(PacelineError, ValueError):
    """An argument, setting or file that cannot be used."""


class ContractError(UsageError):
    """An algorithm's own code lacks something. Whoever knows the algorithm's file adds its name."""


class MaskFound(UsageError):
    """An env has given its first action mask, and its observations were laid out without one."""

    has_cost_a_run = False
    """Whether so much has been trained that the run should not start again by itself."""

    def __init__(self, message: str | None = None) -> None:
        super().__init__(
            message
            or "The env's info has an action mask, but the policy was built before any had appeared, so it "
            "cannot obey it. Have reset() give a mask too, and train with --action-masks; or ignore the "
            "masks, with --no-action-masks."
        )


class EnvDataError(PacelineError, ValueError):
    """An env returned something that its spaces rule out, or that is not finite."""


class WorkerError(PacelineError, RuntimeError):
    """A worker process raised, exited or was killed. The message names it and carries its traceback."""

    worker: int
    """Its number, from 0."""


class WorkerTimeoutError(WorkerError, TimeoutError):
    """A worker process did not answer in time."""


class TrainingError(PacelineError, RuntimeError):
    """Training cannot go on."""


def nearest(word: str, known: Iterable[str]) -> str:
    """Return " Did you mean ...?" for the known word closest to `word`, or "" if none is close."""
    bare = {name.lower().lstrip("-"): name for name in known}  # all flags have their dashes in common
    matches = difflib.get_close_matches(word.lower().lstrip("-"), bare, n=1, cutoff=_CLOSE)
    matches = matches or [name for name in bare if sorted(name) == sorted(word.lower().lstrip("-"))]
    return f" Did you mean {bare[matches[0]]}?" if matches else ""


def printable(text: str) -> str:
    """With each control character but the line break spelled out, so that a file cannot steer a terminal."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)


def require_shape(name: str, found: Sequence[int], wanted: Sequence[int], leading: bool = False) -> None:
    """Raise where torch would broadcast. With `leading`, there may be further axes in front."""
    own = found[max(len(found) - len(wanted), 0) :] if leading else found
    if tuple(own) != tuple(wanted):
        shown = ", ".join(["..."] * leading + [str(size) for size in wanted])
        raise UsageError(f"{name} has shape {list(found)}, but must have [{shown}].")


def require_count(name: str, value: object, least: int = 1) -> int:
    """Return `value` as an int, or raise unless it is a whole number of at least `least`."""
    if type(value) is int and value >= least:
        return value
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise UsageError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if (package := module.partition(".")[0]) != str(error.name).partition(".")[0]:
            raise
        raise missing_extra(package, extra) from None


def missing_extra(package: str, extra: str) -> UsageError:
    return UsageError(
        f"This needs {package}, which comes with Paceline's '{extra}' extra. "
        f"Run: pip install {shlex.join(_requirements(extra) or [package])}"
    )


def _requirements(extra: str) -> list[str]:
    """Spelled out, since Paceline may have come from a wheel or a URL that is no longer at hand."""
    from importlib import metadata

    try:
        lines = [line.partition(";") for line in metadata.requires("paceline") or ()]
    except metadata.PackageNotFoundError:
        return []
    return [name for name, _, marker in lines if shlex.split(marker) == ["extra", "==", extra]]
