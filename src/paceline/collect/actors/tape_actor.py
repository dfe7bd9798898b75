"""Runs any policy that can be traced as a tape, under the same guard as a traced update.

The tape reads the env's observations and the policy's weights in place, draws torch's own random numbers,
and writes into the rollout's columns. Whenever there is no valid tape, the step goes through torch.
"""

import functools
import logging
from collections.abc import Callable, Collection, Hashable

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn

from paceline.collect.actors.memory import RecurrentState
from paceline.collect.actors.protocol import STEPS_TO_REPAY_TRACING, BoundActor
from paceline.collect.actors.torch_actor import TorchActor
from paceline.collect.columns import Rollout
from paceline.collect.placement import CPU, Placement
from paceline.collect.row_copies import RowCopies
from paceline.envs import BatchedEnv
from paceline.jit import in_place_kernel
from paceline.jit.calls import BoundKernel, Call, Check, When
from paceline.jit.clock import compile_clock
from paceline.specs import tree
from paceline.specs.tree import Tree
from paceline.tape.program import Program, record
from paceline.tape.recording import TapeRecorder
from paceline.tape.row_writer import RowWriter
from paceline.trace_guard import StateScanner, Watcher, torch_modes
from paceline.trace_guard.dry_run import dry_run
from paceline.trace_guard.guard import STEPS_BETWEEN_AUDITS, Guard, TraceBudget, are_near

log = logging.getLogger("paceline")

_FREE_TRACES = 3.0
_MOST_FAILURES = 2  # One call may fill a cache, and rounding may tip one choice, but hardly twice in a row.
_TOLERANCE = 0.01

PolicyCall = Callable[[Tree, Tree], tuple[Rollout, Tree]]
"""Takes observations and a recurrent state, and returns a row of the columns and the next state."""


