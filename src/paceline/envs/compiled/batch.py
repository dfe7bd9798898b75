"""Steps a batch of Gymnasium envs by compiled code, and by their Python class where that gives up."""

import collections
import dataclasses
from collections.abc import Callable, Sequence

import gymnasium
import numpy as np

from paceline.compiler import journal
from paceline.compiler.flow import Exit, Place
from paceline.compiler.journal import Word
from paceline.compiler.profiles import Knowledge
from paceline.compiler.program import Program
from paceline.envs import bound
from paceline.envs.base import log
from paceline.envs.bound import BoundStep
from paceline.envs.compiled.step_writer import StepWriter, observe
from paceline.envs.convert import Mismatch
from paceline.envs.serial import SerialEnv
from paceline.jit.calls import BoundFunction
from paceline.specs.tree import Tree

_MAX_COMPILATIONS = 40
_STEPS_BEFORE_WARNING, _SHARE_TO_WARN_OF = 2000, 0.25


@dataclasses.dataclass
class Verdict:
    """Holds what a trial has found out about an env."""

    knowledge: Knowledge = dataclasses.field(default_factory=Knowledge)
    info_seen: dict[str, object] = dataclasses.field(default_factory=dict)
    """Has an example of each entry of `info`, which compiled code does not build."""
    compiles_resets: bool = True
    steps: int = 0
    largest_difference: float = 0.0
    """Is relative to the size of the number, where that is above 1."""
    left: collections.Counter[Exit] = dataclasses.field(default_factory=collections.Counter)
    """Counts the steps that were left to Python, by where the code gave up."""
    python_calls: dict[Place, str] = dataclasses.field(default_factory=dict)


class CompiledEnv(SerialEnv):
    """Is a `SerialEnv` whose envs run as compiled code. All state stays in their own attributes.

    `level` is how hard LLVM optimises.
    """

    STORED_AS = "SerialEnv"  # A checkpoint then serves a run with or without `compile_env`.

    def __init__(self, envs: Sequence[gymnasium.Env], verdict: Verdict, level: int = 2) -> None:
        super().__init__(envs)
        self.compiled = Runner(self, verdict, level)

    def _reset(self, seeds: list[int] | None, mask: np.ndarray | None) -> None:
        if seeds is None:
            self.compiled.prepare()
        super()._reset(seeds, mask)

    def _reset_one(self, index: int, seed: int | None) -> None:
        if seed is None and self.compiled.verdict.compiles_resets:
            seed = self._record_rng(index, None) if self._streams else None
            if seed is None and self.compiled.reset(index):
                return
        super()._reset_one(index, seed)

    def _step(self, action: Tree, mask: np.ndarray | None) -> None:
        self.compiled.prepare()
        if action is not self._action:
            try:
                self.set_action(action)
            except Mismatch:  # A policy that was built for another space may still work in Python.
                return super()._step(action, mask)
        return self.compiled.step(mask)

    def _bind_step(self, action: Tree) -> BoundStep:
        self.compiled.prepare()
        copies = [] if action is self._action else bound.copies(self._action, action)
        return BoundStep([*copies, self.compiled.step_all], self.compiled.is_current)

    def set_action(self, action: Tree) -> None:
        self._write_action(..., action)

    def step_in_python(self, index: int) -> None:
        """Steps one env by its class, with the latest action, and does not reset it."""
        self.step_without_resets(self._action, np.arange(self.num_envs) == index)

    def reset_in_python(self, index: int) -> None:
        super()._reset_one(index, None)

    def reset_ended(self, mask: np.ndarray | None) -> None:
        ended = self.out.terminated | self.out.truncated
        for index in (ended if mask is None else ended & mask).nonzero()[0].tolist():
            self._reset_one(index, None)

    def new_writer(self) -> StepWriter:
        return StepWriter(self, self._action, self._taps, self.compiled.verdict.compiles_resets)


