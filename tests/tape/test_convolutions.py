"""Convolutions and pooling on the tape, against torch: on seeded shapes, strides and odd numbers."""

import functools
import math
import random

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from paceline.nn.latent.autoencoder import Decoder, LatentEncoder
from paceline.nn.networks import CNN
from paceline.tape.kernels.interpreter import Opcode
from paceline.tape.layers import convolution
from paceline.tape.program import record

CHANNELS = [1, 2, 3, 8, 16, 17, 32, 40, 83]


def tensor(draw, *shape, odd=()):
    """Contiguous, with its channels innermost, or in any order and with gaps. One element may be `odd`."""
    axes = list(range(len(shape)))
    order = draw.choice([axes, [0, *axes[2:], *axes[1:2]], draw.sample(axes, len(axes))])
    step = draw.choice([1, 1, 1, 2])
    x = torch.randn(*(shape[axis] for axis in order), step)[..., 0].permute([order.index(i) for i in axes])
    for number in odd:
        x[tuple(map(draw.randrange, shape))] = number
    return x


def with_gradients(function, *tensors):
    inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in tensors[:-1]]
    result, *others = results if isinstance(results := function(*inputs), tuple) else [results]
    floats = [x for x in inputs if x.requires_grad]
    return [result.detach(), *others, *torch.autograd.grad(result, floats, tensors[-1])]


def assert_as_torch(function, tensors, draw, tolerance=1e-5):
    """It is traced on other values than it is run on. The reference is in float64."""
    result = function(*tensors)
    tensors = [*tensors, tensor(draw, *(result[0] if isinstance(result, tuple) else result).shape)]
    blank = [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype).zero_() for x in tensors]
    program = record(lambda _: with_gradients(function, *blank), blank, [])
    for target, source in zip(blank, tensors, strict=True):
        target.copy_(source)
    results = program.run(blank, [])
    expected = with_gradients(function, *(x.double() if x.is_floating_point() else x for x in tensors))
    assert program.fallbacks == []
    for ours, theirs in zip(results, expected, strict=True):
        scale = max(1, theirs.nan_to_num(0, 0, 0).abs().max().item())
        assert_close(ours, theirs.to(ours.dtype), atol=tolerance * scale, rtol=0, equal_nan=True)
    return program


def seeded(count):
    for seed in range(count):
        torch.manual_seed(seed)
        print("Seed", seed)
        yield random.Random(seed)


def each_side(draw, sides, *choices):
    return [draw.choice(choices) for _ in range(sides)]


@pytest.mark.parametrize("name", ["conv1d", "conv2d", "conv_transpose1d", "conv_transpose2d"])
def test_convolutions(name, monkeypatch):
    monkeypatch.setattr(convolution, "_MAX_DEPTHWISE_WORK", math.inf)
    sides, is_transposed = int(name[-2]), "transpose" in name
    for draw in seeded(40):
        each = functools.partial(each_side, draw, sides)
        groups = draw.choice([1, 1, 1, 2, 3])
        inputs, outputs = draw.choice(CHANNELS), draw.choice(CHANNELS)
        kernel, stride, dilation, padding = (
            each(1, 2, 3, 4),
            each(1, 1, 2, 3),
            each(1, 1, 2),
            each(0, 0, 1, 2),
        )
        lengths = [gap * (n - 1) + draw.choice([1, 2, 5, 9]) for n, gap in zip(kernel, dilation, strict=True)]
        options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
        shape = (groups * outputs, inputs)
        if is_transposed:
            shape, lengths = (
                (groups * inputs, outputs),
                [n + 2 * pad for n, pad in zip(lengths, padding, strict=True)],
            )
            options["output_padding"] = [draw.randrange(step) for step in stride]
        odd = draw.choice([(), (), [math.nan], [math.inf, -math.inf]])
        x = tensor(draw, draw.choice([1, 2, 7]), groups * inputs, *lengths, odd=odd)
        bias = [tensor(draw, groups * outputs)][: draw.randint(0, 1)]
        function = functools.partial(getattr(F, name), **options)
        assert_as_torch(function, [x, tensor(draw, *shape, *kernel), *bias], draw)


