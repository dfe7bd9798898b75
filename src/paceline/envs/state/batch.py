"""Saves and restores the plain state of a batch of envs, in whichever processes they run, or mirrors it.

Each single env is saved separately, so that it can be restored under another number of workers. The rest of
a process's batch, such as its transforms or a simulator that steps all envs at once, is saved as one.
"""

import functools
import sys
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Protocol, TypedDict

import gymnasium

from paceline.envs.base import BatchedEnv, Result, layers_of, log
from paceline.envs.parallel import ParallelEnv
from paceline.envs.serial import SerialEnv
from paceline.envs.state import introspection
from paceline.envs.state.attributes import SavedAttributes, Tracker
from paceline.envs.state.introspection import CODE, package_of, variables_used_by
from paceline.envs.state.object_graph import Cache, ObjectGraph
from paceline.envs.state.restore_report import RestoreReport
from paceline.envs.teams.env import TeamEnv

_MAX_FUNCTIONS = 500
_MIN_INTERVAL = 50


class ProcessState(TypedDict):
    """Holds the state of the envs in one process, as a checkpoint stores it."""

    ids: tuple[int, int]
    """Has the index of the first env, and the number of envs."""
    arguments: int
    """Is a digest of the `env_kwargs`."""
    singles: list[SavedAttributes]
    batch: SavedAttributes
    globals: dict[str, int]
    """Has the digests of the global variables that have changed."""


class Envs(Protocol):
    """Describes a `BatchedEnv` or a collector, which can both call a function on each process's envs."""

    def in_each_process(self, function: Callable[..., Result], /, *args: object) -> list[Result]: ...


def track(envs: Envs) -> None:
    """Starts tracking: the envs' present state counts as the state that they were built with."""
    envs.in_each_process(_track)


def save(envs: Envs, only_first: bool = False) -> list[ProcessState]:
    """Returns each process's state, or nothing for envs that are not tracked."""
    states: list[ProcessState] = []
    for state in filter(None, envs.in_each_process(_save, only_first)):
        # A batch that has spread its envs over workers is stored as if it had them all.
        if states and 0 < len(states[-1]["singles"]) < states[-1]["ids"][1]:
            states[-1]["singles"] += state["singles"]
        else:
            states.append(state)
    return states


def restore(envs: Envs, states: Sequence[ProcessState]) -> RestoreReport:
    """Restores the attributes. An env without a state of its own in `states` gets another env's."""
    return RestoreReport.join(envs.in_each_process(_restore, states))


def restore_afresh(envs: Envs, states: Sequence[ProcessState]) -> RestoreReport:
    """Restores the attributes of envs that are about to start new episodes from their seeds."""
    return RestoreReport.join(envs.in_each_process(_restore_afresh, states)) if states else RestoreReport()


class _GlobalVariables:
    """Watches the globals and closure variables that `functions`, the graph's code and their callees use.

    These belong to the whole process, so they are not restored. But the user is told if they have changed.
    """

    def __init__(self, functions: Iterable[types.FunctionType], graph: ObjectGraph, cache: Cache) -> None:
        self._graph, self._functions = graph, list(dict.fromkeys([*functions, *graph.functions()]))
        for function in self._functions:  # the list grows
            if len(self._functions) < _MAX_FUNCTIONS:
                called = introspection.user_functions(variables_used_by(function).values())
                self._functions += [x for x in called if x not in self._functions]
        self.initial = self._digests(cache)
        self.packages = {_package_of_value(value) for value in self._used().values()}
        """Holds the packages that the functions call, or whose objects they use."""

    def save(self, cache: Cache) -> dict[str, int]:
        """Returns the digests of the variables that have changed."""
        return {name: x for name, x in self._digests(cache).items() if x != self.initial.get(name)}

    def compare(self, saved: Mapping[str, int]) -> RestoreReport:
        """Reports each variable as lost that does not have its `saved` digest."""
        digests = self._digests({}) if saved else {}
        lost = [name for name, digest in saved.items() if digests.get(name, digest) != digest]
        return RestoreReport(is_whole=not lost, lost=lost)

    def _digests(self, cache: Cache) -> dict[str, int]:
        data = {name: value for name, value in self._used().items() if not isinstance(value, CODE)}
        return {name: self._graph.digest_of(value, cache) for name, value in data.items()}

    def _used(self) -> dict[str, object]:
        return {name: x for used in map(variables_used_by, self._functions) for name, x in used.items()}


