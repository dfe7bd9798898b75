"""A whole rollout as one CUDA graph, for a simulator that says that this is safe."""

import functools
import logging
import operator
import types
from collections.abc import Callable

import torch
from torch import Tensor, nn

from paceline import cuda_graphs, tree
from paceline.collect.columns import Rollout
from paceline.collect.policy_actor import Memory
from paceline.envs import BatchedEnv
from paceline.envs.outcomes import OutcomeWriter
from paceline.tree import Tree

_WARM_UP_ROLLOUTS = 2
_CONTAINERS = (dict, list, tuple)
# An `OutcomeWriter` keeps the latest `info`, which no step reads.
_NOT_SEARCHED = (type, types.ModuleType, logging.Logger, OutcomeWriter)


class RolloutGraph:
    """Collects the first rollouts uncaptured, to see that they suit a graph, and replays the later ones."""

    def __init__(self, env: BatchedEnv) -> None:
        self._env, self.capturing = env, cuda_graphs.Capturing("A rollout")
        self._made_for: object = None
        self._graph: cuda_graphs.Graph | None = None
        self._recurrent_state: Tree = None  # the tensors in which the graph keeps it
        self._warm_ups = 0

    def __call__(
        self, fill: Callable[[], Rollout], policy: nn.Module, memory: Memory | None
    ) -> Rollout | None:
        """Returns what `fill()` would. None means that it failed part-way, so the envs need a reset."""
        # A graph holds the simulator's Python values as they were, so setting one calls for another graph.
        made_for = (memory, policy, self._env.innermost_env.calls_and_sets)
        is_stale = self._graph and (self._graph.is_freed or self._attributes.first_replaced())
        if is_stale or made_for != self._made_for:
            self._made_for, self._graph, self._warm_ups = made_for, None, 0
        if self._graph:
            return self._replay(self._graph, memory)
        try:
            if self._warm_ups < _WARM_UP_ROLLOUTS:
                return self._warm_up(fill, policy)
            return self._capture(fill, policy, memory)
        except cuda_graphs.WrongReplayError as error:
            self.capturing.give_up(error)
        except RuntimeError as error:
            if self._warm_ups == 1:
                raise  # the first is a rollout like any other
            self.capturing.give_up(error)
            return None
        return fill()

    def _warm_up(self, fill: Callable[[], Rollout], policy: nn.Module) -> Rollout:
        self._warm_ups += 1
        is_last, before = self._warm_ups == _WARM_UP_ROLLOUTS, _Attributes(self._env, policy)
        with cuda_graphs.rehearsing(self._env.device, refuse_waits=is_last):
            columns = fill()
        # A replay would read the old tensor for ever, and so start each rollout from the same state.
        if is_last and (name := before.first_replaced()):
            self.capturing.give_up(f"a step replaces its tensor {name}. Change it in place.")
        return columns

    def _capture(self, fill: Callable[[], Rollout], policy: nn.Module, memory: Memory | None) -> Rollout:
        kept = self._recurrent_state = tree.map_leaves(Tensor.clone, memory.state) if memory else ()

        def rollout() -> Rollout:
            if memory is None:
                return fill()
            memory.state = kept
            columns = fill()
            memory.state = tree.map_leaves(Tensor.copy_, kept, memory.state)
            return columns

        self._attributes = found = _Attributes(self._env, policy)
        self._graph, columns = cuda_graphs.capture(
            rollout, found.tensors + tree.leaves(kept), self._env.device, found.generators, must_repeat=True
        )
        return columns

    def _replay(self, graph: cuda_graphs.Graph, memory: Memory | None) -> Rollout:
        if memory:  # an uncaptured rollout, such as the profiler's, leaves the state in other tensors
            memory.state = tree.map_leaves(Tensor.copy_, self._recurrent_state, memory.state)
        return graph.replay()


class _Attributes:
    """The tensors and generators that an env and a policy hold, at any depth of attributes and containers."""

    def __init__(self, env: BatchedEnv, policy: nn.Module) -> None:
        self.tensors: list[Tensor] = []
        self.generators: list[torch.Generator] = []
        self._slots: list[tuple[str, Callable[[], object], int]] = []
        self._seen: set[int] = set()
        for root in (*env.layers(), env, policy):
            self._search(root, "")

    def first_replaced(self) -> str | None:
        """Returns the name of a tensor that has been replaced or moved since, if there is one."""
        for name, look_up, address in self._slots:
            try:
                value = look_up()
            except (LookupError, AttributeError):
                return name
            if not isinstance(value, Tensor) or value.data_ptr() != address:
                return name
        return None

    def _search(self, owner: object, path: str) -> None:
        if id(owner) in self._seen or isinstance(owner, _NOT_SEARCHED):
            return
        self._seen.add(id(owner))
        for key, value in _members(owner).items():
            if isinstance(value, Tensor):
                get = operator.getitem if isinstance(owner, _CONTAINERS) else getattr
                look_up = functools.partial(get, owner, key)
                self._slots.append((f"{path}{key}", look_up, value.data_ptr()))
                self.tensors += [] if _is_expanded(value) else [value]  # which cannot be written to
            elif isinstance(value, torch.Generator):
                self.generators += [] if value in self.generators else [value]
            else:
                self._search(value, f"{path}{key}.")


def _members(owner: object) -> dict[object, object]:
    if isinstance(owner, _CONTAINERS):
        return owner if isinstance(owner, dict) else dict(enumerate(owner))
    slots = [name for kind in type(owner).__mro__ for name in vars(kind).get("__slots__", ())]
    return {name: getattr(owner, name, None) for name in slots} | getattr(owner, "__dict__", {})


def _is_expanded(tensor: Tensor) -> bool:
    return any(size > 1 and not stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
