"""Does the work of the common transforms in kernels, for their bound steps. Each row is one env's."""

import numpy as np

from paceline import jit
from paceline.jit import copies, in_place_kernel


@in_place_kernel
def clip(target: np.ndarray, source: np.ndarray, low: np.ndarray, high: np.ndarray) -> None:
    for env, i in np.ndindex(source.shape):
        value = source[env, i]
        target[env, i] = low[i] if value < low[i] else high[i] if value > high[i] else value


@in_place_kernel
def rescale(
    target: np.ndarray, source: np.ndarray, start: float, width: float, low: np.ndarray, high: np.ndarray
) -> None:
    for env, i in np.ndindex(source.shape):
        target[env, i] = low[i] + (source[env, i] - start) / width * (high[i] - low[i])


@in_place_kernel
def limit_steps(
    elapsed: np.ndarray,
    limit: int,
    terminated: np.ndarray,
    was_truncated: np.ndarray,
    truncated: np.ndarray,
    cut: np.ndarray,
) -> int:
    """Marks in `cut` the envs whose episodes only the limit has ended, and returns their number."""
    count = 0
    for env in range(len(elapsed)):
        is_due, has_ended = elapsed[env] + 1 >= limit, terminated[env] or was_truncated[env]
        elapsed[env] = 0 if is_due or has_ended else elapsed[env] + 1
        truncated[env], cut[env] = was_truncated[env] or is_due, is_due and not has_ended
        count += cut[env]
    return count


def _stack_frames(
    stack: np.ndarray,
    next_stack: np.ndarray,
    frame: np.ndarray,
    next_frame: np.ndarray,
    terminated: np.ndarray,
    truncated: np.ndarray,
    valid: np.ndarray,
) -> None:
    size, kept = frame.shape[1], stack.shape[1] - frame.shape[1]
    for env in range(len(stack)):
        copies.copy_vector(next_stack[env, :kept], stack[env, size:])
        copies.copy_vector(next_stack[env, kept:], next_frame[env])
        if terminated[env] or truncated[env] or not valid[env]:
            for start in range(0, stack.shape[1], size):
                copies.copy_vector(stack[env, start : start + size], frame[env])
        else:
            copies.copy_vector(stack[env], next_stack[env])


stack_frames = jit.outer_kernel(_stack_frames, [copies], _nrt=False)
