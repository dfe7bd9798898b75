"""torch's other operations, written in those that `lowerings` has.

Each takes the operation's own arguments, with torch's defaults, and is recorded in its place. If there is an
argument that it does not take, or it raises `NotNative`, torch makes the call instead.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from paceline.update.native.views import NotNative

Decomposition = Callable[..., Any]
Axes = list[int] | int | None

DECOMPOSITIONS: dict[str, Decomposition] = {}
"""By the operation's name. Each serves the form that works in place too."""

_MEAN, _SUM = 1, 2  # torch's codes for a loss's `reduction`
_MOST_UNROLLED = 64


def decomposes(function: Decomposition) -> Decomposition:
    """The operation that has the function's name, with or without underscores before it."""
    DECOMPOSITIONS[function.__name__.lstrip("_")] = function
    return function


def require(condition: bool) -> None:
    if not condition:
        raise NotNative


# Element by element


@decomposes
def _addcmul(x: Tensor, a: Tensor, b: Tensor, value: float = 1) -> Tensor:
    return x.add(a * b, alpha=value)


@decomposes
def _addcdiv(x: Tensor, a: Tensor, b: Tensor, value: float = 1) -> Tensor:
    return x.add(a / b, alpha=value)


@decomposes
def _logical_not(x: Tensor) -> Tensor:
    return x == 0


@decomposes
def _isnan(x: Tensor) -> Tensor:
    return x != x


@decomposes
def _isinf(x: Tensor) -> Tensor:
    return x.abs() == math.inf


@decomposes
def _nan_to_num(
    x: Tensor, nan: float | None = None, high: float | None = None, low: float | None = None
) -> Tensor:
    require(x.is_floating_point())
    largest = torch.finfo(x.dtype).max
    finite = x.masked_fill(x == math.inf, largest if high is None else high)
    finite = finite.masked_fill(x == -math.inf, -largest if low is None else low)
    return finite.masked_fill(x != x, nan or 0)


@decomposes
def _atanh(x: Tensor) -> Tensor:
    x = x.float()
    return 0.5 * (x.log1p() - (-x).log1p())


# Activations


@decomposes
def _softplus_backward(gradient: Tensor, x: Tensor, beta: float, threshold: float) -> Tensor:
    scaled = x * beta
    return gradient * scaled.sigmoid().masked_fill(scaled > threshold, 1)


@decomposes
def _leaky_relu(x: Tensor, slope: float = 0.01) -> Tensor:
    return torch.where(x > 0, x, x * slope)


@decomposes
def _leaky_relu_backward(gradient: Tensor, x: Tensor, slope: float, is_result: bool) -> Tensor:
    return torch.where(x > 0, gradient, gradient * slope)


@decomposes
def _hardtanh(x: Tensor, low: float = -1, high: float = 1) -> Tensor:
    return x.clamp(low, high)


@decomposes
def _hardtanh_backward(gradient: Tensor, x: Tensor, low: float, high: float) -> Tensor:
    return gradient.masked_fill((x <= low) | (x >= high), 0)


def _gelu_gate(x: Tensor, approximate: str) -> Tensor:
    """From -1 to 1."""
    if approximate == "tanh":
        return (math.sqrt(2 / math.pi) * x.add(x * x * x, alpha=0.044715)).tanh()
    return (x * math.sqrt(0.5)).erf()


@decomposes
def _gelu(x: Tensor, approximate: str = "none") -> Tensor:
    return 0.5 * x * (1 + _gelu_gate(x, approximate))


@decomposes
def _gelu_backward(gradient: Tensor, x: Tensor, approximate: str = "none") -> Tensor:
    gate, square = _gelu_gate(x, approximate), x * x
    slope = (
        (1 - gate * gate) * (1 + 3 * 0.044715 * square) if approximate == "tanh" else (-0.5 * square).exp()
    )
    return 0.5 * gradient * (1 + gate).add(x * slope, alpha=math.sqrt(2 / math.pi))


