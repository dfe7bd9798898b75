"""Defines the elementwise functions on SIMD vectors. They treat NaN and infinity as torch does."""

import math
from collections.abc import Callable, Sequence

from paceline.tape.kernels.acting import rational_tanh
from paceline.tape.kernels.simd import Vector, where

Formula = Callable[..., Vector]

_LOG_2 = math.log(2)
_LOG_2_ROUNDED = 355 / 512  # This has so few bits that its product with an exponent is exact.
_SMALLEST_NORMAL = 2.0**-126
LOWEST = -(2.0**128 - 2.0**104)
"""Is the lowest finite float32."""


def _as_number(mask: Vector, like: Vector) -> Vector:
    return where(mask, 1, like.like(0))


def _polynomial(x: Vector, coefficients: Sequence[float]) -> Vector:
    """Evaluates a polynomial whose constant term comes first."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def _clamp(x: Vector, low: float, high: float) -> Vector:
    raised = where(x < low, low, x)
    return where(raised > high, high, raised)


def _maximum(a: Vector, b: Vector) -> Vector:
    return where((a > b) | a.is_nan(), a, b)


def _minimum(a: Vector, b: Vector) -> Vector:
    return where((a < b) | a.is_nan(), a, b)


def _lerp(start: Vector, end: Vector, weight: Vector) -> Vector:
    """Interpolates from the nearer end, so that a weight of 1 gives `end` exactly."""
    gap = end - start
    return where(weight.call("fabs") < 0.5, start + weight * gap, end - gap * (1 - weight))


def _small_expm1(x: Vector) -> Vector:
    """Evaluates Taylor's series, which is accurate for `abs(x)` up to log(2) / 2."""
    return x * _polynomial(x, [1 / math.factorial(n) for n in range(1, 8)])


def _exp(x: Vector) -> Vector:
    is_zero = x < -104  # A masked logit would underflow by way of subnormal numbers, which is very slow.
    x = where(is_zero, 0, where(x > 89, 89, x))  # Beyond this the result is infinite anyway.
    exponent = (where(x.is_nan(), 0, x) * (1 / _LOG_2)).call("rint")
    rest = x - exponent * _LOG_2_ROUNDED - exponent * (_LOG_2 - _LOG_2_ROUNDED)
    half = (exponent * 0.5).call("floor")  # the whole power may be out of float32's range
    return where(is_zero, 0, 1 + _small_expm1(rest)) * half.power_of_two() * (exponent - half).power_of_two()


def exp_of_negative(x: Vector, lowest: float = -87) -> Vector:
    """Returns exp(x) for x up to 0, and 0 below `lowest`, since subnormal numbers are very slow."""
    bounded = where(x > lowest, x, x.like(lowest))
    exponent = (bounded * (1 / _LOG_2)).call("rint")
    rest = x - exponent * _LOG_2_ROUNDED - exponent * (_LOG_2 - _LOG_2_ROUNDED)
    return where(x < lowest, 0, (1 + _small_expm1(rest)) * exponent.power_of_two())


def _expm1(x: Vector) -> Vector:
    return where(x.call("fabs") < _LOG_2 / 2, _small_expm1(x), _exp(x) - 1)


def _elu(x: Vector, alpha: Vector) -> Vector:
    """Does what `_expm1` would in half the time, since only negative numbers need it."""
    negative = _clamp(x, -87, 0)
    exponent = (where(x.is_nan(), 0, negative) * (1 / _LOG_2)).call("rint")
    small = _small_expm1(negative - exponent * _LOG_2_ROUNDED - exponent * (_LOG_2 - _LOG_2_ROUNDED))
    return where(
        x > 0, x, alpha * where(exponent.equals(0), small, (1 + small) * exponent.power_of_two() - 1)
    )


def _elu_backward(gradient: Vector, x: Vector, alpha: Vector) -> Vector:
    return where(x <= 0, gradient * alpha * exp_of_negative(where(x > 0, 0, x)), gradient)


