"""Reads and writes the attributes of objects, and inspects their code, without running any of it."""

import contextlib
import enum
import functools
import inspect
import sys
import types
from collections.abc import Callable, Collection, Iterable, Iterator
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import TypeVar

import gymnasium

from paceline.envs.base import BatchedEnv, Step
from paceline.envs.state import safe_values

PLAIN_PACKAGES = {"paceline", "gymnasium", "pettingzoo", "minigrid", "mpe2", "numpy", "scipy", "torch"}
"""Lists the packages whose whole state can be reached through an env's attributes."""
SIMULATOR_PACKAGES = {
    *("mujoco", "dm_control", "dm_env", "Box2D", "ale_py", "envpool"),
    *("pybullet_utils", "pygame", "glfw", "gym"),
}
"""Lists the packages whose state is behind handles, and comes back when an episode is replayed."""
CODE = (FunctionType, MethodType, BuiltinFunctionType, functools.partial, type, ModuleType)

# These attributes are not state: they describe an env, or belong to the process that runs it.
_GYMNASIUM_METADATA = {"spec", "_cached_spec", "_saved_kwargs", "metadata", "_metadata"}
_BATCH_BOOKKEEPING = {
    *("seeds", "awaits_seeded_reset", "_resets_and_steps", "_bound_steps", "calls_and_sets", "closed"),
    *("thawing", "built_from", "state_tracker", "checked_step", "reset"),
    *("built_with", "outcome_writer", "_outliers", "_watched", "_untouched_valid", "_logged", "first_env_id"),
    *("step_seconds", "spreader", "compiled"),
}
_SPACE_STATE = ("_np_random", "spaces", "feature_space", "low", "high", "n")
_HEAP_TYPE_FLAG = 1 << 9

T = TypeVar("T")


def _cached_by_class(function: Callable[[type], T]) -> Callable[[type], T]:
    return functools.lru_cache(1024)(function)  # whose own type does not take a class


def package_of(code: object) -> str:
    """Returns the package that defines a class or a function. Some of SWIG's classes name none."""
    return str(getattr(code, "__module__", "builtins")).partition(".")[0]


@functools.cache
def is_library(module: str) -> bool:
    """Returns whether a module is Python's, Paceline's or an installed package's, and not the user's."""
    package = module.partition(".")[0]
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    return package in sys.stdlib_module_names or package == "paceline" or "-packages" in file


def is_simple(kind: type, packages: Collection[str]) -> bool:
    """Returns whether instances keep all their state in attributes. Of libraries, only `packages` count."""
    if kind is types.SimpleNamespace:
        return True
    is_known = package_of(kind) in packages or not is_library(package_of(kind))
    is_constant = issubclass(kind, enum.Enum | gymnasium.envs.registration.EnvSpec)
    return is_known and not is_constant and _is_pure_python(kind)


def may_create(kind: type, packages: Collection[str]) -> bool:
    """Returns whether an instance can be made from data, and dropped again, without running its code."""
    if issubclass(kind, enum.Enum) or (issubclass(kind, tuple) and hasattr(kind, "_fields")):
        return True
    is_internal = package_of(kind) in ("paceline", "torch")
    return is_simple(kind, packages) and not (is_internal or hasattr(kind, "__del__"))


def attributes_of(owner: object) -> dict[str, object]:
    """Returns all that an instance has in its `__dict__` and its slots."""
    found = dict(getattr(owner, "__dict__", {}))
    for name, slot in _slots_of(type(owner)).items():
        with contextlib.suppress(AttributeError):  # the slot is not set
            found[name] = slot.__get__(owner)
    return found


def state_of(owner: object) -> dict[str, object]:
    """Returns the attributes of an instance or a class that count as state."""
    if isinstance(owner, type):
        return {
            name: value
            for name, value in vars(owner).items()
            if not (name.startswith(("__", "_abc_", "_is_")) or name in _GYMNASIUM_METADATA)
            and not (isinstance(value, type) or hasattr(type(value), "__get__"))
        }
    found, skipped = attributes_of(owner), _skipped_attributes(type(owner))
    if isinstance(owner, gymnasium.Space):
        return {name: found[name] for name in _SPACE_STATE if name in found}
    return {name: x for name, x in found.items() if name not in skipped and not name.startswith("__")}


