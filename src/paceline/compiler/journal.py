"""Keeps what one call of compiled code has created and changed, so that the call can be undone.

The journal is one block of memory: some counters, the references to release, the notes of changes, and room
for temporary arrays.
"""

import collections
import ctypes
import enum
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from paceline.compiler.code import Cell, Code, Ref, machine_code

MEMORY = "%memory"
"""Is the register that has the journal's address."""

_CAPACITY, _ROOM = 1 << 18, 1 << 25
_TOO_MUCH = "needs more temporary memory than compiled code has"


class Word(enum.IntEnum):
    """Lists the counters at the start of the journal."""

    KEPT = 0
    NOTES = 1
    USED = 2
    MISSED = 3
    """Is the object whose type the code did not expect."""
    FUNCTION = 4
    ARGUMENTS = 5
    ROW = 6
    END = 7
    EXIT = 8
    IS_GLOBAL = 9
    """Is 1 if the function may set a variable of a module, a class or a closure."""


class Change(enum.IntEnum):
    """Lists the kinds of note. Each has three more words."""

    ENTRY = 0
    """Has a dict, a key, and the old value or 0."""
    ATTRIBUTE = 1
    """Has an object, a name, and the old value."""
    CONTENT = 2
    """Has a container, and a copy of it."""
    APPENDED = 3
    """Has a list or deque, its old length, and its old first item or 0."""
    ADDED = 4
    """Has a set, and an item that it lacked."""
    BYTES = 5
    """Has an address, the address of a copy, and the size."""


_KEPT_AT = 8 * 16
_NOTES_AT = _KEPT_AT + 8 * _CAPACITY
_ROOM_AT = _NOTES_AT + 32 * _CAPACITY


