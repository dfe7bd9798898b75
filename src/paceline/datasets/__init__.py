"""Recorded steps: Minari's datasets, and files of arrays."""

import os
from collections.abc import Collection
from pathlib import Path

from gymnasium import Space

from paceline.datasets import array_file, array_names, minari_store
from paceline.datasets.checking import Episode
from paceline.datasets.minari_store import destination, write
from paceline.datasets.stages import Applied
from paceline.errors import UsageError

__all__ = ["Dataset", "Episode", "applied_to", "destination", "locate", "opened", "write"]

Dataset = array_file.ArrayFile | minari_store.MinariDataset


def locate(name: str | os.PathLike[str]) -> Path:
    """The file or the folder that a user's name stands for."""
    return array_file.locate(name) or minari_store.locate(name)


def applied_to(name: str) -> Applied:
    """Return what the dataset says of the wrappers and transforms that it has been through."""
    path = locate(name)
    return Applied() if path.is_file() else minari_store.applied_to(path)


def opened(
    name: str,
    observation_space: Space,
    action_space: Space,
    may_have_more: bool = False,
    ignored: Collection[str] = (),
) -> Dataset:
    """It counts its `steps` and `episodes`, and yields them in parts of one or more whole episodes."""
    path = locate(name)
    if path.is_file():
        return array_file.ArrayFile(path, observation_space, action_space, may_have_more, ignored)
    if set(ignored) - {array_names.EVERY_OTHER}:
        raise UsageError(f"dataset_ignore is for .npz and .hdf5 files, but {name} is a Minari dataset.")
    return minari_store.MinariDataset(path, observation_space, action_space, may_have_more)
