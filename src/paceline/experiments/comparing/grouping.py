"""Finds run folders, and tells by their settings, files and history which are the same experiment."""

import collections
import dataclasses
import os
import posixpath
import re
import sys
from collections.abc import Iterable
from pathlib import Path

from paceline.errors import UsageError, nearest
from paceline.experiments.comparing.releases import AUTO_WORKERS, with_settings_in_effect
from paceline.runtime.files import StrPath
from paceline.specs.plain_values import json_text
from paceline.store import digest_file
from paceline.store.checkpoints import CHECKPOINTS
from paceline.store.config_file import read_noted_changes, shorten
from paceline.store.digest_file import Version
from paceline.store.metrics_file import METRICS
from paceline.store.result_file import RESULT
from paceline.store.run_folder import CONFIG, TRIALS, RunConfig

# These settings do not change what is learned.
_INCIDENTAL = re.compile(
    r"(log|eval|checkpoint)_every|eval_episodes|checkpoint_minutes|keep_checkpoints|save_replay"
    r"|(stop|step|learner)_timeout|ray_(address|cpus|gpus|timeout)|tensorboard|wandb|info_keys|best_by"
    r"|(agent|key)_order"
    r"|profile(_(skip|warmup|record|workers|shapes|memory|stacks|cuda))?"
)
# These change only rounding and speed. They split a group only if it would repeat a seed otherwise.
_BACKEND = ("device", "compile", "compile_backend", "threads", "cuda_graph", "device_replay", AUTO_WORKERS)
# These mostly follow from others. A label has them only if nothing else tells two groups apart.
_DERIVED = (*_BACKEND, "self_play_every")
# These change what a score means, so a label shows them even if they differ only between algorithms.
_ENV_OPTIONS = ("env_kwargs", "wrappers", "step_limit", "eval_env", "eval_env_kwargs", "opponent")
_EMPTY = ("null", "[]", "{}")
_MOST_NAMED, _LONGEST_VALUE, _DIGITS_SHOWN = 4, 120, 8
_UNSET, _ALL_DIGESTS, _THEN = "unset", "digests", ", then "
_FOLDER = re.compile(r"""(?:^|(?<=["']))/(?:[^/"'\n]+/)+""")


@dataclasses.dataclass(frozen=True)
class Run:
    """Holds a run's folder and config, and the label of the group that the run belongs to."""

    folder: Path
    config: RunConfig
    label: str
    """Names the algorithm, and whatever tells its runs on one env apart. A label and an env make a group."""
    env_digest: str | None
    """Is the digest of the env's files when the run ended, or None if that is unknown or ignored."""
    is_edited: bool
    """Is true if the label has a digest, because the runs have several versions of a user's file."""
    is_unverified: bool
    """Is true if the run lacks a digest that other runs have, and so is assumed to be like them."""

    @property
    def default_metric(self) -> str:
        is_offline = "dataset" in self.config.values and "collector" not in self.config.values
        return "eval_return" if is_offline else "episode_return"


def load_labelled_runs(given: StrPath | Iterable[StrPath], ignore: str | Iterable[str] = ()) -> list[Run]:
    """Loads and labels the runs in the `given` folders, at any depth. `ignore` names what may differ."""
    folders = _find_run_folders([given] if isinstance(given, str | os.PathLike) else given)
    configs = with_settings_in_effect([RunConfig.read_run(folder, quickly=True) for folder in folders])
    versions = [digest_file.read(folder) for folder in folders]
    counted, digested = _significant_names(configs, versions, ignore)
    settings = _format_settings(configs, counted)
    in_label = _names_in_labels(configs, settings)
    algorithms = short_names(config.algorithm for config in configs)

    digests = [_format_digests(own, digested) for own in versions]
    known = collections.defaultdict[tuple[str, str], set[str]](set)  # by a setting and its value
    for config, own in zip(configs, digests, strict=True):
        for name, digest in own.items():
            known[name, format_value(_value_of(config, name))].add(digest)

    runs = []
    for folder, config, values, own in zip(folders, configs, settings, digests, strict=True):
        seen = {name: known[name, format_value(_value_of(config, name))] for name in sorted(digested)}
        edited = [name for name in seen if len(seen[name]) > 1 or _THEN in own.get(name, "")]
        label = [
            algorithms[config.algorithm] or "unnamed",
            *(f"{name}={values.get(name, _UNSET)}" for name in in_label[config.algorithm, config.env]),
            *(f"{name}_digest={own.get(name, 'unrecorded')}" for name in edited),
            *_format_changes(config, counted),
        ]
        env_digest = own.get("env", "").rpartition(_THEN)[2] or None
        is_unverified = any(len(seen[name]) == 1 for name in seen.keys() - own.keys() - set(edited))
        runs.append(Run(folder, config, " ".join(label), env_digest, bool(edited), is_unverified))
    return runs