class CallbackState:
    """Saves and restores the attributes of callbacks that are objects. Build it before their first call."""

    def __init__(self, callbacks: Sequence[object]) -> None:
        code = [_code_of(callback) for callback in callbacks]
        owners = [getattr(one, "__self__", one) for one in code]
        self._tracker = Tracker([one for one in owners if introspection.is_simple(type(one), ())], {})
        functions = [function for one in code for function in introspection.functions_of(one)]
        self._globals = _GlobalVariables(functions, self._tracker.graph, {})

    def save(self) -> tuple[SavedAttributes, dict[str, int]]:
        return self._tracker.save({}), self._globals.save({})

    def restore(self, saved: tuple[SavedAttributes, dict[str, int]]) -> RestoreReport:
        """Restores the callbacks that are given again. The others do not count as lost."""
        attributes = saved[0]
        given = {path: x for path, x in attributes["digests"].items() if self._tracker.has_root_of(path)}
        hidden = [name for name in attributes["hidden"] if self._tracker.has_root_of(name)]
        report = self._tracker.restore({**attributes, "digests": given, "hidden": hidden}, {})
        report.rebuilt = []  # the caller built the callbacks, and may have meant them to differ
        return RestoreReport.join([report, self._globals.compare(saved[1])])


class BatchTracker:
    """Tracks the part of a batch that is in this process."""

    def __init__(self, env: BatchedEnv) -> None:
        self._ids, inner, cache = (env.first_env_id, env.num_envs), env.innermost_env, Cache()
        singles = single_envs(inner)
        self._inner, self._trackers_of_singles = inner, [Tracker(layers, cache) for layers in singles]
        roots, others = list[object](env.transform_chain()), [layer for layers in singles for layer in layers]
        if isinstance(inner, ParallelEnv):  # its workers track their own envs
            others.append(inner)
        else:
            roots += [inner] if singles else [inner, *inner.layers()]
        # A robot simulator's tensors go with physics that cannot be saved. Its counters drive its curricula.
        self._batch = Tracker(roots, cache, others, only_numbers=bool(inner.as_robot))
        first = (self._singles[0] if singles else self._batch).graph
        self._globals = _GlobalVariables(self._batch.graph.functions(), first, cache)
        self._arguments = ObjectGraph([], cache).digest_of(sorted((env.built_from or {}).items()), {})
        packages = {package_of(base) for layer in inner.layers() for base in type(layer).__mro__}
        # A simulator such as PyBullet keeps state that no attribute leads to.
        self._has_no_hidden_state = all(map(_keeps_no_state, packages | self._globals.packages))
        self.cost = sum(tracker.cost for tracker in (*self._singles, self._batch))
        self.restored: Sequence[ProcessState] = ()

    @property
    def _singles(self) -> list[Tracker]:
        """Lists the trackers of the single envs that have not moved to workers."""
        spreader = self._inner.spreader if isinstance(self._inner, SerialEnv) else None
        return self._trackers_of_singles[: spreader.envs_here if spreader else None]

    def shared_changes(self) -> list[str]:
        """Names what has changed and is not one env's own: globals, classes and objects that several hold."""
        cache, (first, *others) = Cache(), [tracker.graph for tracker in self._trackers_of_singles]
        changes = list(self._globals.save(cache))
        for path, value in first.objects.items():
            if isinstance(value, type) or any(id(value) in other.paths for other in others):
                now, before = (
                    {name: part.digest for name, part in parts.items()}
                    for parts in (first.parts_of(path, cache), first.initial_parts[path])
                )
                changes += [path.removeprefix("class ")] if now != before else []
        return changes

    def constants(self) -> dict[str, object]:
        """Returns digests of the globals and the classes' variables that the envs were built with."""
        graph = self._singles[0].graph
        # A space makes its RNG only when that is first used.
        spaces = tuple(path for path, value in graph.objects.items() if isinstance(value, gymnasium.Space))
        of_classes = {
            path.removeprefix("class "): [part.digest for part in parts.values()]
            for path, parts in graph.initial_parts.items()
            if path.startswith("class ") and not path.startswith(spaces)
        }
        return {**self._globals.initial, **of_classes}

    def opaque_classes(self) -> list[type]:
        """Returns the classes of the objects in the first env whose state no attribute leads to."""
        objects = self._singles[0].graph.reachable_parts({}).values()
        return [kind for parts in objects for part in parts.values() for kind in part.info.opaque_classes]

    def save(self, only_first: bool) -> ProcessState:
        cache = Cache()
        return ProcessState(
            ids=self._ids,
            arguments=self._arguments,
            singles=[tracker.save(cache) for tracker in self._singles[: 1 if only_first else None]],
            batch=self._batch.save(cache),
            globals=self._globals.save(cache),
        )

    def restore(self, states: Sequence[ProcessState]) -> RestoreReport:
        self.restored, cache, (first, count) = states, Cache(), self._ids
        by_id = {state["ids"][0] + i: x for state in states for i, x in enumerate(state["singles"])}
        similar = [state for state in states if bool(state["singles"]) == bool(self._singles)] or states
        own = next((state for state in similar if tuple(state["ids"]) == self._ids), None)
        state = own or similar[first // count % len(similar)]
        has_new_arguments = state["arguments"] != self._arguments
        reports, spares = [], list(by_id.values())
        for number, tracker in enumerate(self._singles if spares else (), first):
            single = by_id.get(number) or spares[number % len(spares)]
            reports.append(tracker.restore(single, cache, has_new_arguments))
        if state["ids"][1] == count:
            reports.append(self._batch.restore(state["batch"], cache, has_new_arguments))
        else:
            reports.append(self._batch.restore_numbers(state["batch"], cache))
        is_whole = own is not None and self._has_no_hidden_state
        return RestoreReport.join(
            [*reports, self._globals.compare(state["globals"]), RestoreReport(is_whole=is_whole)]
        )


def cost_of(env: BatchedEnv) -> int:
    """Estimates the microseconds that saving this process's envs takes, from the size of their state."""
    return env.state_tracker.cost if env.state_tracker else 0


def _track(env: BatchedEnv) -> None:
    env.state_tracker = None if isinstance(env, ParallelEnv) else BatchTracker(env)


def _save(env: BatchedEnv, only_first: bool) -> ProcessState | None:
    tracker = None if only_first and env.first_env_id else env.state_tracker
    return tracker.save(only_first) if tracker else None


def _restore(env: BatchedEnv, states: Sequence[ProcessState]) -> RestoreReport:
    return tracker.restore(states) if (tracker := env.state_tracker) and states else RestoreReport()


def _restore_afresh(env: BatchedEnv, states: Sequence[ProcessState]) -> RestoreReport:
    if env.awaits_seeded_reset:  # the saved attributes may need handles that the first reset makes
        seeds = env.seeds
        env.reset()
        env.seed(seeds)
    return _restore(env, states)


def restore_again_here(env: BatchedEnv) -> None:
    """Undoes what has been done to this process's envs since the last `restore`, at most once."""
    if (tracker := env.state_tracker) and tracker.restored:
        tracker.restore(tracker.restored)
        tracker.restored = ()


def single_envs(env: BatchedEnv) -> list[list[object]]:
    """Returns each env's layers, if the batch steps its envs one by one."""
    if isinstance(env, SerialEnv):
        return [layers_of(single) for single in env.envs]
    return env.adapter.layers() if isinstance(env, TeamEnv) and env.adapter.steps_singly else []


def _package_of_value(value: object) -> str:
    if isinstance(value, types.ModuleType):
        return value.__name__.partition(".")[0]
    is_code = isinstance(value, CODE) and hasattr(value, "__module__")
    return package_of(value if is_code else type(value))


def _keeps_no_state(package: str) -> bool:
    is_stdlib = package in sys.stdlib_module_names and "ctypes" not in package
    return is_stdlib or package in introspection.PLAIN_PACKAGES or not introspection.is_library(package)


def _code_of(callback: object) -> object:
    """Returns the callable inside a `partial` or a setting's `Call`, or else `callback` itself."""
    if isinstance(callback, functools.partial):
        return callback.func
    return vars(callback)["code"] if type(callback).__module__ == "paceline.envs.calls" else callback


class Mirror:
    """Copies the first training env's attributes to `spare`, from which hindsight asks for rewards."""

    def __init__(self, spare: BatchedEnv) -> None:
        track(spare)
        self._spare, self._applied, self._has_warned = spare, object(), False
        self.latest: Callable[[], Sequence[ProcessState]] = tuple
        """Returns the first training env's state, as the same object until there is a newer state."""
        self.interval = max(_MIN_INTERVAL, cost_of(spare) // 2)
        """Counts the steps between copies. It grows with the state, so that copying stays cheap."""

    def follow(self, env: BatchedEnv) -> None:
        """Takes the state from `env` every `interval` steps, and after each `set_attr` or `call`."""
        cached: dict[tuple[int, int], Sequence[ProcessState]] = {}

        def latest() -> Sequence[ProcessState]:
            if (now := (env.resets_and_steps // self.interval, env.calls_and_sets)) not in cached:
                cached.clear()
                cached[now] = save(env, only_first=True)
            return cached[now]

        self.latest = latest

    def refresh(self) -> None:
        """Restores the latest state into the spare env, unless the spare has it already."""
        if (states := self.latest()) is self._applied:
            return
        self._applied, lost = states, restore(self._spare, states).lost
        if lost and not self._has_warned:
            self._has_warned = True
            log.warning(
                "Hindsight asks a copy of the env for rewards, and these changes cannot be passed on to it: "
                "%s. If compute_reward depends on them, use --workers 0.",
                ", ".join(lost),
            )
