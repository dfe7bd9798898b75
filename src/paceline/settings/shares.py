"""The settings' counts are totals. Each of several learners is built with its share of them."""

import math
from collections.abc import Collection
from typing import TypeVar

from paceline.errors import UsageError
from paceline.settings.base import Settings
from paceline.settings.learning import MemorySettings
from paceline.settings.running import CollectSettings

S = TypeVar("S", bound=Settings)


def share_of(settings: S) -> S:
    """One learner's settings: each total divided by the number of learners, and rounded up."""
    learners = settings.run.learners
    shares = {name: math.ceil(total / learners) for name, total in _counts(settings).items()}
    return settings.changed(**shares) if shares else settings


def totals_of(share: S) -> S:
    totals = {name: count * share.run.learners for name, count in _counts(share).items()}
    return share.changed(**totals) if totals else share


def rounded_up(settings: S, given: Collection[str]) -> S:
    """So that all totals divide among the learners. Those `given` by the user must do so already."""
    learners = settings.run.learners
    for name, total in _counts(settings).items():
        if name in given and (left_over := total % learners):
            nearest = filter(None, [total - left_over, total - left_over + learners])
            raise UsageError(
                f"{name}, {total}, is a total, and does not divide among {learners} learners. "
                f"Use {' or '.join(map(str, nearest))}."
            )
    share = share_of(settings)
    for name, unit in _units(share).items():
        if name not in given:
            share = share.changed(**{name: math.ceil(share.flat()[name] / unit) * unit})
    return totals_of(share)


def _units(share: Settings) -> dict[str, int]:
    """What each of a learner's counts has to be a multiple of."""
    units = {}
    if share.run.learners > 1:
        if (collect := share.find(CollectSettings)) and collect.collector != "local":
            units["num_envs"] = max(share.run.workers, 1)
        if (memory := share.find(MemorySettings)) and memory.recurrent:
            units["batch_size"] = memory.sequence_length
    return units


def _counts(settings: Settings) -> dict[str, int]:
    values = settings.flat() if settings.run.learners > 1 else {}
    return {name: values[name] for name in settings.TOTALS if type(values.get(name)) is int}
