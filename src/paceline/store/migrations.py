"""Upgrades what earlier releases stored, as it is read. No other module knows how old a stored run is.

Versions 0.1.0 and 0.2.0 wrote format 1, which gained keys over time, so a missing key shows a file's age.
Each file is upgraded in memory and by its own version. Opening a folder therefore never changes it, and a
folder may hold files of both formats.
"""

from __future__ import annotations

import json
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gymnasium import Space

from paceline.envs import masks, ordering, references
from paceline.envs.teams.team_spec import TeamSpec
from paceline.errors import UsageError
from paceline.specs import observation_encoding, spaces
from paceline.specs.plain_values import is_none
from paceline.store import digest_file, directions
from paceline.store.checkpoint_state import Checkpoint, PolicyHeader, RankState, TrainerState

if TYPE_CHECKING:
    from paceline.collect.base import Position
    from paceline.envs.state.attributes import SavedAttributes
    from paceline.envs.state.batch import ProcessState
    from paceline.settings import Settings
    from paceline.specs.tree import Tree

FORMAT_VERSION = 2
FOLDER_LABELS = "folder_labels"
"""Names the key of `sweep.yaml` that maps a varied `name=value` to its older spelling in folder names."""

DEFAULTS_OF = "defaults_of"
"""Names the key of `sweep.yaml` that has the earlier release whose defaults the sweep's runs all take."""

ADDED_SETTINGS = {
    "clip_obs": "10.0",
    "share_encoder": "true",
    "adapt_gamma": "false",
    "center_rewards": "false",
    "damp_advantages": "false",
    "noise_color": "0.0",
    "compile_env": "false",
}
"""Holds, as a config spells them, the values of settings that earlier runs had without recording them."""

EARLIER_WORKERS = 0
"""Is what the runs of an earlier release's sweep have, where a new run's `workers` are auto."""

RETIRED = "retired_"
RETIRED_AXES = {
    f"{RETIRED}anneal_lr": "lr_schedule",
    f"{RETIRED}lr_schedule": "lr_schedule",
    f"{RETIRED}compile_losses": "free_nats",
}
"""Names what an old sweep may vary although no setting takes its values now. Each applies to the algorithms
that have the setting which it maps to."""

_EAGER = {"compile": False, "compile_backend": None}
_AUTO_SCHEDULES = {"ppo": "linear", "flash-sac": "constant"}  # For the others, auto was always the default.
_RENAMED_ENV_CLASSES = ("TeamEnv", "Vmas")
_RENAMED_ENV_PATHS = {
    "TeamEnv._board.seats": "TeamEnv._writer.slots",
    "TeamEnv._board": "TeamEnv._writer",
    "TeamEnv._scores": "TeamEnv._returns",
    "TeamEnv.games._games": "TeamEnv.adapter._steppers",
    "Vmas": "VmasAdapter",
}


def require_known_format(version: object, path: Path) -> int:
    """Returns the format version of the file at `path` as a number, or raises if it cannot be read."""
    if str(version) not in map(str, range(1, FORMAT_VERSION + 1)):
        raise UsageError(
            f"{path} has format version {version}, but this Paceline reads only up to {FORMAT_VERSION}. "
            "Upgrade Paceline."
        )
    return int(str(version))


def upgrade_config(values: Mapping[str, object], version: int) -> dict[str, object]:
    """Returns a run's settings in today's format. A setting that they lack gets what the run did then."""
    if version == FORMAT_VERSION:
        return dict(values)
    values = _replace_removed_settings(values, values.get("algorithm"))
    values.setdefault("compile_backend", "inductor" if values.get("compile") == "true" else None)
    if "read_as" not in values and str(values.get("env")).startswith("dmc/quadruped-"):
        values["env_kwargs"] = {"camera": 0} | _as_dict(values.get("env_kwargs"))
    if "updates_per_step" in values:
        values.setdefault("device_replay", False)
    if values.get("dataset") not in (None, "null"):
        values.setdefault("dataset_transformed", True)
        values.setdefault("dataset_ignore", ["*"])
    if {"free_nats", "rssm_units"} <= values.keys():  # Dreamer
        values.setdefault("stored_latents", False)
    if {"free_nats", "rssm_units", "blocks"} <= values.keys():  # DreamerV3
        values.setdefault("actor_unimix", 0.0)
    if "dueling" in values and "huber" in values:  # DQN
        values.setdefault("layer_norm", False)
    values.setdefault("tf32", False)
    values.setdefault("read_as", dict(observation_encoding.BYTES_AS_IMAGES))
    values.setdefault("standard_atari", False)
    return values


