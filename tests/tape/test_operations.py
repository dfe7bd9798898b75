"""Every operation that the native backend takes, against torch: on seeded shapes, strides and odd numbers."""

import functools
import math
import subprocess
import sys

import pytest
import torch
from tapes import Draws
from torch.nn import functional as F
from torch.testing import assert_close

from paceline import UsageError
from paceline.tape.decompositions import DECOMPOSITIONS
from paceline.tape.layers import LAYERS
from paceline.tape.lowerings import LOWERINGS
from paceline.tape.program import record

aten = torch.ops.aten
EXAMPLES = 24
NUMBERS = [torch.float32, torch.float32, torch.float64, torch.int64, torch.int32]


def with_gradients(function):
    """Its result, and the gradients of its floats. The last argument is the gradient that reaches it."""

    def both(*tensors):
        *inputs, upstream = (x.detach().requires_grad_(x.is_floating_point()) for x in tensors)
        result = function(*inputs)
        floats = [x for x in inputs if x.requires_grad]
        weights = upstream.detach().flatten()[: result.numel()].view(result.shape)
        return result, *torch.autograd.grad(result, floats, weights)

    return both


def differentiated(function, *tensors):
    return with_gradients(function), *tensors, torch.randn(function(*tensors).numel())


def of_one(function, dtypes=(torch.float32,)):
    return lambda draw: (function, draw.tensor(dtype=draw.choice(dtypes)))


def of_several(function, count=2, dtypes=(torch.float32,), odd=True):
    def case(draw):
        shape = draw.shape()
        shapes = [shape, *(draw.narrower(shape) for _ in range(count - 1))]
        draw.shuffle(shapes)
        return function, *(draw.tensor(own, draw.choice(dtypes), odd=odd) for own in shapes)

    return case


def in_place(function):
    def case(draw):
        shape = draw.shape()
        return function, draw.tensor(shape), draw.tensor(draw.narrower(shape))

    return case


def activation(function, odd=True):
    return lambda draw: differentiated(function, draw.tensor(odd=odd))


def over_axes(function, dtypes=(torch.float32,), one=False):
    def case(draw):
        x, keep = draw.tensor(draw.shape(1), draw.choice(dtypes)), draw.flag()
        axes = draw.axis(x) if one else draw.axes(x)
        return lambda x: function(x, axes, keepdim=keep), x

    return case


def along_an_axis(function, gradients=True):
    def case(draw):
        axis = draw.axis(x := draw.tensor(draw.shape(1), odd=not gradients))
        return (
            differentiated(lambda x: function(x, axis), x) if gradients else (lambda x: function(x, axis), x)
        )

    return case


def regression(function, **options):
    def case(draw):
        shape, reduction = draw.shape(), draw.choice(["none", "mean", "sum"])
        loss = functools.partial(function, reduction=reduction, **options)
        return differentiated(loss, draw.tensor(shape), draw.tensor(shape))

    return case


def product(is_stacked, has_bias, ending=None):
    def case(draw):
        rows, depth, columns = (draw.choice([1, 2, 3, 6, 7, 16, 23, 32, 64, 70]) for _ in range(3))
        depth, stack = draw.choice([depth, depth, 300]), [draw.randint(1, 3)] * is_stacked
        columns = draw.choice([32, 64, 96] if ending else [columns, columns, 128, 165])
        tensors = [draw.tensor([*stack, *shape]) for shape in ([rows, depth], [depth, columns])]
        if has_bias:
            tensors.insert(0, draw.tensor(draw.narrower([*stack, rows, columns])))
        multiply = [[torch.mm, torch.addmm], [torch.bmm, torch.baddbmm]][is_stacked][has_bias]
        if ending:
            return lambda y, *x: ending(multiply(*x), y), draw.tensor([*stack, rows, columns]), *tensors
        return multiply, *tensors

    return case


def ending_with(backward):
    def ending(result, y):
        return backward(result, y)

    def case(draw):
        function, y, *tensors = product(draw.flag(), False, ending)(draw)
        return lambda y, *x: function(y.contiguous().clone(), *x), y, *tensors

    return case


