"""Robust estimates from few runs, with percentile bootstrap intervals (Agarwal et al. 2021).

Scores come as one array for each env. Runs are resampled within their env, and envs never are.
"""

from collections.abc import Sequence

import numpy as np

Scores = Sequence[np.ndarray]
Interval = tuple[float, float]

_RESAMPLES, _RESAMPLES_OF_PAIRS = 10_000, 2000
_ENDS = (2.5, 97.5)


def interquartile_mean(scores: np.ndarray) -> np.ndarray:
    """Along the last axis: without the lowest and the highest quarter, each rounded down."""
    count = scores.shape[-1]
    return np.sort(scores)[..., count // 4 : count - count // 4].mean(-1)


def iqm_with_interval(scores: Scores, resamples: int = _RESAMPLES) -> tuple[float, Interval]:
    random = np.random.default_rng(0)
    resampled = [np.sort(own)[random.integers(len(own), size=(resamples, len(own)))] for own in scores]
    estimates = interquartile_mean(np.concatenate(resampled, 1))
    return float(interquartile_mean(np.concatenate(scores))), _interval(estimates)


def improvement_with_interval(ours: Scores, theirs: Scores) -> tuple[float, Interval]:
    """The probability that a run of ours beats one of theirs, on an env drawn at random. Ties count half."""
    random, chances, resampled = np.random.default_rng(0), [], []
    for one, other in zip(ours, theirs, strict=True):
        wins = (1 + np.sign(np.sort(one)[:, None] - np.sort(other))) / 2
        chances.append(wins.mean())
        left, right = (_shares_drawn(random, count) for count in wins.shape)
        resampled.append(((left @ wins) * right).sum(1))
    return float(np.mean(chances)), _interval(np.mean(resampled, 0).clip(0, 1))


def _shares_drawn(random: np.random.Generator, count: int) -> np.ndarray:
    """In each resample, the part that each run makes up."""
    return random.multinomial(count, np.full(count, 1 / count), _RESAMPLES_OF_PAIRS) / count


def _interval(estimates: np.ndarray) -> Interval:
    low, high = np.percentile(estimates, _ENDS)
    return float(low), float(high)
