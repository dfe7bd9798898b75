"""What a survey can find that rules out a trace, in the words that the user is told."""

from typing import NamedTuple

# Past these, a check would take as long as a small eager step.
MOST_ITEMS, MOST_ARRAY_BYTES = 2_000, 2**20


class Obstacle(NamedTuple):
    """Something within reach that a trace would get wrong. `what` says what a line that reaches it does."""

    what: str
    mend: str

    @classmethod
    def of_effect(cls, label: str, module: object, name: str) -> "Obstacle":
        """Returns the obstacle that a function, a class or a module with side effects is."""
        if "random" in str(module) or "seed" in name:
            return cls(f"draws random numbers with `{label}`", "draw from torch's stream, and do not seed it")
        return cls(f"uses `{label}`, which a trace would not call again", "do that outside the loss")

    @classmethod
    def of_hidden_state(cls, label: str, kind: type) -> "Obstacle":
        if "random" in kind.__module__:
            return cls.of_effect(label, kind.__module__, kind.__name__)
        what = f"reaches `{label}`, whose type ({kind.__name__}) hides its state"
        return cls(what, "use it outside the loss, and pass what it gives in the batch as a tensor")

    @classmethod
    def of_size(cls, label: str) -> "Obstacle":
        limits = f"{MOST_ITEMS:,} items in lists and dicts, or {MOST_ARRAY_BYTES // 2**20} MB in arrays"
        return cls(f"reads `{label}`, and there are over {limits} to check", "keep that data in a tensor")