def layer_norm(draw):
    x = draw.tensor([*draw.shape()[:2], 5, draw.size()], odd=False)
    shape = x.shape[draw.choice([-1, -2]) :] if x.shape[-1] > 3 else x.shape[-2:]
    scales = [draw.tensor(shape, odd=False) for _ in range(draw.randint(0, 2))]
    return differentiated(lambda x, *own: F.layer_norm(x, shape, *own, eps=0.01), x, *scales)


def group_norm(draw):
    groups = draw.randint(1, 3)
    x = draw.tensor([draw.size(), groups * draw.randint(2, 4), 3, *draw.shape()[:1]], odd=False)
    scales = [draw.tensor(x.shape[1:2], odd=False) for _ in range(draw.choice([0, 2]))]
    return differentiated(lambda x, *own: F.group_norm(x, groups, *own, eps=0.01), x, *scales)


def over_rows(draw):
    x = draw.tensor([*draw.shape(1)[:2], draw.choice([4, 8, 16, 19, 32, 51])])
    mask = draw.tensor(x.shape, torch.bool) | draw.tensor([*x.shape[:-1], 1], torch.bool)

    def normalized(x, mask):
        logits = x.masked_fill(mask, -math.inf)
        return torch.stack(
            [logits.softmax(-1), aten._safe_softmax(logits, -1), F.layer_norm(x, x.shape[-1:])]
        )

    return differentiated(normalized, x, mask)


def pooling_a_set(draw):
    axis = draw.axis(x := draw.tensor([draw.size() + 2 for _ in range(3)]))

    def pooled(x):
        x = x.round()  # so that there are ties
        return *x.max(axis), *x.min(axis, keepdim=True), x.amax(axis), x.amin(axis)

    return pooled, x


def sorting(draw):
    shape = [*draw.shape()[:2], draw.choice([1, 5, 32, 33, 70, 150])]
    draw.shuffle(shape)
    x = draw.tensor(shape, draw.choice([torch.float32] * 3 + [torch.int64, torch.bool]))
    axis, descending = shape.index(max(shape)), draw.flag()

    def ordered(x):  # Unless it is stable, torch may order equals in any way.
        return *x.sort(dim=axis, descending=descending, stable=True), x.gather(axis, x.argsort(axis))

    return ordered, x


def distances(draw):
    count, width = draw.choice([3, 9, 30]), draw.size()
    points = [draw.tensor([2, size, width], odd=False) for size in (count, draw.randint(1, 9))]
    return differentiated(torch.cdist, *points)


def batch_norm(draw):
    x = draw.tensor([draw.size() + 7, *draw.shape(1)], odd=False)
    scales = [draw.tensor(x.shape[1:2], odd=False) for _ in range(draw.randint(0, 2))]
    by_batch, (mean, var) = draw.flag(), torch.rand(2, x.shape[1]) + 0.5

    def normalized(x, *own):
        statistics = mean.clone(), var.clone()
        y = F.batch_norm(x, *statistics, *own, training=by_batch, eps=0.01)
        return y + sum(statistics).sum().detach()

    return differentiated(normalized, x, *scales)


def classifying(draw):
    x, reduction = draw.tensor([draw.size(), draw.size()]), draw.choice(["none", "mean", "sum"])
    target = draw.tensor([len(x)], torch.int64, below=x.shape[1])
    return differentiated(functools.partial(F.nll_loss, reduction=reduction, ignore_index=1), x, target)


def gathering(draw):
    axis = draw.axis(x := draw.tensor(draw.shape(1)))
    shape = [draw.randint(1, size) for size in x.shape]
    shape[axis] = draw.size()
    index = draw.tensor(shape, torch.int64, below=x.shape[axis])
    return differentiated(lambda x, index: x.gather(axis, index), x, index)


def scattering(draw):
    axis = draw.axis(x := draw.tensor(draw.shape(1), draw.choice(NUMBERS)))
    index = draw.tensor(x.narrow(axis, 0, 1).shape, torch.int64, below=x.shape[axis])
    return (
        lambda x, i, y: (x.scatter(axis, i, y), x.scatter_(axis, i, 2)),
        x,
        index,
        draw.tensor(x.shape, x.dtype),
    )