class TapeActor(TorchActor):
    """Acts as a `TorchActor` does, but on a tape for as long as the policy's Python state stays the same."""

    def __init__(
        self,
        policy: Callable[..., Tree],
        env: BatchedEnv,
        memory: RecurrentState | None,
        placement: Placement,
    ) -> None:
        super().__init__(policy, env, memory, placement)
        self._tape: PolicyTape | None = None
        self._is_tape_valid = False
        self._budget, self._varying_slots = TraceBudget(_FREE_TRACES), set[Hashable]()
        self._failures, self._steps_until_audit = 0, np.zeros(1)
        self._is_in_doubt = np.ones(1, np.int64)  # While it is set, a bound step goes through `act`.

    def begin(self, steps: int) -> None:
        super().begin(steps)
        self._is_tape_valid = False
        if _is_in_special_mode():
            return
        if not self._check_tape() and self._failures < _MOST_FAILURES and self._budget.traces_left >= 1:
            self._trace()
        if self._tape and self._is_tape_valid:
            self._allocate_extras(self._tape.example)
            self._tape.write_into(self.columns)
        self._budget.earn(steps, STEPS_TO_REPAY_TRACING, self._is_tape_valid)

    def begin_again(self) -> bool:
        """Starts a rollout in the same `columns` as the last, if the tape that wrote those is still valid."""
        may_refill = self._is_tape_valid and self._memory is None and not _is_in_special_mode()
        return may_refill and self._check_tape()

    def act(self, t: int) -> Tree:
        # An env's step may change what the policy reads, so the guard is checked at every step.
        if not (self._is_tape_valid and (tape := self._tape) and tape.holds_between_steps()):
            return self._act_through_torch(t)
        self._steps_until_audit[0] = steps_left = self._steps_until_audit.item() - 1
        try:
            if steps_left >= 0 or self._audit(tape, t):
                tape.run(t, self._memory)
                return self._action_at(t)
        except Exception:  # The policy raises this too, with a traceback into the user's code, or catches it.
            self._drop_tape()
        return self._act_through_torch(t)

    def bind(
        self, t: np.ndarray, env: BatchedEnv, act: Callable[[int], Tree] | None = None
    ) -> BoundActor | None:
        """Binds the tape. A step goes through `act`, by default our own, if it needs the guard or an audit.

        It needs the guard after the env has run Python, and always if the policy reads the env's own data.
        """
        if not (self._is_tape_valid and (tape := self._tape) and (calls := tape.bind())):
            return None
        act, memory, (state, next_state) = act or self.act, self._memory, tape.states
        may_share = tape.guard.may_watch([env, *env.layers()], skipped=Space)

        def act_in_python() -> None:
            self._is_in_doubt[0] = may_share or self._tape is not tape
            act(t.item())
            if memory:
                tree.map_leaves(Tensor.copy_, next_state, memory.next_state)

        def recover() -> None:
            self._drop_tape()
            act_in_python()

        def begin() -> None:
            self._is_in_doubt[0] = may_share
            actions.point_at(tree.leaves(self._actions))

        playing = [
            When(x.kernel.result, [recover], usual=x.expected) if type(x) is Check else x for x in calls
        ]
        gate = BoundKernel(_needs_python, self._is_in_doubt, self._steps_until_audit, t, tape.row)
        action = tree.map_leaves(np.zeros_like, self._action_row)
        actions, is_linked = RowCopies(t, tree.leaves(action), reads=True), tape.linked_as_now()
        return BoundActor(
            [gate, When(gate.result, [act_in_python], playing), *actions.calls],
            action,
            begin,
            lambda: self._is_tape_valid and self._tape is tape and is_linked(),
            (state, next_state),
            functools.partial(self._is_in_doubt.fill, True),
        )

    @torch.no_grad()
    def _act_through_torch(self, t: int) -> Tree:
        self._is_in_doubt[0] = True
        return super().act(t)

    def _drop_tape(self) -> None:
        log.debug("The policy's tape has failed, so it acts through torch from now on.", exc_info=True)
        self._tape, self._is_tape_valid, self._failures = None, False, _MOST_FAILURES

    def _check_tape(self) -> bool:
        self._is_tape_valid = bool(self._tape and self._tape.is_valid_for(self._memory))
        return self._is_tape_valid

    def _trace(self) -> None:
        self._budget.traces_left -= 1
        self._varying_slots.update(self._tape.guard.changed_number_slots() if self._tape else ())
        try:
            with compile_clock.running():
                tape = PolicyTape(self._policy, self._call_for_row, self._obs, self._memory)
                self._write_action(0, tape.example["action"])  # These two raise if the output is not valid.
                self._allocate_extras(tape.example)
                tape.record(self.columns, self._varying_slots)
        except Exception as error:
            log.debug("The policy acts through torch: %s", error, exc_info=True)
            self._failures += 1
            super().begin(self._steps)
            return
        self._tape, self._is_tape_valid, self._failures = tape, True, 0
        self._steps_until_audit[0] = 0 if tape.guard.needs_audits else np.inf

    def _call_for_row(self, obs: Tree, state: Tree) -> tuple[Rollout, Tree]:
        output, next_state = self._call_recurrent(obs, state) if self._memory else (self._policy(obs), ())
        return dict(output) if self._has_action_entry(output) else {"action": output}, next_state

    def _audit(self, tape: "PolicyTape", t: int) -> bool:
        """Returns whether the tape passes an audit. One that keeps failing is dropped for good."""
        if tape.passes_audit(t, self._memory):
            self._steps_until_audit[0], self._failures = STEPS_BETWEEN_AUDITS, 0
            return True
        self._failures += 1
        if self._failures >= _MOST_FAILURES:
            self._tape, self._is_tape_valid = None, False
            log.warning(
                "The policy acts through torch from now on. The code that ends at %s gives other results "
                "than its trace, so it reads something that Paceline cannot watch. Keep that in a buffer.",
                tape.guard.watcher.line,
            )
        return False


