"""Which objects and which text count as an env's plain state."""

import enum
import functools
import inspect
import os
import re
import sys
import types
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import TypeVar

import gymnasium

# Words, and punctuation that means nothing to a file system, a shell or an importer.
_WORDS = re.compile(r"(?!-)(?:[\w +,=#%!?-]|(?<=\w)[.:](?= |$))*+")
_NUMBERS = re.compile(r"[(\[][-+\d\s.,e()\[\]]*|\d{4}-\d\d-\d\d[T ][\d:.+]+")  # str(array), or a time
_NAMES_A_PLACE = re.compile(
    r"(?i)(path|(?<!pro)file|filename|fname|dir|directory|folder"
    r"|(?<![a-z])(url|host|address|cmd|script|module|source))s?(?![a-z])"
)
_NAMES_A_RESOURCE = re.compile(r"(?i)(^|_)(fd|fileno|pid|port|handle)$")
_POINTERS = range(2**46, 2**48)  # where 64-bit systems put the heap and shared libraries

# Attributes that describe an env, or that belong to the process that runs it.
_OF_GYMNASIUM = {"spec", "_cached_spec", "_saved_kwargs", "metadata", "_metadata"}
_OF_A_BATCH = {
    *("seeds", "awaits_seeded_reset", "resets_and_steps", "calls_and_sets", "closed", "thawing"),
    *("built_from", "state_tracker", "checked_step", "reset"),
    *("built_with", "outcome_writer", "_outliers", "_watched", "_untouched_valid", "_logged", "first_env_id"),
}
_OF_A_SPACE = ("_np_random", "spaces", "feature_space", "low", "high", "n")

PLAIN_PACKAGES = {"paceline", "gymnasium", "pettingzoo", "minigrid", "mpe2", "numpy", "scipy", "torch"}
"""These keep no state that an env's attributes do not lead to."""
SIMULATOR_PACKAGES = {
    *("mujoco", "dm_control", "dm_env", "Box2D", "ale_py", "envpool"),
    *("pybullet_utils", "pygame", "glfw", "gym"),
}
"""An env holds handles of these, whose state comes back when its episode is replayed."""

Result = TypeVar("Result")

FUNCTIONS = (types.FunctionType, types.MethodType, types.BuiltinFunctionType, functools.partial)


def _is_words(text: str) -> bool:
    return bool(_WORDS.fullmatch(text) or _NUMBERS.fullmatch(text))


def _per_class(function: Callable[[type], Result]) -> Callable[[type], Result]:
    """Caches a function of a class."""
    return functools.lru_cache(1024)(function)


def is_harmless(text: str) -> bool:
    """Returns whether it is mere words. A checkpoint must not hand an env a path, a command or an address."""
    return _is_words(text) and not os.path.lexists(text)


def may_restore_text(attribute: str, text: str, own_words: Collection[str]) -> bool:
    """Returns whether a checkpoint may put `text` in `attribute`.

    A word that the env's code spells out is still data if a file happens to have that name, as "train" may,
    or if the attribute is named like a place, as `dir` is for a direction. It is refused if both are so.
    """
    if text in own_words and _is_words(text):
        return may_hold_text(attribute) or not os.path.lexists(text)
    return may_hold_text(attribute) and is_harmless(text)


def words_in(code: object) -> set[str]:
    """Returns the text among a code object's constants."""
    if isinstance(code, str):
        return {code}
    inside = code.co_consts if isinstance(code, types.CodeType) else code
    return set().union(*map(words_in, inside)) if isinstance(inside, tuple | frozenset) else set()


def may_hold_text(attribute: str) -> bool:
    """Under some names, even one word could send an env to another file."""
    return not _NAMES_A_PLACE.search(attribute)


def names_a_resource(attribute: str) -> bool:
    """The number of a file, a process or a port would lead to another one after a restart."""
    return bool(_NAMES_A_RESOURCE.search(attribute))


def looks_like_a_pointer(number: int) -> bool:
    """An address in C's memory means nothing in another process."""
    return number in _POINTERS and not number % 8


