"""Finding all the Python state that some code can reach, given the names that it uses."""

import collections
import contextlib
import functools
import gc
import operator
import types
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, MutableMapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from paceline.trace_guard import libraries
from paceline.trace_guard.obstacles import MOST_ARRAY_BYTES, MOST_ITEMS, Obstacle
from paceline.trace_guard.snapshot import ABSENT, Entry, Snapshot, array_contents

_CACHED_FUNCTION = type(functools.cache(len))
_VIEWS: tuple[type, ...] = (types.MappingProxyType, type({}.keys()), type({}.values()), type({}.items()))
_TORCHS_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
_HOOK_REGISTRIES = tuple(name for name in vars(nn.Module()) if "hook" in name)

USERS_CODE = "<the user's code>"
"""A name to `follow` once any code has run but Paceline's and torch's. Only such code looks for new parts."""


class Reached(NamedTuple):
    """A value, how a user would write it, and the last name in that."""

    value: object
    label: str
    name: str


class Survey:
    """Follows references from the values that it is given, and notes each in `snapshot`.

    It follows all items of a container, but an attribute only once some code has used its name. So a logger
    that a loss holds, but does not use, is no obstacle.

    Args:
        inputs: the tensors that the trace takes as inputs at each call. The caller watches those, and the
            places in modules that hold them.
    """

    def __init__(self, inputs: Iterable[Tensor] = ()) -> None:
        self.snapshot = Snapshot()
        self.obstacles: list[Obstacle] = []
        self._inputs = set(map(id, inputs))
        self.reached: dict[int, Reached] = {}  # the values are kept, so that their ids stay theirs
        self._slots: set[Hashable] = set()
        self._names: set[str] = set()
        self._waiting: dict[str, list[tuple[Callable[[], None], bool]]] = collections.defaultdict(list)
        self._modules: list[tuple[types.ModuleType, str]] = []
        self._names_in_modules: set[str] = set()
        self._queue = collections.deque[tuple[object, str, str]]()
        self._generators: list[torch.Generator] = []
        self._generator_states: list[Tensor] = []
        self._follows_all = False
        self._items = self._array_bytes = 0

    def add(self, value: object, label: str) -> None:
        """Surveys a value that the code is given."""
        self._queue.append((value, label, label))
        self._work()

    def add_item(self, mapping: MutableMapping[str, object], key: str, label: str) -> None:
        """Surveys what a dict has under `key`, such as a global variable. It may have nothing yet."""
        self._item(mapping, key, label, key)
        self._work()

    def follow(self, names: Iterable[str]) -> None:
        """Surveys the attributes of these names, of all that has been reached and will be."""
        for name in set(names) - self._names:
            self._names.add(name)
            for follow, _ in self._waiting.pop(name, ()):
                follow()
        self._work()

    def follow_in_modules(self, names: Collection[str]) -> None:
        """Surveys the global variables of these names, in the modules that have been reached."""
        self._names_in_modules.update(names)
        for module, label in self._modules:  # which grows as submodules are reached
            for name in names:
                self.add_item(vars(module), name, f"{label}.{name}")

    def follow_all(self) -> None:
        """Surveys every attribute of the user's objects and modules, for code that computes a name."""
        if not self._follows_all:
            self._follows_all = True
            for waiting in list(self._waiting.values()):
                for follow in [follow for follow, is_users in waiting if is_users]:
                    follow()
            self._work()
        for module, label in self._modules:
            if not libraries.is_installed(getattr(module, "__file__", None) or "<frozen>"):
                for name in [name for name in vars(module) if not name.startswith("__")]:
                    self.add_item(vars(module), name, f"{label}.{name}")

    @contextlib.contextmanager
    def restoring(self) -> Iterator[None]:
        """Afterwards, all that has been surveyed is as it was before, torch's generators included."""
        self._generator_states = [generator.get_state() for generator in self._generators]
        try:
            yield
        finally:
            self.snapshot.restore()
            for generator, state in zip(self._generators, self._generator_states, strict=True):
                generator.set_state(state)

    def _work(self) -> None:
        while self._queue:
            value, label, name = self._queue.popleft()
            if not libraries.is_constant(type(value)) and id(value) not in self.reached:
                self.reached[id(value)] = Reached(value, label, name)
                self._visit(value, label, name)
            elif type(value) is str and value.isidentifier() and value not in self._names:
                self.follow([value])  # torch's own code passes such text to getattr

    def _visit(self, value: object, label: str, name: str) -> None:
        kind = type(value)
        if kind in libraries.HOLDERS:
            self._queue += [(getattr(value, part), label, name) for part in libraries.HOLDERS[kind]]
        elif kind in _VIEWS:
            self._queue += [(part, label, name) for part in gc.get_referents(value)]
        elif kind in weakref.ProxyTypes or kind in (operator.attrgetter, operator.methodcaller):
            self.obstacles.append(Obstacle.of_hidden_state(label, kind))
        elif isinstance(value, weakref.ref):
            self._queue.append((value(), f"{label}()", name))
        elif isinstance(value, Tensor):
            self._tensor(value, label, name)
        elif isinstance(value, torch.Generator):  # a trace draws from it as the code does
            self._generators.append(value)
            self._generator_states.append(value.get_state())
        elif isinstance(value, np.ndarray):
            self._array(value, label, name)
        elif isinstance(value, types.ModuleType):
            self._module(value, label)
        elif isinstance(value, type):
            self._class(value, label)
        elif isinstance(value, types.FunctionType):
            self._function(value, label, name)
        elif isinstance(value, types.BuiltinFunctionType):
            self._function_in_c(value, label, name)
        elif isinstance(value, _CACHED_FUNCTION):
            self._cached_function(value, label, name)
        elif libraries.hides_state(kind):
            self.obstacles.append(Obstacle.of_hidden_state(label, kind))
        else:
            self._contents(value, label, name)
            self._attributes(value, label)

    # Slots

    def _slot(self, entry: Entry) -> None:
        if entry.slot not in self._slots:
            self._slots.add(entry.slot)
            self.snapshot.add(entry)
            self._queue.append((entry.value, entry.label, entry.name))

    def _item(self, mapping: MutableMapping, key: Hashable, label: str, name: str) -> None:
        def write(value: object) -> None:
            if value is ABSENT:
                mapping.pop(key, None)
            else:
                mapping[key] = value

        read = functools.partial(dict.get, mapping, key, ABSENT)
        self._slot(Entry(label, name, read, write, (id(mapping), key)))

    def _attribute(self, owner: object, name: str, label: str, read: Callable[[], object]) -> None:
        """Watches an attribute that is not in a dict that can be written to."""
        kind = type if isinstance(owner, type) else object

        def write(value: object) -> None:
            if value is ABSENT:
                kind.__delattr__(owner, name)
            else:
                kind.__setattr__(owner, name, value)

        self._slot(Entry(label, name, read, write, (id(owner), name)))

    def _once_named(self, name: str, follow: Callable[[], None], is_users: bool) -> None:
        if name in self._names or (is_users and self._follows_all):
            follow()
        else:
            self._waiting[name].append((follow, is_users))

    # Data

    def _contents(self, value: object, label: str, name: str) -> None:
        if isinstance(value, tuple | frozenset):
            self._queue += [(item, f"{label}[{place}]", name) for place, item in enumerate(value)]
        if not isinstance(value, dict | list | set | collections.deque):
            return
        self._items += len(value)
        if self._items > MOST_ITEMS:
            self.obstacles.append(Obstacle.of_size(label))
        elif isinstance(value, dict) and not value:
            self.snapshot.add_size(label, name, value, lambda _: value.clear())
        elif isinstance(value, dict):
            self._keys(value, label, name)
            self._queue += [(key, label, name) for key in value]
            for key in list(value):
                self._item(value, key, f"{label}[{key!r:.40}]", name)
        elif isinstance(value, set):
            refill = functools.partial(_refill, value, set(value))
            self.snapshot.add(Entry(label, name, functools.partial(frozenset, value), refill))
            self._queue += [(item, label, name) for item in value]
        else:
            self.snapshot.add_size(label, name, value, functools.partial(_refill, value, list(value)))
            for place in range(len(value)):
                read = functools.partial(_item_at, value, place)
                write = functools.partial(_set_item_at, value, place)
                self._slot(Entry(f"{label}[{place}]", name, read, write, (id(value), place)))

    def _keys(self, mapping: dict, label: str, name: str) -> None:
        """Watches which keys a dict has, and their order."""
        write = functools.partial(_refill, mapping, dict(mapping))
        self.snapshot.add(Entry(label, name, functools.partial(list, mapping), write))

    def _size(self, mapping: dict, label: str) -> None:
        """Watches how many keys a dict has, which is quicker than watching which."""
        self.snapshot.add_size(label, "", mapping, functools.partial(_refill, mapping, dict(mapping)))

    def _tensor(self, tensor: Tensor, label: str, name: str) -> None:
        """A trace reads a tensor's values where they are, so only its place and its layout must stay."""
        is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
        if is_plain and id(tensor) not in self._inputs:
            self.snapshot.add(Entry(label, name, functools.partial(_layout_of, tensor)))
        self._once_named(
            USERS_CODE, functools.partial(self._size, vars(tensor), f"the attributes of {label}"), True
        )
        for key in list(vars(tensor)):
            follow = functools.partial(self._item, vars(tensor), key, f"{label}.{key}", key)
            self._once_named(key, follow, True)

    def _array(self, array: np.ndarray, label: str, name: str) -> None:
        self._array_bytes += array.nbytes
        if array.dtype.hasobject or self._array_bytes > MOST_ARRAY_BYTES:
            hides = Obstacle.of_hidden_state(label, type(array))
            self.obstacles.append(hides if array.dtype.hasobject else Obstacle.of_size(label))
            return
        before = array.copy()
        read = functools.partial(array_contents, array)
        self.snapshot.add(Entry(label, name, read, lambda _: np.copyto(array, before)))

    # Objects

    def _attributes(self, value: object, label: str) -> None:
        kind = type(value)
        is_users = not libraries.is_trusted(kind.__module__)
        self._queue.append((kind, kind.__name__, kind.__name__))
        for base in kind.__mro__:
            for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
                if isinstance(slot, types.MemberDescriptorType):
                    read = functools.partial(getattr, value, name, ABSENT)
                    follow = functools.partial(self._attribute, value, name, f"{label}.{name}", read)
                    self._once_named(name, follow, True)
        if not kind.__dictoffset__:
            return

        attributes = vars(value)
        if is_users:
            self.snapshot.add(Entry(f"the class of {label}", "", functools.partial(type, value)))
            self._keys(attributes, f"the attributes of {label}", "")
        else:
            self._size(attributes, f"the attributes of {label}")
        watched = self._registries(value, label) if isinstance(value, nn.Module) else ()
        for name in attributes.keys() - watched:
            follow = functools.partial(self._item, attributes, name, f"{label}.{name}", name)
            self._once_named(name, follow, True)

    def _registries(self, module: nn.Module, label: str) -> tuple[str, ...]:
        """Watches the dicts in which a torch module keeps its parts. Returns their names."""
        for registry in (module._modules, module._parameters, module._buffers):
            self.reached[id(registry)] = Reached(registry, label, "")
            watch_size = functools.partial(self._size, registry, f"the attributes of {label}")
            if registry is module._modules and len(registry) > 1:
                self._keys(registry, f"the layers of {label}", "")
            elif isinstance(module, _TORCHS_CONTAINERS):
                watch_size()
            else:
                self._once_named(USERS_CODE, watch_size, True)
            for name, part in registry.items():
                if id(part) in self._inputs:
                    self._queue.append((part, f"{label}.{name}", name))
                else:
                    self._item(registry, name, f"{label}.{name}", name)
        has_no_hooks = self.snapshot.add_if_without_hooks(label, vars(module))
        return "_modules", "_parameters", "_buffers", *(_HOOK_REGISTRIES if has_no_hooks else ())

    # Code

    def _module(self, module: types.ModuleType, label: str) -> None:
        if module.__name__.startswith("numpy.random"):
            self.obstacles.append(Obstacle.of_effect(label, module.__name__, ""))
        elif not libraries.is_trusted(module.__name__):
            self._modules.append((module, label))
            # The line that uses it may have been surveyed before, as in `get_config().weight`.
            if not libraries.is_installed(getattr(module, "__file__", None) or ""):
                for name in self._names_in_modules:
                    self._item(vars(module), name, f"{label}.{name}", name)

    def _class(self, kind: type, label: str) -> None:
        if libraries.is_written_in_c(kind):
            if libraries.has_effects(kind.__module__, kind.__name__):
                self.obstacles.append(Obstacle.of_effect(label, kind.__module__, kind.__name__))
            return
        is_users, attributes = not libraries.is_trusted(kind.__module__), vars(kind)
        # An instance of a base in C has been dealt with, so such a base is not a function to be called.
        bases = [base for base in (*kind.__bases__, type(kind)) if not libraries.is_written_in_c(base)]
        self._queue += [(base, base.__name__, base.__name__) for base in bases]
        write = functools.partial(_remove_added, kind, set(attributes))
        label = f"the attributes of {kind.__name__}"
        watch_size = functools.partial(self.snapshot.add_size, label, "", attributes, write)
        self._once_named(USERS_CODE, watch_size, True)
        for name, value in list(attributes.items()):
            read = functools.partial(attributes.get, name, ABSENT)
            follow = functools.partial(self._attribute, kind, name, f"{kind.__name__}.{name}", read)
            is_function = isinstance(value, types.FunctionType)
            if is_function and name != "forward" and libraries.is_trusted(value.__module__):
                # Libraries' methods are many, and the built-in algorithms would pay for watching them.
                self._once_named(USERS_CODE, functools.partial(self._once_named, name, follow, False), False)
            elif not name.startswith(("__", "_abc_")):
                self._once_named(name, follow, is_users)
            elif is_function:
                follow()  # operators call these without naming them

    def _function(self, function: types.FunctionType, label: str, name: str) -> None:
        code, module = function.__code__, function.__globals__.get("__name__")
        for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if variable != "__class__":
                self._once_named(variable, functools.partial(self._cell, cell, variable), False)
        if libraries.is_trusted(module):
            if function.__qualname__ == function.__name__ and libraries.has_effects(module, code.co_name):
                self.obstacles.append(Obstacle.of_effect(label, module, code.co_name))
            return
        for part in ("__code__", "__defaults__", "__kwdefaults__"):
            if getattr(function, part):
                read = functools.partial(getattr, function, part)
                self._attribute(function, part, f"{function.__name__}.{part}", read)
        attributes = vars(function)
        self._size(attributes, f"the attributes of {label}")
        for key in list(attributes):
            self._once_named(key, functools.partial(self._item, attributes, key, f"{label}.{key}", key), True)

    def _cell(self, cell: types.CellType, variable: str) -> None:
        def read() -> object:
            try:
                return cell.cell_contents
            except ValueError:
                return ABSENT

        write = functools.partial(setattr, cell, "cell_contents")
        self._slot(Entry(variable, variable, read, write, id(cell)))

    def _function_in_c(self, function: types.BuiltinFunctionType, label: str, name: str) -> None:
        owner = function.__self__
        if function.__module__ or isinstance(owner, types.ModuleType):
            if libraries.has_effects(function.__module__, function.__name__):
                self.obstacles.append(Obstacle.of_effect(label, function.__module__, function.__name__))
        else:
            self._queue.append((owner, label, name))

    def _cached_function(self, function: functools._lru_cache_wrapper, label: str, name: str) -> None:
        """Watches the results in the cache too, since one may be an object that others change."""
        if libraries.is_trusted(function.__module__):
            return
        self.snapshot.add(Entry(f"the cache of {label}", name, lambda: function.cache_info()[1:]))
        held = [part for part in gc.get_referents(function) if part is not vars(function)]
        held = [x for part in held for x in (part.values() if type(part) is dict else [part])]
        self._queue += [(x, f"{label}()", name) for x in held if type(x).__name__ != "_lru_list_elem"]


def _layout_of(tensor: Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.requires_grad


def _item_at(items: list | collections.deque, place: int) -> object:
    return items[place] if place < len(items) else ABSENT


def _set_item_at(items: list | collections.deque, place: int, value: object) -> None:
    if place < len(items):
        items[place] = value


def _refill(container: dict | set | list | collections.deque, before: Collection, _: object) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in dict(before).items():  # a Counter's `update` would add
            container[key] = value
    elif isinstance(container, set):
        container.update(before)
    else:
        container.extend(before)


def _remove_added(kind: type, names_before: set[str], _: object) -> None:
    for name in vars(kind).keys() - names_before:
        delattr(kind, name)
