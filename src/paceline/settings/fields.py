"""Declares settings and nests them in groups. To flags and files, they are one flat list."""

import dataclasses
import functools
import math
import re
import typing
from collections.abc import Mapping
from typing import Any, ClassVar, Self, TypeVar

from paceline.errors import ContractError, UsageError, nearest
from paceline.settings.reader import SYNONYMS, Setting

G = TypeVar("G", bound="Group")

_RESERVED = ("algorithm", "env", "out", "config", "callback", "quiet", "trust", "help", "format_version")


def setting(
    default: object,
    help: str = "",
    *,
    least: float = -math.inf,
    most: float = math.inf,
    above: float = -math.inf,
    choices: tuple[str, ...] = (),
    code: bool = False,
    policy: bool = False,
) -> Any:
    """Declares a setting, with its line in `--help`, and the range or the choices of its values.

    With `code`, it holds a class or function, which a flag names as `file.py:name`. Learners get it loaded.
    With `policy`, it may also hold `random` or a run's folder, which stay text.
    """
    described = Setting(default, help, least, most, above, choices, code or policy, policy)
    return dataclasses.field(default_factory=lambda: default, metadata={"setting": described})


def group(**defaults: object) -> Any:
    """Declares a field that is a `Group`. Each of `defaults` is a new default, or a new `setting`, in it."""
    return dataclasses.field(kw_only=True, metadata={"defaults": defaults})


@dataclasses.dataclass(frozen=True)
class Group:
    """Holds settings that belong together, as a frozen dataclass. Its docstring heads them in `--help`."""

    RANK: ClassVar[int] = 1
    """Groups with a lower rank come first in `--help`."""
    CHANGEABLE: ClassVar[tuple[str, ...]] = ()
    """These of its settings may be given another value when a run is resumed."""
    INHERITED: ClassVar[tuple[str, ...]] = ()
    """These shape the networks, so `init_from` takes them from the other run."""

    def find(self, kind: type[G]) -> G | None:
        """Returns the nested group of class `kind`, or None if there is none."""
        if isinstance(self, kind):
            return self
        for name in _group_names(typing.cast(type, type(self))):  # Learners ask in every round.
            if found := getattr(self, name).find(kind):
                return typing.cast(G, found)
        return None

    def changed(self, **values: object) -> Self:
        """Returns a copy with these values, in whichever nested groups they are."""
        return self.from_flat(self.flat() | values)

    def require(self, kind: type[G]) -> G:
        """Returns the nested group of class `kind`, and raises if there is none."""
        if (found := self.find(kind)) is None:
            field = f"{kind.__name__.removesuffix('Settings').lower()}: {kind.__name__} = group()"
            raise ContractError(f"{type(self).__name__} lacks a group that is needed. Add `{field}` to it.")
        return found

    def changeable(self) -> set[str]:
        """Returns the settings that a resume may change. Code always may, since its file can have moved."""
        code = {name for name, described in self.described().items() if described.code}
        return self._listed("CHANGEABLE") | code

    def inherited(self) -> set[str]:
        """Returns the settings that `init_from` takes from the other run."""
        return self._listed("INHERITED")

    def _listed(self, attribute: str) -> set[str]:
        groups = [self]
        for one in groups:
            groups += [value for value in vars(one).values() if isinstance(value, Group)]
        return {
            name for one in groups for kind in type(one).__mro__ for name in vars(kind).get(attribute, ())
        }

    def flat(self) -> dict[str, Any]:
        """Returns the value of every setting by its name, those of nested groups included."""
        values: dict[str, Any] = {}
        for name, value in vars(self).items():
            values |= value.flat() if isinstance(value, Group) else {name: value}
        return values

    @classmethod
    def read(cls, values: Mapping[str, object]) -> Self:
        """Builds settings from Python values or text, and checks each. The others take their defaults."""
        described = cls.described()
        flat = {name: one.default for name, one in described.items()}
        for name, value in values.items():
            if name not in described:
                hint = nearest(SYNONYMS.get(name, name), described)
                raise UsageError(f"Unknown setting {name!r}.{hint}")
            flat[name] = described[name].read(value)
        return cls.from_flat(flat)

    @classmethod
    def from_flat(cls, flat: Mapping[str, object]) -> Self:
        """Builds settings from a value for each, without any check."""
        kinds = _field_types(typing.cast(type, cls)).items()
        return cls(**{name: kind.from_flat(flat) if _is_group(kind) else flat[name] for name, kind in kinds})

    @classmethod
    def described(cls) -> dict[str, Setting]:
        """Returns the declaration of every setting, in the order of `--help`."""
        return dict(_described(typing.cast(type, cls)))


