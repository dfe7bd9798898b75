"""Implements the `paceline` command. A subcommand parses flags, calls the library, and prints."""

import logging
import os
import sys
from collections.abc import Sequence

from paceline import __version__
from paceline.cli import checking, commands, exporting, importing, playing, sweeps
from paceline.cli.parser import ENV_FORMS
from paceline.errors import PacelineError, UsageError, nearest, printable

_COMMANDS = {
    "train": commands.train,
    "resume": commands.resume,
    "sweep": sweeps.sweep,
    "compare": sweeps.compare,
    "eval": playing.evaluate,
    "plot": sweeps.plot,
    "export": exporting.export,
    "import": importing.import_agent,
    "record": playing.record,
    "check": checking.check,
    "diagnose": checking.diagnose,
}

_HELP = f"""\
Paceline {__version__}: fast, readable reinforcement learning on PyTorch.

usage:
  paceline train ALGO ENV [--steps N] [--seed S] [--out DIR] [--config FILE] [--any-setting VALUE ...]
  paceline train --config DIR/config.yaml
  paceline resume DIR [--steps N] [--lr X ...]
  paceline sweep ALGO ENV [--seeds S ...] [--vary NAME=A,B ...] [--search N] [--out DIR]
  paceline compare DIR [DIR ...] [--out FILE.html] [--json]
  paceline eval POLICY [--env ENV] [--baseline POLICY] [--episodes N] [--video FILE] [--json]
  paceline plot DIR [DIR ...] [--out FILE] [--x time]
  paceline export DIR --out FILE.c|FILE.py|FILE.onnx|FILE.pt2|FILE.safetensors [--stochastic]
  paceline import MODEL.zip --env ENV [--vecnormalize FILE] [--out DIR]
  paceline record POLICY --steps N --out DATASET
  paceline check ENV
  paceline diagnose ENV|DIR [--seconds S] [--json]

ALGO is {commands.ALGORITHM_NAMES}; or your own, as file.py:name.
POLICY is a run's DIR, random, or a function or class of your own, as file.py:name.
ENV is one of:
{ENV_FORMS}

Try: paceline train ppo CartPole-v1
Every command takes --help; `paceline train ppo ENV --help` lists the settings, with that env's defaults."""


class _PrintableFormatter(logging.Formatter):
    """Escapes control characters, since a message may quote someone else's file."""

    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs the subcommand that the arguments name, and prints Paceline's errors without a traceback."""
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    # By default torch's threads spin for milliseconds, which stalls two runs that share cores. It reads this
    # once, on import.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "300")
    handler = logging.StreamHandler()
    handler.setFormatter(_PrintableFormatter("%(levelname)s: %(message)s"))
    logging.basicConfig(handlers=[handler])
    try:
        if command in ("--help", "-h", "help"):
            print(_HELP)
        elif command == "--version":
            print(f"paceline {__version__}")
        elif command in _COMMANDS:
            _COMMANDS[command](rest)
        else:
            hint = nearest(command, _COMMANDS)
            raise UsageError(f"There is no command {command!r}.{hint} See paceline --help.")
    except PacelineError as error:
        print(printable(f"error: {error}"), file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(130)