def reducing_edges(draw):
    axis = draw.axis(x := draw.tensor(draw.shape(1)))
    shape, own = list(x.shape), [1] * x.ndim
    shape[axis] = own[axis] = draw.size()
    index = draw.tensor(draw.choice([shape, own]), torch.int64, below=x.shape[axis])
    reduce, include_self = draw.choice(["sum", "mean", "amax", "amin"]), draw.flag()

    def reduced(x, index, values):
        product = x.detach().scatter_reduce(axis, index.expand(shape), values.detach().tanh(), "prod")
        return (
            x.scatter_reduce(axis, index.expand(shape), values, reduce, include_self=include_self) + product
        )

    return differentiated(reduced, x, index, draw.tensor(shape))


def writing_slices(draw):
    axis = draw.axis(x := draw.tensor(draw.shape(1)))
    index = torch.randperm(x.shape[axis])[: draw.size()]

    def written(x, index, values):
        repeated = index.clamp(max=2)
        return (
            x.index_add(axis, repeated, values, alpha=2),
            x.index_reduce(axis, repeated, values, "amax", include_self=False),
            x.index_copy(axis, index, values),
            x.index_fill(axis, index - x.shape[axis], 3),
        )

    return written, x, index, draw.tensor(x.narrow(axis, 0, len(index)).shape)


def assigning(draw):
    x = draw.tensor([draw.size() for _ in range(3)])

    def assigned(x, mask, rows, values):
        y, z = x.clone(), x.clone()
        y[mask], z[:, mask[0]], y[rows] = values[0, 0], 7, values
        return y, z

    return (
        assigned,
        x,
        draw.tensor(x.shape[:2], torch.bool),
        torch.randperm(len(x))[:2],
        draw.tensor(x.shape[1:]),
    )


def counting(draw):
    axis = draw.axis(x := draw.tensor(draw.shape(1), torch.int64))
    index = draw.tensor(x.shape, torch.int64, below=x.shape[axis])
    return lambda x, index: (x.scatter_add(axis, index, x), x.cumsum(axis), (x > 0).cumsum(axis)), x, index


def selecting(draw):
    axis = draw.axis(x := draw.tensor(draw.shape(1)))
    index = draw.tensor([draw.size()], draw.choice([torch.int64, torch.int32]), below=x.shape[axis])
    return differentiated(lambda x, index: x.index_select(axis, index), x, index)


def indexing(draw):
    x, count = draw.tensor([draw.size() for _ in range(3)]), draw.size()
    rows, columns = (draw.tensor([count], torch.int64, below=2 * size) for size in x.shape[1:])
    pick = draw.choice([lambda x, i, j: x[:, i], lambda x, i, j: x[..., j[None]], lambda x, i, j: x[:, i, j]])
    return differentiated(lambda x, i, j: pick(x, i - x.shape[1], j - x.shape[2]), x, rows, columns)


def embedding(draw):
    table, padding = draw.tensor([draw.size(), draw.size()]), draw.choice([None, 0])
    index = draw.tensor(draw.shape()[:2], torch.int64, below=len(table))
    return differentiated(lambda table, index: F.embedding(index, table, padding), table, index)


def joining(function):
    def case(draw):
        axis = draw.axis(first := draw.tensor(draw.shape(1)))
        return (
            lambda *parts: function(parts, axis),
            first,
            draw.tensor(first.shape, draw.choice(NUMBERS[:2] + NUMBERS[3:])),
        )

    return case


def top(draw):
    axis = draw.axis(x := draw.tensor(draw.shape(1)))
    k, largest = draw.randint(1, x.shape[axis]), draw.flag()

    def values(x):  # of equals, torch may take any
        found = x.topk(k, axis, largest)
        return (
            found.values,
            x.gather(axis, found.indices),
            found.indices.clone().float().sum(axis) >= k * (k - 1) / 2,
        )

    return values, x


def lists(function):
    return lambda draw: (function, *(draw.tensor(shape) for shape in [draw.shape(), draw.shape()] * 2))


