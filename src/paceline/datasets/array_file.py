"""A `.npz` or HDF5 file with a row for each step, in order, as D4RL's have."""

import logging
import os
import re
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import Space

from paceline import sizes, spaces, tree
from paceline.datasets.checking import DAMAGE, REWARDS, Episode, fitted, require_legal
from paceline.envs.convert import Mismatch, fit
from paceline.errors import UsageError, import_extra, nearest

log = logging.getLogger("paceline")

Arrays = dict[str, np.ndarray]

_SUFFIXES = (".npz", ".hdf5", ".h5", ".hdf")
_NAMES = {
    "observations": ("observations", "observation", "obs", "states"),
    "actions": ("actions", "action", "acts"),
    "rewards": ("rewards", "reward", "rews"),
    "terminals": ("terminals", "terminations", "terminated", "terminal"),
    "timeouts": ("timeouts", "truncations", "truncated", "timeout"),
    "dones": ("dones", "done"),
    "next_observations": ("next_observations", "next_observation", "next_obs", "next_states"),
}
_ROLES = {name: role for role, names in _NAMES.items() for name in names}
_MOSTLY = 0.9


def locate(name: str | os.PathLike[str]) -> Path | None:
    """None if this is not the name of a file."""
    path = Path(name).expanduser()
    if path.suffix.lower() in _SUFFIXES and not path.is_dir():
        if not path.is_file():
            siblings = [str(other) for other in path.parent.glob(f"*{path.suffix}")]
            raise UsageError(f"There is no file {path}.{nearest(str(path), siblings)}")
        return path.resolve()
    if path.is_file():
        raise UsageError(f"{path} is not a dataset. Give a .npz or .hdf5 file, or a Minari dataset's folder.")
    return None


