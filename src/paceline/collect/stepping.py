"""Takes a rollout's steps: one by one from Python, or all in one compiled loop, with the same results.

The actor and the env each bind one step as a list of calls. The loop repeats those, with the copies that
record the step. Whatever is not a kernel, such as a Python env, is simply one of the calls.
"""

import operator

import numpy as np

from paceline.collect.actors.memory import RecurrentState
from paceline.collect.actors.protocol import Actor, BindingActor, BoundActor
from paceline.collect.columns import Copies
from paceline.collect.row_copies import RowCopies
from paceline.collect.tracing import in_span
from paceline.envs import BatchedEnv, arrays
from paceline.envs.bound import is_laid_out_like, is_replaced
from paceline.errors import EnvDataError, UsageError
from paceline.jit import in_place_kernel
from paceline.jit.calls import BoundKernel, Call, CallList, Check, Repeat, When, after_python
from paceline.specs import spaces, tree
from paceline.specs.tree import Tree

STEPS_TO_REPAY_BINDING = 200


class Stepper:
    """Takes the steps of one env's rollouts, in a `StepLoop` once there have been enough to repay it."""

    def __init__(self, env: BatchedEnv) -> None:
        self._env, self._steps_taken = env, 0
        self._loop: StepLoop | None = None

    def take(
        self,
        actor: Actor,
        steps: int,
        stop: bool,
        memory: RecurrentState | None,
        copies: Copies,
        traced: bool,
    ) -> int:
        """Takes `steps` steps, or with `stop` only until an episode ends, and returns how many it took.

        If `traced`, the profiler sees each call of the policy and of the env.
        """
        env, is_due = self._env, steps > 1 and self._steps_taken + steps >= STEPS_TO_REPAY_BINDING
        may_bind = is_due and not (traced or env.closed or env.awaits_seeded_reset)
        if may_bind and not (self._loop and self._loop.fits(actor, copies)):
            self._loop = StepLoop.bind(env, actor, memory, copies)
        if may_bind and self._loop:
            taken = self._loop.take(steps, stop, copies)
        else:
            taken = self._take_singly(actor, steps, stop, memory, copies, traced)
        self._steps_taken += taken
        return taken

    def _take_singly(
        self,
        actor: Actor,
        steps: int,
        stop: bool,
        memory: RecurrentState | None,
        copies: Copies,
        traced: bool,
    ) -> int:
        env, act, out, (before, after) = self._env, actor.act, self._env.out, copies
        needs_checks = env.closed or env.awaits_seeded_reset or not env.reads_any_action
        step = env.step if needs_checks or is_replaced(env, "step") else env.checked_step
        if traced:
            act, step = in_span("policy", act), in_span("env", step)
        for t in range(steps):
            for column, row in before:
                column[t] = row
            action = act(t)
            try:
                step(action)
            except EnvDataError as error:
                raise explain_bad_data(error, action) from None
            for column, row in after:
                column[t] = row
            if memory:
                memory.advance()
            if stop and (out.terminated.any() or out.truncated.any()):
                break
        return t + 1


class StepLoop:
    """Takes all steps of a rollout in one call. That is `call`, once `point_at` has had the columns."""

    @classmethod
    def bind(
        cls, env: BatchedEnv, actor: Actor, memory: RecurrentState | None, copies: Copies
    ) -> "StepLoop | None":
        """Returns a loop for an actor that has begun a rollout, or None if it must act from Python."""
        t = np.zeros(1, np.int64)
        acting = actor.bind(t, env) if env.device is None and isinstance(actor, BindingActor) else None
        if acting is None:
            return None
        if not is_laid_out_like(acting.action, spaces.zeros(env.action_space, env.num_envs)):
            return None
        return cls(env, actor, acting, memory, copies, t)

    def __init__(
        self,
        env: BatchedEnv,
        actor: Actor,
        acting: BoundActor,
        memory: RecurrentState | None,
        copies: Copies,
        t: np.ndarray,
    ) -> None:
        self._actor, self._acting, self._t = actor, acting, t
        self._steps, self._stops = np.zeros(1, np.int64), np.zeros(1, np.int64)
        self._stepping = env.bind_step(acting.action, env.reads_any_action)
        before, after = self._records = [RowCopies(t, [row for _, row in pairs]) for pairs in copies]
        stepping = self._stepping.calls
        stepping = after_python(stepping, acting.after_python) if acting.after_python else stepping
        self._memory = memory and memory.bind(*acting.states)
        has_ended = BoundKernel(_has_any_ended, env.out.terminated, env.out.truncated)
        step: list[Call] = [*before.calls, *acting.calls, *stepping, *after.calls]
        step += self._memory.calls if self._memory else []
        self.call = Repeat([*step, When(self._stops, [has_ended, Check(has_ended, False)])], t, self._steps)
        self._calls = CallList([self.call])
        self.action = acting.action
        """Holds the latest step's actions."""

    def is_current(self) -> bool:
        """Returns false once the actor or the env must be bound again."""
        return self._acting.is_current() and self._stepping.is_current()

    def fits(self, actor: Actor, copies: Copies) -> bool:
        """Returns whether the loop can take a rollout with this actor and these copies."""
        ours = [row for record in self._records for row in record.rows]
        rows = [row for pairs in copies for _, row in pairs]
        has_rows = len(rows) == len(ours) and all(map(operator.is_, rows, ours))
        return actor is self._actor and has_rows and self.is_current()

    def point_at(self, steps: int, copies: Copies) -> None:
        """Has `call` fill so many rows of these columns and of the actor's, which the caller keeps alive."""
        self._steps[0] = steps
        self._acting.begin()
        for record, pairs in zip(self._records, copies, strict=True):
            record.point_at([column for column, _ in pairs])

    def take(self, steps: int, stop: bool, copies: Copies) -> int:
        """Does what `Stepper.take` does."""
        self.point_at(steps, copies)
        self._stops[0] = stop
        if self._memory:
            self._memory.begin()
        try:
            return steps if self._calls.play() else self._t.item() + 1
        except EnvDataError as error:
            raise explain_bad_data(error, self.action) from None
        finally:
            if self._memory:
                self._memory.end()


def explain_bad_data(error: EnvDataError, action: Tree) -> Exception:
    """Returns the env's error, or one that names the policy if its action was not finite."""
    floats = (arrays.host_floats(leaf) for leaf in tree.leaves(action))
    if any(array is not None and not np.isfinite(array).all() for array in floats):
        return UsageError(f"The policy chose an action that is not finite, and the env followed. {error}")
    return error


@in_place_kernel
def _has_any_ended(terminated: np.ndarray, truncated: np.ndarray) -> bool:
    has_ended = False
    for env in range(len(terminated)):
        has_ended |= terminated[env] | truncated[env]
    return has_ended
