"""Says when `workers=auto` may move a run's envs to workers: only where that cannot change the data.

This has the conditions that need no worker. `envs/spreading/` times the envs, and has workers prove the rest.
"""

import dataclasses
import sys
from collections.abc import Collection, Iterator
from pathlib import Path

import psutil

from paceline.algorithms.catalogue import ALGORITHMS
from paceline.collect.base import BaseCollector
from paceline.envs import references, user_files
from paceline.envs.calls import Call
from paceline.envs.scripted import names_code
from paceline.envs.serial import SerialEnv
from paceline.envs.sources import Reference, source_of
from paceline.envs.spreading import shared_state
from paceline.envs.spreading.spreader import Spreader
from paceline.envs.state.introspection import PLAIN_PACKAGES, SIMULATOR_PACKAGES, is_library, package_of
from paceline.launch import budget
from paceline.launch.request import Request
from paceline.runtime import machine
from paceline.specs import spaces, tree
from paceline.training.job import Job

_KNOWN_PACKAGES = PLAIN_PACKAGES | SIMULATOR_PACKAGES
# An object of these packages is only data, or a simulator that is wholly in memory.
_HARMLESS_PACKAGES = _KNOWN_PACKAGES | {
    *("builtins", "collections", "itertools", "functools", "datetime", "decimal", "fractions", "pathlib"),
    *("re", "random", "logging", "weakref", "pandas", "numba", "networkx", "shapely", "sklearn", "PIL"),
}
_CACHES = ("__slotnames__", "__warningregistry__", "__annotations__")  # Python adds these when it needs them.

_first_imported_by_a_run: dict[str, list[dict[str, int]]] = {}
"""Holds the members of these libraries' modules of envs, to tell a later run that they are untouched."""


@dataclasses.dataclass(frozen=True)
class AutoWorkers:
    """Answers a `Spreader`'s questions about a run that has so many `cores`.

    `imported` names the modules that there were before the run, which the caller's script may have changed.
    """

    request: Request
    job: Job
    collector: BaseCollector
    cores: int
    imported: Collection[str]
    has_callbacks: bool

    def attach(self) -> Spreader | None:
        """Gives the envs a `Spreader`, if `workers` is auto and this process steps them one by one."""
        envs, run = self.job.envs, self.job.settings.run
        if not envs or run.workers is not None or run.learners > 1 or min(self.cores, run.num_envs) < 2:
            return None
        env = envs.env.innermost_env
        acts_in_text = any(x.dtype == object for x in tree.leaves(spaces.zeros(env.action_space, 0)))
        if type(env) is not SerialEnv or env.resets_and_steps or acts_in_text:
            return None
        if (module := _module_of(env)) not in self.imported and is_library(module):
            _first_imported_by_a_run[module] = _members_of(module)
        return Spreader(env, envs.builder, self)

    def count_workers(self, step_seconds: float) -> int:
        settings, run = self.job.settings, self.job.settings.run
        steps_at_once = run.num_envs / run.env.action_repeat
        weights = sum(weight.numel() for update in self.job.updates for weight in update.loss.parameters())
        learning_seconds = budget.learning_seconds(settings, weights) * steps_at_once
        steps_left = (run.steps - self.collector.steps_collected) / steps_at_once
        # A worker needs less memory than this process, which has all the envs and torch. Half is left free.
        fit = machine.available_memory() // (2 * psutil.Process().memory_info().rss)
        most = min(self.cores - 1, fit)
        return budget.workers_for(step_seconds, learning_seconds, steps_left, run.num_envs, most)

    def find_obstacle(self, env: SerialEnv) -> str | None:
        return next(self._obstacles(env), None)

    def _obstacles(self, env: SerialEnv) -> Iterator[str]:
        if not isinstance(self.request.env, str):
            yield "the env is not given by name"
        if users := next(self._users_code(), None):
            yield f"your {users} could reach into the env's module"
        sources = self._sources_of(env)
        if module := self._touched_module(env, sources):
            yield f"your script has imported {module}, and may have changed it"
        yield from (f"{path.name} writes files" for path, source in sources.items() if source.writes_files)
        kwargs = self.job.settings.run.env.env_kwargs or {}
        given = [name for name, value in kwargs.items() if not isinstance(value, str | int | float | None)]
        if found := shared_state.find_in(sources, given):
            yield found
        if "human" in (getattr(layer, "render_mode", None) for layer in env.layers()):
            yield "the env draws in a window"
        if tracker := self.job.envs and self.job.envs.env.state_tracker:
            yield from (f"the envs share {name}" for name in tracker.shared_changes())
            handles = [
                kind for kind in tracker.opaque_classes() if package_of(kind) not in _HARMLESS_PACKAGES
            ]
            yield from (f"the env holds a {kind.__name__}, which may allow no copy" for kind in handles)

    def _users_code(self) -> Iterator[str]:
        """Yields each kind of the user's code that would go on running in this process. Wrappers move."""
        if self.has_callbacks:
            yield "callback"
        if self.request.algorithm.name not in ALGORITHMS:
            yield "algorithm"
        values = self.job.settings.flat()
        for name, declared in self.job.settings.described().items():
            value = values[name]
            is_the_env = isinstance(value, str) and value == self.request.env
            if declared.code and name != "wrappers" and value is not declared.default and not is_the_env:
                entries = value if isinstance(value, tuple | list) else [value]
                yield from (f"--{name.replace('_', '-')}" for entry in entries if _is_users(entry))

    def _sources_of(self, env: SerialEnv) -> dict[Path, user_files.Source]:
        """Returns the files of the env and its wrappers, and the user's files that those import."""
        kinds = {kind for layer in env.layers() for kind in type(layer).__mro__}
        unknown = [x for x in kinds if package_of(x) not in (*_KNOWN_PACKAGES, *sys.stdlib_module_names)]
        places = {getattr(sys.modules.get(kind.__module__), "__file__", None) or "" for kind in unknown}
        if isinstance(source_of(self.request.env), Reference):
            places.add(str(self.request.env).rpartition(":")[0])
        found = (user_files.sources_behind(place) for place in sorted(places) if place)
        return {path: source for sources in found for path, source in sources.items()}

    def _touched_module(self, env: SerialEnv, files: Collection[Path]) -> str | None:
        """Returns a module of the env's that was there before the run. A worker would import it afresh."""
        users = [name for path, name in references.modules_by_file().items() if path in files]
        classes = [type(layer).__module__ for layer in env.layers()]
        users += [name for name in classes if name == "__main__"]
        module = _module_of(env)
        if is_library(module) and not module.startswith("paceline."):
            users += [module] if _first_imported_by_a_run.get(module) != _members_of(module) else []
        return next((name for name in users if name in self.imported), None)


def _is_users(entry: object) -> bool:
    """Returns whether an entry of a setting that takes code is the user's, and not built in or a run."""
    code = entry.code if isinstance(entry, Call) else entry
    if isinstance(code, str):
        return names_code(code)
    return code is not None and not str(getattr(code, "__module__", "")).startswith("paceline.")


def _module_of(env: SerialEnv) -> str:
    return type(getattr(env.envs[0], "unwrapped", env.envs[0])).__module__


def _members_of(name: str) -> list[dict[str, int]]:
    """Returns the identity of all that a module and its classes hold."""
    members = getattr(sys.modules.get(name), "__dict__", {})
    scopes = [members, *(vars(x) for x in members.values() if isinstance(x, type))]
    return [{key: id(x) for key, x in scope.items() if key not in _CACHES} for scope in scopes]
