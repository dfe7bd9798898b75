"""What a restore of some attributes has found, and how the user is told."""

import dataclasses
from collections.abc import Iterable, Sequence

_MOST_NAMED = 6


@dataclasses.dataclass
class Outcome:
    """What a restore has found. The lists hold the names of attributes."""

    why_afresh: str | None = None
    """Why the episodes in progress cannot go on, if they cannot."""
    differed: bool = False
    """Whether any attribute of the envs' own had another value before the restore."""
    is_whole: bool = True
    lost: list[str] = dataclasses.field(default_factory=list)
    hidden: list[str] = dataclasses.field(default_factory=list)
    rebuilt: list[str] = dataclasses.field(default_factory=list)
    """The run never changed these, but the constructor now gives them other values."""

    @classmethod
    def join(cls, outcomes: Iterable["Outcome"]) -> "Outcome":
        joined = cls()
        for one in outcomes:
            joined.why_afresh = joined.why_afresh or one.why_afresh
            joined.differed |= one.differed
            joined.is_whole &= one.is_whole
            for name in ("lost", "hidden", "rebuilt"):
                setattr(joined, name, list(dict.fromkeys(getattr(joined, name) + getattr(one, name))))
        return joined

    def complaints(self, whose: str) -> list[str]:
        """Returns a sentence for each way in which the state is not what it was."""
        found = []
        if self.lost:
            found.append(
                f"Some of {whose} state could not be restored, and starts afresh: {_listed(self.lost)}. "
                "A checkpoint keeps attributes that hold numbers, words, arrays, containers, random "
                "generators and simple objects, but no globals, paths, functions, handles or very long logs."
            )
        if hidden := [name for name in self.hidden if name not in self.lost]:
            found.append(
                f"Some of {whose} attributes hold objects that a checkpoint cannot look into: "
                f"{_listed(hidden)}. That does no harm if they are constants. Otherwise, they start afresh."
            )
        if self.rebuilt:
            found.append(
                f"Some of {whose} attributes are now built with other values than before, and keep the new "
                f"ones: {_listed(self.rebuilt)}. If a value is random, draw it in reset() instead."
            )
        return found


def _listed(names: Sequence[str]) -> str:
    unique = list(dict.fromkeys(names))
    shown, more = ", ".join(unique[:_MOST_NAMED]), len(unique) - _MOST_NAMED
    return f"{shown} and {more} more" if more > 0 else shown
