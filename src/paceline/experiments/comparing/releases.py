"""Makes the configs of different releases comparable, since a stored sweep may be finished by a later one."""

import contextlib
import dataclasses

import safetensors

from paceline.spaces import ACTION_MASK
from paceline.store import checkpoints
from paceline.store.implied_settings import implied_by_policy
from paceline.store.run_folder import RunConfig

_OFF: tuple[object, ...] = ("null", [], {})


def with_settings_in_effect(configs: list[RunConfig]) -> list[RunConfig]:
    """Gives each run the settings that it lacks as it would have had them, and drops those without effect."""
    off = {name: value for config in configs for name, value in config.values.items() if value in _OFF}
    names_of = {config.algorithm: set[str]() for config in configs}
    for config in configs:
        names_of[config.algorithm] |= config.values.keys()
    found = []
    for config in configs:
        values = dict(config.values)
        if values.keys() != names_of[config.algorithm]:
            values |= implied_by_policy(config.path.parent, config.values)
            values |= {name: off[name] for name in off.keys() & names_of[config.algorithm] - values.keys()}
        if values.get("encoder") in (None, "null"):
            values.pop("encoder_train_mode", None)
        for name, kwargs in values.items():
            if name.endswith("_kwargs") and isinstance(kwargs, dict):
                values[name] = dict(sorted(kwargs.items(), key=str))  # their order means nothing
        found.append(dataclasses.replace(config, values=values))
    if len({str(config.values.get("action_masks")) for config in found}) > 1:
        for config in found:
            _note_whether_masked(config)
    return found


def _note_whether_masked(config: RunConfig) -> None:
    """On an env that gives no masks, obeying them and ignoring them come to the same. The policy tells."""
    for checkpoint in checkpoints.saved(config.path.parent)[-1:]:
        with (
            contextlib.suppress(safetensors.SafetensorError, OSError),
            safetensors.safe_open(checkpoint / checkpoints.POLICY, "np") as file,
        ):
            config.values["action_masks"] = f'"{ACTION_MASK}"' in str(file.metadata())
