"""Optimises a recorded tape: drops dead instructions, fuses activations, and assigns memory."""

import bisect
import collections
from collections.abc import Sequence

from paceline.tape import layouts, tasks
from paceline.tape.kernels.interpreter import Opcode
from paceline.tape.kernels.products import EPILOGUES, TILE_COLUMNS
from paceline.tape.tape import POINTWISE_SIZE, Instruction, TorchCall
from paceline.tape.views import Block

TapeEntry = Instruction | TorchCall

ALIGNMENT = 64  # a cache line, and the widest vector
_MOST_BYTES_HELD, _MOST_BLOCKS_HELD = 2**19, 256


def plan(entries: Sequence[TapeEntry], has_threads: bool) -> tuple[list[TapeEntry], int]:
    """Returns the entries to run and the arena's size, and sets the `start` of each block in the arena."""
    entries = _skip_temporaries(_fuse_epilogues(layouts.drop_reorders(_drop_dead(entries))))
    is_shared = has_threads and tasks.is_worth_sharing([x for x in entries if isinstance(x, Instruction)])
    size = _allocate_blocks(entries, _BranchingArena() if is_shared else _Arena())
    size += ALIGNMENT  # A kernel may load a whole vector at a block's very end.
    return [entry for entry in entries if not _is_self_copy(entry)], size


def _drop_dead(entries: Sequence[TapeEntry]) -> list[TapeEntry]:
    """Drops the instructions whose results nothing reads. Torch calls and index checks always stay."""
    needed: set[Block] = set()
    kept = []
    for entry in reversed(entries):
        has_effect = isinstance(entry, TorchCall) or entry.make_error
        if has_effect or any(block.storage is not None or block in needed for block in entry.written):
            needed.update(view.block for view in entry.views)
            kept.append(entry)
    return kept[::-1]


def _uses_by_block(entries: Sequence[TapeEntry]) -> dict[Block, list[int]]:
    uses = collections.defaultdict(list)
    for index, entry in enumerate(entries):
        for block in dict.fromkeys(view.block for view in entry.views):
            uses[block].append(index)
    return uses


def _skip_temporaries(entries: list[TapeEntry]) -> list[TapeEntry]:
    """Has a pointwise instruction write to where its result would only be copied, as in `x.copy_(x * y)`."""
    uses, skipped = _uses_by_block(entries), set()
    for index, copy in enumerate(entries):
        if not (isinstance(copy, Instruction) and copy.formula == "same"):
            continue
        target, temporary = copy.views
        first, *readers = uses[temporary.block]
        maker, others = entries[first], uses[target.block]
        if (
            isinstance(maker, Instruction)
            and maker.formula
            and maker not in skipped
            and readers == [index]
            and all(x.fills_own_block and x.nbytes == target.nbytes for x in (temporary, maker.views[0]))
            and maker.written == [temporary.block]
            and all(x == target for x in maker.views if x.block is target.block)
            and others[bisect.bisect(others, first)] == index
            and not any(isinstance(x, TorchCall) or x.make_error for x in entries[first:index])
        ):
            maker.fields[0] = target
            if not target.fills_own_block:
                maker.fields[POINTWISE_SIZE] = target.nbytes  # Only the arena has room for whole vectors.
            skipped.add(copy)
    return [entry for entry in entries if entry not in skipped]


def _fuse_epilogues(entries: list[TapeEntry]) -> list[TapeEntry]:
    """Fuses an activation, or its gradient, into a product whose result nothing else reads."""
    uses, fused = _uses_by_block(entries), set()
    for index, product in enumerate(entries):
        if not (isinstance(product, Instruction) and _takes_epilogue(product)):
            continue
        result = product.views[0]
        if not (result.fills_own_block and uses[result.block][0] == index and len(uses[result.block]) > 1):
            continue
        later = uses[result.block][1]
        epilogue = entries[later]
        if not (isinstance(epilogue, Instruction) and epilogue.formula in EPILOGUES):
            continue
        target, source, *others = epilogue.views
        changed = {block for entry in entries[index:later] for block in entry.written}
        is_last_reader = len(uses[result.block]) == 2 and uses[target.block][0] == later
        if (
            source.block is result.block
            and all(x.nbytes == result.nbytes and x.fills_own_block for x in epilogue.views)
            and (is_last_reader or target.block is result.block)
            and not any(other.block in changed for other in others)
        ):
            product.fields[0] = target
            product.fields[-2:] = EPILOGUES.index(epilogue.formula), others[0] if others else 0
            fused.add(epilogue)
    return [entry for entry in entries if entry not in fused]


