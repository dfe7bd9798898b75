"""Local Minari datasets: finding, reading and writing them. Nothing is downloaded, and no env is made.

An episode is a dict of `[T, ...]` arrays: obs, action, reward, next_obs, terminated and truncated.
"""

import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Discrete

from paceline import observation_keys, spaces, tree
from paceline.envs.convert import Mismatch, fit
from paceline.errors import UsageError, import_extra, nearest

Episode = dict[str, Any]

_ID = re.compile(r"([-\w]{2,}/)*[-\w]+-v\d+")
_METADATA = Path("data", "metadata.json")
_DAMAGE = (OSError, ValueError, KeyError, TypeError, IndexError, AssertionError, NotImplementedError)


def locate(name: str | os.PathLike[str]) -> Path:
    """The folder of the dataset that has this folder, or else this id."""
    path = Path(name).expanduser()
    for folder in (path, path.resolve().parent if path.name == "data" else path, _root() / name):
        if (folder / _METADATA).is_file():
            return folder.resolve()
    known = [str(found.parents[1].relative_to(_root())) for found in _root().rglob(str(_METADATA))]
    raise UsageError(
        f"There is no Minari dataset {str(name)!r}, as a folder or in {_root()}.{nearest(str(name), known)} "
        "`paceline record` makes one, and `minari download` fetches one."
    )


def destination(name: str | os.PathLike[str]) -> tuple[Path, str]:
    """The folder and id for a new dataset. An id, such as `pendulum/mixed-v0`, goes into Minari's store."""
    is_id = isinstance(name, str) and _ID.fullmatch(name)
    folder = _root() / name if is_id else Path(name).expanduser().resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"{folder} exists already. Choose another --out, or remove it first.")
    plain = re.sub(r"[^-\w]+", "-", folder.name)
    return folder, str(name) if is_id else plain if _ID.fullmatch(plain) else f"{plain}-v0"


def write(folder: Path, dataset_id: str, episodes: Iterable[Episode], *both_spaces: Space) -> None:
    """Write beside `folder` and then rename, so that the dataset appears whole or not at all."""
    minari = import_extra("minari", "offline")
    from minari.data_collector import EpisodeBuffer
    from minari.dataset.minari_storage import MinariStorage

    for path, _ in tree.items(tuple(map(spaces.unpack, both_spaces))):
        if "/" in (key := tree.name(path[1:])):
            raise UsageError(f"Minari cannot store the key {key!r}, since it has a /. Rename it in the env.")
    partial = folder.with_name(f".{folder.name}.{os.getpid()}.partial")
    try:
        partial.mkdir(parents=True)
    except OSError as error:
        raise UsageError(f"Cannot write the dataset to {folder}: {error.strerror}.") from None
    try:
        # Minari would otherwise store images as JPEG.
        storage = MinariStorage.new(partial / "data", *both_spaces, jpeg_encoding=False)
        storage.update_metadata({"dataset_id": dataset_id, "minari_version": minari.__version__})
        storage.update_episodes(
            EpisodeBuffer(
                observations=tree.map_leaves(
                    lambda a, b: np.concatenate([a, b[-1:]]), e["obs"], e["next_obs"]
                ),
                actions=e["action"],
                rewards=e["reward"],
                terminations=e["terminated"],
                truncations=e["truncated"],
            )
            for e in episodes
        )
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


