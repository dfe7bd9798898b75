"""Implements the subcommands that examine an env or a run: `check` and `diagnose`."""

import contextlib
import json
import sys

import paceline
from paceline.cli.parser import ENV_FORMS, Parser, import_algorithms, read_env_flags
from paceline.errors import printable


def check(arguments: list[str]) -> None:
    about = "Check an env's spaces and seeding, look for common mistakes, and time it."
    parser = Parser("check", f"{about} ENV is one of:\n{ENV_FORMS}")
    parser.add_argument("source", metavar="ENV")
    parser.add_number("--steps", "how many random steps to take", default=1000)
    parser.add_flag("--env-kwargs", "X", "name=value ... for its constructor", nargs="+", default=[])
    parser.add_flag("--wrappers", "X", "as for train", nargs="+", default=[])
    for flag in ("--actor-keys", "--critic-keys"):
        parser.add_flag(flag, "KEY", "as for train", nargs="+")
    parser.add_switch("--compile-env", "also compile it, check that against its class, and time both")

    report = paceline.check_env(**read_env_flags(parser.read(arguments)))
    print(printable(str(report)))
    if report.problems:
        sys.exit(1)


def diagnose(arguments: list[str]) -> None:
    about = "Find out by experiment why an agent may learn badly, in an env or in a run."
    parser = Parser("diagnose", f"{about} ENV is one of:\n{ENV_FORMS}")
    parser.add_argument("source", metavar="ENV|DIR", help="an env, or a run folder")
    about = "the time limit; what it cuts short is listed (default: 60)"
    parser.add_flag("--seconds", "S", about, type=float, default=60.0)
    parser.add_number("--seed", "seeds the episodes, the actions and the training", default=0)
    parser.add_flag("--env-kwargs", "X", "name=value ... for its constructor; default: a run's", nargs="*")
    parser.add_flag("--wrappers", "X", "as for train; default: a run's", nargs="*")
    parser.add_flag("--env", "ENV", "for a run; default: the env that it was trained on")
    parser.add_flag("--encoder", "FILE:NAME", "for a run; default: the one that it was trained with")
    parser.add_flag("--policy", "FILE:NAME", "for a run: the policy's class, if it is your own")
    parser.add_switch("--json", 'print {"findings": [{"kind", "evidence", "advice"}], ...}')
    parser.add_switch("--quiet", "show no progress")
    parser.add_trust()
    values = parser.read(arguments)
    as_json = values.pop("json")

    import_algorithms()
    with contextlib.redirect_stdout(sys.stderr):  # an env may print
        diagnosis = paceline.diagnose(**read_env_flags(values))
    print(json.dumps(diagnosis.as_json()) if as_json else printable(str(diagnosis)))