def _takes_epilogue(instruction: Instruction) -> bool:
    if instruction.code != Opcode.MATMUL:
        return instruction.takes_epilogue
    result = instruction.views[0]
    return result.is_contiguous and result.shape[2] % TILE_COLUMNS == 0


def _allocate_blocks(entries: Sequence[TapeEntry], arena: "_Arena") -> int:
    """Returns the arena's size. Memory is reused as soon as it is free, so that a run stays in cache."""
    uses = _uses_by_block(entries)
    for index, entry in enumerate(entries):
        arena.begin(index, entry)
        blocks = [block for block in dict.fromkeys(x.block for x in entry.views) if block.storage is None]
        dying = [block for block in blocks if uses[block][-1] == index]
        for block in blocks:
            if uses[block][0] != index:
                continue
            if donor := _find_reusable_block(entry, block, dying):
                block.start = donor.start
                dying.remove(donor)
            else:
                block.start = arena.allocate(block.size)
        for block in dying:
            arena.release(block)
    return arena.size


def _find_reusable_block(entry: TapeEntry, block: Block, dying: list[Block]) -> Block | None:
    """Returns a dying operand's block that a pointwise result can overwrite, element by element."""
    if not (isinstance(entry, Instruction) and entry.code == Opcode.POINTWISE):
        return None
    target, *sources = entry.views
    if not (target.block is block and target.fills_own_block):
        return None
    for source in sources:
        fits = source.block is not block and source.fills_own_block and source.nbytes == block.size
        if fits and source.block in dying and source.block.start >= 0:
            return source.block
    return None


def _is_self_copy(entry: TapeEntry) -> bool:
    if not (isinstance(entry, Instruction) and entry.formula == "same"):
        return False
    target, source = entry.views
    is_whole = target.fills_own_block and source.fills_own_block and target.nbytes == source.nbytes
    return is_whole and target.block.start == source.block.start


class _Arena:
    """Hands out aligned offsets in one buffer, which grows as needed."""

    def __init__(self) -> None:
        self.size = 0
        self._gaps: list[tuple[int, int]] = []  # start and end, in order

    def begin(self, index: int, entry: TapeEntry) -> None:
        """Takes note of the entry whose blocks are allocated and released next."""

    def release(self, block: Block) -> None:
        self._free(block.start, block.size)

    def allocate(self, size: int) -> int:
        """Returns an offset in the smallest gap that has room, or else at the end."""
        size += -size % ALIGNMENT
        if fitting := [gap for gap in self._gaps if gap[1] - gap[0] >= size]:
            start, end = gap = min(fitting, key=lambda gap: gap[1] - gap[0])
            self._gaps.remove(gap)
            self._free(start + size, end - start - size)
            return start
        start = self._gaps.pop()[0] if self._gaps and self._gaps[-1][1] == self.size else self.size
        self.size = start + size
        return start

    def _free(self, start: int, size: int) -> None:
        end = start + size + -size % ALIGNMENT
        for gap in [gap for gap in self._gaps if size and (gap[1] == start or gap[0] == end)]:
            self._gaps.remove(gap)
            start, end = min(start, gap[0]), max(end, gap[1])
        if size:
            bisect.insort(self._gaps, (start, end))


class _BranchingArena(_Arena):
    """Keeps a branch's memory from other branches for a while, since they would have to wait to reuse it.

    A set of entries is the bits of an integer.
    """

    def __init__(self) -> None:
        super().__init__()
        self._held: list[Block] = []
        self._users, self._writers = collections.defaultdict[Block, int](int), dict[Block, int]()
        self._ancestors = 0  # the present entry, and all whose results it depends on

    def begin(self, index: int, entry: TapeEntry) -> None:
        self._ancestors = 1 << index
        for view in entry.views:
            self._ancestors |= self._writers.get(view.block, 0)
        for view in entry.views:
            self._users[view.block] |= 1 << index
        self._writers |= dict.fromkeys(entry.written, self._ancestors)

    def release(self, block: Block) -> None:
        self._held.append(block)
        while len(self._held) > _MOST_BLOCKS_HELD or sum(x.size for x in self._held) > _MOST_BYTES_HELD:
            super().release(self._held.pop(0))

    def allocate(self, size: int) -> int:
        for block in reversed(self._held):
            if block.size == size and not self._users[block] & ~self._ancestors:
                self._held.remove(block)
                return block.start
        return super().allocate(size)