class PolicyTape:
    """Holds one trace of a policy's call, and its guard."""

    def __init__(self, policy: object, call: PolicyCall, obs: Tree, memory: RecurrentState | None) -> None:
        """Makes the dry run, or raises `Untraceable`. The tape reads the NumPy arrays `obs` at each step."""
        self._call, self._obs = call, tree.map_leaves(torch.from_numpy, obs)
        self._state = tree.map_leaves(torch.clone, memory.state if memory else ())
        self._next_state = tree.map_leaves(torch.clone, self._state)
        self._buffers = list(policy.buffers()) if isinstance(policy, nn.Module) else []
        self._dtype = torch.get_default_dtype()
        scanner = StateScanner()
        scanner.add(policy, "policy")
        self.guard = Guard(Watcher(scanner, stops=True, tracers=["paceline.collect.", "paceline.specs.tree"]))
        self.example, next_state = dry_run(self._call_on_copies, self.guard.watcher, self._buffers)
        assert _layout_of(next_state) == _layout_of(self._state), "The state changes its shape or its dtype."

    def record(self, columns: Rollout, varying_slots: Collection[Hashable]) -> None:
        """Records a tape that can fill columns like these."""
        self._dtypes = {path: torch.from_numpy(column).dtype for path, column in tree.items(columns)}
        self._program = self.guard.trace(self._record, varying_slots, CPU)
        self.holds_between_steps = self.guard.quick_check()

    def is_valid_for(self, memory: RecurrentState | None) -> bool:
        return (
            (memory is None or _layout_of(memory.state) == _layout_of(self._state))
            and torch.get_default_dtype() == self._dtype
            and self.guard.holds()
            and self._program.fits(self._buffers)
        )

    def write_into(self, columns: Rollout) -> None:
        self._writer.write_into([tree.get(columns, path) for path in self._dtypes])

    def run(self, t: int, memory: RecurrentState | None) -> None:
        """Fills row `t` of the columns, and sets the next state."""
        self._writer.row[0] = t
        if memory is None:
            self._program.step()
            return
        tree.map_leaves(Tensor.copy_, self._state, memory.state)
        self._program.step()
        memory.next_state = tree.map_leaves(torch.clone, self._next_state)

    @property
    def states(self) -> tuple[Tree, Tree]:
        return self._state, self._next_state

    @property
    def row(self) -> np.ndarray:
        """Starts with the number of the row that the tape writes."""
        return np.asarray(self._writer.row)

    def bind(self) -> list[Call] | None:
        """Returns calls that do `run` for `row`, on the `states`, unless torch runs a part of the tape."""
        calls = self._program.bind([], None)
        is_whole = isinstance(calls[-1], Check)
        return calls if is_whole and all(x.is_contiguous() for x in tree.leaves(self.states)) else None

    def linked_as_now(self) -> Callable[[], bool]:
        """Returns a function that tells whether the calls of `bind` still have the right addresses."""
        parts = self._program.parts
        return lambda: self._program.parts is parts

    @torch.no_grad()
    def passes_audit(self, t: int, memory: RecurrentState | None) -> bool:
        """Returns whether the tape does what the policy's Python does now. Neither changes the run."""
        scanner = self.guard.watcher.scanner  # It also restores any generators of the policy's own.
        with torch_modes.restoring(self._buffers), scanner.restoring():
            self.run(t, memory)
        with torch_modes.restoring(self._buffers), scanner.restoring():
            row, next_state = self._call_on_copies()
            results = [*(tree.get(row, path) for path in self._dtypes), *tree.leaves(next_state)]
            expected = [result.clone() for result in results]  # One may be a buffer, which is then restored.
        actual = [*(torch.from_numpy(x[t]) for x in self._writer.columns), *tree.leaves(self._next_state)]
        return are_near(expected, actual, _TOLERANCE, _TOLERANCE / 100)

    def _call_on_copies(self) -> tuple[Rollout, Tree]:
        return self._call(tree.map_leaves(torch.clone, self._obs), self._state)

    def _record(self) -> Program:
        def act(_: list[Tensor]) -> list[Tensor]:
            row, next_state = self._call_on_copies()
            results = [_converted(tree.get(row, path), dtype) for path, dtype in self._dtypes.items()]
            self._writer = RowWriter(recorder, results)
            tree.map_leaves(Tensor.copy_, self._next_state, next_state)
            return []

        recorder = TapeRecorder(self._buffers)
        return record(act, self._buffers, [], recorder)


@in_place_kernel
def _needs_python(
    is_in_doubt: np.ndarray, steps_until_audit: np.ndarray, t: np.ndarray, row: np.ndarray
) -> bool:
    """Returns whether step `t` must go through `act`. If not, it counts the step and sets the tape's row."""
    if is_in_doubt[0] or steps_until_audit[0] < 1:
        return True
    steps_until_audit[0] -= 1
    row[0] = t[0]
    return False


def _is_in_special_mode() -> bool:
    """Returns whether torch is in a mode that a tape knows nothing of."""
    return torch.is_autocast_enabled("cpu") or torch.is_inference_mode_enabled()


def _converted(value: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns `value` as its column holds it. As through torch, only floats may be rounded."""
    converted = value.to(dtype).contiguous()
    if value.dtype != dtype and not (value.is_floating_point() and dtype.is_floating_point):
        torch._assert_async((converted == value).all(), "The action does not fit its space's dtype.")
    return converted


def _layout_of(state: Tree) -> list[object]:
    return [(path, part.shape, part.dtype) for path, part in tree.items(state)]