def may_set(owner: object, name: str) -> bool:
    """Returns whether `name` can hold state: it is not skipped, and is neither a method nor a property."""
    if not name.isidentifier() or name.startswith("__") or name in _skipped_attributes(type(owner)):
        return False
    if isinstance(owner, gymnasium.Space) or safe_values.names_a_resource(name):
        return name in _SPACE_STATE
    inherited = inspect.getattr_static(owner if isinstance(owner, type) else type(owner), name, None)
    is_data = isinstance(inherited, types.MemberDescriptorType | functools.cached_property)
    return is_data or not hasattr(type(inherited), "__get__")


def set_attribute(owner: object, name: str, value: object) -> None:
    """Sets an attribute without calling the owner's `__setattr__`."""
    if isinstance(owner, type):
        type.__setattr__(owner, name, value)
    elif slot := _slots_of(type(owner)).get(name):
        slot.__set__(owner, value)
    else:
        vars(owner)[name] = value


def delete_attribute(owner: object, name: str) -> None:
    if isinstance(owner, type):
        type.__delattr__(owner, name)
    elif slot := _slots_of(type(owner)).get(name):
        slot.__delete__(owner)
    else:
        del vars(owner)[name]


def user_classes(objects: Iterable[object]) -> list[type]:
    """Returns the user's own classes among these objects' classes and their bases."""
    bases = dict.fromkeys(base for one in objects for base in type(one).__mro__)
    return [base for base in bases if not is_library(package_of(base))]


def functions_of(owner: object) -> Iterator[FunctionType]:
    """Yields the functions that a class defines, or the function behind a callable."""
    for value in vars(owner).values() if isinstance(owner, type) else [owner]:
        inner = value.fget if isinstance(value, property) else value
        inner = inner.func if isinstance(inner, functools.partial) else inner
        inner = inner.__func__ if isinstance(inner, MethodType | classmethod | staticmethod) else inner
        if isinstance(inner, FunctionType):
            yield inner


def user_functions(owners: Iterable[object]) -> list[FunctionType]:
    """Returns the user's own functions among those of these classes and callables."""
    return [x for owner in owners for x in functions_of(owner) if not is_library(str(x.__module__))]


def string_literals(code: object) -> set[str]:
    """Returns the strings among a code object's constants, at any depth."""
    if isinstance(code, str):
        return {code}
    inside = code.co_consts if isinstance(code, types.CodeType) else code
    return set().union(*map(string_literals, inside)) if isinstance(inside, tuple | frozenset) else set()


def variables_used_by(function: FunctionType) -> dict[str, object]:
    """Returns the globals, closure variables and members of user modules that a function names."""
    names, pending = set[str](), [function.__code__]
    while pending:
        code = pending.pop()
        names.update(code.co_names)
        pending += [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    found = {name: function.__globals__[name] for name in sorted(names & function.__globals__.keys())}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # the variable is not bound yet
            found[name] = cell.cell_contents
    for name, owner in list(found.items()):
        is_user_class = isinstance(owner, type) and not is_library(package_of(owner))
        if is_user_class or (isinstance(owner, ModuleType) and not is_library(owner.__name__)):
            found |= {f"{name}.{key}": vars(owner)[key] for key in sorted(names & vars(owner).keys())}
    return found


@_cached_by_class
def _slots_of(kind: type) -> dict[str, types.MemberDescriptorType]:
    members = (pair for base in kind.__mro__ if "__slots__" in vars(base) for pair in vars(base).items())
    return {name: member for name, member in members if isinstance(member, types.MemberDescriptorType)}


@_cached_by_class
def _is_pure_python(kind: type) -> bool:
    """Returns whether no base class but `object` is written in C, where it could keep hidden state."""
    makers = [vars(base)["__new__"] for base in kind.__mro__[:-1] if "__new__" in vars(base)]
    is_heap_type = all(base.__flags__ & _HEAP_TYPE_FLAG for base in kind.__mro__[:-1])
    return is_heap_type and not any(isinstance(maker, BuiltinFunctionType) for maker in makers)


@_cached_by_class
def _skipped_attributes(kind: type) -> set[str]:
    skipped = {"info"} if kind is Step else _BATCH_BOOKKEEPING if issubclass(kind, BatchedEnv) else set()
    has_metadata = any(package_of(base) in ("gymnasium", "pettingzoo") for base in kind.__mro__)
    return skipped | _GYMNASIUM_METADATA if has_metadata else skipped
