"""Lets a batched env offer its step as calls, which a collector repeats in one compiled loop.

An env does so in `_bind_step`, as `native/cartpole.py` shows. Its kernel must not raise. Whatever it cannot
do, such as a reset or an error message, it leaves to Python through a `When`.
"""

import functools
import operator
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from paceline.jit import vector_kernel
from paceline.jit.calls import BoundKernel, Call, When
from paceline.jit.copies import copying
from paceline.specs import tree
from paceline.specs.tree import Tree


class BoundStep(NamedTuple):
    """Steps all envs of a batch, with the actions that some fixed arrays hold at the time."""

    calls: list[Call]
    is_current: Callable[[], bool]
    """Is asked before each rollout, and returns false if the step must be bound again."""


def unchanged(owner: object, *names: str) -> Callable[[], bool]:
    """Returns a function that tells whether these attributes are still the same objects, or still absent."""
    read = vars(owner).get
    values = [*map(read, names)]
    return lambda: all(map(operator.is_, map(read, names), values))


def is_replaced(env: object, method: str) -> bool:
    """Returns whether the env, or a subclass, has replaced a method since `_bind_step` was defined."""
    for names in (vars(env), *map(vars, type(env).__mro__)):
        if "_bind_step" in names or method in names:
            return "_bind_step" not in names
    return False


def is_laid_out_like(arrays: Tree, like: Tree) -> bool:
    """Returns whether kernels could take these arrays for the others. The order of keys does not matter."""
    ours, theirs = ({path: (x.shape, x.dtype) for path, x in tree.items(one)} for one in (arrays, like))
    return ours == theirs and all(x.flags.c_contiguous for x in tree.leaves(arrays))


def copies(targets: Tree, sources: Tree) -> list[Call]:
    return [*map(copying, tree.leaves(targets), tree.leaves(sources))]


def checking(watched: list[np.ndarray], count: np.ndarray, check: Callable[[], float]) -> list[Call]:
    """Returns calls that count a step, and call `check` only if a `watched` array is unusually large.

    `check` raises or warns, and returns the sum of squares up to which it need not be called again.
    """
    limit = np.full(1, -1.0)
    look = [lambda: limit.fill(check())]
    plain = [x.reshape(-1) for x in watched if x.flags.c_contiguous and x.dtype in (np.float32, np.float64)]
    measure = functools.partial(BoundKernel, _is_unusual, count, limit)
    if not watched or len(plain) < len(watched):
        return [measure(1, np.zeros(0, np.float32)), *(look if watched else ())]
    kernels = [measure(int(i == 0), floats) for i, floats in enumerate(plain)]
    return [call for kernel in kernels for call in (kernel, When(kernel.result, look))]


@vector_kernel
def _is_unusual(count: np.ndarray, limit: np.ndarray, steps: int, floats: np.ndarray) -> bool:
    count[0] += steps
    squares = 0.0
    for i in range(len(floats)):
        squares += np.float64(floats[i]) ** 2
    return not squares <= limit[0]
