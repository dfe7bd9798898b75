"""Running a step once before it is traced, to learn what it depends on. All that it does is undone."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NoReturn

from torch import Tensor

from paceline import tree
from paceline.trace_guard import Line, Refusal, Survey, Watcher
from paceline.update import guards
from paceline.update.step import Batch, LeavingGradient, Untraceable


class Inconclusive(Untraceable):
    """The step cannot be traced now, but perhaps it can be after an eager one, which may fill its caches."""


@dataclasses.dataclass
class Rehearsal:
    """The state that a step has been seen to read."""

    survey: Survey
    watcher: Watcher

    @classmethod
    def of(
        cls,
        step: Callable[[Batch], object],
        batch: Batch,
        survey: Survey,
        held: Sequence[Tensor],
        shared: bool,
    ) -> "Rehearsal":
        """Raises `Untraceable`, with the line and the mend, unless a trace would do all that `step` does.

        Args:
            survey: has the objects that `step` is given. It gains all that the step reaches from there.
            held: the tensors that the step may change.
            shared: whether the caller would see what the step writes into its batch.
        """
        watcher = Watcher(survey, stops=True)
        rehearsal = cls(survey, watcher)
        batch = _read_only(batch, watcher) if shared else batch
        trains = [tensor.requires_grad for tensor in held]
        try:
            with guards.undone(held), survey.restoring():
                rehearsal._run(step, batch, held)
                change = watcher.own_change()
            if trains != [tensor.requires_grad for tensor in held]:
                watcher.refuse("leaves `requires_grad` changed", "set it outside the loss")
        except Refusal:
            pass
        except LeavingGradient as error:
            place = watcher.line_naming(error.name)
            raise Untraceable(f"{place or 'the loss'} {error}") from None
        except Untraceable:
            raise
        except Exception as error:
            # Most likely the eager step raises this too, and then the user should see it from there.
            raise Inconclusive(
                f"{watcher.line or 'the loss'} raises {error!r} when it is traced, but not otherwise. "
                "To get the speed back, treat the batch as a plain dict of tensors."
            ) from error
        finally:
            for tensor, flag in zip(held, trains, strict=True):
                if tensor.requires_grad != flag:
                    tensor.requires_grad_(flag)

        if watcher.refusal:
            raise Untraceable(watcher.refusal)
        if change:
            entry, line = change
            raise Inconclusive(
                f"{line or 'the loss'} changes {entry}, which a trace would not do again. To get the speed "
                "back, keep that in a buffer that is changed in place, or return it as a metric."
            )
        return rehearsal

    @property
    def ran_users_code(self) -> bool:
        return self.watcher.line is not None

    def _run(self, step: Callable[[Batch], object], batch: Batch, held: Sequence[Tensor]) -> None:
        operations = guards.OperationGuard(self.watcher, held)
        with guards.CallGuard(self.watcher), operations, self.watcher.watching():
            step(batch)
        operations.require_same_stream()


def require_no_gradient_hooks(weights: Sequence[Tensor]) -> None:
    """A trace fills no `grad`, so it would call no hook that waits for one."""
    for weight in weights:
        for hooks in filter(None, (weight._backward_hooks, weight._post_accumulate_grad_hooks)):
            code = getattr(next(iter(hooks.values())), "__code__", None)
            place = Line(code.co_filename, code.co_firstlineno) if code else "a function"
            raise Untraceable(
                f"{place} is a hook on a parameter's gradient, which a trace would not call. To get the "
                "speed back, use `max_grad_norm`, or hook a tensor that the loss computes."
            )


def _read_only(batch: Batch, watcher: Watcher) -> Batch:
    class ReadOnly(dict[str, object]):
        def refuse(self, *_: object) -> NoReturn:
            watcher.refuse("changes its batch", "change a copy, `dict(batch)`, and return results as metrics")

        __setitem__ = __delitem__ = __ior__ = pop = popitem = clear = update = refuse  # type: ignore[assignment]

        def setdefault(self, key: str, default: object = None) -> object:
            return self[key] if key in self else self.refuse()

        def __reduce__(self) -> tuple[type, tuple[object]]:  # so that a copy is a plain dict
            return dict, (dict(self),)

    def converted(value: tree.Tree) -> tree.Tree:
        return ReadOnly({key: converted(x) for key, x in value.items()}) if type(value) is dict else value

    return converted(batch)
