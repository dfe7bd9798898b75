"""Plays a tape's tasks on a pool of threads, each of which claims whatever task is ready.

The caller is thread 0, and could do every task by itself. So a helper that sleeps, or has lost its core,
holds up nothing but the one task that it may have claimed. Helpers run no Python, and never take the GIL.

Each task has a word on the board: how many tasks it still waits for, how many threads may take it, and which
one should. A thread claims it by making that word 0. Until then it reads only the pool's own memory, which is
never freed, so a helper that wakes up late cannot touch a tape that is gone.
"""

import ctypes
import functools
import os
import sys
import threading
from typing import NamedTuple

from paceline import jit
from paceline.jit import inner_kernel
from paceline.tape.kernels import atomics, on_demand, simd
from paceline.tape.kernels.atomics import add, load, replace, store
from paceline.tape.kernels.interpreter import SUCCESS
from paceline.tape.kernels.simd import longs

MOST_THREADS, MOST_TASKS = 256, 2**18
ANY_THREAD, THREADS, WAITS = 2**16 - 1, 2**16, 2**32
"""A task's word is `WAITS * predecessors + THREADS * threads + its thread`."""

# These are offsets into the pool's memory. What different threads write lies in different cache lines.
_LINE = 128
_IS_BUSY, _ROUND, _COUNT, _FAILED, _SCHEDULE, _INPUTS, _ROWS, _STEP = range(0, 64, 8)
_WORK, _PROCESS, _FLOAT_MODES, _REMAINING, _SEATS = _LINE, _LINE + 8, 2 * _LINE, 3 * _LINE, 4 * _LINE
_IS_ASLEEP, _LOCK, _POOL, _CORE, _AFFINITY, _SEAT = 0, 8, 16, 24, _LINE, 2 * _LINE  # within a thread's seat
_BOARD = _SEATS + MOST_THREADS * _SEAT

_WINDOW = 512  # Tasks further ahead than this are not looked at.
_SPINS, _PAUSES = 100, 16  # These take 100 to 200 microseconds, several times as long as waking up does.


class Schedule(NamedTuple):
    """Has the addresses and sizes of a tape's tasks, in an order in which one thread could do them."""

    task_count: int
    words: int
    tasks: int
    """Lists `Task`s. The first is empty, and all others follow from it."""
    threads: int
    interpreter: int
    tape: int
    row_bytes: int
    scratch: int
    scratch_bytes: int
    """Is each thread's share of `scratch`."""


class Task(NamedTuple):
    """Has the range of the tape's rows to run, and the address and number of the tasks that wait for it."""

    first: int
    size: int
    successors: int
    successor_count: int


_read_schedule, _read_task = on_demand.reader(Schedule), on_demand.reader(Task)
_TASK_BYTES = 8 * len(Task._fields)


@inner_kernel
def _claim(pool: int, thread: int, first: int) -> tuple[int, int]:
    """Returns a task that this thread has claimed, or -1, and the first task that nobody has.

    It takes its own first task, whose operands are likely in its cache, or else the last of another's.
    """
    board, count = pool + _BOARD, load((pool + _COUNT,))
    while True:
        while first < count and not load((board + 8 * first,)):
            first += 1
        found, found_word = -1, 0
        for task in range(first, min(count, first + _WINDOW)):
            word = load((board + 8 * task,))
            if THREADS * (thread + 1) <= word < WAITS:
                found, found_word = task, word
                if word % THREADS == thread or word % THREADS == ANY_THREAD:
                    break
        if found < 0 or replace((board + 8 * found, found_word, 0)):
            return found, first


@inner_kernel
def _wake(seat: int) -> bool:
    if not (load((seat + _IS_ASLEEP,)) and replace((seat + _IS_ASLEEP, 1, 0))):
        return False
    atomics.release(longs(seat + _LOCK)[0])
    return True


@inner_kernel
def _do(pool: int, thread: int, number: int) -> None:
    schedule = _read_schedule(load((pool + _SCHEDULE,)))
    task = _read_task(schedule.tasks + number * _TASK_BYTES)
    if load((pool + _FAILED,)) == SUCCESS:
        step, inputs, rows = load((pool + _STEP,)), load((pool + _INPUTS,)), load((pool + _ROWS,))
        tape = schedule.tape + task.first * schedule.row_bytes
        scratch = schedule.scratch + thread * schedule.scratch_bytes
        arguments = (tape, task.size, schedule.row_bytes, inputs, rows, step, step + 1, scratch)
        failed = on_demand.call(schedule.interpreter, arguments)
        if failed != SUCCESS:
            store((pool + _FAILED, task.first + failed))
    ready = 0
    for i in range(task.successor_count):
        ready += add((pool + _BOARD + 8 * longs(task.successors)[i], -WAITS)) < WAITS
    for other in range(schedule.threads):
        if ready > 1 and _wake(pool + _SEATS + other * _SEAT):  # This thread takes one of them itself.
            ready -= 1
    if not add((pool + _REMAINING, -1)):
        _wake(pool + _SEATS)


