"""Taking a batch apart into its entries, and making one like it of other entries."""

from collections.abc import Callable, Hashable, Iterator
from typing import NoReturn

from paceline import tree
from paceline.trace_guard import Watcher
from paceline.tree import Tree


def entries_of(batch: Tree, layout: list[Hashable], path: tree.Path = ()) -> list[tuple[tree.Path, object]]:
    """Returns each entry with the keys that lead to it, and adds the containers' types to `layout`."""
    layout += path, type(batch)
    found = []
    for key, part in enumerate(batch) if isinstance(batch, tuple) else batch.items():
        if tree.is_branch(part):
            found += entries_of(part, layout, (*path, key))
        else:
            found.append(((*path, key), part))
    return found


def rebuilt(
    batch: Tree, entries: Iterator[object], make_mapping: Callable[[Tree, dict], Tree] | None = None
) -> Tree:
    """Returns a batch like this one, of the next `entries`. Its mappings are plain dicts by default."""
    if not tree.is_branch(batch):
        return next(entries)
    if isinstance(batch, tuple):
        return getattr(batch, "_make", tuple)([rebuilt(part, entries, make_mapping) for part in batch])
    parts = {key: rebuilt(part, entries, make_mapping) for key, part in batch.items()}
    return make_mapping(batch, parts) if make_mapping else parts


def guarded_mappings(watcher: Watcher) -> Callable[[Tree, dict], Tree]:
    """Returns a `make_mapping` whose dicts refuse what would make them differ from the caller's own."""

    class ReadOnly(dict[Hashable, object]):
        def refuse_change(self, *_: object) -> NoReturn:
            watcher.refuse("changes its batch", "change a copy, `dict(batch)`, and return results as metrics")

        __setitem__ = __delitem__ = __ior__ = pop = popitem = clear = update = refuse_change  # type: ignore[assignment]

        def setdefault(self, key: Hashable, default: object = None) -> object:
            return self[key] if key in self else self.refuse_change()

        def __reduce__(self) -> tuple[type, tuple[object]]:  # so that a copy is a plain dict
            return dict, (dict(self),)

    class ForAnotherClass(ReadOnly):
        """Stands for a mapping such as a TensorDict, which may have attributes, nested keys or defaults."""

        def refuse_use(self, *_: object) -> NoReturn:
            watcher.refuse("uses more of the batch's class than a dict has", "read it as `batch[key][key]`")

        __getattr__ = __setattr__ = __missing__ = refuse_use

        def __contains__(self, key: object) -> bool:
            return self.refuse_use() if isinstance(key, tuple) else super().__contains__(key)

        def get(self, key: Hashable, default: object = None) -> object:
            return self[key] if key in self else default  # noqa: SIM401

    return lambda original, parts: (ReadOnly if type(original) is dict else ForAnotherClass)(parts)
