"""Lowers 1-D and 2-D convolutions. A transposed one is the gradient of another, with the roles exchanged."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from paceline.tape.byte_images import find_bytes
from paceline.tape.kernels import convolution
from paceline.tape.kernels.convolution import FORWARD, TO_IMAGES, TO_WEIGHTS, Strip
from paceline.tape.kernels.interpreter import Opcode
from paceline.tape.kernels.simd import LANES
from paceline.tape.kernels.tiles import TILES
from paceline.tape.layouts import (
    CHANNELS_LAST,
    as_images,
    is_channels_last,
    read_channels_last,
    write_channels_last,
)
from paceline.tape.tape import Axis, Instruction, Tape
from paceline.tape.views import View, require

Sizes = Sequence[int]

_CHUNK_PIXELS, _CHUNK_FLOATS = 288, 2**16
_PANEL_FLOATS = 6144  # half of a first-level cache
_FEATURES_LAST = (1, 2, 3, 0)
_FEW_CHANNELS, _MIN_GROUP_CHANNELS = 8, 4
_MIN_PART_WORK, _MAX_DEPTHWISE_WORK, _WORK_PER_CYCLE = 4_000_000, 50_000, 20  # multiplications
_MIN_PART_PIXELS, _MAX_PARTS = 1024, 16


def aten_convolution(
    tape: Tape, out: View, x: View, weight: View, bias: View | None,
    stride: Sizes, padding: Sizes, dilation: Sizes, transposed: bool, output_padding: Sizes, groups: int,
) -> None:  # fmt: skip
    layer = _Layer.of(tape, x if transposed else out, weight, groups, stride, padding, dilation)
    sides = len(weight.shape) - 2
    x = as_images(x, sides)
    with write_channels_last(tape, as_images(out, sides)) as result:
        if transposed:
            layer.to_images(result, read_channels_last(tape, x), bias)
        else:
            layer.forward(result, x, bias)


def aten_convolution_backward(
    tape: Tape, out: tuple[View | None, ...], grad: View, x: View, weight: View, bias_shape: Sizes | None,
    stride: Sizes, padding: Sizes, dilation: Sizes, transposed: bool, output_padding: Sizes, groups: int,
    output_mask: Sequence[bool],
) -> None:  # fmt: skip
    layer = _Layer.of(tape, x if transposed else grad, weight, groups, stride, padding, dilation)
    sides = len(weight.shape) - 2
    grad_x, grad_weight, grad_bias = out
    grad, x = read_channels_last(tape, as_images(grad, sides)), as_images(x, sides)
    if grad_bias:  # Summing over the batch first has long rows, and rounds less.
        sums = View.new((*grad.shape[2:], grad.shape[1]), torch.float32)
        tape.reduce(Opcode.SUM, sums, grad.permute(CHANNELS_LAST), [0])
        tape.reduce(Opcode.SUM, grad_bias, sums, [0, 1])
    if grad_weight:
        images, features = (grad, read_channels_last(tape, x)) if transposed else (x, grad)
        layer.to_weights(as_images(grad_weight, sides), images, features)
    if grad_x:
        with write_channels_last(tape, as_images(grad_x, sides)) as result:
            (layer.forward if transposed else layer.to_images)(result, grad, None)


@dataclasses.dataclass(frozen=True)
class _Layer:
    """Adds the products of one layer, whose `weight` is `[features, channels of a group, height, width]`."""

    tape: Tape
    weight: View
    stride: Sizes
    padding: Sizes
    dilation: Sizes
    groups: int

    @classmethod
    def of(cls, tape: Tape, features: View, weight: View, groups: int, *settings: Sizes) -> "_Layer":
        """`settings` are the stride, the padding and the dilation, for both sides or for each."""
        sides, work = len(weight.shape) - 2, features.count * math.prod(weight.shape[1:])
        require(sides <= 2 and weight.dtype == torch.float32 and work > 0)
        # The lanes of a vector are channels of one group, so oneDNN is faster at depthwise convolutions.
        require(groups == 1 or work < _MAX_DEPTHWISE_WORK or weight.shape[1] >= _MIN_GROUP_CHANNELS)
        heights = [own[0] for own in settings] if sides == 2 else [1, 0, 1]
        stride, padding, dilation = zip(heights, (own[-1] for own in settings), strict=True)
        return cls(tape, as_images(weight, sides), stride, padding, dilation, groups)

    def forward(self, features: View, images: View, bias: View | None) -> None:
        self.tape.copy(weights := View.new(self.weight.shape, torch.float32, _FEATURES_LAST), self.weight)
        bias = self.tape.with_layout(bias or 0, View.new(weights.shape[:1], torch.float32))
        self._read_patches(FORWARD, images, features, weights, bias)

    def to_weights(self, gradient: View, images: View, features: View) -> None:
        """Sums over parts of the batch apart, so that threads can share them. The shapes say how many."""
        pixels, size = features.count // features.shape[1], self.weight.count
        most = min(pixels * size // _MIN_PART_WORK, pixels // _MIN_PART_PIXELS, features.shape[0], _MAX_PARTS)
        self.tape.copy(sums := View.new((2 ** int(math.log2(most or 1)), size), torch.float32), 0)
        weights = View.new(self.weight.shape, torch.float32, _FEATURES_LAST)
        first = sums.as_strided(weights.shape, weights.strides)
        self._read_patches(TO_WEIGHTS, images, features, first, 0)
        if sums.shape[0] > 1:
            self.tape.reduce(Opcode.SUM, weights.as_strided((size,), (1,)), sums, [0])
        self.tape.copy(gradient, weights if sums.shape[0] > 1 else first)

    def to_images(self, images: View, features: View, bias: View | None) -> None:
        self.tape.copy(weights := View.new(self.weight.shape, torch.float32, CHANNELS_LAST), self.weight)
        stage, (outputs, inputs, *kernel) = self._stage(images, features), weights.shape
        self.tape.copy(biases := View.new((stage.shape[3], stage.shape[1]), torch.float32), bias or 0)

        # Each part adds to a stretch of the patches that is contiguous: a row of the kernel, or else a tap.
        run, outputs = kernel[1] if self.dilation[1] == self.groups == 1 else 1, outputs // self.groups
        parts = _offsets(
            (self.groups, kernel[0], kernel[1] // run),
            (inputs, *_steps(stage, self.dilation)),
            (outputs, 0, 0),
            (outputs * weights.strides[0], *weights.strides[2:]),
        )
        pixels, depth = self._pixels(stage, features), _offsets([outputs], [1], weights.strides[:1])
        if stage.shape[1] % LANES:  # A load that overlaps part of a recent store is slow, so neighbours wait.
            apart = math.ceil((run * inputs + LANES) / (self.stride[1] * stage.shape[1]))
            turns = torch.arange(features.shape[3]).repeat(features.shape[2]) % apart
            pixels = pixels[:, turns.argsort(stable=True)]
        product = _Product(TO_IMAGES, images, features, weights, pixels, depth, parts, run * inputs)
        self._add(product, stage, biases)

    def _read_patches(
        self, direction: int, images: View, features: View, weights: View, bias: View | int
    ) -> None:
        images, scale = _read_images(self.tape, images)
        stage, (outputs, inputs, *kernel) = self._stage(images, features), weights.shape
        # A few channels at a time make runs for the tiles, and still keep to one part of the weights.
        run = next(n for n in (4, 2, inputs) if inputs % n == 0) if stage.strides[1] == 1 else 1
        taps = _offsets(
            (inputs // run, *kernel, run),
            (run * stage.strides[1], *_steps(stage, self.dilation), 1),
            (run * weights.strides[1], *weights.strides[2:], weights.strides[1]),
        )
        pixels, columns = self._pixels(stage, features), outputs // self.groups
        parts = _offsets([self.groups], [columns], [inputs * stage.strides[1]], [columns])
        if direction == FORWARD:
            product = _Product(direction, features, images, weights, pixels.flip(-1), taps, parts, columns)
        else:
            product = _Product(direction, weights, images, features, taps.flip(-1), pixels, parts, columns)
        self._add(product, stage, bias, scale)

    def _stage(self, images: View, features: View) -> View:
        """Returns the layout of a chunk of padded images, which follows the images' own layout."""
        batch, channels, height, width = images.shape
        padded = (channels, height + 2 * self.padding[0], width + 2 * self.padding[1])
        chunk = min(batch, _CHUNK_PIXELS // math.prod(features.shape[2:]), _CHUNK_FLOATS // math.prod(padded))
        order = CHANNELS_LAST if is_channels_last(images) else None
        return View.new((max(1, chunk), *padded), torch.float32, order)

    def _pixels(self, stage: View, features: View) -> Tensor:
        """Returns `[image, pixel, 2]`: the offset of each pixel's patch in the stage, and its features'."""
        image, _, row, column = View.new(features.shape, torch.float32, CHANNELS_LAST).strides
        corners, chunk = (stage.strides[0], *_steps(stage, self.stride)), stage.shape[0]
        return _offsets((chunk, *features.shape[2:]), corners, (image, row, column)).view(chunk, -1, 2)

    def _add(self, product: "_Product", stage: View, bias: View | int, scale: View | None = None) -> None:
        direction, result, left, right, rows, depth, *_ = product
        batch, channels, height, width = (result if direction == TO_IMAGES else left).shape
        pixels, other = (depth, rows) if direction == TO_WEIGHTS else (rows, depth)
        is_staged = direction == TO_IMAGES or any(self.padding) or scale is not None
        strips, (_, _, row, column) = torch.tensor(product.strips()), stage.strides
        interior = stage.narrow(2, self.padding[0], height).narrow(3, self.padding[1], width)
        fields = convolution.Fields[View](
            result, left, right,
            result_step=0 if direction == TO_WEIGHTS else result.nbytes // batch,
            left_step=left.nbytes // batch,
            right_step=right.nbytes // batch if direction == TO_WEIGHTS else 0,
            direction=direction, batch=batch,
            chunk=len(pixels), pixels=pixels.shape[1], other_size=len(other),
            rows=self.tape.constant(rows.contiguous()), depth=self.tape.constant(depth.contiguous()),
            strips=self.tape.constant(strips), strip_count=len(strips), bias=bias,
            is_staged=is_staged, interior=4 * interior.offset,
            stage_plane=4 * row * stage.shape[2], stage_row=4 * row,
            planes=channels // column, height=height, width=width * column, scale=scale or 0,
        )  # fmt: skip
        for part in _parts_of(fields) if direction == TO_WEIGHTS else [fields]:
            call = Instruction(
                Opcode.CALL, [*part], kernel=convolution.convolve, scratch=stage.nbytes * is_staged
            )
            call.cycles = part.batch * part.pixels * self.weight.count / _WORK_PER_CYCLE
            if direction != TO_WEIGHTS:
                steps = {0: part.result_step, 1: part.left_step, len(part) - 1: part.result_step}
                call.axes, call.takes_epilogue = [Axis(batch, part._fields.index("batch"), steps)], True
            self.tape.entries.append(call)


def _parts_of(fields: convolution.Fields[View]) -> Iterator[convolution.Fields[View]]:
    """Shares the batch among as many sums as the result's block has room for."""
    result, left, right = fields[:3]
    parts = result.block.size // result.nbytes
    for part in range(parts):
        first, last = (fields.batch * i // parts for i in (part, part + 1))
        own = result.as_strided(result.shape, result.strides, part * result.count)
        images, features = (view.narrow(0, first, last - first) for view in (left, right))
        yield fields._replace(result=own, left=images, right=features, batch=last - first)


class _Product(NamedTuple):
    """Describes `result = left @ right` by the tables that `tiles` reads.

    Whichever of `rows` and `depth` lists the pixels has a first axis for the images of a chunk.
    """

    direction: int
    result: View
    left: View
    right: View
    rows: Tensor
    depth: Tensor
    parts: Tensor
    """Lists the offsets into the three operands of each product to be made, such as one for each group."""
    columns: int

    def strips(self) -> list[Strip]:
        """Covers each part's columns with the quickest tiles that suit the tables."""
        rows, depth = self.rows[..., 1], self.depth[..., 0]
        tiles = [x for x in TILES if _has_runs(rows, x.row_run) and _has_runs(depth, x.depth_run)]
        strips, done = [], 0
        while (rest := self.columns - done) > 0:
            covering = (x for x in tiles if x.width == rest or (x.width > rest and x.is_masked))
            tile = next(covering, None) or max((x for x in tiles if x.width < rest), key=lambda x: x.width)
            panels = math.ceil(depth.numel() * tile.width / _PANEL_FLOATS)
            panel = tile.depth_run * math.ceil(depth.numel() / panels / tile.depth_run)
            number, columns = TILES.index(tile), min(rest, tile.width)
            for result, left, right in self.parts.tolist():
                strips.append(Strip(result + 4 * done, left, right + 4 * done, number, columns, panel))
            done += tile.width
        return strips


def _has_runs(offsets: Tensor, length: int) -> bool:
    return offsets.shape[-1] % length == 0 and bool((offsets.reshape(-1, length).diff() == 4).all())


def _offsets(sizes: Sizes, *strides: Sizes) -> Tensor:
    """Returns a row for each index into `sizes`, with its offset in bytes by each set of `strides`."""
    return 4 * torch.ones(*sizes).nonzero() @ torch.tensor(strides).T


def _steps(images: View, pixels: Sizes) -> tuple[int, int]:
    return pixels[0] * images.strides[2], pixels[1] * images.strides[3]


def _read_images(tape: Tape, images: View) -> tuple[View, View | None]:
    """Returns the images in a form that can be staged, and their scale if that form is bytes."""
    if found := find_bytes(tape, images):
        return found
    if images.shape[1] < _FEW_CHANNELS and images.is_contiguous:  # They would be slow to transpose.
        return images, None
    return read_channels_last(tape, images), None