def converting(draw):
    source, target = (
        draw.choice([*NUMBERS, torch.bool, torch.uint8, torch.int8, torch.int16]) for _ in range(2)
    )
    x = draw.tensor(dtype=source, odd=target.is_floating_point or target == torch.bool)
    if source.is_floating_point and target == torch.uint8:  # what a negative one becomes is not defined
        x = x.abs()
    return lambda x: x.to(target, copy=True), x


def masked(draw):
    shape = draw.shape()
    mask = draw.tensor(draw.narrower(shape), torch.bool)
    return (
        mask,
        draw.tensor(shape, draw.choice(NUMBERS)),
        draw.tensor(draw.narrower(shape), draw.choice(NUMBERS)),
    )


def padding(mode):
    def case(draw):
        x = draw.tensor([2, draw.size(), draw.size()], odd=False)
        pads = [draw.randrange(size) for size in (x.shape[2], x.shape[2], x.shape[1], x.shape[1])]
        return differentiated(
            lambda x: torch.cat([F.pad(x, own, mode).flatten() for own in (pads, pads[:2])]), x
        )

    return case


def weight_norm(draw):
    direction = draw.tensor(draw.shape(2), odd=False)
    axis = draw.choice([0, direction.ndim - 1])
    gain = draw.tensor(torch.norm_except_dim(direction, 2, axis).shape, odd=False)
    return differentiated(
        lambda *x: torch._weight_norm(*(own.contiguous() for own in x), axis), direction, gain
    )


PLAIN = (
    "abs sign sgn floor ceil round sqrt rsqrt sin cos exp expm1 log log1p erf reciprocal isnan isinf atanh"
)
FLAGS, ANY = [torch.bool], [*NUMBERS, torch.bool]

