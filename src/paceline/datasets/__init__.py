"""Recorded steps: Minari's datasets, and files of arrays."""

import os
from pathlib import Path

from gymnasium import Space

from paceline.datasets import array_file, minari_store
from paceline.datasets.checking import Episode
from paceline.datasets.minari_store import destination, write

__all__ = ["Episode", "destination", "locate", "opened", "write"]


def locate(name: str | os.PathLike[str]) -> Path:
    """The file or the folder that a user's name stands for."""
    return array_file.locate(name) or minari_store.locate(name)


def opened(
    name: str, observation_space: Space, action_space: Space, may_have_more: bool = False
) -> array_file.ArrayFile | minari_store.MinariDataset:
    """It counts its `steps` and `episodes`, and yields them in parts of one or more whole episodes."""
    path = locate(name)
    kind = array_file.ArrayFile if path.is_file() else minari_store.MinariDataset
    return kind(path, observation_space, action_space, may_have_more)