def implied_by_policy(
    values: Mapping[str, object], version: int, headers: Iterable[str]
) -> dict[str, object]:
    """Returns the settings that a run's config lacks, and that only its stored policy can tell.

    `headers` yields the JSON header of each of the run's policy files, newest first.
    """
    if version == FORMAT_VERSION or "key_order" in values:
        return {}
    for header in headers:
        try:
            implied = _implied_by_header(json.loads(header), values)
        except (ValueError, LookupError, TypeError):
            continue  # whoever reads the weights says what is wrong with the file
        return {name: value for name, value in implied.items() if name == "read_as" or name not in values}
    return {}


def not_inherited(implied: Mapping[str, object]) -> frozenset[str]:
    """Returns the names among `implied_by_policy`'s settings that a warm start must not inherit."""
    # A single agent ignored its env's masks only because its release did not read them.
    return frozenset(() if implied.get("agent_order") else implied.keys() & {"action_masks"})


def unrecorded_differences(run: Path, values: Mapping[str, object]) -> dict[str, object]:
    """Returns what sets a run apart from others with the same settings, for comparisons to group by."""
    if is_none(values.get("init_from")) or "updates_per_step" not in values:
        return {}
    # With replay, a warm start of 0.2.0 did not keep the source's scales. It also wrote no digest.
    is_later = any("init_from" in version.digests for version in digest_file.read(run))
    return {"warm_start_release": "later" if is_later else "0.2.0"}


def upgrade_sweep(values: Mapping[str, object], path: Path) -> dict[str, object]:
    """Returns the `values` of a `sweep.yaml` in today's format, and those of any other config unchanged."""
    if require_known_format(values.get("sweep_version", FORMAT_VERSION), path) == FORMAT_VERSION:
        return dict(values)
    algorithms, vary = values.get("algorithm"), _as_dict(values.get("vary"))
    upgraded = _replace_removed_settings(values, algorithms) | {"sweep_version": str(FORMAT_VERSION)}
    upgraded[DEFAULTS_OF] = "0.2.0"
    retired, schedules = _removed_settings(vary, algorithms), vary.get("lr_schedule")
    has_auto = isinstance(schedules, list) and any(map(is_none, schedules))
    if is_none(upgraded.get("lr_schedule")) or (schedules and not has_auto):
        upgraded.pop("lr_schedule", None)
    has_schedule = schedules or "lr_schedule" in upgraded

    if retired == ["anneal_lr"] and isinstance(vary["anneal_lr"], list) and not has_schedule:
        vary["anneal_lr"] = list(map(_schedule_for, vary["anneal_lr"]))
        upgraded["vary"] = {"lr_schedule" if name == "anneal_lr" else name: x for name, x in vary.items()}
        labels = {"lr_schedule=linear": "anneal_lr=true", "lr_schedule=constant": "anneal_lr=false"}
        upgraded[FOLDER_LABELS] = labels
    elif retired or has_auto:
        retired += ["lr_schedule"] if has_auto else []
        upgraded["vary"] = {RETIRED + name if name in retired else name: x for name, x in vary.items()}

    # Version 0.2.0 took the highest value of any `best_by`, where a new sweep would have to say so.
    if directions.is_ambiguous(str(values.get("best_by"))):
        upgraded["best_by"] = f"max:{values['best_by']}"
    return upgraded


def earlier_defaults(release: str | None, algorithm: str, preset: str, asked: Settings) -> dict[str, object]:
    """Returns the defaults that `release` had, where a new run's differ. None stands for this release."""
    if release is None or preset == "atari":
        return {}
    if algorithm == "ppo" and preset in ("classic", "mujoco") and not asked.run.team.self_play:
        fixed = {"gamma": 0.99, "lam": 0.95, "entropy_coef": 0.0}
        if preset == "mujoco":
            return fixed | {"lr": 4e-4, "rollout_steps": 256, "batch_size": 128, "log_std": -0.7}
        return fixed | {"lr": 1.5e-3, "rollout_steps": 128, "log_std": 0.0}
    layers: dict[str, object] = {"layer_norm": "dataset" in asked.replay_options}
    if algorithm in ("ddpg", "td3", "sac", "redq", "flash-sac") and preset == "classic":
        return {"warmup_steps": 1000, "warmup_hold": 1, **(layers if algorithm == "sac" else {})}
    if algorithm == "dqn":
        return {"warmup_hold": 5, "lr": 1e-3, **layers}
    return {"warmup_hold": 5} if algorithm == "rainbow" else {}