# From the operations that a case must reach to the case.
CASES = {name: of_one(getattr(torch, name)) for name in PLAIN.split()}
CASES |= {
    name: of_several(getattr(torch, name), dtypes=NUMBERS) for name in ("mul", "div", "maximum", "minimum")
}
CASES |= {name: of_several(getattr(torch, name), dtypes=ANY) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
CASES |= {name: over_axes(getattr(torch, name)) for name in ("mean", "amax", "amin", "logsumexp")}
CASES |= {name: over_axes(getattr(torch, name), one=True) for name in ("argmax", "argmin", "max", "min")}
CASES |= {
    "add": of_several(lambda a, b: (a + b, a.add(b, alpha=3), a + 0.5, a + 2), dtypes=NUMBERS),
    "sub rsub": of_several(
        lambda a, b: (a - b, a.sub(b, alpha=2), 1.5 - a, torch.rsub(a, 1, alpha=3)), dtypes=NUMBERS
    ),
    "add mul div sub": in_place(lambda a, b: a.add_(b, alpha=0.5).mul_(b).div_(3).sub_(b)),
    "eq gt": of_one(lambda x: (x == 1, x > 0.5, x > -2), ANY),
    "remainder": of_one(lambda x: x % 1, [torch.float32, torch.int64]),
    "div mul": of_one(lambda x: x.expand(3, *x.shape) / 7 + x.expand(3, *x.shape) * 2, NUMBERS),
    "neg": of_one(torch.neg, NUMBERS),
    "pow": of_several(lambda a, b: (a**b, 2**a, *(a**power for power in (1, 2, 3, -1, 0.5, -0.5, 1.7)))),
    "clamp": of_several(
        lambda x, a, b: (x.clamp(a, b), x.clamp(-1, 2), x.clamp(min=0), x.clamp(max=b)), 3, NUMBERS
    ),
    "clamp_min clamp_max": of_one(lambda x: (x.clamp_min(0.5), x.clamp_max(-1))),
    "nan_to_num": of_one(lambda x: (x.nan_to_num(), x.nan_to_num(1, 2, 3))),
    "lerp": of_several(lambda a, b, w: (a.lerp(b, w), a.lerp(b, 0.1), a.lerp(b, 1.0)), 3, odd=False),
    "addcmul addcdiv": of_several(lambda *x: (torch.addcmul(*x, value=2), torch.addcdiv(*x, value=-0.5)), 3),
    "addcmul": in_place(lambda a, b: a.addcmul_(b, b, value=0.5)),
    "logical_and logical_or logical_not": of_several(
        lambda a, b: (a.logical_and(b), a.logical_or(b), a.logical_not()), dtypes=[torch.bool, torch.float32]
    ),
    "bitwise_and bitwise_or bitwise_xor bitwise_not": of_several(
        lambda a, b: (a & b, a | b, a ^ b, ~a), 2, FLAGS
    ),
    "where": lambda draw: (torch.where, *masked(draw)),
    "masked_fill": lambda draw: (
        lambda mask, x, _: (x.masked_fill(mask, -7), x.masked_fill_(mask, 2)),
        *masked(draw),
    ),
    "_to_copy": converting,
    "clone": of_one(lambda x: (x.clone(), x.clone(memory_format=torch.contiguous_format)), ANY),
    "clone _to_copy": lambda draw: (
        lambda x: x.permute(0, 2, 4, 1, 3, 5).contiguous().float(),
        draw.tensor([2, 3, 5, 2, 3, 4], torch.uint8),
    ),
    "copy fill zero full_like": in_place(
        lambda a, b: (a.clone().fill_(3), a.clone().zero_(), torch.full_like(a, -2), a.copy_(b))
    ),
    "relu threshold_backward": activation(F.relu),
    "tanh tanh_backward": activation(torch.tanh),
    "sigmoid sigmoid_backward": activation(torch.sigmoid),
    "silu silu_backward": activation(F.silu),
    "elu elu_backward": activation(
        lambda x: F.elu(x, 0.7) + F.selu(x) + F.elu(2 * x, inplace=True), odd=False
    ),
    "elu": of_one(F.elu),
    "gelu gelu_backward": activation(lambda x: F.gelu(x) + F.gelu(2 * x, approximate="tanh"), odd=False),
    "gelu": of_one(lambda x: (F.gelu(x.clamp(max=1e9)), F.gelu(x, approximate="tanh"))),
    "softplus softplus_backward": activation(lambda x: F.softplus(x) + F.softplus(x, 2, 3)),
    "leaky_relu leaky_relu_backward": activation(lambda x: F.leaky_relu(x, 0.2)),
    "hardtanh hardtanh_backward": activation(lambda x: F.hardtanh(x, -0.5, 2), odd=False),
    "hardswish hardswish_backward hardsigmoid hardsigmoid_backward": activation(
        lambda x: F.hardswish(x.round()) + F.hardswish(x) + F.hardsigmoid(3 * x), odd=False
    ),
    "prelu_kernel prelu_kernel_backward": lambda draw: differentiated(
        F.prelu, draw.tensor([3, 5, draw.size()], odd=False), draw.tensor([draw.choice([1, 5])], odd=False)
    ),
    "log2": of_one(torch.log2),
    "logaddexp": of_several(lambda a, b: (a.logaddexp(b), a.logaddexp(a))),
    "weight_norm_interface weight_norm_interface_backward": weight_norm,
    "mish mish_backward": activation(F.mish),
    "log_sigmoid_forward log_sigmoid_backward": activation(F.logsigmoid),
    "softmax softmax_backward_data": along_an_axis(torch.softmax),
    "log_softmax log_softmax_backward_data": along_an_axis(torch.log_softmax),
    "softmax log_softmax": along_an_axis(lambda x, axis: (x.softmax(axis), x.log_softmax(axis)), False),
    "native_layer_norm native_layer_norm_backward": layer_norm,
    "softmax safe_softmax softmax_backward_data native_layer_norm_backward": over_rows,
    "safe_softmax": along_an_axis(aten._safe_softmax, False),
    "native_group_norm native_group_norm_backward": group_norm,
    "native_batch_norm native_batch_norm_backward": batch_norm,
    "sum": over_axes(torch.sum, [torch.float32, torch.float32, torch.bool, torch.int64]),
    "sum mean argmax": of_one(lambda x: (x.sum(), x.mean(), x.max(), x.min(), x.argmax())),
    "linalg_vector_norm": over_axes(lambda x, axes, keepdim: torch.linalg.vector_norm(x, 2, axes, keepdim)),
    "var std": over_axes(lambda x, axes, keepdim: (x.var(axes, correction=0), x.std(axes, keepdim=keepdim))),
    "any all": over_axes(
        lambda x, axes, keepdim: (x.any(axes, keepdim), x.all(axes, keepdim), x.all()),
        [torch.float32, torch.int64, torch.bool],
    ),
    "cumsum cumprod": along_an_axis(lambda x, axis: (x.cumsum(axis), x.tanh().cumprod(axis)), False),
    "topk": top,
    "sort": sorting,
    "kthvalue": along_an_axis(lambda x, axis: x.kthvalue((x.shape[axis] + 1) // 2, axis).values, False),
    "max min amax amin": pooling_a_set,
    "cdist_forward cdist_backward euclidean_dist": distances,
    "glu glu_backward": lambda draw: differentiated(F.glu, draw.tensor([*draw.shape()[:2], 2 * draw.size()])),
    "tril triu": lambda draw: (
        lambda x: (x.tril(), x.triu(1), x.clone().tril_(-2)),
        draw.tensor(draw.shape(2), draw.choice([torch.float32, torch.int64, torch.bool])),
    ),
    "mse_loss mse_loss_backward": regression(F.mse_loss),
    "huber_loss huber_loss_backward": regression(F.huber_loss, delta=0.7),
    "smooth_l1_loss smooth_l1_loss_backward": regression(F.smooth_l1_loss, beta=1.5),
    "binary_cross_entropy_with_logits": regression(F.binary_cross_entropy_with_logits),
    "nll_loss_forward nll_loss_backward": classifying,
    "xlogy": of_several(torch.xlogy),
    "var_mean std_mean": lambda draw: (
        lambda x: (*torch.var_mean(x, -1), *torch.std_mean(x, correction=0)),
        draw.tensor(draw.shape(1), odd=False),
    ),
    "normal": lambda draw: (lambda x: torch.normal(x.contiguous(), x.exp()), draw.tensor(odd=False)),
    "multinomial": lambda draw: (
        lambda x: torch.multinomial(x.exp(), 1),
        draw.tensor(draw.shape(1)[:2], odd=False),
    ),
    "mm": product(False, False),
    "addmm": product(False, True),
    "bmm": product(True, False),
    "baddbmm": product(True, True),
    "addmm tanh": product(False, True, lambda result, _: result.tanh()),
    "addmm relu": product(False, True, lambda result, _: result.relu()),
    "addmm elu": product(False, True, lambda result, _: F.elu(result)),
    "threshold_backward": ending_with(lambda result, y: aten.threshold_backward(result, y, 0)),
    "tanh_backward": ending_with(aten.tanh_backward),
    "mv dot": lambda draw: (lambda a, b: (a @ b, b @ b), draw.tensor([draw.size(), 17]), draw.tensor([17])),
    "foreach_norm": lists(lambda *x: torch._foreach_norm(x)),
    "foreach_mul foreach_lerp": lists(
        lambda *x: (torch._foreach_mul_(x[:2], 3), torch._foreach_lerp_(x[:2], x[2:], 0.1)) and x
    ),
    "cat": joining(torch.cat),
    "stack": joining(torch.stack),
    "flip": over_axes(lambda x, axes, keepdim: x.flip(axes), ANY),
    "repeat": lambda draw: (lambda x: x.repeat(2, 3), draw.tensor(draw.shape()[:2])),
    "roll": over_axes(lambda x, axes, keepdim: x.roll([3, -1, 16][: len(axes)], axes)),
    "constant_pad_nd": lambda draw: differentiated(
        lambda x: F.pad(x, (2, -1, 0, 3), value=7), draw.tensor(draw.shape(2))
    ),
    **{
        " ".join(f"{kind}_pad{sides}d{end}" for sides in (1, 2) for end in ("", "_backward")): padding(mode)
        for kind, mode in (("reflection", "reflect"), ("replication", "replicate"))
    },
    "pixel_shuffle pixel_unshuffle": lambda draw: differentiated(
        lambda x: F.pixel_shuffle(x, 2), draw.tensor([2, 8, 3, draw.size()])
    ),
    "diag_embed diagonal_backward": lambda draw: differentiated(
        lambda x: x.diagonal(1, 0, -1).diag_embed(-1), draw.tensor([3, draw.size(), 5])
    ),
    "select_backward": along_an_axis(lambda x, axis: x.select(axis, -1)),
    "slice_backward": along_an_axis(lambda x, axis: aten.slice(x, axis, 0, 7, 2)),
    "gather scatter_add": gathering,
    "scatter": scattering,
    "index_select index_add": selecting,
    "scatter_reduce": reducing_edges,
    "scatter_add cumsum": counting,
    "index_add index_reduce index_copy index_fill": writing_slices,
    "index_put": assigning,
    "index index_put": indexing,
    "embedding embedding_dense_backward": embedding,
}


def results_of(function, tensors):
    results = function(*tensors)
    return [x.detach() for x in (results if isinstance(results, tuple | list) else [results])]


def memory_of(tensor):
    return torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage())


def run_natively(function, traced_on, run_on):
    program = record(lambda *_: results_of(function, traced_on), traced_on, [])
    assert program.fits(run_on)
    return program, program.run(run_on, [])


@pytest.mark.filterwarnings("ignore:.*degrees of freedom", "ignore:index_reduce")
@pytest.mark.parametrize("names", CASES)
def test_it_gives_what_torch_gives(names, monkeypatch):
    reached = set()

    def noting(function):
        return functools.wraps(function)(lambda *args, **kw: reached.add(function) or function(*args, **kw))

    wanted = set()
    for table in (LAYERS, LOWERINGS, DECOMPOSITIONS):
        for name in table.keys() & names.split():
            wanted.add(table[name])
            monkeypatch.setitem(table, name, noting(table[name]))

    for seed in range(EXAMPLES):
        # It is traced on other values than it is run on, so none can have been taken for a constant.
        draws = [(torch.manual_seed(2 * seed + other), CASES[names](Draws(seed)))[1] for other in (1, 0, 0)]
        function, (traced_on, ours, theirs) = draws[0][0], ([*draw[1:]] for draw in draws)
        with torch.random.fork_rng():
            program, results = run_natively(function, traced_on, ours)
        expected = results_of(function, theirs)
        # Sums cancel, so their rounding goes by the size of their terms.
        slack = (
            1e-3
            if any(word in names for word in ("mm", "sum", "_backward", "index", "mv", "reduce"))
            else 2e-6
        )
        explain = f"Seed {seed}: {{}}".format
        assert program.fallbacks == [], f"Seed {seed}"
        assert_close(results, expected, rtol=2e-5, atol=slack, equal_nan=True, msg=explain)
        assert_close(*([*map(memory_of, own)] for own in (ours, theirs)), equal_nan=True, msg=explain)
    assert reached == wanted


def test_every_operation_has_a_case():
    covered = {name for names in CASES for name in names.split()}
    basic = {name for name in LOWERINGS | DECOMPOSITIONS if "attention" not in name}  # see test_attention.py
    assert basic <= covered <= basic | LAYERS.keys()


@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p", "tanh", "sigmoid", "erf"])
def test_our_own_functions_are_accurate_over_the_whole_range(name):
    sizes = torch.logspace(-44, 38.5, 20_000, dtype=torch.float64).float()
    x = torch.cat([sizes, -sizes, torch.linspace(-105, 90, 20_000)])
    _, [result] = run_natively(getattr(torch, name), [x], [x])
    assert_close(result, getattr(torch, name)(x.double()).float(), rtol=1e-6, atol=1e-38, equal_nan=True)


def test_whole_numbers_stay_exact():
    x = torch.tensor([2**62 + 1, -(2**53) - 1, 2**24 + 1])
    _, results = run_natively(lambda x: (x - 1, x == 2**24, x.clamp(min=0)), [x], [x])
    assert [result.tolist() for result in results] == [
        [2**62, -(2**53) - 2, 2**24],
        [False] * 3,
        [2**62 + 1, 0, 2**24 + 1],
    ]


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("addmm", lambda x: torch.addmm(x, x, x, beta=2, alpha=3)),
        ("div", lambda x: x.div(0.3, rounding_mode="floor")),
        ("round", lambda x: x.round(decimals=1)),
        ("linalg_vector_norm", lambda x: torch.linalg.vector_norm(x, 1)),
        ("threshold_backward", lambda x: aten.threshold_backward(x, x, 0.5)),
        ("exp", lambda x: x.double().exp()),
        ("cummax", lambda x: x.cummax(0)),
        ("lgamma_", lambda x: x.clone().lgamma_()),
    ],
)
def test_an_argument_or_operation_that_has_no_lowering_goes_to_torch(name, function):
    def around(x):
        return [part + 1 for part in results_of(function, [x * 2])]

    program, results = run_natively(around, [torch.randn(5, 5)], [x := torch.randn(5, 5)])
    assert program.fallbacks == [name]
    assert_close(results, around(x))