def short_names(names: Iterable[str]) -> dict[str, str]:
    """Maps each name to a form without the folders of its absolute paths, if the names stay distinct."""
    distinct = list(dict.fromkeys(names))
    folders = [folder for name in distinct for folder in _FOLDER.findall(name)]
    shared = len(posixpath.commonpath(folders or ["/"]).rstrip("/")) + 1
    for start in (sys.maxsize, shared):
        short = [_without_folders(name, start) for name in distinct]
        if len(set(short)) == len(distinct):
            return dict(zip(distinct, short, strict=True))
    return {name: name for name in distinct}


def format_value(value: object) -> str:
    """Returns a setting's value as a flag would take it."""
    if isinstance(value, list | tuple) and value and all(type(part) is int for part in value):
        return "x".join(map(str, value))
    return value if isinstance(value, str) else json_text(value)


def _without_folders(text: str, start: int = sys.maxsize) -> str:
    """Cuts each absolute path's folders, or only their first `start` characters."""
    return _FOLDER.sub(lambda folder: folder[0][start:], text)


def _value_of(config: RunConfig, name: str) -> object:
    return {"algorithm": config.algorithm, "env": config.env}.get(name, config.values.get(name))


def _significant_names(
    configs: list[RunConfig], versions: list[list[Version]], ignore: str | Iterable[str]
) -> tuple[set[str], set[str]]:
    """Returns the settings whose values must agree within a group, and those whose digests must."""
    ignored = {name.replace("-", "_") for name in ([ignore] if isinstance(ignore, str) else ignore)}
    settings = {name for config in configs for name in config.values}
    digested = {name for own in versions for version in own for name in version.digests}
    known = {*settings, _ALL_DIGESTS, *(f"{name}_digest" for name in digested)}
    if unknown := ignored - known:
        raise UsageError(f"No run has the setting {min(unknown)!r}.{nearest(min(unknown), known)}")
    counted = {x for x in (*settings, "algorithm", "env") if not _INCIDENTAL.fullmatch(x)} - ignored
    return counted, {x for x in digested & counted if not {_ALL_DIGESTS, f"{x}_digest"} & ignored}


def _format_settings(configs: list[RunConfig], counted: set[str]) -> list[dict[str, str]]:
    """Returns each run's significant settings as short text."""
    whole = [{name: format_value(x) for name, x in run.values.items() if name in counted} for run in configs]
    short = {name: short_names(own[name] for own in whole if name in own) for name in counted}
    return [{name: shorten(short[name][x], _LONGEST_VALUE) for name, x in own.items()} for own in whole]


def _format_digests(versions: list[Version], digested: set[str]) -> dict[str, str]:
    """Returns each setting's digest, or all its digests in turn if the run was resumed after an edit."""
    texts, latest = dict[str, str](), dict[str, str]()
    for version in versions:
        for name in digested & version.digests.keys():
            digest = version.digests[name][:_DIGITS_SHOWN]
            if latest.get(name) != digest:
                earlier = f"{texts[name]} up to step {version.step:,}{_THEN}" if name in texts else ""
                texts[name], latest[name] = earlier + digest, digest
    return texts