def package_of(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


@functools.cache
def is_library(module: str) -> bool:
    """Whether it is Python's, Paceline's or an installed package's, rather than the user's own."""
    package = module.partition(".")[0]
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    return package in sys.stdlib_module_names or package == "paceline" or "-packages" in file


def is_simple(kind: type, packages: Collection[str]) -> bool:
    """Whether all that its instances hold is in their attributes. Of libraries, only `packages` count."""
    if kind is types.SimpleNamespace:
        return True
    is_known = package_of(kind) in packages or not is_library(package_of(kind))
    return (
        is_known
        and not issubclass(kind, enum.Enum | gymnasium.envs.registration.EnvSpec)
        and _has_no_storage_in_c(kind)
    )


def attributes_of(owner: object, whole: bool = False) -> dict[str, object]:
    """Returns an instance's or a class's own data. Unless `whole`, what is not state is left out."""
    if isinstance(owner, type):
        return {
            name: value
            for name, value in vars(owner).items()
            if not (name.startswith(("__", "_abc_", "_is_")) or name in _OF_GYMNASIUM)
            and not (isinstance(value, type) or hasattr(type(value), "__get__"))
        }
    found = dict(getattr(owner, "__dict__", {}))
    for name, slot in slots_of(type(owner)).items():
        try:
            found[name] = slot.__get__(owner)
        except AttributeError:  # it is not set
            continue
    if whole:
        return found
    if isinstance(owner, gymnasium.Space):
        return {name: found[name] for name in _OF_A_SPACE if name in found}
    skipped = _skipped(type(owner))
    return {name: x for name, x in found.items() if name not in skipped and not name.startswith("__")}


def may_set(owner: object, name: str) -> bool:
    """Whether `name` is free for data: neither left out of the state, nor a method or a property."""
    if not name.isidentifier() or name.startswith("__") or name in _skipped(type(owner)):
        return False
    if isinstance(owner, gymnasium.Space) or names_a_resource(name):
        return name in _OF_A_SPACE
    inherited = inspect.getattr_static(owner if isinstance(owner, type) else type(owner), name, None)
    is_data = isinstance(inherited, types.MemberDescriptorType | functools.cached_property)
    return is_data or not hasattr(type(inherited), "__get__")


def set_attribute(owner: object, name: str, value: object) -> None:
    """This runs none of the owner's code, such as a `__setattr__`."""
    if isinstance(owner, type):
        type.__setattr__(owner, name, value)
    elif slot := slots_of(type(owner)).get(name):
        slot.__set__(owner, value)
    else:
        vars(owner)[name] = value


def delete_attribute(owner: object, name: str) -> None:
    if isinstance(owner, type):
        type.__delattr__(owner, name)
    elif slot := slots_of(type(owner)).get(name):
        slot.__delete__(owner)
    else:
        del vars(owner)[name]


@_per_class
def slots_of(kind: type) -> dict[str, types.MemberDescriptorType]:
    members = (pair for base in kind.__mro__ if "__slots__" in vars(base) for pair in vars(base).items())
    return {name: member for name, member in members if isinstance(member, types.MemberDescriptorType)}


def own_classes(objects: Iterable[object]) -> list[type]:
    """Returns the user's own classes among these objects' classes and their bases."""
    bases = dict.fromkeys(base for one in objects for base in type(one).__mro__)
    return [base for base in bases if not is_library(package_of(base))]


def functions_of(owner: object) -> Iterator[types.FunctionType]:
    """Yields the functions that a class defines, or that a callable stands for."""
    for value in vars(owner).values() if isinstance(owner, type) else [owner]:
        inner = value.fget if isinstance(value, property) else value
        inner = inner.func if isinstance(inner, functools.partial) else inner
        inner = inner.__func__ if isinstance(inner, types.MethodType | classmethod | staticmethod) else inner
        if isinstance(inner, types.FunctionType):
            yield inner


def used_by(function: types.FunctionType) -> dict[str, object]:
    """Returns the globals, the variables of enclosing functions and the members of modules that it names."""
    names, pending = set[str](), [function.__code__]
    while pending:
        code = pending.pop()
        names.update(code.co_names)
        pending += [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    found = {name: function.__globals__[name] for name in sorted(names & function.__globals__.keys())}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            found[name] = cell.cell_contents
        except ValueError:  # it is not bound yet
            continue
    for name, module in list(found.items()):
        is_own_class = isinstance(module, type) and not is_library(package_of(module))
        if is_own_class or (isinstance(module, types.ModuleType) and not is_library(module.__name__)):
            found |= {f"{name}.{key}": vars(module)[key] for key in sorted(names & vars(module).keys())}
    return found


def may_create(kind: type, packages: Collection[str]) -> bool:
    """Whether an instance can be made from data, and dropped again, without any of its code running."""
    if issubclass(kind, enum.Enum) or (issubclass(kind, tuple) and hasattr(kind, "_fields")):
        return True
    is_internal = package_of(kind) in ("paceline", "torch")
    return is_simple(kind, packages) and not (is_internal or hasattr(kind, "__del__"))


@_per_class
def _has_no_storage_in_c(kind: type) -> bool:
    makers = [vars(base)["__new__"] for base in kind.__mro__[:-1] if "__new__" in vars(base)]
    is_heap_type = all(base.__flags__ & 1 << 9 for base in kind.__mro__[:-1])
    return is_heap_type and not any(isinstance(maker, types.BuiltinFunctionType) for maker in makers)


@_per_class
def _skipped(kind: type) -> frozenset[str]:
    names = {base.__name__ for base in kind.__mro__}
    is_gymnasiums = any(package_of(base) in ("gymnasium", "pettingzoo") for base in kind.__mro__)
    skipped = (_OF_A_BATCH if "BatchedEnv" in names else set()) | (_OF_GYMNASIUM if is_gymnasiums else set())
    return frozenset(skipped | ({"info"} if kind.__module__ == "paceline.envs.base" else set()))