@pytest.mark.parametrize("bad", [-6, 5, 2**62])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, index: F.embedding(index, x),
        lambda x, index: x[index],
        lambda x, index: x[:1].index_select(0, index),
        lambda x, index: x.index_add(0, index, x[:2]),
        lambda x, index: x.index_put((index,), x[:2]),
        lambda x, index: x.scatter_reduce(0, index[:, None].expand(2, 16), x, "amax"),
        lambda x, index: F.one_hot(index.clamp(max=5) * 8, 40).float() @ x.repeat(8, 1),
    ],
)
def test_an_index_that_is_out_of_range_is_refused(function, bad):
    x = torch.randn(5, 16)
    with pytest.raises(UsageError, match="out of range"):
        run_natively(function, [x, torch.tensor([0, 0])], [x, torch.tensor([0, bad])])


@pytest.mark.parametrize("sizes", [(700, 530, 300), (30, 1100, 600), (2100, 130, 48), (48, 2100, 130)])
def test_large_products_are_computed_in_blocks(sizes):
    def products(x, weight, bias, grad):
        return [F.linear(x, weight, bias).relu(), grad @ weight, grad.T @ x]

    rows, depth, columns = sizes
    shapes = [(rows, depth), (columns, depth), (columns,), (rows, columns)]
    tensors = [torch.randint(-8, 9, shape).float() for shape in shapes]  # whose sums are exact
    program, results = run_natively(products, tensors, tensors)
    assert len(program.parts) == 1
    assert_close(results, products(*tensors), atol=0, rtol=0)