def _log(x: Vector) -> Vector:
    is_tiny = x < _SMALLEST_NORMAL
    fraction, exponent = where(is_tiny, x * 2**23, x).split_exponent()
    ratio = (fraction - 1) / (fraction + 1)  # log(fraction) = 2 atanh(ratio)
    series = ratio * _polynomial(ratio * ratio, [2 / n for n in (1, 3, 5, 7, 9)])
    finite = where(is_tiny, exponent - 23, exponent) * _LOG_2 + series
    special = where(x.equals(0), -math.inf, where(x < 0, math.nan, x))
    return where((x > 0) & (x < math.inf), finite, special)


def _log1p(x: Vector) -> Vector:
    """Returns log(1 + x), with a factor that undoes the rounding of the sum (Goldberg 1991)."""
    total = 1 + x
    return where(total.equals(1) | x.equals(math.inf), x, _log(total) * (x / (total - 1)))


def _tanh(x: Vector) -> Vector:
    return _clamp(rational_tanh(_clamp(x, -9, 9)), -1, 1)


def _sigmoid(x: Vector) -> Vector:
    return 1 / (1 + _exp(-x))


def _erf(x: Vector) -> Vector:
    """Uses Taylor's series near 0, and elsewhere Abramowitz and Stegun's formula 7.1.26."""
    terms = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(6)]
    size = x.call("fabs")
    t = 1 / (1 + 0.3275911 * size)
    tail = t * _polynomial(t, [0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429])
    far = (1 - tail * _exp(-x * x)).call("copysign", x)
    return where(size < 0.5, x * _polynomial(x * x, terms), far)


def _softplus(x: Vector, beta: Vector, threshold: Vector) -> Vector:
    return where(x * beta > threshold, x, _log1p(_exp(x * beta)) / beta)


def _silu_backward(gradient: Vector, x: Vector) -> Vector:
    gate = _sigmoid(x)
    return gradient * gate * (1 + x * (1 - gate))


FOR_ANY_TYPE: dict[str, Formula] = {
    "same": lambda x: x,
    "add": lambda a, b: a + b,
    "add_scaled": lambda a, b, factor: a + b * factor,
    "mul": lambda a, b: a * b,
    "maximum": _maximum,
    "minimum": _minimum,
    "clamp": lambda x, low, high: _minimum(_maximum(x, low), high),
    "where": lambda mask, a, b: where(mask.equals(0), b, a),
    "eq": lambda a, b: _as_number(a.equals(b), a),
    "ne": lambda a, b: _as_number(~a.equals(b), a),
    "lt": lambda a, b: _as_number(a < b, a),
    "le": lambda a, b: _as_number(a <= b, a),
}

FOR_FLOAT64: dict[str, Formula] = FOR_ANY_TYPE | {"div": lambda a, b: a / b}

FOR_FLOAT32: dict[str, Formula] = FOR_FLOAT64 | {
    "logical_and": lambda a, b: _as_number(~(a.equals(0) | b.equals(0)), a),
    "logical_or": lambda a, b: _as_number(~(a.equals(0) & b.equals(0)), a),
    "abs": lambda x: x.call("fabs"),
    "sign": lambda x: _as_number(x > 0, x) - _as_number(x < 0, x),
    "floor": lambda x: x.call("floor"),
    "ceil": lambda x: x.call("ceil"),
    "round": lambda x: x.call("rint"),
    "sqrt": lambda x: x.call("sqrt"),
    "rsqrt": lambda x: 1 / x.call("sqrt"),
    "pow": lambda x, power: x.call("pow", power),
    "sin": lambda x: x.call("sin"),
    "cos": lambda x: x.call("cos"),
    "lerp": _lerp,
    "exp": _exp,
    "expm1": _expm1,
    "log": _log,
    "log1p": _log1p,
    "erf": _erf,
    "relu": lambda x: where(x < 0, 0, x),
    "relu_backward": lambda gradient, x: where(x <= 0, 0, gradient),
    "tanh": _tanh,
    "tanh_backward": lambda gradient, y: gradient * (1 - y * y),
    "sigmoid": _sigmoid,
    "sigmoid_backward": lambda gradient, y: gradient * (1 - y) * y,
    "silu": lambda x: x / (1 + _exp(-x)),
    "silu_backward": _silu_backward,
    "elu": _elu,
    "elu_backward": _elu_backward,
    "unit_elu": lambda x: _elu(x, x.like(1)),
    "unit_elu_backward": lambda gradient, y: where(y <= 0, gradient * (y + 1), gradient),
    "softplus": _softplus,
}