class Runner:
    """Holds the program of a `CompiledEnv`, and does in Python what that program leaves undone."""

    def __init__(self, env: CompiledEnv, verdict: Verdict, level: int) -> None:
        self._env, self._level, self.verdict, self.program = env, level, verdict, Program(verdict.knowledge)
        self._words, self._compilations, self._has_warned = self.program.journal.words, 0, False
        self._tail = self._finish  # The code has only its address.
        address, run_rows = self.program.journal.address, journal.routine(journal.run_rows)
        self.step_all = BoundFunction(run_rows, address, id(self._tail), self)
        self._run_rows = BoundFunction(run_rows, address)
        self.is_current: Callable[[], bool] = lambda: False
        self.left = collections.Counter[Exit]()
        """Counts the steps that were left to Python, by where the code gave up."""

    def prepare(self) -> None:
        """Compiles, unless that has been done for the arrays and readers that the env now has."""
        if not self.is_current():
            env = self._env
            if writer := env.outcome_writer:
                writer.has_written, writer.latest = True, self.verdict.info_seen
            for single in env.envs[:8]:
                observe(self.verdict.knowledge, single)
            self._compile()
            self._words[Word.ROW], self._words[Word.END] = 0, env.num_envs
            self.is_current = bound.unchanged(env, "envs", "out", "mask_reader", "outcome_writer")

    def step(self, mask: np.ndarray | None) -> None:
        if mask is None:
            self.step_all()
            return
        for index in mask.nonzero()[0].tolist():
            self._step_rows(index, index + 1)
        self._env.reset_ended(mask)

    def reset(self, index: int) -> bool:
        """Resets one env, unless the code gives up. Returns whether it did."""
        while self._run(~index, ~index + 1) is not None:
            if not self._undo_and_learn(~index):
                return False
        return True

    def attempt(self, row: int) -> bool:
        """Returns whether the code gets through a row. If so, its changes stand until `program.undo`."""
        self.prepare()
        while not self.program.attempt(row):
            if not self._undo_and_learn(row):
                return False
        return True

    def _finish(self) -> None:
        """Follows a step of all envs in which an episode has ended, or the code has given up."""
        if self._words[Word.EXIT] > 0:
            row, self._words[Word.ROW] = self._words[Word.ROW], 0
            self._step_rows(self._recover(row), self._env.num_envs)
        self._env.reset_ended(None)

    def _step_rows(self, start: int, end: int) -> None:
        while (row := self._run(start, end)) is not None:
            start = self._recover(row)

    def _run(self, start: int, end: int) -> int | None:
        """Runs the code on these rows. Returns the row at which it has given up, if any."""
        words = self._words
        try:
            words[Word.ROW], words[Word.END] = start, end
            self._run_rows()
            return words[Word.ROW] if words[Word.EXIT] > 0 else None
        finally:
            words[Word.ROW], words[Word.END] = 0, self._env.num_envs

    def _recover(self, row: int) -> int:
        """Deals with a step that the code has given up on, and returns the row to go on from."""
        if self._undo_and_learn(row):
            return row
        self._env.step_in_python(row)
        return row + 1

    def _undo_and_learn(self, row: int) -> bool:
        """Returns true if the code has been compiled anew, for a type that it has just met."""
        found = self.program.undo()
        if found and found.is_outdated and self._compilations < _MAX_COMPILATIONS:
            observe(self.verdict.knowledge, self._env.envs[max(row, ~row)])
            self._compile()
            return True
        if found and row >= 0:
            self.left[found] += 1
            self._warn_if_slow()
        return False

    def _compile(self) -> None:
        self._compilations += 1
        self.program.compile(writer := self._env.new_writer(), self._level)
        self.program.set_arguments(writer.arguments)

    def _warn_if_slow(self) -> None:
        left, steps = self.left.total(), self._env.resets_and_steps * self._env.num_envs
        if not self._has_warned and left >= max(_STEPS_BEFORE_WARNING, _SHARE_TO_WARN_OF * steps):
            self._has_warned = True
            log.warning(
                "Many of the env's steps are left to Python, since %s", self.left.most_common(1)[0][0]
            )