@inner_kernel
def _step_aside(pool: int, thread: int) -> None:
    """Moves off the cores of the threads before this one, if it is on one and the process has others.

    Linux tends to wake a thread on its waker's core, and may leave both there while another core is idle.
    """
    seat, core, is_crowded = pool + _SEATS + thread * _SEAT, atomics.get_core(), False
    for other in range(pool + _SEATS, seat, _SEAT):
        is_crowded |= load((other + _CORE,)) == core
    if is_crowded and not atomics.get_affinity(longs(pool + _PROCESS)[0], _LINE, seat + _AFFINITY):
        for other in range(pool + _SEATS, seat, _SEAT):
            taken = load((other + _CORE,)) % (8 * _LINE)
            longs(seat + _AFFINITY)[taken // 64] &= ~(1 << taken % 64)
        atomics.set_affinity(0, _LINE, seat + _AFFINITY)  # This refuses an empty set.
    store((seat + _CORE, atomics.get_core()))


_take_own_core = _step_aside if sys.platform == "linux" else inner_kernel(lambda pool, thread: None)


def _work(seat: int, _: int) -> int:
    """Does tasks: thread 0 until none is left, and a helper for ever."""
    pool = longs(seat + _POOL)[0]
    thread, latest_round, modes_round, first, spins = (seat - pool - _SEATS) // _SEAT, 0, 0, 0, 0
    while True:
        is_tired = spins >= _SPINS
        if is_tired:
            store((seat + _IS_ASLEEP, 1))  # It looks once more, so that it cannot miss being woken.
        now = load((pool + _ROUND,))
        if now != latest_round:
            latest_round, first = now, 0
            _take_own_core(pool, thread)
        task, first = _claim(pool, thread, first)
        is_over = thread == 0 and not load((pool + _REMAINING,))
        if is_tired and not ((task >= 0 or is_over) and replace((seat + _IS_ASLEEP, 1, 0))):
            atomics.acquire(longs(seat + _LOCK)[0], 1)
            latest_round = 0  # It may have woken on another core.
        if is_over:
            return 0
        if task >= 0:
            if thread and modes_round != load((pool + _ROUND,)):
                atomics.set_float_modes(pool + _FLOAT_MODES)  # The caller may flush subnormal numbers.
                modes_round = load((pool + _ROUND,))
            _do(pool, thread, task)
        elif not is_tired:
            atomics.pause((_PAUSES,))
            atomics.give_way()  # Another thread or process may need this core.
        spins = 0 if task >= 0 or is_tired else spins + 1


def _run(pool: int, address: int, inputs: int, rows: int, first: int, last: int) -> int:
    """Does what `interpreter.run` does, for the `Schedule` at `address`."""
    schedule = _read_schedule(address)
    if not replace((pool + _IS_BUSY, 0, 1)):  # Another of the process's threads has the pool.
        final = _read_task(schedule.tasks + (schedule.task_count - 1) * _TASK_BYTES)
        count = final.first + final.size
        arguments = (schedule.tape, count, schedule.row_bytes, inputs, rows, first, last, schedule.scratch)
        return int(on_demand.call(schedule.interpreter, arguments))
    atomics.get_float_modes(pool + _FLOAT_MODES)
    longs(pool + _SCHEDULE)[0], longs(pool + _INPUTS)[0], longs(pool + _ROWS)[0] = address, inputs, rows
    longs(pool + _FAILED)[0] = failed = SUCCESS
    while first < last and failed == SUCCESS:
        longs(pool + _STEP)[0] = first
        longs(pool + _COUNT)[0] = longs(pool + _REMAINING)[0] = schedule.task_count
        for task in range(schedule.task_count):
            longs(pool + _BOARD)[task] = longs(schedule.words)[task]
        add((pool + _ROUND, 1))
        on_demand.call(longs(pool + _WORK)[0], (pool + _SEATS, 0))
        first, failed = first + 1, load((pool + _FAILED,))
    store((pool + _IS_BUSY, 0))
    return int(failed)


_CALLED = [sys.modules[__name__], atomics, on_demand, simd]
run = jit.outer_kernel(_run, _CALLED, _nrt=False)
_work_kernel = on_demand.kernel(atomics)(_work)


class Pool:
    """Owns the memory that the kernels above share, and starts helpers when they are first needed."""

    def __init__(self) -> None:
        self._address = _python("PyMem_RawCalloc", _BOARD + 8 * MOST_TASKS + _LINE, 1)
        self._address += -self._address % _LINE
        self._threads, self._lock = 0, threading.Lock()
        self._set(_WORK, on_demand.address_of(_work_kernel))
        self._set(_PROCESS, os.getpid())

    def with_threads(self, threads: int) -> int:
        """Returns the pool's address. If the system refuses a helper, the other threads do its tasks."""
        with self._lock:
            while self._threads < threads:
                seat, lock = _SEATS + self._threads * _SEAT, _python("PyThread_allocate_lock")
                _python("PyThread_acquire_lock", lock, 1)
                self._set(seat + _LOCK, lock)
                self._set(seat + _POOL, self._address)
                self._threads += 1
                if self._threads > 1:
                    work = on_demand.address_of(_work_kernel)
                    _python("PyThread_start_new_thread", work, self._address + seat)
        return self._address

    def _set(self, offset: int, value: int) -> None:
        ctypes.c_int64.from_address(self._address + offset).value = value


def _python(name: str, *arguments: int) -> int:
    """Calls a function of Python's C API."""
    kind = ctypes.PYFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * len(arguments))
    return int(kind((name, ctypes.pythonapi))(*arguments))


get_pool = functools.cache(Pool)
if sys.platform != "win32":
    os.register_at_fork(after_in_child=get_pool.cache_clear)  # A child has none of its parent's helpers.
