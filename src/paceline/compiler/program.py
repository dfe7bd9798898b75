"""Holds a compiled function of a row's number, and compiles it anew when it meets new types."""

import contextlib
import sys
from collections.abc import Callable, Sequence

import numpy as np

from paceline.compiler import journal
from paceline.compiler.code import PathEnded, Ref, machine_code
from paceline.compiler.flow import Exit, Place
from paceline.compiler.interpreter import Interpreter
from paceline.compiler.journal import MEMORY, Journal, Word
from paceline.compiler.profiles import MISSING, Knowledge
from paceline.jit.clock import compile_clock

Body = Callable[[Interpreter, Ref, Callable[[int], Ref]], Ref]
"""Writes the function, given its row and a way to load its arguments. It returns 0 or -1 as its result."""

_MOST_LINES = 40_000  # LLVM would take many seconds over longer code, so it then does less.
_MAX_PASSES, _MAX_FRAMES = 60, 20_000


class Program:
    """Is a function's machine code, with the journal that it keeps."""

    def __init__(self, knowledge: Knowledge) -> None:
        self.knowledge, self.journal = knowledge, Journal()
        self.exits: list[Exit] = []
        self.python_calls: dict[Place, str] = {}
        self._alive: object = None

    def set_arguments(self, arguments: Sequence[tuple[object, int]]) -> None:
        """Takes the addresses that the body loads, each with the object that keeps it valid."""
        self._owners, self._arguments = arguments, np.array([address for _, address in arguments], np.int64)
        self.journal.words[Word.ARGUMENTS] = self._arguments.ctypes.data

    def compile(self, body: Body, level: int = 2) -> None:
        """Writes the body until a pass learns nothing new. `level` is how hard LLVM optimises."""
        limit = sys.getrecursionlimit()
        sys.setrecursionlimit(max(limit, _MAX_FRAMES))
        try:
            with compile_clock.running():
                for _ in range(_MAX_PASSES):
                    c = self._write(body)
                    if not self.knowledge.is_stale:
                        break
                else:  # Code from an unfinished pass must never run.
                    c = self._write(lambda c, *_: c.leave("has types that never settle"))
                address, engine = machine_code(
                    c.text(MEMORY, "%row"), min(level, 1) if len(c.lines) > _MOST_LINES else level
                )
        finally:
            sys.setrecursionlimit(limit)
        self.exits, self.python_calls, self._alive = c.exits, c.python_calls, (engine, c.constants)
        self.journal.words[Word.FUNCTION], self.journal.words[Word.IS_GLOBAL] = address, int(c.sets_globals)

    def _write(self, body: Body) -> Interpreter:
        self.knowledge.passes, self.knowledge.is_stale = self.knowledge.passes + 1, False
        c = Interpreter(self.knowledge)
        table = c.load(journal.word(c, Word.ARGUMENTS))
        with contextlib.suppress(PathEnded):
            c.finish(body(c, "%row", lambda index: c.load(c.add(table, 8 * index))))
        return c

    def attempt(self, row: int) -> bool:
        """Calls the function for one row, and leaves its changes for `undo`. Returns false if it gave up."""
        journal.python_function(journal.attempt)(self.journal.address, row)
        return self.journal.words[Word.EXIT] <= 0

    def undo(self) -> Exit | None:
        """Undoes the latest call. Returns where it gave up, if it did, and learns any type that it met."""
        words = self.journal.words
        found = self.exits[words[Word.EXIT]] if words[Word.EXIT] > 0 else None
        if found and found.profile:
            found.profile.keeps_texts = False  # Each new one would cost a compilation.
            found.profile.observe(journal.object_at(words[Word.MISSED]) if words[Word.MISSED] else MISSING)
        self.journal.undo()
        return found