def upgrade_sweep_point(settings: Mapping[str, Any], algorithm: str) -> dict[str, Any]:
    """Returns the settings of a sweep's run, with today's in place of any of the `RETIRED_AXES`."""
    old = {name.removeprefix(RETIRED): x for name, x in settings.items() if name in RETIRED_AXES}
    upgraded = {name: x for name, x in settings.items() if name not in RETIRED_AXES}
    if not is_none(old.get("lr_schedule")):
        upgraded["lr_schedule"] = old["lr_schedule"]
    elif "anneal_lr" in old:
        upgraded.setdefault("lr_schedule", _schedule_for(old["anneal_lr"]))
    elif "lr_schedule" in old and algorithm in _AUTO_SCHEDULES:
        upgraded.setdefault("lr_schedule", _AUTO_SCHEDULES[algorithm])
    return upgraded if old.get("compile_losses", True) else upgraded | _EAGER


def upgrade_search(stored: Mapping[str, Any], varied: Collection[str]) -> dict[str, Any]:
    """Returns what a search's `trials.json` holds, in today's format. `varied` names what it searches."""
    names = {} if "anneal_lr" in varied else {"anneal_lr": "lr_schedule"}
    names |= {name.removeprefix(RETIRED): name for name in varied if name in RETIRED_AXES}
    chosen = [{names.get(name, name): x for name, x in dict(trial).items()} for trial in stored["chosen"]]
    return {"best_by": False, **stored, "chosen": chosen}  # version 0.2.0 went by the return alone


def upgrade_manifest(manifest: dict[str, object], checksum: int) -> dict[str, object]:
    """Returns a checkpoint's manifest with the `checksum` of its content, if it is too old to have one."""
    return {"checksum": checksum} | manifest if manifest.get("format_version") == 1 else manifest


def upgrade_policy_header(header: Any, path: Path) -> PolicyHeader:
    """Returns the header of the policy file at `path`, given its parsed JSON."""
    if require_known_format(header["format_version"], path) == FORMAT_VERSION:
        return header
    header = {"layers": None, "critic_space": None, "env_space": None, "env_statistics": {}} | header
    header |= {"format_version": FORMAT_VERSION, "class_name": header.pop("class", "YourPolicy")}
    reads_channels_by_shape = header.pop("channels_by_shape", False)
    if "members" in header:
        header["members"] = [upgrade_policy_header(member, path) for member in header["members"]]
    elif not reads_channels_by_shape:
        options, space = header["options"], spaces.from_json(header["observation_space"])
        if observation_encoding.had_channels_first(space):
            header["options"] = options | {"read_as": _with_channels_first(dict(options).get("read_as"))}
    return header


def upgrade_checkpoint(state: Tree, path: Path, config: Mapping[str, object]) -> Checkpoint:
    """Returns the `Checkpoint` for what the state file at `path` holds.

    `config` fills in what an old checkpoint did not record. It has the run's stored `algorithm` and `env`,
    and the settings that the run goes on with.
    """
    if require_known_format(state.get("format_version", 1), path) == FORMAT_VERSION:
        return state
    agent, (step, updates, samples, score) = state["agent"], state["counts"]
    state["log"].setdefault("has_success", False)
    trainer = TrainerState(
        step=step,
        updates=updates,
        samples=samples,
        total_steps=state["steps"],
        score=score,
        metrics=agent["metrics"],
        log=state["log"],
        settings=_upgrade_saved_settings(state.get("settings"), config),
        # Version 0.1.0 saved no settings, so an edit of config.yaml cannot be told, and its rates count.
        rates_match_settings="settings" in state,
        notes=state.get("notes", []),
        # Up to version 0.2.0, returns were counted after any wrapper that rescales rewards.
        own_rewards=state.get("own_rewards", False),
        env_attributes=state.get("env_attributes", {}),
    )
    # Version 0.1.0 stored what is now a `Kept` apart from the parts.
    kept = {name: {"value": value} for name, value in agent.get("kept", {}).items()}
    leader = state | {"parts": kept | agent["parts"], "unlogged": ()}
    ranks = [
        RankState(parts=x["parts"], collector=x["collector"], rng=x["streams"], unlogged=x["unlogged"])
        for x in (leader, *state.get("learners", []))
    ]
    for rank in ranks:
        for share in _upgrade_position(rank["collector"]):
            _rename_env_attributes(share["batch"])
    return Checkpoint(
        format_version=FORMAT_VERSION, trainer=trainer, ranks=ranks, callbacks=state.get("callbacks")
    )


