"""Takes Adam's step in one pass over a parameter."""

import math

import numpy as np

from paceline.jit import inner_kernel
from paceline.tape.kernels.simd import floats, longs

f32 = np.float32
# A dead unit's averages decay towards 0. Below these, their products would be subnormal, which is very slow.
_SMALLEST_FIRST, _SMALLEST_SECOND = f32(2.0**-100), f32(2.0**-116)


@inner_kernel
def adam(instruction: int) -> None:
    """Reads the fields: weights, both moments, step, gradients, hyperparameters, count, is decoupled, and
    whether to count the step first.
    """
    field = longs(instruction)
    weights, firsts, seconds, step = floats(field[0]), floats(field[1]), floats(field[2]), floats(field[3])
    gradients, hyper = floats(field[4]), floats(field[5])
    rate, decay, epsilon, first_rate, second_rate = hyper[0], hyper[1], hyper[2], hyper[3], hyper[4]
    shrink, l2 = (f32(1) - rate * decay, f32(0)) if field[7] else (f32(1), decay)

    if field[8]:
        step[0] += f32(1)
    first_scale = f32(rate / (1.0 - (1.0 - first_rate) ** np.float64(step[0])))
    second_scale = f32(1.0 / math.sqrt(1.0 - (1.0 - second_rate) ** np.float64(step[0])))
    # Zeroing holds a second moment below `smallest / second_rate`, whose root must be nothing beside epsilon.
    smallest_second = min(_SMALLEST_SECOND, f32(second_rate * (epsilon / 4096.0) ** 2))
    for i in range(field[6]):
        gradient = gradients[i] + (l2 * weights[i] if l2 else f32(0))  # a masking bias may be -inf
        first = firsts[i] + first_rate * (gradient - firsts[i])
        second = seconds[i] + second_rate * (gradient * gradient - seconds[i])
        weights[i] = shrink * weights[i] - first_scale * first / (np.sqrt(second) * second_scale + epsilon)
        firsts[i] = f32(0) if abs(first) < _SMALLEST_FIRST else first
        seconds[i] = f32(0) if second < smallest_second else second
