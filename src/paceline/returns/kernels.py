"""The estimators' CPU kernels, over `[T, M]` arrays.

`gamma` has T rows, or one for all steps. The inner loops run along a row and choose instead of branching,
so that they may vectorise, and a NaN on the far side of an episode's end never crosses it.
"""

import numpy as np

from paceline.jit import in_place_kernel, kernel

Array = np.ndarray


@in_place_kernel
def gae(
    reward: Array,
    value: Array,
    next_value: Array,
    gamma: Array,
    terminated: Array,
    truncated: Array,
    lam: float,
    later: Array,
    advantage: Array,
    target: Array,
) -> None:
    """Fills the last two. `later` is a row of zeros to work in."""
    decay = reward.dtype.type(lam)
    for t in range(len(reward) - 1, -1, -1):
        numbers = reward[t], value[t], next_value[t], gamma[t if len(gamma) > 1 else 0]
        _gae_row(numbers, terminated[t], truncated[t], decay, later, advantage[t], target[t])


@in_place_kernel
def _gae_row(
    numbers: tuple[Array, ...],
    stops: Array,
    cuts: Array,
    lam: float,
    later: Array,
    advantage: Array,
    target: Array,
) -> None:
    """Numba compiles this loop to far better code as a function of its own."""
    reward, value, next_value, gamma = numbers
    zero = reward.dtype.type(0)
    for m in range(len(later)):
        bootstrap, discount, stop, cut = next_value[m], gamma[m], stops[m], cuts[m]
        error = reward[m] - value[m] + discount * (zero if stop else bootstrap)
        trace = discount * lam * later[m]
        later[m] = advantage[m] = result = error + (zero if stop | cut else trace)
        target[m] = result + value[m]


@kernel
def td_lambda(
    reward: Array, next_value: Array, gamma: Array, terminated: Array, truncated: Array, lam: float
) -> Array:
    target = np.empty_like(reward)
    later = next_value[-1].copy()
    zero, decay, rest = reward.dtype.type(0), reward.dtype.type(lam), reward.dtype.type(1 - lam)
    for t in range(len(reward) - 1, -1, -1):
        row = t if len(gamma) > 1 else 0
        for m in range(reward.shape[1]):
            bootstrap, discount, stop, cut = (
                next_value[t, m],
                gamma[row, m],
                terminated[t, m],
                truncated[t, m],
            )
            mixed = rest * bootstrap + decay * later[m]
            ahead = bootstrap if cut else mixed
            later[m] = target[t, m] = reward[t, m] + discount * (zero if stop else ahead)
    return target


@kernel
def td0(reward: Array, next_value: Array, gamma: Array, terminated: Array) -> Array:
    target = np.empty_like(reward)
    zero = reward.dtype.type(0)
    for t in range(len(reward)):
        row = t if len(gamma) > 1 else 0
        for m in range(reward.shape[1]):
            bootstrap, discount = next_value[t, m], gamma[row, m]
            target[t, m] = reward[t, m] + discount * (zero if terminated[t, m] else bootstrap)
    return target


@kernel
def scan(factor: Array, term: Array) -> Array:
    result = np.empty_like(term)
    result[-1] = term[-1]
    zero = term.dtype.type(0)
    for t in range(len(term) - 2, -1, -1):
        for m in range(term.shape[1]):
            carried = factor[t, m] * result[t + 1, m]
            result[t, m] = term[t, m] + (zero if factor[t, m] == 0 else carried)
    return result
