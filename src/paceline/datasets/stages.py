"""A description of the wrappers and transforms that a dataset's steps have been through."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Stage:
    """One wrapper, one transform, or one setting such as `frame_stack`. It is compared, and never run."""

    setting: str
    """The setting that asks for it."""
    value: str
    """The setting's value. For a wrapper or a transform, this is a call such as `ScaleReward(factor=10)`."""

    def __str__(self) -> str:
        return self.value if self.setting in ("wrappers", "transforms") else f"{self.setting} {self.value}"
