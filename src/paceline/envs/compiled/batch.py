"""Steps a batch of Gymnasium envs by compiled code, and by their Python class where that gives up."""

import collections
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import gymnasium
import numpy as np

from paceline.compiler import journal
from paceline.compiler.flow import Exit
from paceline.compiler.journal import Word
from paceline.compiler.profiles import Knowledge
from paceline.compiler.program import Program
from paceline.envs import bound
from paceline.envs.base import InfoKeys, log
from paceline.envs.bound import BoundStep
from paceline.envs.compiled.step_writer import StepWriter
from paceline.envs.convert import Mismatch
from paceline.envs.serial import SerialEnv
from paceline.jit.calls import BoundFunction
from paceline.specs.tree import Tree

if TYPE_CHECKING:
    from paceline.envs.compiled.trial import Verdict

_MAX_COMPILATIONS = 40
_STEPS_BEFORE_WARNING, _SHARE_TO_WARN_OF = 2000, 0.25


class CompiledEnv(SerialEnv):
    """Is a `SerialEnv` whose `step` is compiled. All state stays in the envs' own attributes.

    `knowledge` has the types that a trial has seen, and `level` is how hard LLVM optimises.
    """

    def __init__(
        self, envs: Sequence[gymnasium.Env], info_keys: InfoKeys, knowledge: Knowledge, level: int = 2
    ) -> None:
        super().__init__(envs, info_keys=info_keys)
        self.compiled = CompiledStep(self, knowledge, level)

    def _step(self, action: Tree, mask: np.ndarray | None) -> None:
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
        self.compiled.defers_resets = True
        try:
            super()._step(self._action, np.arange(self.num_envs) == index)
        finally:
            self.compiled.defers_resets = False

    def _reset_one(self, index: int, seed: int | None) -> None:
        if not self.compiled.defers_resets:
            super()._reset_one(index, seed)

    def reset_ended(self, mask: np.ndarray | None) -> None:
        ended = self.out.terminated | self.out.truncated
        for index in (ended if mask is None else ended & mask).nonzero()[0].tolist():
            self._reset_one(index, None)

    def new_writer(self) -> StepWriter:
        return StepWriter(self, self._action, self._taps)


class CompiledStep:
    """Holds the program of a `CompiledEnv`, and does in Python what that program leaves undone."""

    def __init__(self, env: CompiledEnv, knowledge: Knowledge, level: int) -> None:
        self._env, self._level, self.program = env, level, Program(knowledge)
        self._words, self._compilations, self._has_warned = self.program.journal.words, 0, False
        self._finish_all = self._finish
        self.step_all = BoundFunction(
            journal.routine(journal.run_rows), self.program.journal.address, id(self._finish_all), self
        )
        self.is_current: Callable[[], bool] = bool
        self.defers_resets = False
        self.left = collections.Counter[Exit]()
        """Counts the steps that were left to Python, by where the code gave up."""
        self.verdict: Verdict | None = None

    def prepare(self) -> None:
        """Compiles the step, unless that has been done for the arrays and readers that the env now has."""
        if not self.is_current():
            env = self._env
            if writer := env.outcome_writer:
                writer.has_written, writer.latest = True, self.verdict.info_seen if self.verdict else {}
            for single in env.envs:
                self.program.knowledge.profile(StepWriter, "envs").observe(single)
            self._compile()
            self._words[Word.ROW], self._words[Word.END] = 0, env.num_envs
            self.is_current = bound.unchanged(env, "envs", "out", "mask_reader", "outcome_writer")

    def step(self, mask: np.ndarray | None) -> None:
        self.prepare()
        if mask is None:
            self.step_all()
            return
        for index in mask.nonzero()[0].tolist():
            self._step_rows(index, index + 1)
        self._env.reset_ended(mask)

    def attempt(self, index: int) -> bool:
        """Steps one env, and returns whether the code got through. `program.undo` must follow."""
        self.prepare()
        while True:
            self.program.attempt(index)
            if self._words[Word.EXIT] <= 0:
                return True
            if not self._undo_and_learn(index):
                return False

    def _finish(self) -> None:
        if self._words[Word.EXIT] > 0:
            self._step_rows(None, self._env.num_envs)
        self._env.reset_ended(None)

    def _step_rows(self, start: int | None, end: int) -> None:
        """Steps these envs, without resets. With no `start`, it goes on from where the code has given up."""
        words, run = self._words, journal.python_function(journal.run_rows)
        try:
            while start is None or start < end:
                if start is not None:
                    words[Word.ROW], words[Word.END] = start, end
                    run(self.program.journal.address, 0)
                if words[Word.EXIT] <= 0:
                    return
                if not self._undo_and_learn(start := words[Word.ROW]):
                    self._env.step_in_python(start)
                    start += 1
        finally:
            words[Word.ROW], words[Word.END] = 0, self._env.num_envs

    def _undo_and_learn(self, index: int) -> bool:
        """Returns true if the code has been compiled anew, for a type that it has just met."""
        found, knowledge = self.program.undo(), self.program.knowledge
        if found and found.profile and knowledge.is_stale and self._compilations < _MAX_COMPILATIONS:
            knowledge.profile(StepWriter, "envs").observe(self._env.envs[index])
            self._compile()
            return True
        if found:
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