class Journal:
    """Owns the memory, and undoes a call from Python."""

    def __init__(self) -> None:
        self._block = np.empty((_ROOM_AT + _ROOM) // 8, np.int64)  # Pages that stay untouched cost nothing.
        self._block[: len(Word)] = 0
        self.address, self.words = self._block.ctypes.data, self._block.data

    def undo(self) -> None:
        """Puts back all that the latest call has changed, and releases what it has created."""
        notes = self._block[_NOTES_AT // 8 :][: 4 * self.words[Word.NOTES]].reshape(-1, 4)
        for change, first, second, third in notes[::-1].tolist():
            _undo(Change(change), first, second, third)
        python_function(_release)(self.address, 0)


def _undo(change: Change, first: int, second: int, third: int) -> None:
    if change == Change.BYTES:
        ctypes.memmove(first, second, third)
        return
    target = object_at(first)
    if change == Change.ENTRY and third:
        target[object_at(second)] = object_at(third)
    elif change == Change.ENTRY:
        target.pop(object_at(second), None)
    elif change == Change.ATTRIBUTE:
        setattr(target, object_at(second), object_at(third))
    elif change == Change.ADDED:
        target.discard(object_at(second))
    elif change == Change.APPENDED and len(target) > second:
        target.pop()
    elif change == Change.APPENDED and third:  # A full deque has dropped its first item.
        target.pop()
        target.appendleft(object_at(third))
    elif change == Change.CONTENT:
        target.clear()
        (target.extend if isinstance(target, list | collections.deque) else target.update)(object_at(second))


def object_at(address: int) -> Any:
    return ctypes.cast(address, ctypes.py_object).value


def word(c: Code, which: Word) -> Ref:
    """Returns the address of a counter."""
    return c.add(MEMORY, 8 * which)


def keep(c: Code, pointer: Ref) -> Ref:
    """Takes over a new reference, until the call ends. Gives up if there is none, as after an exception."""
    c.require(c.compare("eq", c.call("i64", routine(_keep), MEMORY, pointer), 0))
    return pointer


def make_room(c: Code) -> None:
    """Makes sure that a call and a `note` can follow, so that no change goes without its note."""
    c.require(c.compare("slt", c.load(word(c, Word.KEPT)), _CAPACITY // 2), _TOO_MUCH)
    c.require(c.compare("slt", c.load(word(c, Word.NOTES)), _CAPACITY), _TOO_MUCH)


def note(c: Code, change: Change, first: Ref, second: Ref, third: Ref = 0) -> None:
    """Notes a change, for which there must be room."""
    count = c.load(word(c, Word.NOTES))
    row = c.add(c.add(MEMORY, _NOTES_AT), c.multiply(count, 32))
    for index, value in enumerate((int(change), first, second, third)):
        c.store(c.add(row, 8 * index), value)
    c.store(word(c, Word.NOTES), c.add(count, 1))


def set_entry(c: Code, table: Ref, key: Ref, value: Ref) -> None:
    c.require(c.compare("eq", c.call("i64", routine(_set_entry), MEMORY, c.words(table, key, value)), 0))


def save_bytes(c: Code, address: Ref, size: Ref) -> None:
    c.require(
        c.compare("eq", c.call("i64", routine(_save_bytes), MEMORY, c.words(address, size)), 0), _TOO_MUCH
    )


def allocate(c: Code, size: Ref) -> Ref:
    """Returns the address of `size` bytes that last until the call ends."""
    used = c.load(word(c, Word.USED))
    rounded = c.binary("and", "i64", c.add(size, 15), -16) if isinstance(size, str) else -(-size // 16) * 16
    c.require(c.compare("sle", after := c.add(used, rounded), _ROOM), _TOO_MUCH)
    c.store(word(c, Word.USED), after)
    return c.add(c.add(MEMORY, _ROOM_AT), used)


Routine = Callable[[Code, Ref], None]
"""Writes a function of the journal and of one more integer. It returns 0 unless it says otherwise."""


def routine(write: Routine) -> int:
    """Returns the address of a routine that all compiled code shares."""
    return _compiled(write)[0]


@functools.cache
def python_function(write: Routine) -> Callable[[int, int], int]:
    return ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)(routine(write))


@functools.cache
def _compiled(write: Routine) -> tuple[int, object]:
    write(c := Code(), "%argument")
    c.finish(0)
    return machine_code(c.text(MEMORY, "%argument"), 1)


def _keep(c: Code, pointer: Ref) -> None:
    c.require(c.compare("ne", pointer, 0))
    has_room = c.compare("slt", count := c.load(word(c, Word.KEPT)), _CAPACITY)
    with c.only_if(c.negate(has_room)):
        c.call("void", "@Py_DecRef", pointer)
    c.require(has_room)
    c.store(c.add(c.add(MEMORY, _KEPT_AT), c.multiply(count, 8)), pointer)
    c.store(word(c, Word.KEPT), c.add(count, 1))


def _set_entry(c: Code, arguments: Ref) -> None:
    table, key, value = (c.load(c.add(arguments, 8 * i)) for i in range(3))
    make_room(c)
    with c.only_if(c.compare("ne", old := c.call("i64", "@PyDict_GetItemWithError", table, key), 0)):
        c.call("void", "@Py_IncRef", old)
        _keep(c, old)
    with c.only_if(c.compare("eq", old, 0)):
        c.require(c.compare("eq", c.call("i64", "@PyErr_Occurred"), 0))
    c.require(c.compare("eq", c.call("i32", "@PyDict_SetItem", table, key, value), 0, "i32"))
    note(c, Change.ENTRY, table, key, old)


def _save_bytes(c: Code, arguments: Ref) -> None:
    address, size = c.load(arguments), c.load(c.add(arguments, 8))
    make_room(c)
    c.copy_bytes(copy := allocate(c, size), address, size)
    note(c, Change.BYTES, address, copy, size)


def _release(c: Code, _: Ref) -> None:
    with c.counting(c.load(word(c, Word.KEPT))) as index:
        c.call("void", "@Py_DecRef", c.load(c.add(c.add(MEMORY, _KEPT_AT), c.multiply(index, 8))))
    for counter in (Word.KEPT, Word.NOTES, Word.USED):
        c.store(word(c, counter), 0)


def attempt(c: Code, row: Ref) -> None:
    """Calls the function for a row, and leaves its result in `EXIT`. Python will raise any error anew."""
    c.store(word(c, Word.EXIT), result := c.call("i64", c.load(word(c, Word.FUNCTION)), MEMORY, row))
    with (
        c.only_if(c.compare("slt", 0, result)),
        c.only_if(c.compare("ne", c.call("i64", "@PyErr_Occurred"), 0)),
    ):
        is_interrupt = c.call("i32", "@PyErr_ExceptionMatches", id(KeyboardInterrupt))
        c.call("void", "@PyErr_Clear")
        with c.only_if(c.compare("ne", is_interrupt, 0, "i32")):
            c.call("void", "@PyErr_SetInterrupt")


def run_rows(c: Code, finish: Ref) -> None:
    """Calls the function for each row from `ROW` up to `END`, and releases the journal after each.

    It stops where the function gives up, with `ROW` at that row. Unless all results were 0, it then calls
    `finish`, if that is given. It returns -1 if that raises, 1 if it does not, and else `IS_GLOBAL`.
    """
    first, results, stopped = c.load(word(c, Word.ROW)), Cell(c, "i64", 0), c.new_label()
    c.store(word(c, Word.EXIT), 0)
    with c.counting(c.subtract(c.load(word(c, Word.END)), first)) as index:
        c.store(word(c, Word.ROW), row := c.add(first, index))
        attempt(c, row)
        results.set(c.binary("or", "i64", results.get(), result := c.load(word(c, Word.EXIT))))
        c.jump_unless(c.compare("sle", result, 0), stopped)
        _release(c, 0)
    c.store(word(c, Word.ROW), 0)
    c.jump(stopped)
    c.place(stopped)
    c.jump_unless(
        c.both(c.compare("ne", results.get(), 0), c.compare("ne", finish, 0)), is_done := c.new_label()
    )
    c.call("void", "@Py_DecRef", returned := c.call("i64", "@PyObject_CallNoArgs", finish))
    c.finish(c.choose(c.compare("eq", returned, 0), -1, 1))
    c.place(is_done)
    c.finish(c.load(word(c, Word.IS_GLOBAL)))
    c.place(c.new_label())