@pytest.mark.parametrize("sides", [1, 2])
@pytest.mark.parametrize("kind", ["max", "avg", "adaptive_max", "adaptive_avg"])
def test_pooling(kind, sides):
    for draw in seeded(25):
        each = functools.partial(each_side, draw, sides)
        options = {"output_size": each(1, 2, 3, 7)}
        if "adaptive" not in kind:
            kernel = each(1, 2, 3)
            options = {"kernel_size": kernel, "stride": draw.choice([None, each(1, 2, 3)])}
            options |= {
                "padding": [draw.randint(0, n // 2) for n in kernel],
                "ceil_mode": draw.random() < 0.5,
            }
        if kind == "max":
            options["dilation"] = each(1, 1, 2)
        if kind == "avg":
            options["count_include_pad"] = draw.random() < 0.5
            options |= {"divisor_override": draw.choice([None, None, 5])} if sides == 2 else {}
        if "max" in kind:
            options["return_indices"] = draw.random() < 0.5
        odd = draw.choice([(), [math.nan] * 9, [math.inf, -math.inf] * 9])
        x = tensor(
            draw, draw.choice([1, 3]), draw.choice(CHANNELS), *each(5, 6, 9), odd=odd
        ).round_()  # with ties
        function = functools.partial(getattr(F, f"{kind}_pool{sides}d"), **options)
        assert_as_torch(function, [x[0] if draw.random() < 0.2 else x], draw)


def test_upsampling():
    for draw in seeded(8):
        function = functools.partial(F.interpolate, scale_factor=each_side(draw, 2, 1, 2, 3))
        assert_as_torch(function, [tensor(draw, 2, draw.choice(CHANNELS), 3, 5)], draw)


def test_upsampling_without_autograd():
    with torch.inference_mode():
        program = record(lambda x: [F.interpolate(*x, scale_factor=2)], [], [torch.zeros(1, 1, 1, 2)])
        assert program.fallbacks == []
        assert program.run([], [torch.tensor([[[[1.0, 2.0]]]])])[0].tolist() == [[[[1, 1, 2, 2]] * 2]]


def test_padding_and_scaling_each_channel():
    for draw in seeded(12):
        pads = each_side(draw, draw.choice([2, 4, 6]), 0, 0, 1, 2)
        tensors = [tensor(draw, 3, 4, 5, 9), tensor(draw, 4, 1, 1)]
        assert_as_torch(lambda x, scale, pads=pads: F.pad(x * scale, pads, value=3), tensors, draw)


def small_cnn(x, first, second, activation=F.relu):
    hidden = F.max_pool2d(activation(F.conv2d(x, first, padding=1)), 2)
    return activation(F.conv2d(hidden, second))


def small_cnn_tensors():
    return [torch.randn(5, 3, 9, 9), torch.randn(8, 3, 3, 3), torch.randn(16, 8, 3, 3)]


def copies_of_images(program):
    copies = [entry for entry in program.entries if entry.code == Opcode.COPY]
    return {entry.views[0].shape for entry in copies if entry.views[0].shape[0] == 5}


@pytest.mark.parametrize("activation", [F.relu, torch.relu_, torch.tanh, F.silu])
def test_images_are_reordered_only_at_the_ends_of_a_network(activation):
    function = functools.partial(small_cnn, activation=activation)
    program = assert_as_torch(function, small_cnn_tensors(), random.Random(0), tolerance=1e-4)
    assert copies_of_images(program) == {(5, 3, 9, 9), (5, 16, 2, 2)}


@pytest.mark.parametrize(
    "between",
    [
        lambda x: x + x[0, 1, 1, 1],
        lambda x: x * x.sum(1, keepdim=True).tanh(),
        lambda x: x.view(len(x), x.shape[1], x.shape[2] ** 2, 1).relu().view(x.shape).flip(2),
        lambda x: F.max_pool1d(x.flatten(2), 1).view(x.shape) + x,
        lambda x: F.max_pool2d(x.view(x.shape[1], len(x), *x.shape[2:]), 3, 1, 1).view(x.shape) + x,
        lambda x: x.transpose(2, 3),
        lambda x: x.transpose(2, 3) + x,
        F.leaky_relu,
        lambda x: F.pad(x, (1, 0, 0, 1), value=2),
    ],
)
def test_whatever_else_reads_an_image_sees_it_in_torchs_layout(between):
    function = functools.partial(small_cnn, activation=between)
    assert_as_torch(function, small_cnn_tensors(), random.Random(0), tolerance=1e-4)


def then_zeroed(frames):
    copy = frames.clone()
    floats = copy.float()
    copy.zero_()
    return floats


@pytest.mark.parametrize("padding", [0, 1])
@pytest.mark.parametrize(
    ("prepare", "is_fused"),
    [
        (lambda x: x / 255, True),
        (lambda x: x.contiguous(memory_format=torch.channels_last).float().div_(255), True),
        (lambda x: (x.float() * 0.25).permute(0, 3, 1, 2), True),
        (lambda x: x.float()[1:], True),
        (lambda x: x.bool().float(), True),
        (lambda x: x / 255 - 0.5, False),
        (lambda x: 255 / (x.float() + 1), False),
        (lambda x: x[..., ::2].float(), False),
        (then_zeroed, False),
    ],
)
def test_a_convolution_reads_scaled_bytes_directly(prepare, is_fused, padding):
    def function(frames, weight):
        return F.conv2d(prepare(frames).to(weight.dtype), weight, padding=padding)

    tensors = [torch.randint(256, (40, 4, 11, 4), dtype=torch.uint8), torch.randn(8, 4, 2, 2)]
    program = assert_as_torch(function, tensors, random.Random(0))
    assert {x.views[1].dtype.itemsize for x in program.entries if x.kernel} == {1 if is_fused else 4}


def test_a_large_batch_is_summed_in_parts():
    def twice(x, first, second):
        return F.conv2d(F.conv2d(x, first, padding=1), second, stride=2)

    tensors = [torch.randn(41, 3, 32, 32), torch.randn(16, 3, 3, 3), torch.randn(24, 16, 3, 3)]
    program = assert_as_torch(twice, tensors, random.Random(0))
    assert sum(bool(entry.kernel) for entry in program.entries) == 2 + 2 + 4 + 4


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (functools.partial(F.conv2d, groups=32), [(8, 32, 9, 9), (32, 1, 3, 3)]),
        (F.conv3d, [(1, 2, 3, 3, 3), (2, 2, 2, 2, 2)]),
    ],
)
def test_torch_keeps_large_depthwise_and_3d_convolutions(function, shapes):
    tensors = list(map(torch.randn, shapes))
    program = record(lambda _: [function(*tensors)], tensors, [])
    assert program.fallbacks == ["convolution"]
    assert_close(program.run(tensors, []), [function(*tensors)])


@pytest.mark.parametrize("kind", ["cnn", "strided", "v1", "v3"])
def test_the_built_in_image_networks_are_wholly_native(kind):
    torch.manual_seed(0)
    space, frames = Box(0, 255, (64, 64, 3), np.uint8), torch.randint(256, (2, 64, 64, 3), dtype=torch.uint8)
    if kind == "cnn":
        modules = nn.ModuleList([function := CNN(space.shape, 8)])
    else:
        encoder = LatentEncoder(space, kind != "v1", None, True, 8, 1, kind, 2)
        modules = nn.ModuleList([encoder, decoder := Decoder(encoder, encoder.size, 8, 1, kind, 2)])

        def function(frames):
            return decoder(encoder(encoder.prepare(frames, frames.device)))["image"]

    def gradients(inputs):
        return torch.autograd.grad(function(*inputs).square().mean(), list(modules.parameters()))

    program = record(gradients, state := list(modules.parameters()), [torch.zeros_like(frames)])
    assert program.fallbacks == []
    assert_close(program.run(state, [frames]), list(gradients([frames])), atol=1e-5, rtol=1e-3)
