"""Declaring settings, and composing them of groups. To flags and files they are one flat list."""

import dataclasses
import functools
import math
import re
import typing
from collections.abc import Mapping
from typing import Any, ClassVar, Self, TypeVar

from paceline.errors import ContractError, UsageError, nearest
from paceline.settings.reader import OTHERS_NAMES, Setting

G = TypeVar("G", bound="Group")

_RESERVED = ("algorithm", "env", "out", "config", "callback", "quiet", "trust", "help", "format_version")


def setting(
    default: Any,
    help: str = "",
    *,
    least: float = -math.inf,
    most: float = math.inf,
    above: float = -math.inf,
    choices: tuple[str, ...] = (),
    code: bool = False,
) -> Any:
    """A field, with its line in `--help`, and the range or the choices that its values must lie in.

    With `code`, it is a class or function, which a flag names as `file.py:name`. The learner gets it loaded.
    """
    described = Setting(default, help, least, most, above, choices, code)
    return dataclasses.field(default_factory=lambda: default, metadata={"setting": described})


def group(**defaults: Any) -> Any:
    """A field that is a `Group`. `defaults` change those of its settings: each is a value, or a `setting`."""
    return dataclasses.field(kw_only=True, metadata={"defaults": defaults})


@dataclasses.dataclass(frozen=True)
class Group:
    """Settings that belong together, as a frozen dataclass. Its docstring is their heading in `--help`."""

    # The most used come first in `--help`.
    RANK: ClassVar[int] = 1
    CHANGEABLE: ClassVar[tuple[str, ...]] = ()
    """Those of its own settings that may be given another value when a run is resumed."""
    INHERITED: ClassVar[tuple[str, ...]] = ()
    """Those that shape the networks, which `init_from` takes from the other run."""

    def find(self, kind: type[G]) -> G | None:
        """The group of this class within it, if there is one."""
        if isinstance(self, kind):
            return self
        inner = (value.find(kind) for value in vars(self).values() if isinstance(value, Group))
        return next(filter(None, inner), None)

    def changed(self, **values: Any) -> Self:
        """A copy with these values, in whichever of its groups they are."""
        return self.from_flat(self.flat() | values)

    def require(self, kind: type[G]) -> G:
        if (found := self.find(kind)) is None:
            field = f"{kind.__name__.removesuffix('Settings').lower()}: {kind.__name__} = group()"
            raise ContractError(f"{type(self).__name__} lacks a group that is needed. Add `{field}` to it.")
        return found

    def changeable(self) -> set[str]:
        code = {name for name, described in self.described().items() if described.code}  # it may have moved
        return self._listed("CHANGEABLE") | code

    def inherited(self) -> set[str]:
        return self._listed("INHERITED")

    def _listed(self, attribute: str) -> set[str]:
        groups = [self]
        for one in groups:
            groups += [value for value in vars(one).values() if isinstance(value, Group)]
        return {
            name for one in groups for kind in type(one).__mro__ for name in vars(kind).get(attribute, ())
        }

    def flat(self) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for name, value in vars(self).items():
            values |= value.flat() if isinstance(value, Group) else {name: value}
        return values

    @classmethod
    def read(cls, values: Mapping[str, object]) -> Self:
        # From Python values or from text. Anything amiss is an error.
        described = cls.described()
        flat = {name: one.default for name, one in described.items()}
        for name, value in values.items():
            if name not in described:
                hint = nearest(OTHERS_NAMES.get(name, name), described)
                raise UsageError(f"Unknown setting {name!r}.{hint}")
            flat[name] = described[name].read(value)
        return cls.from_flat(flat)

    @classmethod
    def from_flat(cls, flat: Mapping[str, Any]) -> Self:
        kinds = _kinds_in(typing.cast(type, cls)).items()
        return cls(**{name: kind.from_flat(flat) if _is_group(kind) else flat[name] for name, kind in kinds})

    @classmethod
    def described(cls) -> dict[str, Setting]:
        return dict(_described(typing.cast(type, cls)))


@functools.cache
def _kinds_in(owner: Any) -> dict[str, Any]:
    if "__dataclass_fields__" not in vars(owner):
        raise ContractError(f"{owner.__name__} needs the decorator @dataclasses.dataclass(frozen=True).")
    hints = typing.get_type_hints(owner)
    return {field.name: hints[field.name] for field in dataclasses.fields(owner)}


@functools.cache
def _described(owner: Any) -> dict[str, Setting]:
    """Every setting, those of its groups included, in the order of `--help`."""
    kinds, found = _kinds_in(owner), list[Setting]()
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


def _own_setting(owner: type[Group], field: dataclasses.Field[Any], kind: Any) -> Setting:
    default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
    if default is dataclasses.MISSING:
        raise ContractError(f"The setting {field.name} needs a default.")
    # A subclass that only assigns another default keeps the help and the limits.
    versions = [getattr(base, "__dataclass_fields__", {}).get(field.name) for base in owner.__mro__]
    declared = next((x.metadata["setting"] for x in versions if x and "setting" in x.metadata), Setting(None))
    title = (owner.__doc__ or "").partition("\n")[0].rstrip(".")
    heading = owner.RANK, owner.__name__ if title.startswith(f"{owner.__name__}(") else title
    return _with_default(dataclasses.replace(declared, name=field.name, kind=kind, heading=heading), default)


def _with_defaults(kind: type[Group], defaults: Mapping[str, Any]) -> list[Setting]:
    inner = kind.described()
    for name, default in defaults.items():
        if (old := inner.get(name)) is None:
            raise ContractError(f"{kind.__name__} has no setting {name!r}.{nearest(name, inner)}")
        new = default.metadata["setting"] if isinstance(default, dataclasses.Field) else None
        placed = dataclasses.replace(new or old, name=name, kind=old.kind, heading=old.heading)
        inner[name] = _with_default(placed, new.default if new else default)
    return list(inner.values())


def _with_default(described: Setting, default: object) -> Setting:
    read = described.read(default) if default is not None or not described.code else None
    return dataclasses.replace(described, default=default if read == default else read)


def _is_group(kind: object) -> bool:
    return isinstance(kind, type) and issubclass(kind, Group)
