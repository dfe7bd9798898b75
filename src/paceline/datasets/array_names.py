"""Which part each array of a file plays, going by its name."""

import re
from collections.abc import Collection

_DOCUMENTED = {
    "observations": ("observations", "observation", "obs", "states"),
    "actions": ("actions", "action", "acts"),
    "rewards": ("rewards", "reward", "rews"),
    "terminals": ("terminals", "terminations", "terminated", "terminal"),
    "timeouts": ("timeouts", "truncations", "truncated", "timeout"),
    "dones": ("dones", "done"),
    "next_observations": ("next_observations", "next_observation", "next_obs", "next_states"),
}
_USUAL_NAMES = {name: role for role, names in _DOCUMENTED.items() for name in names}
# These are matched against a name's letters alone, in lower case.
_OTHER_SPELLINGS = {
    "terminals": r"terminal|terminated|termination|term",
    "timeouts": r"(is)?(timeout|timedout|truncated|truncation|trunc|timelimit)",
    "next_observations": r"(next|new)(obs|observation|state)|(obs|observations?)next",
}
_EXTRAS = ("infos", "info", "metadata")
TIMEOUT_WORDS = r"trunc|timed?out|timelimit"
EVERY_OTHER = "*"
"""In `dataset_ignore`, this leaves out each array that has none of the usual names."""


def split(name: str) -> tuple[str, str]:
    """`observations/arm/angle` is `observations` and `arm.angle`."""
    head, *keys = re.split(r"[/.]", name)
    return head, ".".join(keys)


def is_under(name: str, prefix: str) -> bool:
    return f"{name}/".startswith(f"{prefix.rstrip('/')}/")


def is_ignored(name: str, ignored: Collection[str]) -> bool:
    is_other = split(name)[0].strip().lower() not in _USUAL_NAMES
    return any(is_other if entry == EVERY_OTHER else is_under(name, entry) for entry in ignored)


def role_of(name: str) -> str | None:
    head = split(name)[0]
    spelled = (role for role, form in _OTHER_SPELLINGS.items() if re.fullmatch(f"({form})s?", _letters(head)))
    return _USUAL_NAMES.get(head.strip().lower()) or next(spelled, None)


def is_extra(name: str) -> bool:
    """Whether the array is in a group such as D4RL's `infos`, which holds what training does not need."""
    return split(name)[0].lower() in _EXTRAS


def mentions(name: str, pattern: str) -> bool:
    """Whether the pattern occurs in the name, in whatever case and with whatever separators."""
    return bool(re.search(pattern, _letters(name)))


def _letters(name: str) -> str:
    return re.sub("[^a-z0-9]", "", name.lower())
