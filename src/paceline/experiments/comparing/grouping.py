"""Finding run folders, and telling by their settings which are the same experiment."""

import collections
import dataclasses
import json
import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from paceline.errors import UsageError, nearest
from paceline.files import StrPath
from paceline.store.checkpoints import CHECKPOINTS
from paceline.store.metrics_file import METRICS
from paceline.store.result_file import RESULT
from paceline.store.run_folder import CONFIG, TRIALS, RunConfig

# Settings that do not change what is learned.
_INCIDENTAL = re.compile(
    r"log_every|eval_e(very|pisodes)|(checkpoint|profile|stop|step_timeout|ray_|keep_).*"
    r"|tensorboard|wandb|info_keys|best_by"
)
# Those that change only rounding and speed. They split a group only if it would repeat a seed otherwise.
_MACHINERY = ("device", "compile", "compile_backend", "threads", "cuda_graph", "device_replay")
# Those that mostly follow from others. A label has them only if nothing else tells two groups apart.
_DERIVED = (*_MACHINERY, "self_play_every")
_MOST_NAMED = 4
_UNSET = "unset"


@dataclasses.dataclass(frozen=True)
class Run:
    folder: Path
    config: RunConfig
    label: str
    """The algorithm, and the settings that tell its runs on one env apart."""

    @property
    def usual_metric(self) -> str:
        is_offline = "dataset" in self.config.values and "collector" not in self.config.values
        return "eval_return" if is_offline else "episode_return"


def labelled_runs(given: StrPath | Iterable[StrPath], ignored: Collection[str] = ()) -> list[Run]:
    """`given` are run folders, or folders that hold them at any depth."""
    folders = _run_folders([given] if isinstance(given, str | os.PathLike) else given)
    configs = [RunConfig.of_run(folder, quickly=True) for folder in folders]
    known = {name for config in configs for name in config.values}
    if unknown := set(ignored) - known:
        raise UsageError(f"No run has the setting {min(unknown)!r}.{nearest(min(unknown), known)}")
    counted = {name for name in known - set(ignored) if not _INCIDENTAL.fullmatch(name)}
    settings = [
        {name: shown(x) for name, x in config.values.items() if name in counted} for config in configs
    ]
    by_algorithm: dict[str, dict[str, list[dict[str, str]]]] = collections.defaultdict(dict)
    for config, own in zip(configs, settings, strict=True):
        by_algorithm[config.algorithm].setdefault(config.env, []).append(own)
    telling = {name: _telling_names(list(envs.values())) for name, envs in by_algorithm.items()}
    short = short_names(by_algorithm)

    def label(config: RunConfig, own: dict[str, str]) -> str:
        pairs = [f"{name}={own.get(name, _UNSET)}" for name in telling[config.algorithm]]
        return " ".join([short[config.algorithm] or "unnamed", *pairs])

    return list(map(Run, folders, configs, map(label, configs, settings)))


def short_names(names: Iterable[str]) -> dict[str, str]:
    """A file's name in place of its path, unless two would be the same."""
    short = {name: Path(name).name if ".py:" in name else name for name in names}
    counts = collections.Counter(short.values())
    return {name: own if counts[own] == 1 else name for name, own in short.items()}


def shown(value: Any) -> str:
    """A setting's value, as a flag would take it."""
    if isinstance(value, list | tuple) and value and all(type(part) is int for part in value):
        return "x".join(map(str, value))
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _telling_names(envs: list[list[dict[str, str]]]) -> list[str]:
    """A setting that differs only from env to env, as those of a preset do, tells nothing."""
    runs = [(env, own) for env, settings in enumerate(envs) for own in settings]

    def groups_by(names: list[str]) -> int:
        return len({(env, *map(own.get, names)) for env, own in runs})

    known = dict.fromkeys(name for _, own in runs for name in own if name != "seed")
    differing = [name for name in known if groups_by([name]) > len(envs)]
    # Runs of an earlier release lack the newer settings.
    is_minor = {name: name in _DERIVED or any(name not in own for _, own in runs) for name in differing}
    chosen: list[str] = []
    for name in sorted(differing, key=is_minor.__getitem__):
        has_room = len(chosen) < _MOST_NAMED and not is_minor[name]
        so_far = [*chosen, "seed"] if name in _MACHINERY else chosen
        if has_room or groups_by([*so_far, name]) > groups_by(so_far):
            chosen.append(name)
    return chosen


def _run_folders(given: Iterable[StrPath]) -> list[Path]:
    found: list[Path] = []
    for path in (Path(path).expanduser() for path in given):
        found += _runs_within(path) or [path]
    if not found:
        raise UsageError("Name at least one run folder.")
    return list({path.resolve(): path for path in found}.values())


def _runs_within(path: Path) -> list[Path]:
    found = []
    for folder, inner, files in os.walk(path):
        is_run = CONFIG in files and (METRICS in files or RESULT in files)
        if is_run and Path(folder) == path:
            return [path]
        found += [Path(folder)] * is_run
        # A search's best trial owes its place partly to luck, so it must not join the fresh seeds.
        passed_over = CHECKPOINTS if is_run else TRIALS if f"{TRIALS}.json" in files else None
        inner[:] = [name for name in inner if name != passed_over]
    return sorted(found, key=_in_natural_order)


def _in_natural_order(path: Path) -> list[Any]:
    """So that seed-2 comes before seed-10."""
    return [int(part) if place % 2 else part for place, part in enumerate(re.split(r"([0-9]+)", str(path)))]
