"""What hindsight, memory and demonstrations mean for an off-policy run's other settings."""

from collections.abc import Mapping
from typing import Any

from paceline import datasets
from paceline.errors import UsageError
from paceline.settings.fields import Group
from paceline.settings.learning import (
    DemonstrationSettings,
    HindsightSettings,
    MemorySettings,
    ReplaySettings,
)
from paceline.settings.running import RunSettings

_GROUPS = {"hindsight": HindsightSettings, "recurrent": MemorySettings, "dataset": DemonstrationSettings}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "hindsight": {"gamma": 0.98, "n_step": 1},
    "recurrent": {},
    # Or values run away on the actions that no demonstration has (Ball et al. 2023).
    "dataset": {"layer_norm": True},
}


def chosen(settings: Group) -> list[str]:
    return [name for name, kind in _GROUPS.items() if getattr(settings.find(kind), name, None)]


def defaults(settings: Group) -> dict[str, Any]:
    return {name: value for option in chosen(settings) for name, value in _DEFAULTS[option].items()}


def resolved(settings: Group, run: RunSettings, decided: Mapping[str, Any]) -> dict[str, Any]:
    """The values to change, besides those `decided`. It raises if settings do not go together."""
    options = chosen(settings)
    if "hindsight" in options:
        _check_hindsight(run, is_recurrent="recurrent" in options)
    if "recurrent" in options:
        _check_memory(settings, run.num_envs, decided["buffer_size"])
    if "dataset" in options:
        return {"dataset": str(datasets.locate(settings.require(DemonstrationSettings).dataset or ""))}
    return {}


def _check_hindsight(run: RunSettings, is_recurrent: bool) -> None:
    clashes = {
        "recurrent": is_recurrent and "the stored state remembers the old goal",
        "frame_stack": run.env.frame_stack > 1 and "compute_reward takes no stack of goals",
        "action_repeat": run.env.action_repeat > 1 and "the goals achieved in between are not kept",
    }
    for name, cause in clashes.items():
        if cause:
            raise UsageError(f"hindsight does not go with {name}, since {cause}. Leave one of them out.")


def _check_memory(settings: Group, num_envs: int, capacity: int) -> None:
    memory, replay = settings.require(MemorySettings), settings.require(ReplaySettings)
    if replay.sample.batch_size < memory.sequence_length:
        raise UsageError(
            f"batch_size counts steps, so it must be at least sequence_length, {memory.sequence_length}."
        )
    rows = num_envs * (memory.burn_in + memory.sequence_length + replay.sample.n_step)
    if capacity < 2 * rows + 2:
        raise UsageError(f"With recurrent, buffer_size must be at least {2 * rows + 2:,}, not {capacity:,}.")
    if replay.buffer.background and replay.buffer.warmup_steps < rows:
        raise UsageError(
            f"warmup_steps must be at least {rows:,}, so that there is a sequence to learn from."
        )
