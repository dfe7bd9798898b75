"""Deciding whether an array that training does not use would change what a file's steps mean.

Most such arrays repeat what the file says elsewhere, as episode numbers do, or are beside the point, as
costs are. Only one that adds to the steps or contradicts them is a reason to refuse the file.
"""

import dataclasses

import numpy as np

from paceline.datasets.array_names import TIMEOUT_WORDS, mentions

_DISCOUNT_WORDS = r"mask|discount|gamma|notdone|nonterminal"
_WEIGHT_WORDS = r"legal|valid|weight"
_TERMINAL_WORDS = r"termin"
_EPISODE_WORDS = r"done|first|last|reset|start|^end|ends?$|traj|episode"


@dataclasses.dataclass(frozen=True)
class KnownSteps:
    """What the arrays that are used say about each row."""

    terminated: np.ndarray
    ends: np.ndarray
    """Where an episode ends, for any reason."""
    shows_timeouts: bool
    """Whether the file has any array from which timeouts are known."""
    observations_without_successors: list[np.ndarray]
    """The observations' arrays, if the file has no `next_observations`."""

    def are_changed_by(self, name: str, array: np.ndarray | None) -> bool:
        """`array` is None if it was not read, because it is pickled or very large."""
        rows = len(self.ends)
        is_about_steps = mentions(name, f"{_DISCOUNT_WORDS}|{_WEIGHT_WORDS}|{_TERMINAL_WORDS}")
        if array is None:
            return is_about_steps
        if array.dtype.kind not in "biuf" or array.size < 2:
            return False
        if any(self._is_successor(array, obs) for obs in self.observations_without_successors):
            return True
        if array.size != len(array):
            return is_about_steps and len(array) == rows

        column = array.ravel().astype(np.float64)
        may_mark_episodes = mentions(name, _EPISODE_WORDS) or not self.shows_timeouts
        if len(column) != rows:  # it may list the lengths or the bounds of episodes
            return may_mark_episodes and _is_whole(column) and not self._lists_known_episodes(column)
        if mentions(name, TIMEOUT_WORDS):
            return _is_flag(column) and bool(column[~self.ends | self.terminated].any())
        if mentions(name, _DISCOUNT_WORDS):
            return not np.array_equal(column, column.max() * ~self.terminated) or not column.any()
        if mentions(name, _TERMINAL_WORDS):
            return not np.array_equal(column != 0, self.terminated)
        if mentions(name, _WEIGHT_WORDS):
            return bool(np.ptp(column))
        return may_mark_episodes and self._marks_other_episodes(column)

    def _is_successor(self, array: np.ndarray, obs: np.ndarray) -> bool:
        if array.shape != obs.shape:
            return False
        follows, repeats = (_rows_are_close(array[:-1], other) for other in (obs[1:], obs[:-1]))
        return bool(follows.mean() > 0.5 and follows.sum() > repeats.sum())

    def _lists_known_episodes(self, column: np.ndarray) -> bool:
        """A list of episodes' bounds may have both the first row and the last."""
        episodes = self.ends.sum()
        return bool(len(column) == episodes or (len(column) == episodes + 1 and column[0] == 0))

    def _marks_other_episodes(self, column: np.ndarray) -> bool:
        """Whether these flags, episode numbers or step numbers show an end where none is known."""
        goes_on = ~self.ends[:-1]
        is_flag = len(np.unique(column)) <= 2
        if not is_flag and not _is_whole(column):
            return False
        # A flag on each episode's last row, or on its first, has one value on all the other rows.
        if is_flag and any(len(np.unique(others[goes_on])) <= 1 for others in (column[:-1], column[1:])):
            return False
        changes = np.diff(column)[goes_on]
        return bool(changes.any() and not (changes > 0).all())


def _is_whole(column: np.ndarray) -> bool:
    return bool((column == column.round()).all())


def _is_flag(column: np.ndarray) -> bool:
    return bool(np.isin(column, (0, 1)).all())


def _rows_are_close(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    return np.isclose(one, other).reshape(len(one), -1).all(1)
