"""Reads the SDK's objects for a decision, and notes all that was read, so that a later change voids it."""

import gc
from collections.abc import Iterator
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from batchproc._native import FastMethod, Snapshot

_PACKAGES = ("sdk", "trace", "metrics", "context", "attributes", "util")
_HOMES = tuple(f"opentelemetry.{package}" for package in _PACKAGES)
_NEVER_PATCHED = ("builtins", "abc", "typing", "collections.abc", "batchproc._native")
_ABSENT = object()


class Customised(Exception):
    """The application has changed something that the fast path would bypass. The message says what."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Customised(otherwise)


def is_stock(member: Any, name: str, home: str = "") -> bool:
    """Whether it is what OpenTelemetry or Python defines under that name, within the package *home*.

    A wrapper can copy a function's name, but not its globals.
    """
    kind = type(member)
    if kind is FastMethod:
        return is_stock(member.__wrapped__, name)
    if kind in (property, classmethod, staticmethod):
        return is_stock(member.fget if kind is property else member.__wrapped__, name, home)
    if kind is FunctionType:
        # The API wraps some methods in code that it generates, which belongs to no module.
        generated = member.__code__.co_filename.startswith("<compat opentelemetry.")
        if not (generated or (module := member.__globals__.get("__name__", "")).startswith(_HOMES)):
            return False
        if wrapped := vars(member).get("__wrapped__"):
            return is_stock(wrapped, name, home)
        return not generated and member.__name__ in (name, "wrapper") and module.startswith(home)
    if issubclass(kind, type):
        return bool(member.__name__ == name and member.__module__.startswith(_HOMES))
    return kind is ModuleType or (kind is BuiltinFunctionType and member.__name__ == name)


def _namespace(owner: object) -> dict[Any, Any]:
    if isinstance(owner, type):  # the dict behind its read-only view
        return gc.get_referents(vars(owner))[0]  # type: ignore[no-any-return]
    return owner if type(owner) is dict else vars(owner)


class Inspection:
    def __init__(self) -> None:
        self.triples: list[object] = []
        self._typed: set[int] = set()

    def snapshot(self) -> Snapshot:
        return Snapshot(*self.triples)

    def own(self, owner: object, name: object, default: Any = None) -> Any:
        """What the object's own dictionary has under the name."""
        namespace = _namespace(owner)
        value = namespace.get(name, namespace)
        self.triples += namespace, name, value
        return default if value is namespace else value

    def items(self, mapping: dict[Any, Any]) -> list[Any]:
        self.triples += mapping, None, len(keys := list(mapping))
        return [self.own(mapping, key) for key in keys]

    def _definitions(self, owner: object, name: str) -> Iterator[tuple[Any, Any]]:
        """Each holder of the attribute, with what it stores: the object itself, then its classes."""
        holders = owner.__mro__ if isinstance(owner, type) else (owner, *type(owner).__mro__)
        if type(owner) is ModuleType:
            holders = holders[:1]
        elif not isinstance(owner, type) and id(owner) not in self._typed:
            self._typed.add(id(owner))
            self.triples += owner, None, type(owner)
        for holder in holders:
            skipped = isinstance(holder, type) and holder.__module__ in _NEVER_PATCHED
            if not skipped and (value := self.own(holder, name, _ABSENT)) is not _ABSENT:
                yield holder, value

    def member(self, owner: object, name: str) -> Any:
        """The attribute as it is stored, or None."""
        return next(self._definitions(owner, name), (None, None))[1]

    def field(self, owner: object, name: str) -> Any:
        """A plain attribute, which the object must have."""
        value = self.own(owner, name, _ABSENT)
        if value is _ABSENT or hasattr(type(self.member(type(owner), name)), "__set__"):
            raise Customised(f"a {type(owner).__name__} has no plain `{name}`")
        return value

    def first_patched(self, owner: object, names: str) -> str | None:
        """It looks in base classes too, which `super` reaches. A name that this SDK lacks is passed over."""
        for name in names.split():
            for holder, member in self._definitions(owner, name):
                if not is_stock(member, name, holder.__module__ if isinstance(holder, type) else ""):
                    return name
        return None

    def require_stock(self, owner: object, names: str) -> None:
        if name := self.first_patched(owner, names):
            title = owner.__name__ if isinstance(owner, type | ModuleType) else type(owner).__name__
            raise Customised(f"`{title}.{name}` is not the SDK's own")