@functools.cache
def _field_types(owner: type[Group]) -> dict[str, Any]:
    if "__dataclass_fields__" not in vars(owner):
        raise ContractError(f"{owner.__name__} needs the decorator @dataclasses.dataclass(frozen=True).")
    hints = typing.get_type_hints(owner)
    return {field.name: hints[field.name] for field in dataclasses.fields(owner)}


@functools.cache
def _group_names(owner: type[Group]) -> list[str]:
    return [name for name, kind in _field_types(typing.cast(type, owner)).items() if _is_group(kind)]


@functools.cache
def _described(owner: type[Group]) -> dict[str, Setting]:
    kinds, found = _field_types(typing.cast(type, owner)), list[Setting]()
    for field in dataclasses.fields(owner):
        if _is_group(kinds[field.name]):
            found += _with_defaults(kinds[field.name], field.metadata.get("defaults", {}))
        else:
            found.append(_own_setting(owner, field, kinds[field.name]))

    names = [one.name for one in found]
    for name in names:
        if names.count(name) > 1:
            raise ContractError(f"{owner.__name__} has two settings called {name}. Use group({name}=...).")
        if name in _RESERVED or not re.fullmatch("[a-z][a-z0-9_]*", name):
            raise ContractError(f"Rename {name}: a setting is in lower case, and not one of {_RESERVED}.")
    return {one.name: one for one in sorted(found, key=lambda one: one.heading[0])}


def _own_setting(owner: type[Group], field: dataclasses.Field[object], kind: object) -> Setting:
    """Returns the declaration of a field that is not a group."""
    default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
    if default is dataclasses.MISSING:
        raise ContractError(f"The setting {field.name} needs a default.")
    # A subclass that only assigns another default keeps the help and the limits.
    versions = [getattr(base, "__dataclass_fields__", {}).get(field.name) for base in owner.__mro__]
    declared = next((x.metadata["setting"] for x in versions if x and "setting" in x.metadata), Setting(None))
    title = (owner.__doc__ or "").partition("\n")[0].rstrip(".")
    heading = owner.RANK, owner.__name__ if title.startswith(f"{owner.__name__}(") else title
    return _with_default(dataclasses.replace(declared, name=field.name, kind=kind, heading=heading), default)


def _with_defaults(kind: type[Group], defaults: Mapping[str, object]) -> list[Setting]:
    """Returns the declarations of a nested group, with the changes that `group(...)` was given."""
    inner = kind.described()
    for name, default in defaults.items():
        if (old := inner.get(name)) is None:
            raise ContractError(
                f"{kind.__name__} has no setting {name!r}.{nearest(SYNONYMS.get(name, name), inner)}"
            )
        new = default.metadata["setting"] if isinstance(default, dataclasses.Field) else None
        placed = dataclasses.replace(new or old, name=name, kind=old.kind, heading=old.heading)
        inner[name] = _with_default(placed, new.default if new else default)
    return list(inner.values())


def _with_default(described: Setting, default: object) -> Setting:
    read = described.read(default) if default is not None or not described.code else None
    return dataclasses.replace(described, default=default if read == default else read)


def _is_group(kind: object) -> bool:
    return isinstance(kind, type) and issubclass(kind, Group)
