"""Builds a list of instructions, and lays out each instruction's operands as its kernel needs them."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from paceline.errors import UsageError
from paceline.jit import Kernel
from paceline.tape.kernels import copies, indexing, pointwise
from paceline.tape.kernels.interpreter import Opcode
from paceline.tape.kernels.simd import LANES, VECTOR_BYTES
from paceline.tape.views import Block, Unsupported, View, nested_loops, require

Number = bool | int | float
Operand = View | Number
MakeError = Callable[[], Exception]

_NAMES = {getattr(torch, name): name for name in copies.DTYPES}
_LOOPS = {loop: number for number, loop in enumerate(pointwise.LOOPS)}
POINTWISE_SIZE = 8  # the field that has a pointwise instruction's size in bytes
_MAX_SLICES = 8
_BYTES_PER_CYCLE, _LEAST_CYCLES = 12, 100
_LARGE_PARAMETER = 2**14
_BAD_INDEX = (
    "In the traced code, an index is out of range for an axis of size {}. "
    "Check the actions, or whatever else the code uses as an index."
)


class Axis(NamedTuple):
    """Describes a loop of an instruction whose items can be computed apart, with no change to any bit."""

    length: int
    field: int
    """Is the field that counts the items, with `unit` for each."""
    steps: Mapping[int, int]
    """Says how much other fields, such as addresses, grow from one item to the next."""
    multiple: int = 1
    """Pieces start at multiples of this."""
    grain: int = 1
    """The axis that has the most items for its grain is cut first."""
    unit: int = 1

    @classmethod
    def over_rows(cls, rows: int, field: int, operands: Sequence[View]) -> "Axis":
        """Returns the axis for an instruction whose first fields are these contiguous arrays of rows."""
        return cls(rows, field, {i: view.nbytes // rows for i, view in enumerate(operands)})


@dataclasses.dataclass(eq=False)
class Instruction:
    """Describes one call of a kernel. Among its `fields`, a view stands for its address."""

    code: Opcode
    fields: list[View | int]
    writes: Sequence[int] = (0,)
    """Lists the indices of the fields that the instruction writes to."""
    formula: str = ""
    """Names the formula of a pointwise instruction."""
    make_error: MakeError | None = None
    """Builds the error to raise, if the instruction can fail."""
    kernel: Kernel | None = None
    """Is the `on_demand` kernel that a `CALL` runs."""
    takes_epilogue: bool = False
    """Is true of a `CALL` whose last fields are an epilogue and its operand."""
    axes: Sequence[Axis] = ()
    """Lists where threads may cut the instruction into pieces. See `tasks`."""
    cycles: float = 0
    """Estimates the instruction's time. By default, that is the time to move its operands."""
    scratch: int = 0
    """Is the number of bytes that the kernel needs to itself."""
    reordered: View | None = None
    """Is the view in torch's layout, if this copies it to or from a kernel's own operand. See `layouts`."""

    def __post_init__(self) -> None:
        moved = sum(view.nbytes for view in self.views if not view.is_scalar)
        self.cycles = self.cycles or _LEAST_CYCLES + moved / _BYTES_PER_CYCLE

    @property
    def written(self) -> list[Block]:
        return [field.block for i in self.writes if isinstance(field := self.fields[i], View)]

    @property
    def views(self) -> list[View]:
        return [field for field in self.fields if isinstance(field, View)]


@dataclasses.dataclass(eq=False)
class TorchCall:
    """Describes a call that torch makes in the middle of a tape."""

    bind: Callable[..., Callable[[], object]]
    """Takes a tensor for each of `views`, and returns the call to make in each run."""
    views: list[View]

    @property
    def written(self) -> list[Block]:
        """Lists every block, since the call may write to any."""
        return [view.block for view in self.views]


@dataclasses.dataclass(frozen=True)
class OneHot:
    """Says that a block held `indices[:, None] == labels` when the tape had `position` entries."""

    indices: View
    labels: View
    position: int