def _format_changes(config: RunConfig, counted: set[str]) -> list[str]:
    """Returns the values that a resumed run had before. A file that has only moved is no change."""
    changes = []
    for step, name, old in read_noted_changes(config.path):
        before, now = _without_folders(old), _without_folders(str(_value_of(config, name)))
        has_moved = _FOLDER.search(old) and before == now
        is_same = has_moved or (name == "workers" and {before, now} <= {"None", "0"})
        if name in counted and name not in _BACKEND and not is_same:
            changes.append(f"({name}={shorten(before, _LONGEST_VALUE)} up to step {step:,})")
    return changes


def _names_in_labels(
    configs: list[RunConfig], settings: list[dict[str, str]]
) -> dict[tuple[str, str], list[str]]:
    """Returns the settings that labels show, for each algorithm and env."""
    by_algorithm = collections.defaultdict[str, dict[str, list[dict[str, str]]]](dict)
    tasks = collections.defaultdict[tuple[str, str], set[str]](set)
    for config, own in zip(configs, settings, strict=True):
        by_algorithm[config.algorithm].setdefault(config.env, []).append(own)
        for name in _ENV_OPTIONS:
            tasks[config.env, name].add("" if own.get(name, "null") in _EMPTY else own[name])
    names = {}
    for algorithm, envs in by_algorithm.items():
        in_label = _distinguishing_names(list(envs.values()))
        for env in envs:
            differing = [name for name in _ENV_OPTIONS if len(tasks[env, name]) > 1 and name not in in_label]
            names[algorithm, env] = in_label + differing
    return names


def _distinguishing_names(envs: list[list[dict[str, str]]]) -> list[str]:
    """Returns the settings that tell an algorithm's runs on one env apart, given its runs on each env."""
    runs = [(env, own) for env, settings in enumerate(envs) for own in settings]

    def count_groups(names: list[str]) -> int:
        return len({(env, *map(own.get, names)) for env, own in runs})

    known = dict.fromkeys(name for _, own in runs for name in own if name != "seed")
    differing = [name for name in known if count_groups([name]) > len(envs)]
    # Runs of an earlier release lack the newer settings.
    is_minor = {name: name in _DERIVED or any(name not in own for _, own in runs) for name in differing}
    chosen: list[str] = []
    for name in sorted(differing, key=is_minor.__getitem__):
        has_room = len(chosen) < _MOST_NAMED and not is_minor[name]
        so_far = [*chosen, "seed"] if name in _BACKEND else chosen
        if has_room or count_groups([*so_far, name]) > count_groups(so_far):
            chosen.append(name)
    return chosen


def _find_run_folders(given: Iterable[StrPath]) -> list[Path]:
    runs: list[Path] = []
    for path in (Path(path).expanduser() for path in given):
        runs += _runs_within(path) or [path]
    if not runs:
        raise UsageError("Name at least one run folder.")
    return list({path.resolve(): path for path in runs}.values())


def _runs_within(path: Path) -> list[Path]:
    """Returns the run folders at any depth in `path`, or only `path` if it is a run folder itself."""
    runs = []
    for folder, inner, files in os.walk(path):
        is_run = CONFIG in files and (METRICS in files or RESULT in files)
        if is_run and Path(folder) == path:
            return [path]
        if is_run:
            runs.append(Path(folder))
        # A search's best trial owes its place partly to luck, so it must not join the fresh seeds.
        skipped = CHECKPOINTS if is_run else TRIALS if f"{TRIALS}.json" in files else None
        inner[:] = [name for name in inner if name != skipped]
    return sorted(runs, key=_natural_sort_key)


def _natural_sort_key(path: Path) -> list[int | str]:
    """Returns a key that sorts seed-2 before seed-10."""
    return [int(part) if place % 2 else part for place, part in enumerate(re.split(r"([0-9]+)", str(path)))]