@pytest.mark.parametrize("is_changed", [False, True])
def test_elus_gradient_comes_from_its_result_unless_that_has_changed(is_changed):
    def gradients(x, first, second):
        x = x.detach().requires_grad_()
        y = F.elu(x @ first)
        return torch.autograd.grad(((y.mul_(2) if is_changed else y) @ second).sum(), x)

    tensors = [torch.randn(9, 5), torch.randn(5, 64), torch.randn(64, 4)]
    program, results = run_natively(gradients, tensors, tensors)
    assert ("elu_backward" in [entry.formula for entry in program.entries]) == is_changed
    assert_close(results, gradients(*tensors), atol=1e-4, rtol=1e-5)


def test_a_recorded_function_takes_new_inputs_and_changes_its_state():
    total = torch.zeros(2)
    program = record(lambda inputs: [total.add_(inputs[0]).sum()], [total], [torch.ones(2)])
    assert total.tolist() == [0, 0]
    assert program.run([total], [torch.tensor([1.0, 2.0])]) == [3]
    assert program.run([total], [torch.arange(4.0)], rows=torch.tensor([[0, 1], [3, 3]])) == [10]
    assert total.tolist() == [4, 6]


def test_the_acting_kernels_do_not_load_the_rest_of_the_tape():
    code = "import sys, paceline.tape.kernels.acting; print(*sorted(x for x in sys.modules if '.tape' in x))"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert loaded.split() == ["paceline.tape", "paceline.tape.kernels", "paceline.tape.kernels.acting"]
