"""Captures a whole rollout as one CUDA graph, for a simulator that declares this to be safe.

A replay runs none of the Python of the simulator, the transforms or the policy. So one rollout is watched to
see which Python state they read, and the graph is replayed only while that state is the same.
"""

import logging
import types
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from paceline.collect.actors.memory import RecurrentState
from paceline.collect.columns import Rollout
from paceline.envs import BatchedEnv
from paceline.envs.outcomes import OutcomeWriter
from paceline.runtime import cuda_graphs
from paceline.specs import tree
from paceline.specs.tree import Tree
from paceline.trace_guard import StateScanner, StateSnapshot, WatchedValue, Watcher

# A capture costs about as much as ten rollouts. Capturing ends after three in a row that lasted less.
_ROLLOUTS_TO_REPAY, _MAX_WASTED_CAPTURES = 10, 3
# An `OutcomeWriter` keeps the latest `info`, which no step reads.
_NOT_SEARCHED = (type, types.ModuleType, logging.Logger, OutcomeWriter)

Fill = Callable[[], Rollout]


class RolloutGraph:
    """Collects one plain rollout, watches the second, captures the third, and replays that from then on."""

    def __init__(self, env: BatchedEnv, device: torch.device) -> None:
        self._env, self._device, self.capturing = env, device, cuda_graphs.CaptureSwitch("A rollout")
        self._made_for: object = None
        self._graph: cuda_graphs.Graph | None = None
        self._snapshot: StateSnapshot | None = None
        self._recurrent_state: Tree = None  # The graph keeps the policy's state in these tensors.
        self._rollouts = self._wasted_captures = 0

    def __call__(self, fill: Fill, policy: nn.Module, memory: RecurrentState | None) -> Rollout | None:
        """Returns what `fill()` would. None means that it failed part-way, so the envs need a reset."""
        if self._is_stale() or (policy, memory) != self._made_for:
            self._made_for, self._graph, self._snapshot, self._rollouts = (policy, memory), None, None, 0
        self._rollouts += 1
        if self._graph:
            return self._replay(self._graph, memory)
        if self._rollouts == 1:  # The first rollout fills caches.
            return fill()
        try:
            return self._capture(fill, policy, memory) if self._snapshot else self._watch(fill, policy)
        except cuda_graphs.WrongReplayError as error:
            self.capturing.give_up(error)
            return fill()
        except RuntimeError as error:
            self.capturing.give_up(error)
            return None

    def _is_stale(self) -> bool:
        if self._snapshot is None or not (changed := self._snapshot.changed()):
            return bool(self._graph and self._graph.is_freed)
        self._wasted_captures = self._wasted_captures + 1 if self._rollouts < _ROLLOUTS_TO_REPAY else 0
        if self._wasted_captures == _MAX_WASTED_CAPTURES:
            self.capturing.give_up(f"{changed[0]} keeps changing. Keep it in a tensor, changed in place.")
        return True

    def _watch(self, fill: Fill, policy: nn.Module) -> Rollout:
        """Collects a rollout uncaptured, and notes the Python state that it reads."""
        scanner = StateScanner()
        for layer in self._env.layers():
            scanner.add(layer, type(layer).__name__)
        scanner.add(self._env, "env")
        scanner.add(policy, "policy")
        watcher = Watcher(scanner, stops=False)
        rehearsal = cuda_graphs.rehearsing(self._device, refuse_waits=True)
        with rehearsal, _PauseInsideTorch(watcher), watcher.watching():
            columns = fill()

        self._snapshot = snapshot = scanner.snapshot
        snapshot.drop([entry for entry in snapshot.entries if _is_bookkeeping(entry)])
        if watcher.refusal:
            cause = watcher.refusal.partition(". To get")[0]  # The rest is advice for a loss.
            self.capturing.give_up(f"{cause}. Use only tensors and torch's random numbers in a step.")
        elif change := watcher.own_change():
            entry, line = change
            if isinstance(entry.value, Tensor):
                problem = f"replaces its tensor {entry.name}. Change it in place."
            else:
                problem = f"changes {entry}, which a replay would not. Keep it in a tensor, changed in place."
            self.capturing.give_up(f"{line or 'a step'} {problem}")
        return columns

    def _capture(self, fill: Fill, policy: nn.Module, memory: RecurrentState | None) -> Rollout:
        kept = self._recurrent_state = tree.map_leaves(Tensor.clone, memory.state) if memory else ()

        def rollout() -> Rollout:
            if memory is None:
                return fill()
            memory.state = kept
            columns = fill()
            memory.state = tree.map_leaves(Tensor.copy_, kept, memory.state)
            return columns

        found = _reachable_from([*self._env.layers(), self._env, policy])
        tensors = [x for x in found if isinstance(x, Tensor)]
        generators = [x for x in found if isinstance(x, torch.Generator)]
        self._graph, columns = cuda_graphs.capture(
            rollout, tensors + tree.leaves(kept), self._device, generators, must_repeat=True
        )
        return columns

    def _replay(self, graph: cuda_graphs.Graph, memory: RecurrentState | None) -> Rollout:
        if memory:  # An uncaptured rollout, such as the profiler's, leaves the state in other tensors.
            memory.state = tree.map_leaves(Tensor.copy_, self._recurrent_state, memory.state)
        return graph.replay()


class _PauseInsideTorch(TorchFunctionMode):
    """Pauses a watcher inside torch's operations, since a graph records whatever those launch."""

    def __init__(self, watcher: Watcher) -> None:
        super().__init__()
        self._watcher = watcher

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        was_paused, self._watcher.is_paused = self._watcher.is_paused, True
        try:
            return func(*args, **kwargs or {})
        finally:
            self._watcher.is_paused = was_paused


def _is_bookkeeping(entry: WatchedValue) -> bool:
    """Returns whether this is an attribute of Paceline's envs that each step changes and none depends on."""
    names = "._resets_and_steps", ".step_seconds", ".outcome_writer.latest"
    return entry.slot is not None and entry.label.endswith(names)


def _reachable_from(roots: Iterable[object]) -> list[object]:
    """Returns all that `roots` hold, at any depth of attributes and containers."""
    found, waiting = dict[int, object](), list(roots)
    while waiting:
        value = waiting.pop()
        if id(value) not in found and not isinstance(value, _NOT_SEARCHED):
            found[id(value)] = value
            waiting += _members(value)
    return list(found.values())


def _members(owner: object) -> Iterable[object]:
    if isinstance(owner, dict | list | tuple):
        return owner.values() if isinstance(owner, dict) else owner
    slots = [name for kind in type(owner).__mro__ for name in vars(kind).get("__slots__", ())]
    return [*(getattr(owner, name, None) for name in slots), *getattr(owner, "__dict__", {}).values()]