@decomposes
def _mish(x: Tensor) -> Tensor:
    return x * torch.nn.functional.softplus(x).tanh()


@decomposes
def _mish_backward(gradient: Tensor, x: Tensor) -> Tensor:
    gate = torch.nn.functional.softplus(x).tanh()
    return gradient * (gate + x * x.sigmoid() * (1 - gate * gate))


@decomposes
def _log_sigmoid_forward(x: Tensor) -> tuple[Tensor, Tensor]:
    small = (-x.abs()).exp()
    return x.clamp(max=0) - small.log1p(), small


@decomposes
def _log_sigmoid_backward(gradient: Tensor, x: Tensor, _: Tensor) -> Tensor:
    return gradient * (-x).sigmoid()


# Softmax and normalisation


@decomposes
def _softmax(x: Tensor, axis: int, half_to_float: bool) -> Tensor:
    odds = (x - x.amax(axis, keepdim=True)).exp()
    return odds / odds.sum(axis, keepdim=True)


@decomposes
def _softmax_backward_data(gradient: Tensor, y: Tensor, axis: int, _: torch.dtype) -> Tensor:
    return y * (gradient - (gradient * y).sum(axis, keepdim=True))


@decomposes
def _log_softmax(x: Tensor, axis: int, half_to_float: bool) -> Tensor:
    shifted = x - x.amax(axis, keepdim=True)
    return shifted - shifted.exp().sum(axis, keepdim=True).log()


@decomposes
def _log_softmax_backward_data(gradient: Tensor, y: Tensor, axis: int, _: torch.dtype) -> Tensor:
    return gradient - y.exp() * gradient.sum(axis, keepdim=True)


@decomposes
def _logsumexp(x: Tensor, axes: Sequence[int], keepdim: bool = False) -> Tensor:
    top = x.amax(tuple(axes), keepdim=True)
    top = top.masked_fill(top.abs() == math.inf, 0)
    return (x - top).exp().sum(tuple(axes), keepdim=True).log() + top


@decomposes
def _native_layer_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, epsilon: float
) -> tuple[Tensor, Tensor, Tensor]:
    axes = tuple(range(-len(shape), 0))
    mean = x.mean(axes, keepdim=True)
    centred = x - mean
    scale = ((centred * centred).mean(axes, keepdim=True) + epsilon).rsqrt()
    y = centred * scale
    y = y if weight is None else y * weight
    return y if bias is None else y + bias, mean, scale


@decomposes
def _native_layer_norm_backward(
    gradient: Tensor,
    x: Tensor,
    shape: Sequence[int],
    mean: Tensor,
    scale: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    wanted: Sequence[bool],
) -> tuple[Tensor, Tensor, Tensor]:
    axes = tuple(range(-len(shape), 0))
    y = (x - mean) * scale
    of_y = gradient if weight is None else gradient * weight
    of_x = (of_y - of_y.mean(axes, keepdim=True) - y * (of_y * y).mean(axes, keepdim=True)) * scale
    return of_x, (gradient * y).reshape(-1, *shape).sum(0), gradient.reshape(-1, *shape).sum(0)


# Other reductions