class Tape:
    """Collects instructions. Its methods raise `Unsupported` for operands that no kernel takes."""

    def __init__(self) -> None:
        self.entries: list[Instruction | TorchCall] = []
        self.one_hots: dict[Block, OneHot] = {}
        self._numbers: dict[tuple[str, torch.dtype], View] = {}

    def add(self, code: Opcode, *fields: View | int, axes: Sequence[Axis] = ()) -> None:
        self.entries.append(Instruction(code, list(fields), axes=axes))

    def call(
        self,
        kernel: Kernel,
        *fields: View | int,
        writes: Sequence[int] = (0,),
        make_error: MakeError | None = None,
        axes: Sequence[Axis] = (),
    ) -> None:
        """Adds a call of an `on_demand` kernel. One that can fail needs `make_error`."""
        call = Instruction(Opcode.CALL, [*fields], writes, make_error=make_error, kernel=kernel, axes=axes)
        self.entries.append(call)

    def read_input(self, target: View, index: int) -> None:
        """Adds a copy of the program's input, or of a batch of its rows, to the contiguous `target`."""
        rows = target.shape[0] if target.shape else 1
        row_bytes = target.nbytes // max(rows, 1)
        axis = Axis(rows, 3, {0: row_bytes, 4: 1})
        self.add(Opcode.READ_INPUT, target, index, row_bytes, rows, 0, rows, axes=[axis])

    def constant(self, tensor: Tensor) -> View:
        """Returns a view that reads the tensor's own memory."""
        storage = tensor.untyped_storage()
        return View.of(tensor, Block(storage.nbytes(), storage))

    def number(self, value: Number, dtype: torch.dtype) -> View:
        if (key := (repr(value), dtype)) not in self._numbers:
            exact = torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None)
            self._numbers[key] = self.constant(exact.to(dtype))
        return self._numbers[key]

    def is_number(self, view: View, value: Number) -> bool:
        """Returns whether the view repeats a constant that `number` has made of this value."""
        known = (self._numbers.get((repr(kind(value)), view.dtype)) for kind in (bool, int, float))
        return any(number and number.block is view.block for number in known)

    def copy(self, target: View, source: Operand) -> None:
        """Adds `target.copy_(source)`."""
        if not isinstance(source, View):
            source = self.number(source, target.dtype)
        require(target.dtype in _NAMES and source.dtype in _NAMES)
        source = source.expand(target.shape)
        if not target.count:
            return
        is_flat = target.is_dense and (source.is_scalar or source.has_layout_of(target))
        if is_flat and source.dtype == target.dtype == working_dtype(target.dtype):
            self._add_pointwise("same", target, [source])
            return
        if len(target.shape) == 4 and target.shape[0] > 1 and source.strides[0] == 0 and source.strides[1]:
            # A number for each channel would be copied a few at a time. So one image is made, and repeated.
            first = View.new((1, *target.shape[1:]), target.dtype, target.order)
            source = self.with_layout(source.narrow(0, 0, 1), first).expand(target.shape)
        dtypes = [copies.DTYPES.index(_NAMES[view.dtype]) for view in (target, source)]
        try:
            loops = nested_loops(target.shape, [target, source], copies.AXES)
        except Unsupported:  # There are too many axes, as where an image is cut into patches.
            size, axis = min((size, axis) for axis, size in enumerate(target.shape) if size > 1)
            require(size <= _MAX_SLICES)
            for i in range(size):
                self.copy(target.narrow(axis, i, 1), source.narrow(axis, i, 1))
            return
        *outer, inner = (loops[i : i + 3] for i in range(0, len(loops), 3))
        outer.sort(key=lambda loop: loop[2] == source.dtype.itemsize)  # A transpose needs both in its matrix.
        loops = [number for loop in (*outer, inner) for number in loop]
        at = next((i for i in range(0, len(loops), 3) if loops[i] > 1), 0)  # the outermost real loop
        outermost = Axis(loops[at], 4 + at, {0: loops[at + 1], 1: loops[at + 2]}, 1 if at < 6 else LANES)
        self.add(Opcode.COPY, target, source, *dtypes, *loops, axes=[outermost])

    def copy_with_fallback(self, target: View, source: View) -> None:
        """Adds a copy, which torch makes if no kernel can."""
        try:
            self.copy(target, source)
        except Unsupported:
            self.entries.append(TorchCall(lambda to, of: functools.partial(to.copy_, of), [target, source]))

    def with_layout(self, source: Operand, like: View) -> View:
        """Returns `source` if it has the dtype and strides of the new view `like`, or else a copy there."""
        if isinstance(source, View):
            source = source.expand(like.shape)
            if source.dtype == like.dtype and source.has_layout_of(like):
                return source
        self.copy(like, source)
        return like

    def with_dtype(self, source: Operand, dtype: torch.dtype) -> View:
        if not isinstance(source, View):
            return self.number(source, dtype)
        if source.dtype == dtype:
            return source
        return self.with_layout(source, View.new(source.shape, dtype, source.order))

    def pointwise(
        self, formula: str, target: View, *operands: Operand, dtype: torch.dtype | None = None
    ) -> None:
        """Adds `target = formula(*operands)`, computed in `dtype`, which by default is the target's."""
        dtype = working_dtype(dtype or target.dtype)
        require((formula, _NAMES[dtype]) in _LOOPS)
        sources = []
        for operand in operands:
            source = self.with_dtype(operand, dtype)
            if not source.is_scalar:
                source = self.with_layout(source, View.new(target.shape, dtype, target.order))
            sources.append(source)
        if target.dtype == dtype and target.is_dense:
            self._add_pointwise(formula, target, sources)
        else:
            self._add_pointwise(formula, result := View.new(target.shape, dtype, target.order), sources)
            self.copy(target, result)

    def reduce(self, code: Opcode, target: View, source: View, axes: Sequence[int], *options: int) -> None:
        """Adds a reduction over `axes`. `target` has the other axes in order, and any of size 1."""
        require(source.count > 0 and (code != Opcode.NORM or source.dtype == torch.float32))
        long = [axis for axis, size in enumerate(source.shape) if size > 1]
        reduced = [axis for axis in long if axis in axes]
        before = [axis for axis in long if axis not in axes and (not reduced or axis < reduced[0])]
        after = [axis for axis in long if axis not in axes and axis not in before]
        if code == Opcode.NORM:
            before, after = before + after, []
        if not before and not after:  # Then any order will do, unless an index is returned.
            reduced = reduced if code == Opcode.EXTREME else [axis for axis in source.order if axis in long]
        sizes = [math.prod(source.shape[axis] for axis in group) for group in (before, reduced, after)]
        source = source.permute(before + reduced + after)
        source = self.with_layout(source, View.new(source.shape, torch.float32))

        returns_index = code == Opcode.EXTREME and options[1]
        result = View.new(target.shape, torch.int64 if returns_index else torch.float32)
        is_direct = target.dtype == result.dtype and target.is_contiguous
        operands = (target if is_direct else result, source)
        self.add(code, *operands, *sizes, *options, axes=[Axis.over_rows(sizes[0], 2, operands)])
        if not is_direct:
            self.copy(target, result)

    def check(self, condition: View, make_error: MakeError) -> None:
        """Makes a run fail if `condition` is false, by indexing a table of one entry with its negation."""
        is_false, table = View.new((1,), torch.bool), self.number(0, torch.float32).expand((1,))
        self.pointwise("eq", is_false, condition.as_strided((1,), (1,)), 0)
        self.indexed(indexing.GATHER, View.new((1,), torch.float32), table, 0, is_false, make_error)

    def indexed(
        self, mode: int, dense: View, table: View, axis: int, index: View, make_error: MakeError | None = None
    ) -> None:
        """Adds a gather from `table` into `dense`, or a scatter back, at `index` along `axis`."""
        require(bool(table.shape and index.shape))
        is_count = mode == indexing.SCATTER_ADD and table.dtype == torch.int64
        require(mode < indexing.SCATTER_ADD or table.dtype == torch.float32 or is_count)
        axis %= len(table.shape)
        index, strides = self.with_dtype(index, torch.int64), list(table.strides)
        strides[axis] = 0
        views = [dense.as_strided(index.shape, dense.strides), table.as_strided(index.shape, strides), index]
        sizes = (table.dtype.itemsize, table.shape[axis], table.byte_strides[axis])
        loops = nested_loops(index.shape, views, indexing.AXES)
        fields: list[View | int] = [dense, table, index, mode, *sizes, *loops]
        writes = [0 if mode == indexing.GATHER else 1]
        make_error = make_error or functools.partial(UsageError, _BAD_INDEX.format(table.shape[axis]))
        adds_rows = mode == indexing.SCATTER_ADD and index.strides[-1] == 0 and index.shape[-1] >= 8
        if mode > indexing.SCATTER_ADD or adds_rows or is_count:
            self.call(indexing.scatter_reduce, *fields, writes=writes, make_error=make_error)
        else:
            self.entries.append(Instruction(Opcode.INDEXED, fields, writes, make_error=make_error))

    def adam(self, views: Sequence[View], is_decoupled: bool) -> None:
        """Adds Adam's step. `views` are the first six fields of `kernels.adam`."""
        weight, first, second, step, gradient, numbers = views
        require(weight.is_dense and all(view.dtype == torch.float32 for view in views))
        require(all(x.shape == weight.shape and x.has_layout_of(weight) for x in (first, second, gradient)))
        count = weight.count
        if count < _LARGE_PARAMETER:
            self.entries.append(Instruction(Opcode.ADAM, [*views, count, is_decoupled, True], range(4)))
            return
        # Its pieces cannot each count the step, so an instruction with no weights does that first.
        self.entries.append(Instruction(Opcode.ADAM, [0, 0, 0, step, 0, numbers, 0, False, True], [3]))
        axis = Axis(count, 6, dict.fromkeys((0, 1, 2, 4), 4), LANES)
        fields: list[View | int] = [*views, count, is_decoupled, False]
        self.entries.append(Instruction(Opcode.ADAM, fields, range(3), axes=[axis], cycles=3 * count))

    def _add_pointwise(self, formula: str, target: View, sources: list[View]) -> None:
        steps = [0 if source.is_scalar else VECTOR_BYTES for source in sources]
        size, unused = target.nbytes, [0] * (pointwise.MAX_OPERANDS - len(sources))
        if all(view.fills_own_block for view in (target, *(x for x in sources if not x.is_scalar))):
            size += -size % VECTOR_BYTES  # The arena pads its blocks, and whole vectors are quicker.
        loop = _LOOPS[formula, _NAMES[target.dtype]]
        numbers = (*steps, *unused, loop, size, target.dtype.itemsize, len(sources))
        fields: list[View | int] = [target, *sources, *unused, *numbers]
        item = target.dtype.itemsize
        moving = {i: item for i, view in enumerate((target, *sources)) if not (i and view.is_scalar)}
        axis = Axis(target.count, POINTWISE_SIZE, moving, LANES, unit=item)
        self.entries.append(Instruction(Opcode.POINTWISE, fields, formula=formula, axes=[axis]))


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """Returns the dtype that the kernels compute in, which holds every value of `dtype`."""
    require(dtype in _NAMES)
    if dtype in (torch.bool, torch.float32):
        return torch.float32
    return dtype if dtype.is_floating_point else torch.int64
