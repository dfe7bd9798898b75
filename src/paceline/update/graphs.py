"""The graphs of one update: finding the one that is right for a call, and tracing it if that pays."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from paceline import tree
from paceline.jit.clock import compile_clock
from paceline.trace_guard import Entry, Survey
from paceline.trace_guard.numbers import VaryingNumbers, is_number
from paceline.update.audit import Outcome
from paceline.update.held import Held
from paceline.update.protocols import Backend, Function, Graph, Prepared, Results, Traced
from paceline.update.rehearsal import Inconclusive, Rehearsal, require_no_gradient_hooks
from paceline.update.step import Batch, Options, Step, Untraceable, rows_of
from paceline.update.trace import Optimise, by_rule, skip

log = logging.getLogger("paceline")

_MOST_KINDS, _MOST_OF_A_KIND = 64, 8
_STEPS_BETWEEN_AUDITS = 1_000
_STEPS_BETWEEN_LOOKS = 8  # while no graph is found, since looking costs a fifth of a small eager step


class TakeEagerly(Exception):
    """This call has no graph, though later ones may."""


class BackendError(RuntimeError):
    """The step could be traced, but this backend has failed to build it."""


class Allowance:
    """Keeps tracing from costing more than it saves. It counts steps and not seconds, so that runs repeat."""

    _FREE_TRACES = 10
    _SAVED_BY_A_REPLAY, _SPARED_FROM_AN_EAGER_STEP = 0.5, 0.05  # as shares of an eager step

    def __init__(self) -> None:
        self.traces_left = float(self._FREE_TRACES)
        self.has_warned = False

    def earn(self, steps: int, backend: Backend, is_replayed: bool) -> None:
        share = self._SAVED_BY_A_REPLAY if is_replayed else self._SPARED_FROM_AN_EAGER_STEP
        self.traces_left = min(self.traces_left + share * steps / backend.steps_to_repay, self._FREE_TRACES)


@dataclasses.dataclass
class _Guarded:
    """A graph, and all that it takes for granted."""

    graph: Graph
    results: Results
    layout: int
    rehearsal: Rehearsal
    numbers: VaryingNumbers | None
    steps_until_audit: float
    failed_audits: int = 0

    def is_right_for(self, layout: int, held: Sequence[Tensor]) -> bool:
        return (
            layout == self.layout
            and (self.numbers is None or self.numbers.follow())
            and self.rehearsal.survey.snapshot.holds()
            and self.graph.fits(held)
        )


@dataclasses.dataclass
class _Kind:
    """The graphs for calls with one purpose and one shape of batch."""

    arguments: dict[str, object] = dataclasses.field(default_factory=dict)
    """The call's options, and those of its batch's entries that are not tensors, by their labels."""
    guarded: list[_Guarded] = dataclasses.field(default_factory=list)
    """The one that was used last comes first."""
    inconclusive_at: int | None = None
    """The number of eager steps that had been taken when the last rehearsal failed, if it did."""
    steps_to_skip: int = 0
    """So many steps are taken eagerly without looking for a graph."""


class _Call(NamedTuple):
    traced: Traced
    data: Batch
    options: Options
    batch: list[Tensor]
    rows: Tensor | None
    kind: _Kind

    def examples(self) -> list[Tensor]:
        """Returns the tensors of the first step's batch."""
        return self.batch if self.rows is None else [rows_of(leaf, self.rows[0]) for leaf in self.batch]

    def batch_of(self, leaves: Sequence[Tensor]) -> Batch:
        given, arguments = iter(leaves), self.kind.arguments
        items = tree.items(self.data)
        return tree.unflatten(
            self.data,
            [next(given) if isinstance(x, Tensor) else arguments[_label(path)] for path, x in items],
        )

    def run(self, results: Results, held: Sequence[Tensor], batch: Batch, optimise: Optimise) -> list[Tensor]:
        options = {name: self.kind.arguments[name] for name in self.options}
        return self.traced(results, batch, options, held, optimise)

    def function(self, results: Results) -> Function:
        return lambda held, leaves, optimise: self.run(results, held, self.batch_of(leaves), optimise)


