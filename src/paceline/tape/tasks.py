"""Cuts a tape into tasks for the threads, and works out which must wait for which.

Large instructions are cut into pieces, only along axes whose items are computed apart, and only by their
shapes. Runs of small ones are joined. A task waits for each earlier one whose memory it overlaps, unless both
only read it. So any number of threads gives the bits that one does, and branches run side by side.
"""

import bisect
import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from paceline.tape.kernels.interpreter import Opcode
from paceline.tape.kernels.simd import VECTOR_BYTES
from paceline.tape.tape import Instruction
from paceline.tape.views import View

# All costs are in cycles, roughly.
_LEAST_PIECE, _LEAST_TASK, _LEAST_TAPE = 24_000, 8_000, 700_000
_HANDOVER = 4_000  # what it costs to claim a task, and to fetch its operands from another core
_MOST_PIECES, _GROWTH = 32, 2.2
_LEAST_GAIN = 1.3

_Span = tuple[int, int]
_CHECKED = (0, 1)
"""Stands for the fact that all checks have passed, and all inputs are read. State changes only after that."""


class Piece(NamedTuple):
    """Holds an instruction, or a part of one, whose fields are all numbers."""

    instruction: Instruction
    fields: list[int]


@dataclasses.dataclass
class Task:
    """Holds pieces that one thread runs in order, and the memory that they read and write."""

    pieces: list[Piece]
    cycles: float
    reads: list[_Span]
    writes: list[_Span]
    place: tuple[int, int] = (0, 1)
    """Says which of how many pieces of one instruction this is."""
    predecessors: list[int] = dataclasses.field(default_factory=list)


def is_worth_sharing(instructions: Sequence[Instruction]) -> bool:
    return sum(x.cycles for x in instructions if x.cycles >= _LEAST_TASK) >= _LEAST_TAPE


def cut(instructions: Sequence[Instruction], address_of: Callable[[View], int]) -> list[Task]:
    """Returns the tasks in the tape's order, after an empty one from which all follow."""
    tasks, is_open = [Task([], 0, [], [])], False
    for instruction in instructions:
        own, is_small = list(_tasks_of(instruction, address_of)), instruction.cycles < _LEAST_TASK
        if is_small and is_open and _continues(tasks[-1], own[0]):
            tasks[-1].pieces += own[0].pieces
            tasks[-1].cycles += own[0].cycles
            tasks[-1].reads += own[0].reads
            tasks[-1].writes += own[0].writes
        else:
            tasks += own
        is_open = is_small
    _order(tasks)
    return tasks


def useful_threads(tasks: Sequence[Task]) -> int:
    """Returns how many threads the tasks can feed: all their work, over that of their longest chain."""
    ends: list[float] = []
    for task in tasks:
        ends.append(max((ends[i] for i in task.predecessors), default=0) + task.cycles + _HANDOVER)
    gain = sum(task.cycles for task in tasks) / max(ends)
    return math.ceil(gain) if gain >= _LEAST_GAIN else 1


def _continues(task: Task, small: Task) -> bool:
    """Returns whether a small instruction goes on with the branch of the small ones before it."""
    blocks = {view.block for view in small.pieces[0].instruction.views}
    earlier = (view.block for piece in reversed(task.pieces) for view in piece.instruction.views)
    return task.cycles < _LEAST_PIECE and not blocks.isdisjoint(earlier)