@decomposes
def _var(x: Tensor, axes: Axes = None, correction: float | None = None, keepdim: bool = False) -> Tensor:
    require(x.numel() > 0)
    centred = x - x.mean(axes, keepdim=True)
    squares = (centred * centred).sum(axes)
    return squares / max(x.numel() // squares.numel() - (1 if correction is None else correction), 0)


@decomposes
def _std(x: Tensor, axes: Axes = None, correction: float | None = None, keepdim: bool = False) -> Tensor:
    return _var(x, axes, correction).sqrt()


@decomposes
def _var_mean(
    x: Tensor, axes: Axes = None, correction: float | None = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    return _var(x, axes, correction), x.mean(axes)


@decomposes
def _std_mean(
    x: Tensor, axes: Axes = None, correction: float | None = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    return _std(x, axes, correction), x.mean(axes)


@decomposes
def _max(x: Tensor, axis: int | None = None, keepdim: bool = False) -> Any:
    return x.amax() if axis is None else (x.amax(axis), x.float().argmax(axis))


@decomposes
def _min(x: Tensor, axis: int | None = None, keepdim: bool = False) -> Any:
    return x.amin() if axis is None else (x.amin(axis), x.float().argmin(axis))


@decomposes
def _any(x: Tensor, axes: Axes = None, keepdim: bool = False) -> Tensor:
    require(axes != [])  # which means none here, and all to a sum
    return (x != 0).sum(axes, dtype=torch.float32) > 0


@decomposes
def _all(x: Tensor, axes: Axes = None, keepdim: bool = False) -> Tensor:
    return ~_any(x == 0, axes)


def _running(combine: Callable[[Tensor, Tensor], Tensor], x: Tensor, axis: int) -> Tensor:
    require(x.dtype == torch.float32 and x.ndim > 0 and 0 < x.shape[axis] <= _MOST_UNROLLED)
    results = [x.select(axis, 0)]
    for part in x.unbind(axis)[1:]:
        results.append(combine(results[-1], part))
    return torch.stack(results, axis)


@decomposes
def _cumsum(x: Tensor, axis: int) -> Tensor:
    return _running(torch.add, x, axis)


@decomposes
def _cumprod(x: Tensor, axis: int) -> Tensor:
    return _running(torch.mul, x, axis)


@decomposes
def _topk(
    x: Tensor, k: int, axis: int = -1, largest: bool = True, in_order: bool = True
) -> tuple[Tensor, Tensor]:
    """By each element's rank, which is the number of those that beat it."""
    require(x.dtype == torch.float32 and in_order and x.ndim > 0 and 0 < x.shape[axis] <= _MOST_UNROLLED)
    scores = (x if largest else -x).movedim(axis, -1)
    own, other, places = scores.unsqueeze(-1), scores.unsqueeze(-2), torch.arange(x.shape[axis])
    own_nan, other_nan = own != own, other != other  # to torch, NaN is above every number
    beats = (other > own) | ((other_nan & ~own_nan) if largest else (own_nan & ~other_nan))
    ties = ((other == own) | (own_nan & other_nan)) & (places < places[:, None])
    ranks = (beats | ties).sum(-1)
    order = torch.zeros_like(ranks).scatter(-1, ranks, places.expand(ranks.shape))
    chosen = order[..., :k].movedim(-1, axis)
    return x.gather(axis, chosen), chosen


# Losses


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    return losses.mean() if reduction == _MEAN else losses.sum() if reduction == _SUM else losses


def _spread(gradient: Tensor, slopes: Tensor, reduction: int) -> Tensor:
    return slopes * (gradient / slopes.numel() if reduction == _MEAN else gradient)


@decomposes
def _mse_loss(x: Tensor, target: Tensor, reduction: int = _MEAN) -> Tensor:
    return _reduced((x - target).square(), reduction)


@decomposes
def _mse_loss_backward(gradient: Tensor, x: Tensor, target: Tensor, reduction: int) -> Tensor:
    return _spread(gradient, 2 * (x - target), reduction)


@decomposes
def _huber_loss(x: Tensor, target: Tensor, reduction: int = _MEAN, delta: float = 1.0) -> Tensor:
    distance = (x - target).abs()
    near = distance.clamp(max=delta)
    return _reduced(near * distance.sub(near, alpha=0.5), reduction)


@decomposes
def _huber_loss_backward(gradient: Tensor, x: Tensor, target: Tensor, reduction: int, delta: float) -> Tensor:
    return _spread(gradient, (x - target).clamp(-delta, delta), reduction)


@decomposes
def _smooth_l1_loss(x: Tensor, target: Tensor, reduction: int = _MEAN, beta: float = 1.0) -> Tensor:
    require(beta > 0)
    return _huber_loss(x, target, reduction, beta) / beta


@decomposes
def _smooth_l1_loss_backward(
    gradient: Tensor, x: Tensor, target: Tensor, reduction: int, beta: float
) -> Tensor:
    require(beta > 0)
    return _huber_loss_backward(gradient / beta, x, target, reduction, beta)


@decomposes
def _binary_cross_entropy_with_logits(
    x: Tensor, target: Tensor, weight: None = None, positive_weight: None = None, reduction: int = _MEAN
) -> Tensor:
    require(weight is None and positive_weight is None)
    return _reduced((1 - target) * x - _log_sigmoid_forward(x)[0], reduction)


def _picked(x: Tensor, target: Tensor, weight: Tensor | None, ignored: int) -> tuple[Tensor, Tensor]:
    """For each row, the class to read and what it counts for."""
    require(x.ndim == 2 and weight is None)
    counts = target != ignored
    return target.masked_fill(~counts, 0)[:, None], counts


@decomposes
def _nll_loss_forward(
    x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int
) -> tuple[Tensor, Tensor]:
    classes, counts = _picked(x, target, weight, ignored)
    losses, total = (-x.gather(1, classes)[:, 0]).masked_fill(~counts, 0), counts.float().sum()
    return losses.sum() / total if reduction == _MEAN else _reduced(losses, reduction), total


@decomposes
def _nll_loss_backward(
    gradient: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignored: int,
    total: Tensor,
) -> Tensor:
    classes, counts = _picked(x, target, weight, ignored)
    slopes = torch.where(counts, -(gradient / total if reduction == _MEAN else gradient), 0)
    return torch.zeros_like(x).scatter(1, classes, slopes[:, None])


@decomposes
def _xlogy(x: Tensor, y: Tensor) -> Tensor:
    require(isinstance(x, Tensor) and isinstance(y, Tensor))
    return (x * y.log()).masked_fill((x == 0) & (y == y), 0)


# Random draws


@decomposes
def _normal(mean: Tensor, deviation: Tensor) -> Tensor:
    require(isinstance(mean, Tensor) and isinstance(deviation, Tensor))
    require(mean.shape == deviation.shape and mean.is_contiguous())
    return torch.randn_like(mean) * deviation + mean


# Products


@decomposes
def _mv(matrix: Tensor, vector: Tensor) -> Tensor:
    return matrix.mm(vector[:, None])


@decomposes
def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum()


# Lists of tensors


@decomposes
def _foreach_norm(tensors: list[Tensor], order: float = 2) -> list[Tensor]:
    return [torch.linalg.vector_norm(x, order) for x in tensors]


@decomposes
def _foreach_mul(tensors: list[Tensor], factor: Tensor | float) -> list[Tensor]:
    require(not isinstance(factor, list))
    return [x * factor for x in tensors]


@decomposes
def _foreach_lerp(starts: list[Tensor], ends: list[Tensor], weight: float) -> list[Tensor]:
    require(not isinstance(weight, list))
    return [start.lerp(end, weight) for start, end in zip(starts, ends, strict=True)]


# Rearranging


@decomposes
def _stack(parts: list[Tensor], axis: int = 0) -> Tensor:
    return torch.cat([part.unsqueeze(axis) for part in parts], axis)


@decomposes
def _repeat(x: Tensor, counts: Sequence[int]) -> Tensor:
    sizes = [1] * (len(counts) - x.ndim) + list(x.shape)
    apart = x.reshape([n for size in sizes for n in (1, size)])
    return apart.expand([n for pair in zip(counts, sizes, strict=True) for n in pair]).contiguous()


@decomposes
def _roll(x: Tensor, shifts: Sequence[int], axes: Sequence[int] = ()) -> Tensor:
    require(len(axes) > 0 and x.numel() > 0)
    for shift, axis in zip(shifts, axes, strict=True):
        x = torch.cat(x.tensor_split([-shift % x.shape[axis]], axis)[::-1], axis)
    return x


@decomposes
def _constant_pad_nd(x: Tensor, pads: Sequence[int], value: float = 0) -> Tensor:
    """Two numbers for each axis, from the last. A negative one cuts."""
    for axis, before, after in zip(reversed(range(x.ndim)), pads[::2], pads[1::2], strict=False):
        kept = x.narrow(axis, max(-before, 0), x.shape[axis] + min(before, 0) + min(after, 0))
        x = x.new_full((*x.shape[:axis], x.shape[axis] + before + after, *x.shape[axis + 1 :]), value)
        x.narrow(axis, max(before, 0), kept.shape[axis]).copy_(kept)
    return x


@decomposes
def _select_backward(gradient: Tensor, shape: Sequence[int], axis: int, place: int) -> Tensor:
    result = gradient.new_zeros(shape)
    result.select(axis, place).copy_(gradient)
    return result


@decomposes
def _slice_backward(
    gradient: Tensor, shape: Sequence[int], axis: int, start: int, end: int, step: int
) -> Tensor:
    result = gradient.new_zeros(shape)
    result.movedim(axis, 0)[start:end:step].copy_(gradient.movedim(axis, 0))
    return result


def _along(axis: int, index: Tensor, shape: Sequence[int]) -> Tensor:
    """An index for whole slices, as `gather` and `scatter` take it."""
    require(len(shape) > 0)
    sizes = list(shape)
    sizes[axis] = index.numel()
    return index.long().reshape(-1, *[1] * (len(shape) - 1 - axis % len(shape))).expand(sizes)


@decomposes
def _index_select(x: Tensor, axis: int, index: Tensor) -> Tensor:
    return x.gather(axis, _along(axis, index, x.shape))


@decomposes
def _index_add(x: Tensor, axis: int, index: Tensor, values: Tensor) -> Tensor:
    return x.scatter_add(axis, _along(axis, index, x.shape), values)


@decomposes
def _embedding(
    table: Tensor, index: Tensor, padding: int = -1, by_frequency: bool = False, sparse: bool = False
) -> Tensor:
    return _index_select(table, 0, index)


@decomposes
def _embedding_dense_backward(
    gradient: Tensor, index: Tensor, rows: int, padding: int, by_frequency: bool
) -> Tensor:
    require(not by_frequency)
    width = gradient.shape[-1]
    result = _index_add(gradient.new_zeros(rows, width), 0, index, gradient.reshape(-1, width))
    if padding >= 0:
        result[padding].zero_()
    return result


def _as_one_axis(x: Tensor, indices: list[Tensor | None]) -> tuple[Tensor, int, Tensor]:
    """`x` with its indexed axes made one, that axis, and the index along it: -1 where out of range."""
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    first, last = min(given), max(given)
    require(len(given) == last - first + 1 and all(index.dtype == torch.int64 for index in given.values()))
    joined, is_outside = torch.zeros((), dtype=torch.int64), torch.zeros((), dtype=torch.bool)
    for axis, index in given.items():
        size = x.shape[axis]
        index = torch.where(index < 0, index + size, index)
        joined, is_outside = index.add(joined, alpha=size), is_outside | (index < 0) | (index >= size)
    return x.flatten(first, last), first, joined.masked_fill(is_outside, -1)


@decomposes
def _index(x: Tensor, indices: list[Tensor | None]) -> Tensor:
    return _index_select(*_as_one_axis(x, indices))


@decomposes
def _index_put(x: Tensor, indices: list[Tensor | None], values: Tensor, accumulate: bool = False) -> Tensor:
    flat, axis, index = _as_one_axis(x, indices)
    places = _along(axis, index, flat.shape)
    values = values.expand(*flat.shape[:axis], *index.shape, *flat.shape[axis + 1 :]).reshape(places.shape)
    return flat.scatter_add(axis, places, values) if accumulate else flat.scatter(axis, places, values)
