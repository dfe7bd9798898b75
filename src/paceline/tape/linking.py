"""Encodes a run of instructions with their present addresses, for one thread or for several."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from paceline import jit
from paceline.jit import Kernel
from paceline.tape import planning, tasks
from paceline.tape.kernels import interpreter, on_demand, products, threads
from paceline.tape.tape import Instruction
from paceline.tape.tasks import Piece, Task
from paceline.tape.views import View

_interpreter_address = functools.cache(functools.partial(jit.address_of, interpreter.run, arguments=8))


class LinkedTape:
    """Holds instructions that one call of a kernel plays, on as many of `most_threads` as they can feed."""

    def __init__(
        self, instructions: Sequence[Instruction], address_of: Callable[[View], int], most_threads: int
    ) -> None:
        self.tasks: list[Task] = []
        self.threads = 1
        if most_threads > 1 and tasks.is_worth_sharing(instructions):
            self.tasks = tasks.cut(instructions, address_of)
            if len(self.tasks) <= threads.MOST_TASKS:
                self.threads = min(tasks.useful_threads(self.tasks), most_threads, threads.MOST_THREADS)
        if self.threads > 1:
            self._pieces = [piece for task in self.tasks for piece in task.pieces]
        else:
            self._pieces = [
                Piece(own, [address_of(x) if isinstance(x, View) else x for x in own.fields])
                for own in instructions
            ]
        self._table = _encode(self._pieces)
        self._rows = (self._table.ctypes.data, len(self._table), self._table.strides[0])
        self._scratch_bytes = max(products.SCRATCH_BYTES, *(x.scratch for x in instructions))
        self._scratch_bytes += planning.ALIGNMENT + -self._scratch_bytes % planning.ALIGNMENT
        self._memory = aligned_zeros(self.threads * self._scratch_bytes)
        self._scratch = self._memory.ctypes.data
        self._schedule = self._encode_tasks() if self.threads > 1 else 0

    def call(self, inputs: int, rows: int, first: int, last: int) -> tuple[Kernel, tuple[int, ...]]:
        """Returns a kernel and its arguments, which do what `interpreter.run` does with these."""
        if self.threads == 1:
            return interpreter.run, (*self._rows, inputs, rows, first, last, self._scratch)
        return threads.run, (
            threads.get_pool().with_threads(self.threads),
            self._schedule,
            inputs,
            rows,
            first,
            last,
        )

    def error_at(self, position: int) -> Exception:
        """Returns the error for a result of that kernel other than `SUCCESS`."""
        make_error = self._pieces[position].instruction.make_error
        assert make_error
        return make_error()

    def _encode_tasks(self) -> int:
        """Returns the address of the `Schedule`."""
        successors: list[list[int]] = [[] for _ in self.tasks]
        words = [threads.THREADS]  # Only the caller takes the first.
        for number, task in enumerate(self.tasks[1:], 1):
            for predecessor in task.predecessors:
                successors[predecessor].append(number)
            index, count = task.place
            thread = index * self.threads // count if count > 1 else threads.ANY_THREAD
            words.append(threads.WAITS * len(task.predecessors) + threads.THREADS * self.threads + thread)
        self._arrays: list[NDArray[np.int64]] = []
        rows, first, listed = [], 0, self._keep([number for own in successors for number in own])
        for task, own in zip(self.tasks, successors, strict=True):
            rows.append(threads.Task(first, len(task.pieces), listed, len(own)))
            first, listed = first + len(task.pieces), listed + 8 * len(own)
        tape, _, row_bytes = self._rows
        tables = (len(rows), self._keep(words), self._keep(rows), self.threads, _interpreter_address())
        return self._keep(threads.Schedule(*tables, tape, row_bytes, self._scratch, self._scratch_bytes))

    def _keep(self, numbers: Sequence[object]) -> int:
        self._arrays.append(np.array(numbers, np.int64))
        return self._arrays[-1].ctypes.data


def aligned_zeros(size: int) -> NDArray[np.uint8]:
    """Returns memory from NumPy, which takes no pages until they are used, and then huge ones."""
    memory = np.zeros(size + planning.ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % planning.ALIGNMENT :]


def _encode(pieces: Sequence[Piece]) -> NDArray[np.int64]:
    rows = [
        [own.code, *([on_demand.address_of(own.kernel)] if own.kernel else []), *fields]
        for own, fields in pieces
    ]
    table = np.zeros((len(rows), max([1 + interpreter.FIELDS, *map(len, rows)])), np.int64)
    for target, row in zip(table, rows, strict=True):
        target[: len(row)] = row
    return table