class ArrayFile:
    """All of it is read and checked at once. With `may_have_more`, observations may have other keys too."""

    def __init__(
        self, path: Path, observation_space: Space, action_space: Space, may_have_more: bool
    ) -> None:
        self._path, self._may_have_more = path, may_have_more
        self._observation_space, self._action_space = observation_space, action_space
        try:
            self._arrays = _read_npz(path) if path.suffix.lower() == ".npz" else _read_hdf5(path)
        except UsageError:
            raise
        except (*DAMAGE, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise UsageError(f"Cannot read {path}: {error}.") from None
        try:
            self._all = self._checked()
        except Mismatch as mismatch:
            raise UsageError(f"The dataset {path} cannot be used: {mismatch}.") from None
        self.lacks_terminal_observations = self._all["terminated"].any() and not self._named(
            "next_observations"
        )
        del self._arrays
        self.steps = len(self._all["reward"])
        self.episodes = int((self._all["terminated"] | self._all["truncated"]).sum())

    def __iter__(self) -> Iterator[Episode]:
        yield self._all

    def _checked(self) -> Episode:
        rows = self._common_length()
        steps = {
            "obs": self._part("observations", self._observation_space, rows),
            "action": self._part("actions", self._action_space, rows),
            "reward": self._part("rewards", REWARDS, rows),
        }
        require_legal(steps["obs"], steps["action"], self._observation_space, self._action_space)
        terminated, truncated = self._ends(rows)
        truncated[-1] |= ~terminated[-1]
        steps |= {"terminated": terminated, "truncated": truncated}

        if not self._named("next_observations"):
            return _with_following_rows(steps)
        steps["next_obs"] = self._part("next_observations", self._observation_space, rows)
        truncated[:-1] |= self._breaks(steps)
        return steps

    def _named(self, role: str) -> Arrays:
        """The array that has this role, or one for each of its keys."""
        found = {name: array for name, array in self._arrays.items() if _role_of(name) == role}
        if len(spellings := sorted({_split(name)[0] for name in found})) > 1:
            raise Mismatch(f"it has both {spellings[0]} and {spellings[1]}. Keep one")
        return found

    def _common_length(self) -> int:
        missing = [role for role in ("observations", "actions", "rewards") if not self._named(role)]
        missing += ["terminals"] * (not self._named("terminals") and not self._named("dones"))
        if missing:
            raise Mismatch(
                f"it lacks {' and '.join(missing)}. It needs observations, actions, rewards and terminals, "
                "and may have timeouts and next_observations"
            )
        lengths = {name: len(array) if array.ndim else 0 for name, array in self._arrays.items()}
        usual = max(lengths.values(), key=list(lengths.values()).count)
        if odd := [name for name, length in lengths.items() if length != usual]:
            raise Mismatch(
                f"{odd[0]} has {lengths[odd[0]]:,} rows, but the other arrays have {usual:,}. Each needs one "
                "for each step; an episode's final observation goes in next_observations"
            )
        if not usual:
            raise Mismatch("it is empty")
        return usual

    def _part(self, role: str, space: Space, rows: int) -> Any:
        found = {_split(name)[1]: array for name, array in self._named(role).items()}
        nesting = spaces.unpack(space)
        wanted = {_split(tree.name((role, *path)))[1]: leaf for path, leaf in tree.items(nesting)}
        may_have_more = self._may_have_more and role != "actions"
        if wanted.keys() - found.keys() or (found.keys() - wanted.keys() and not may_have_more):
            theirs, ours = (sorted(f"{role}/{key}".rstrip("/") for key in keys) for keys in (found, wanted))
            raise Mismatch(f"it has {theirs}, but the env has {ours}")
        arrays = [_as_column(found[key], leaf.shape) for key, leaf in wanted.items()]
        return fitted(role, tree.unflatten(nesting, arrays), space, rows)

    def _flags(self, role: str, rows: int) -> np.ndarray:
        for name, array in self._named(role).items():
            return fit(_as_column(array, ()), (rows,), np.dtype(bool), (name,)).copy()
        return np.zeros(rows, bool)

    def _ends(self, rows: int) -> tuple[np.ndarray, np.ndarray]:
        terminals, timeouts, dones = (self._flags(role, rows) for role in ("terminals", "timeouts", "dones"))
        if self._named("terminals"):
            return terminals, timeouts | (dones & ~terminals)
        if dones.any() and not self._named("timeouts"):
            log.warning(
                "%s has dones but no timeouts, so every episode is taken to have terminated. If some were "
                "cut off by a time limit, add timeouts.",
                self._path,
            )
        return dones & ~timeouts, timeouts

    def _breaks(self, steps: Episode) -> np.ndarray:
        """Where no episode ends, yet the next row does not go on from this one."""
        obs, next_obs = steps["obs"], steps["next_obs"]
        goes_on = ~(steps["terminated"] | steps["truncated"])[:-1]
        breaks = goes_on & ~_equal_rows(next_obs, np.s_[:-1], obs, np.s_[1:])
        if breaks.sum() <= goes_on.sum() / 2:
            return breaks
        if _equal_rows(next_obs, np.s_[:], obs, np.s_[:]).mean() > _MOSTLY:
            raise Mismatch("next_observations is a copy of observations, but must be one step later")
        if _equal_rows(next_obs, np.s_[1:], obs, np.s_[:-1])[goes_on].mean() > _MOSTLY:
            raise Mismatch("next_observations is one step before observations, but must be one step later")
        log.warning(
            "In %s, most rows of next_observations are not the next row of observations, so each step is "
            "taken by itself. That is right for shuffled steps. Otherwise the arrays are misaligned.",
            self._path,
        )
        return breaks


def _with_following_rows(steps: Episode) -> Episode:
    """What followed a timeout is not in the file, so that step is left out, and the one before it is cut."""
    terminated, rows = steps["terminated"], np.arange(len(steps["reward"]))
    lost = steps["truncated"] & ~terminated
    if lost.all():
        raise Mismatch("no row has a successor. Add next_observations")
    steps["truncated"][:-1] |= lost[1:] & ~terminated[:-1]
    kept = rows[~lost]
    following = kept + ~terminated[kept]  # nothing is bootstrapped from what follows a termination
    next_obs = tree.map_leaves(lambda array: array[following], steps["obs"])
    return tree.map_leaves(lambda array: array[kept], steps) | {"next_obs": next_obs}


def _equal_rows(one: tree.Tree, rows: slice, other: tree.Tree, other_rows: slice) -> np.ndarray:
    pairs = zip(tree.leaves(one), tree.leaves(other), strict=True)
    return np.all([(a[rows] == b[other_rows]).all(tuple(range(1, a.ndim))) for a, b in pairs], 0)


def _as_column(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """One number a row may be saved with or without an axis of its own."""
    return array.reshape(-1, *shape) if {array.shape[1:], shape} == {(), (1,)} else array


def _split(name: str) -> tuple[str, str]:
    """`observations/arm/angle` is `observations` and `arm.angle`."""
    head, *keys = re.split(r"[/.]", name)
    return head, ".".join(keys)


def _role_of(name: str) -> str | None:
    return _ROLES.get(_split(name)[0].strip().lower())


def _read_npz(path: Path) -> Arrays:
    with zipfile.ZipFile(path) as archive:
        _require_room(path, sum(one.file_size for one in archive.infolist() if _role_of(one.filename)))
    arrays = {}
    with np.load(path, allow_pickle=False) as file:
        for name in filter(_role_of, file):
            try:
                arrays[name] = np.asarray(file[name])
            except ValueError as error:
                mend = "It must be one array of numbers; a dict goes in as `observations/key` and so on"
                raise ValueError(f"{name}: {error}. {mend}") from None
    return arrays


def _read_hdf5(path: Path) -> Arrays:
    h5py = import_extra("h5py", "offline")
    with h5py.File(path, "r") as file:
        file.visit((names := list[str]()).append)
        wanted = {
            name: file[name] for name in filter(_role_of, names) if isinstance(file[name], h5py.Dataset)
        }
        _require_room(path, sum(array.nbytes for array in wanted.values()))
        return {name: np.asarray(array) for name, array in wanted.items()}


def _require_room(path: Path, size: int) -> None:
    sizes.require_memory(2 * size, f"Reading {path} into replay", "the number of steps in it")