def _upgrade_saved_settings(text: str | None, config: Mapping[str, object]) -> str:
    """Upgrades the JSON copy of the settings that a format-1 checkpoint may hold."""
    saved = json.loads(text) if text else {"env": config.get("env")}
    values = {"learners": 1} | _replace_removed_settings(saved, config.get("algorithm"))
    if "key_order" not in values and "read_as" in values:  # 0.2.0 did not record where channels were
        channels = observation_encoding.only_channels(_as_dict(config.get("read_as")))
        values["read_as"] = _as_dict(values["read_as"]) | channels
    return json.dumps(values)


def _upgrade_position(position: Position | None) -> Iterator[ProcessState]:
    """Adds the keys that a collector's format-1 position lacks, and yields the env states in it."""
    if position and (workers := position.get("workers")):
        for worker in workers:
            yield from _upgrade_position(worker["collector"])
    elif position:
        if "random" in position:  # in 0.1.0, a recurrent policy drew its actions from torch's RNG
            position.setdefault("native_cells", False)
            position["compiles"] = False
        yield from position.setdefault("envs", [])


def _rename_env_attributes(saved: SavedAttributes) -> None:
    """Moves what the run had changed in renamed env classes to today's paths, and drops their constants."""
    for path in [path for path in saved["digests"] if path.partition(".")[0] in _RENAMED_ENV_CLASSES]:
        digests, changes = saved["digests"].pop(path), saved["changed"].pop(path, {})
        if changes := {name: change for name, change in changes.items() if change[0] != digests[name]}:
            old = next((old for old in _RENAMED_ENV_PATHS if path.startswith(old)), "")
            new_path = _RENAMED_ENV_PATHS.get(old, "") + path.removeprefix(old)
            saved["digests"][new_path] = {name: digests[name] for name in changes}
            saved["changed"][new_path] = changes


def _implied_by_header(header: dict[str, Any], values: Mapping[str, object]) -> dict[str, object]:
    has_encoder = header.get("members", [header])[0].get("own_encoder")
    implied: dict[str, object] = {"encoder_train_mode": False} if has_encoder and "encoder" in values else {}
    observed: list[Space]
    if "roster" in header:
        team_spec = TeamSpec.from_json(header["roster"])
        observed = [group.observation_space for group in team_spec.groups]
        implied |= ordering.order_of_team(team_spec)
        implied |= {"mixer_reads_ids": True} if "mixer_width" in values else {}
        implied["action_masks"] = any(spaces.ACTION_MASK in group.added for group in team_spec.groups)
    else:
        observed = [spaces.from_json(header.get("env_space") or header["observation_space"])]
        both_spaces = (observed[0], spaces.from_json(header["action_space"]))
        implied |= ordering.order_of(*both_spaces)
        implied |= {"action_masks": False} if masks.lacks_mask(*both_spaces) else {}

    is_resized = bool(values.get("image_size"))  # which hides the shapes that the env gave
    if any(observation_encoding.had_channels_first(space, is_resized) for space in observed):
        implied["read_as"] = _with_channels_first(values.get("read_as"))
    return implied


def _replace_removed_settings(values: Mapping[str, object], algorithm: object) -> dict[str, object]:
    """Folds `anneal_lr` into `lr_schedule`, and Dreamer's `compile_losses` into `compile`."""
    removed = _removed_settings(values, algorithm)
    upgraded = {name: value for name, value in values.items() if name not in removed}
    if "anneal_lr" in removed and is_none(values.get("lr_schedule")):
        upgraded["lr_schedule"] = _schedule_for(values["anneal_lr"])
    if "compile_losses" in removed and not values["compile_losses"]:
        upgraded |= _EAGER
    return upgraded


def _removed_settings(names: Collection[str], algorithm: object) -> list[str]:
    """Returns those of `names` that Paceline no longer has.

    A user's algorithm may have its own setting of such a name, if it lacks the group that held ours.
    """
    is_built_in = ":" not in str(algorithm) and algorithm != references.UNNAMED
    in_same_group = {"anneal_lr": "normalize_obs", "compile_losses": "free_nats"}
    return [
        name for name, other in in_same_group.items() if name in names and (is_built_in or other in names)
    ]


def _with_channels_first(read_as: object) -> dict[str, str]:
    return {**_as_dict(read_as), **observation_encoding.CHANNELS_FIRST}


def _schedule_for(anneal_lr: object) -> str:
    return "linear" if str(anneal_lr).strip().lower() in ("true", "yes", "on", "1") else "constant"


def _as_dict(value: object) -> dict[str, Any]:
    return dict(value) if isinstance(value, Mapping) else {}
