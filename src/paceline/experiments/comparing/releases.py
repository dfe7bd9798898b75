"""Makes the configs of like runs equal, even if different releases wrote them or some runs were resumed."""

import dataclasses
import re
import zipfile
from collections.abc import Callable
from pathlib import Path

from paceline.errors import UsageError, import_extra
from paceline.specs.spaces import ACTION_MASK
from paceline.store import checkpoints, migrations
from paceline.store.run_folder import RunConfig

AUTO_WORKERS = "auto_workers"
"""Names an entry that tells `workers: auto` from 0, which the runs are otherwise taken to share."""

_EMPTY: tuple[object, ...] = (None, "null", [], {})
_PREPROCESSING = ("wrappers", "transforms", "action_bounds", "step_limit", "image_size")
_SAVED_FRAME = re.compile(r"dataframe-[0-9a-f]+\.parquet$")
_WHOLE_NUMBER = re.compile(r"-?\d+\.0")


def with_settings_in_effect(configs: list[RunConfig]) -> list[RunConfig]:
    """Gives each run the settings that it lacks as it would have had them, and drops those without effect."""
    configs = [dataclasses.replace(config, values=dict(config.values)) for config in configs]
    _add_missing_settings(configs)
    _normalize_spellings(configs)
    for values in (config.values for config in configs if "workers" in config.values):
        values[AUTO_WORKERS] = is_auto = values["workers"] in (*_EMPTY, "auto")
        values["workers"] = "0" if is_auto else values["workers"]
    for config in configs:
        config.values.update(migrations.unrecorded_differences(config.path.parent, config.values))
    for name, has_effect in _HAS_EFFECT.items():
        if _differs(name, configs):
            for config in configs:
                if name in config.values and not has_effect(config):
                    del config.values[name]
    if _differs("action_masks", configs):
        # On an env that gives no masks, obeying them and ignoring them come to the same.
        for config in configs:
            if header := next(checkpoints.policy_headers(config.path.parent), ""):
                config.values["action_masks"] = f'"{ACTION_MASK}"' in header
    return configs


def _differs(name: str, configs: list[RunConfig]) -> bool:
    """Returns whether two runs of one algorithm differ in this setting."""
    pairs = {(config.algorithm, str(config.values.get(name))) for config in configs}
    return len(pairs) > len({algorithm for algorithm, _ in pairs})


def _add_missing_settings(configs: list[RunConfig]) -> None:
    """Gives each run the settings that only other runs of its algorithm have, as it would have had them."""
    empty = {name: value for config in configs for name, value in config.values.items() if value in _EMPTY}
    usual = empty | migrations.ADDED_SETTINGS
    names_of = {config.algorithm: set[str]() for config in configs}
    for config in configs:
        names_of[config.algorithm] |= config.values.keys()
    for config in configs:
        if missing := names_of[config.algorithm] - config.values.keys():
            config.values.update({x: usual[x] for x in missing & usual.keys()} | config.implied_by_policy())


def _normalize_spellings(configs: list[RunConfig]) -> None:
    """Sorts keyword arguments, and spells 64.0 as 64, since a resume may write a default that way."""
    texts = {(name, x) for config in configs for name, x in config.values.items() if isinstance(x, str)}
    for config in configs:
        for name, value in config.values.items():
            if name == "dataset" and (frame := _SAVED_FRAME.search(str(value))):
                config.values[name] = frame[0]  # Each run has its own copy, which is named for its content.
            elif (name.endswith("_kwargs") or name == "columns") and isinstance(value, dict):
                config.values[name] = dict(sorted(value.items(), key=str))
            elif isinstance(value, str) and _WHOLE_NUMBER.fullmatch(value) and (name, value[:-2]) in texts:
                config.values[name] = value[:-2]


def _is_set(config: RunConfig, name: str) -> bool:
    return config.values.get(name) not in (*_EMPTY, "false", False)


def _transforms_its_dataset(config: RunConfig) -> bool:
    """Returns whether there is anything between the env and the networks for a dataset to go through."""
    has_repeats = any(config.values.get(name, "1") != "1" for name in ("frame_stack", "action_repeat"))
    has_stages = has_repeats or any(_is_set(config, name) for name in _PREPROCESSING)
    return has_stages and _is_set(config, "dataset")


def _leaves_out_an_array(config: RunConfig) -> bool:
    """Returns whether `dataset_ignore` leaves out an array that would otherwise be read."""
    ignored = config.values["dataset_ignore"]
    if ignored != ["*"]:
        return bool(ignored)
    from paceline.datasets import array_file, array_names  # this imports torch, which takes seconds

    try:
        path = array_file.locate(str(config.values.get("dataset")))
        names = _arrays_in(path) if path else []
    except (UsageError, OSError, ValueError, EOFError, zipfile.BadZipFile):
        return True  # without the file, the runs cannot be shown to be alike
    return any(array_names.role_of(name) and array_names.is_ignored(name, ignored) for name in names)


def _arrays_in(path: Path) -> list[str]:
    if path.suffix.lower() == ".npz":
        with zipfile.ZipFile(path) as archive:
            return [name.removesuffix(".npy") for name in archive.namelist()]
    with import_extra("h5py", "offline").File(path, "r") as file:
        return list(file)


_HAS_EFFECT: dict[str, Callable[[RunConfig], bool]] = {
    "encoder_train_mode": lambda config: _is_set(config, "encoder"),
    "mixer_reads_ids": lambda config: _is_set(config, "agent_ids") and config.values.get("mixer") == "qmix",
    "standard_simulator": lambda config: _is_set(config, "standard_simulator"),
    "dataset_transformed": _transforms_its_dataset,
    "dataset_ignore": _leaves_out_an_array,
}
