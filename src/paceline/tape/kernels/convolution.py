"""Convolves, and takes both gradients, as products with a matrix of patches that is never written out.

With a row of `patches` for each pixel of the `features`, the three directions are:

    FORWARD       features = patches @ weights
    TO_WEIGHTS    weights += patches.T @ features
    TO_IMAGES     patches += features @ weights.T

The tables that `tiles` reads hold all of the stride, dilation and layout. A few images at a time pass through
a padded stage in the scratch memory, which stays in cache.
"""

from typing import Generic, NamedTuple, TypeVar

from paceline.jit import inlined
from paceline.tape.kernels import lanes, loops, on_demand, products, tiles
from paceline.tape.kernels.loops import copy_rows
from paceline.tape.kernels.simd import floats, octets

FORWARD, TO_WEIGHTS, TO_IMAGES = range(3)

Address = TypeVar("Address")


class Fields(NamedTuple, Generic[Address]):
    """Describes one direction as `result = left @ right`. Steps count bytes."""

    result: Address
    left: Address
    right: Address
    result_step: int
    left_step: int
    right_step: int
    """These lead from one image to the next, and are 0 for the weights."""
    direction: int
    batch: int
    chunk: int
    """Is the number of images that are worked on at once."""
    pixels: int
    """Counts the pixels of one image's features. They are the product's rows, or else its depth."""
    other_size: int
    rows: Address
    depth: Address
    strips: Address
    """Lists `Strip`s, which together cover the result's columns."""
    strip_count: int
    bias: Address | int
    """For `TO_IMAGES`, this is repeated along a whole row of the stage."""
    is_staged: int
    """Is false if the images can be read where they are."""
    interior: int
    """This is where the first image lies within the stage's padding."""
    stage_plane: int
    stage_row: int
    planes: int
    height: int
    width: int
    """An image has `planes` planes, of `height` rows, of `width` numbers."""
    scale: Address | int
    """Is set if the images are bytes, which are multiplied by this as they are staged."""
    epilogue: int = 0
    operand: int = 0


class Strip(NamedTuple):
    """Describes the columns that one tile covers. The first three are offsets in bytes."""

    result: int
    left: int
    right: int
    tile: int
    columns: int
    panel: int
    """Is the depth that is multiplied at once, so that its part of `right` stays in cache."""


_read, _read_strip = on_demand.reader(Fields), on_demand.reader(Strip)
_STRIP_BYTES = 8 * len(Strip._fields)


@on_demand.kernel(lanes, loops, products, tiles)
def convolve(instruction: int, stage: int) -> int:
    f = _read(instruction)
    interior = stage + f.interior
    for i in range(f.chunk * f.planes * f.stage_plane // 4 if f.interior and f.direction != TO_IMAGES else 0):
        floats(stage)[i] = 0
    for done in range(0, f.batch, f.chunk):
        count = min(f.chunk, f.batch - done)
        target = result = f.result + done * f.result_step
        left, operand = f.left + done * f.left_step, f.operand + done * f.result_step
        if f.direction == TO_IMAGES:
            target, height = stage, count * f.stage_plane // f.stage_row
            copy_rows((stage, f.stage_row, f.bias, 0, height, f.stage_row // 4, 0, 0))
        elif f.is_staged:
            _stage_images(f, interior, left, count)
            left = stage

        _multiply(f, target, left, f.right + done * f.right_step, count * f.pixels)

        if f.direction == TO_IMAGES:
            for image in range(count):
                at, source = image * f.result_step, (interior + image * f.stage_plane, f.stage_row)
                copy_rows((result + at, 4 * f.width, *source, f.height, f.width, f.epilogue, operand + at))
        elif f.epilogue:
            copy_rows((result, 0, result, 0, 1, count * f.result_step // 4, f.epilogue, operand))
    return 0


@inlined
def _stage_images(f: Fields[int], interior: int, images: int, count: int) -> None:
    for plane in range(count * f.planes):
        into, done = interior + plane * f.stage_plane, plane * f.height * f.width
        if not f.scale:
            copy_rows((into, f.stage_row, images + 4 * done, 4 * f.width, f.height, f.width, 0, 0))
            continue
        scale = floats(f.scale)[0]
        for row in range(f.height):
            target, source = floats(into + row * f.stage_row), octets(images + done + row * f.width)
            for i in range(f.width):
                target[i] = source[i] * scale


@inlined
def _multiply(f: Fields[int], target: int, left: int, right: int, pixels: int) -> None:
    rows, depth = (f.other_size, pixels) if f.direction == TO_WEIGHTS else (pixels, f.other_size)
    for number in range(f.strip_count):
        strip = _read_strip(f.strips + number * _STRIP_BYTES)
        into, factors = target + strip.result, (left + strip.left, right + strip.right)
        for done in range(0, depth, strip.panel):
            start = (f.bias + strip.result, 0) if f.direction == FORWARD and not done else (into, -1)
            tables = (f.rows, rows, f.depth + 16 * done, min(strip.panel, depth - done))
            tiles.multiply((strip.tile, into, *start, *factors, *tables, strip.columns))