def _tasks_of(instruction: Instruction, address_of: Callable[[View], int]) -> Iterator[Task]:
    whole = [address_of(x) if isinstance(x, View) else x for x in instruction.fields]
    extents = {i: _extent(x, whole[i]) for i, x in enumerate(instruction.fields) if isinstance(x, View)}
    parts = list(itertools.product(*_ranges(instruction, extents)))
    for number, ranges in enumerate(parts):
        fields, spans = list(whole), dict(extents)
        for axis, (first, last) in zip(instruction.axes, ranges, strict=False):
            is_last = last == axis.length  # That piece keeps any padding.
            fields[axis.field] = (
                fields[axis.field] - first * axis.unit if is_last else (last - first) * axis.unit
            )
            for i, step in axis.steps.items():
                fields[i] += first * step
                if i in spans:
                    before, after = first * step, (last - axis.length) * step
                    spans[i] = spans[i][0] + max(before, after), spans[i][1] + min(before, after)
        reads, writes = list(spans.values()), [spans[i] for i in instruction.writes if i in spans]
        if instruction.make_error or instruction.code == Opcode.READ_INPUT:
            writes.append(_CHECKED)
        elif any(block.storage is not None for block in instruction.written):
            reads.append(_CHECKED)
        cycles = instruction.cycles / len(parts)
        yield Task([Piece(instruction, fields)], cycles, reads, writes, (number, len(parts)))


def _ranges(instruction: Instruction, extents: dict[int, _Span]) -> list[list[_Span]]:
    """Returns the pieces' ranges along each axis. More work gets both more pieces and larger ones."""
    axes = instruction.axes
    most = instruction.cycles / _LEAST_PIECE
    wanted = min(most, _GROWTH * math.cbrt(most), _MOST_PIECES)
    if wanted < 2 or _overlaps_itself(instruction, extents):
        return []
    counts = [1] * len(axes)
    while 2 * math.prod(counts) <= wanted:
        divisible = [i for i, axis in enumerate(axes) if axis.length >= 2 * counts[i] * axis.multiple]
        if not divisible:
            break
        counts[max(divisible, key=lambda i: axes[i].length / counts[i] / axes[i].grain)] *= 2
    ranges = []
    for axis, count in zip(axes, counts, strict=True):
        starts = [axis.length * i // count // axis.multiple * axis.multiple for i in range(count)]
        ranges.append(list(itertools.pairwise([*starts, axis.length])))
    return ranges


def _overlaps_itself(instruction: Instruction, extents: dict[int, _Span]) -> bool:
    """Returns whether one piece might write what another reads. Working in place is no such overlap."""
    return any(
        extents[i][0] < end and start < extents[i][1]
        and (instruction.code != Opcode.POINTWISE or extents[i] != (start, end))
        for i in instruction.writes if i in extents
        for j, (start, end) in extents.items() if j != i
    )  # fmt: skip


def _extent(view: View, address: int) -> _Span:
    """Returns the view's first address, and the one after its last."""
    reaches = [
        (size - 1) * stride for size, stride in zip(view.shape, view.byte_strides, strict=True) if size
    ]
    end = address + sum(x for x in reaches if x > 0) + view.dtype.itemsize
    padding = -end % VECTOR_BYTES if view.fills_own_block else 0  # Pointwise kernels write whole vectors.
    return address + sum(x for x in reaches if x < 0), end + padding


def _order(tasks: Sequence[Task]) -> None:
    """Sets the fewest predecessors that order all overlaps. A set of tasks is the bits of an integer."""
    edges = sorted({edge for task in tasks for span in task.reads + task.writes for edge in span})
    users, writers = [0] * len(edges), [0] * len(edges)  # of the memory from each edge to the next
    ancestors = [1]

    def cells(spans: list[_Span]) -> list[slice]:
        return [slice(*(bisect.bisect_left(edges, edge) for edge in span)) for span in set(spans)]

    for number, task in enumerate(tasks[1:], 1):
        reads, writes, own = cells(task.reads), cells(task.writes), 1 << number
        earlier = itertools.chain(*(writers[x] for x in reads), *(users[x] for x in writes))
        needed = functools.reduce(operator.or_, earlier, 1) % (own >> task.place[0])  # but not its siblings
        ancestors.append(own)
        while needed:
            task.predecessors.append(latest := needed.bit_length() - 1)
            ancestors[number] |= ancestors[latest]
            needed &= ~ancestors[latest]
        for table, ranges in ((users, reads + writes), (writers, writes)):
            for x in ranges:
                table[x] = [cell | own for cell in table[x]]