class Dataset:
    """A dataset's episodes, each checked against an env's spaces and cast to their dtypes as it is read.

    With `may_have_more`, any other keys of its observations are left out.
    """

    def __init__(
        self,
        name: str | os.PathLike[str],
        observation_space: Space,
        action_space: Space,
        may_have_more: bool = False,
    ) -> None:
        self._may_have_more = may_have_more
        import_extra("minari", "offline")
        from minari.dataset.minari_storage import MinariStorage

        self._folder = locate(name)
        self._spaces = {"obs": observation_space, "action": action_space}
        try:
            metadata = json.loads((self._folder / _METADATA).read_bytes())
            if not {"observation_space", "action_space"} <= metadata.keys():
                raise ValueError("it names no spaces, and finding them would run the code of its env")
            self._storage = MinariStorage.read(self._folder / "data")
            self.episodes, self.steps = int(self._storage.total_episodes), int(self._storage.total_steps)
        except (*_DAMAGE, AttributeError, ImportError) as error:
            raise UsageError(f"Cannot read the dataset {self._folder}: {error}.") from None
        if not self.steps:
            raise UsageError(f"The dataset {self._folder} is empty.")

    def __iter__(self) -> Iterator[Episode]:
        stored = iter(self._storage.get_episodes(range(self.episodes)))
        for number in range(self.episodes):
            try:
                episode = self._checked(next(stored))
            except Mismatch as mismatch:
                raise UsageError(f"Episode {number} of {self._folder} cannot be used: {mismatch}.") from None
            except _DAMAGE as error:
                raise UsageError(f"Episode {number} of {self._folder} is damaged: {error}.") from None
            if len(episode["reward"]):
                yield episode

    def _checked(self, stored: dict[str, Any]) -> Episode:
        steps = len(stored["rewards"])
        obs = stored["observations"]
        if self._may_have_more:
            obs = observation_keys.pruned(obs, list(spaces.outline(self._spaces["obs"])))
        obs = _fitted("obs", obs, self._spaces["obs"], steps + 1)
        episode = {
            "obs": tree.map_leaves(lambda array: array[:-1], obs),
            "action": _fitted("action", stored["actions"], self._spaces["action"], steps),
            "reward": _fitted("reward", stored["rewards"], Box(-np.inf, np.inf, ()), steps),
            "next_obs": tree.map_leaves(lambda array: array[1:], obs),
            "terminated": fit(stored["terminations"], (steps,), np.dtype(bool), ("terminations",)),
            "truncated": fit(stored["truncations"], (steps,), np.dtype(bool), ("truncations",)).copy(),
        }
        episode["truncated"][-1:] |= ~episode["terminated"][-1:]
        theirs, ours = self._storage.action_space, self._spaces["action"]
        if not spaces.same_actions(theirs, ours):
            raise Mismatch(f"its actions are from {theirs}, but the env's are {ours}")
        if isinstance(ours, Discrete) and spaces.uses_action_mask(self._spaces["obs"], ours):
            legal = np.concatenate(
                [x.reshape(steps, -1) for x in tree.leaves(episode["obs"][spaces.ACTION_MASK])], 1
            )
            if (
                forbidden := legal.any(1) & (legal[np.arange(steps), episode["action"] - ours.start] == 0)
            ).any():
                raise Mismatch(
                    f"the action at step {forbidden.argmax()} is one that its action_mask rules out"
                )
        return episode


def _fitted(name: str, values: Any, space: Space, rows: int) -> Any:
    parts = spaces.unpack(space)
    wanted, found = dict(tree.items(parts, (name,))), dict(tree.items(values, (name,)))
    if wanted.keys() != found.keys():
        theirs, ours = (sorted(map(tree.name, paths)) for paths in (found, wanted))
        raise Mismatch(f"it has {theirs}, but the env has {ours}")
    arrays = []
    for path, leaf in wanted.items():
        if (shape := np.shape(found[path])[1:]) != leaf.shape:
            raise Mismatch(f"{tree.name(path)} has shape {shape}, but the env's has {leaf.shape}")
        arrays.append(array := fit(found[path], (rows, *leaf.shape), leaf.dtype, path))
        if not (good := np.isfinite(array)).all():
            raise Mismatch(f"{tree.name(path)} is {array[~good][0]} at step {np.argwhere(~good)[0, 0]}")
        if (name == "action" or spaces.choices(leaf)) and not (good := _inside(array, leaf)).all():
            where = f"{array[~good][0]} at step {np.argwhere(~good)[0, 0]}"
            raise Mismatch(f"{tree.name(path)} is {where}, outside the env's {leaf}")
    return tree.unflatten(parts, arrays)


def _inside(array: np.ndarray, space: Any) -> np.ndarray:
    if choices := spaces.choices(space):
        sizes, starts = (part.reshape(space.shape) for part in choices)
        return (array >= starts) & (array < starts + sizes)
    slack = 1e-4 * (space.high.astype(np.float64) - space.low)  # for rounding in whatever wrote the data
    return (array >= space.low - slack) & (array <= space.high + slack)


def _root() -> Path:
    return Path(os.environ.get("MINARI_DATASETS_PATH") or "~/.minari/datasets").expanduser()