class Graphs:
    """Gives a call a graph only if all the Python state that its trace has read is still the same."""

    def __init__(self, step: Step, held: Held, backend: Backend, allowance: Allowance) -> None:
        self._step, self._held, self._backend, self._allowance = step, held, backend, allowance
        self._kinds: dict[Hashable, _Kind] = {}
        self._varying: set[Hashable] = set()
        """The slots whose numbers have been seen to change."""

    def __iter__(self) -> Iterator[Graph]:
        return (one.graph for kind in self._kinds.values() for one in kind.guarded)

    def __len__(self) -> int:
        return len([*self.__iter__()])

    def prepare(
        self,
        purpose: Hashable,
        traced: Traced,
        data: Batch,
        options: Options,
        rows: Tensor | None,
        also_held: Sequence[Tensor] = (),
    ) -> Prepared:
        """Returns a graph of `traced`, or raises `TakeEagerly`, `Untraceable` or `BackendError`.

        `purpose` tells functions apart, and has all else that they depend on. If it is a method, its object
        is watched as the loss is.
        """
        batch, arguments, key = [], dict(options), [purpose]
        for path, leaf in tree.items(data):
            if isinstance(leaf, Tensor):
                batch.append(leaf.contiguous())
                shape = leaf.shape if rows is None else rows.shape[1:] + leaf.shape[1:]
                key += path, shape, leaf.dtype, leaf.device, leaf.requires_grad
            else:
                arguments[_label(path)] = leaf
        if arguments:
            key += [(name, x if type(x) is bool else None) for name, x in arguments.items()]
        kind = self._kinds.get(whole_key := tuple(key)) or self._new_kind(whole_key)
        kind.arguments.update(arguments)

        steps = 1 if rows is None else len(rows)
        if kind.steps_to_skip > 0:
            kind.steps_to_skip -= steps
            self._allowance.earn(steps, self._backend, is_replayed=False)
            raise TakeEagerly
        found, held = self._find(kind, also_held)
        if found is None:
            found, held = self._on_miss(
                purpose, _Call(traced, data, options, batch, rows, kind), also_held, steps
            )
        if found.steps_until_audit <= 0:
            self._audit(found, _Call(traced, data, options, batch, rows, kind), held)
        found.steps_until_audit -= steps
        kind.inconclusive_at = None
        self._allowance.earn(steps, self._backend, is_replayed=True)
        return Prepared(found.graph, found.results, held, batch)

    def _new_kind(self, key: Hashable) -> _Kind:
        if len(self._kinds) == _MOST_KINDS:
            kinds = self._kinds
            del kinds[next((old for old in kinds if not kinds[old].guarded), next(iter(kinds)))]
        return self._kinds.setdefault(key, _Kind())

    def _find(self, kind: _Kind, also_held: Sequence[Tensor]) -> tuple[_Guarded | None, list[Tensor]]:
        layout = self._held.refresh()
        held = [*self._held.tensors, *also_held]
        for place, one in enumerate(kind.guarded):
            if one.is_right_for(layout, held):
                if place:
                    kind.guarded.insert(0, kind.guarded.pop(place))
                return one, held
        return None, held

    def _on_miss(
        self, purpose: Hashable, call: _Call, also_held: Sequence[Tensor], steps: int
    ) -> tuple[_Guarded, list[Tensor]]:
        allowance, kind = self._allowance, call.kind
        price = 2 if kind.guarded else 1  # state that has changed is likely to change again
        if allowance.traces_left < price:
            self._warn_of_changes(kind)
            allowance.earn(steps, self._backend, is_replayed=False)
            kind.steps_to_skip = _STEPS_BETWEEN_LOOKS - steps
            raise TakeEagerly
        self._held.list_tensors()  # a layer may have been replaced
        found, held = self._find(kind, also_held)
        if found is None:
            allowance.traces_left -= price
            for entry in kind.guarded[0].rehearsal.survey.snapshot.changed() if kind.guarded else ():
                if entry.slot is not None and is_number(entry.value) and is_number(entry.read()):
                    self._varying.add(entry.slot)
            with compile_clock.running():
                found = self._traced(call, self._rehearsed(purpose, call, held), held)
            kind.guarded[:] = [found, *kind.guarded[: _MOST_OF_A_KIND - 1]]
        return found, held

    def _rehearsed(self, purpose: Hashable, call: _Call, held: list[Tensor]) -> Rehearsal:
        step, kind = self._step, call.kind
        require_no_gradient_hooks(self._held.weights)
        survey = Survey(self._held.weights)
        survey.add(step.loss, "loss")
        survey.add(step.after_step, "after_step")
        survey.add(purpose, "self")
        for label in kind.arguments:
            survey.add_item(kind.arguments, label, label)

        def run(batch: Batch) -> None:
            call.run(Results(), held, batch, skip)

        try:
            return Rehearsal.of(run, call.batch_of(call.examples()), survey, held, shared=call.rows is None)
        except Inconclusive:
            if kind.inconclusive_at not in (None, step.eager_steps):
                raise
            kind.inconclusive_at = step.eager_steps
            raise TakeEagerly from None

    def _traced(self, call: _Call, rehearsal: Rehearsal, held: list[Tensor]) -> _Guarded:
        survey, results, graph, numbers = rehearsal.survey, Results(), None, None
        build = functools.partial(self._backend.build, call.function(results), held, call.examples())
        if varying := [x for x in survey.snapshot.entries if x.slot in self._varying and is_number(x.value)]:
            numbers = VaryingNumbers(varying, survey.snapshot, self._step.device)
            # Some code takes nothing but a true number. It gets a trace for each value.
            with contextlib.suppress(Exception), survey.restoring(), numbers.standing_in():
                graph = build()
        if graph and numbers:
            survey.snapshot.drop(varying)
            if graph.traces_lazily:
                numbers.fix()
        else:
            numbers = None
            try:
                with survey.restoring():
                    graph = build()
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                raise BackendError(str(error)) from error
        first_audit = 0 if rehearsal.ran_users_code or numbers else float("inf")
        return _Guarded(graph, results, self._held.refresh(), rehearsal, numbers, first_audit)

    def _audit(self, guarded: _Guarded, call: _Call, held: list[Tensor]) -> None:
        """Raises unless the graph does what the step's Python does now. Neither changes the run."""
        survey, batch = guarded.rehearsal.survey, call.examples()
        try:
            eager = Outcome.of(lambda: call.function(Results())(held, batch, by_rule), held, survey)
            replayed = Outcome.of(lambda: guarded.graph.step_uncaptured(held, batch), held, survey)
        except Exception:
            raise TakeEagerly from None  # which raises it again, with nothing of Paceline's in the way

        if eager.agrees_with(replayed, tolerance=0.1 if self._step.autocast else 0.01):
            guarded.steps_until_audit, guarded.failed_audits = _STEPS_BETWEEN_AUDITS, 0
            return
        # Rounding can tip a maximum or a random choice the other way, but hardly twice running.
        guarded.failed_audits += 1
        if guarded.failed_audits == 1:
            raise TakeEagerly
        raise Untraceable(
            f"the code that ends at {guarded.rehearsal.watcher.line} gives other results than its trace, so "
            "it reads something that Paceline cannot watch. To get the speed back, keep that in a buffer."
        )

    def _warn_of_changes(self, kind: _Kind) -> None:
        if self._allowance.has_warned:
            return
        self._allowance.has_warned = True
        cause, mend = "the batch's shape or the update's arguments keep changing", "keep them the same"
        if kind.guarded:
            latest = kind.guarded[0]
            varying = latest.numbers.entries if latest.numbers else []
            changed: list[Entry] = [
                *latest.rehearsal.survey.snapshot.changed(),
                *filter(Entry.has_changed, varying),
            ]
            cause = "the loss's parameters or the optimiser's options keep changing"
            if changed:
                entry = min(changed, key=lambda entry: entry.slot is None)
                line = latest.rehearsal.watcher.line_naming(entry.name)
                cause = f"{line or 'the loss'} reads {entry}, which keeps changing"
                mend = "make that a tensor: a buffer that is filled in place, or an entry of the batch"
        log.warning(
            "Updates are eager for as long as tracing would cost more than it saves: %s. "
            "To get the speed back, %s.",
            *(cause, mend),
        )


def _label(path: tree.Path) -> str:
    return "batch" + "".join(f"[{key!r}]" for key in path)
