"""A description of the wrappers and transforms that a dataset's steps have been through."""

import dataclasses
from collections.abc import Sequence


@dataclasses.dataclass(frozen=True)
class Stage:
    """One wrapper, one transform, or one setting such as `frame_stack`. It is compared, and never run."""

    setting: str
    """The setting that asks for it."""
    value: str
    """The setting's value. For a wrapper or a transform, this is a call such as `ScaleReward(factor=10)`."""

    def __str__(self) -> str:
        return self.value if self.setting in ("wrappers", "transforms") else f"{self.setting} {self.value}"


@dataclasses.dataclass(frozen=True)
class Applied:
    """What a dataset says that its steps have been through. By default they are the env's own."""

    stages: Sequence[Stage] = ()
    """The stages of the run that `paceline record` made it from."""
    wrapper_names: Sequence[str] = ()
    """The classes that were around the env when Minari recorded it."""
    is_unknown: bool = False
    """Whether it may have been recorded from a run with stages that it does not list."""
