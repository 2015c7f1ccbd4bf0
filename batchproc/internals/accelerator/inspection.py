"""Reads the SDK's objects for a plan, and notes all that was read, so that a later change voids the plan."""

import gc
import random
from collections.abc import Iterator
from contextvars import ContextVar
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, NamedTuple

from opentelemetry import context, trace
from opentelemetry.context.contextvars_context import ContextVarsRuntimeContext
from opentelemetry.trace import propagation

from batchproc._native import FastMethod, Snapshot

KEY = "_batchproc"
"""Where a tracer or instrument keeps its plan, or a `Snapshot` that says it can have none."""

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


class Api(NamedTuple):
    """What both kinds of plan need of the API. The order is that of `parse_api`, in C."""

    current: ContextVar[Any]
    span_key: str
    invalid_span: object
    flags: tuple[trace.TraceFlags, ...]  # by their value
    default_state: object
    time_ns: object
    getrandbits: object
    context_class: type = context.Context
    span_class: type = trace.Span
    unsampled_class: type = trace.NonRecordingSpan
    span_context_class: type = trace.SpanContext


def read_api(inspection: Inspection, clock_user: ModuleType) -> Api:
    """*clock_user* is the SDK's module whose `time_ns` we call in its place."""
    require_stock = inspection.require_stock
    require_stock(context, "Context attach detach get_current get_value set_value")
    require_stock(trace, "NonRecordingSpan SpanContext TraceFlags context_api get_current_span use_span")
    require_stock(propagation, "get_current_span get_value")
    require_stock(trace.NonRecordingSpan, "__init__ end get_span_context")
    require_stock(trace.SpanContext, "__new__ is_remote is_valid span_id trace_flags trace_id trace_state")
    require_stock(trace.TraceFlags, "random_trace_id sampled")
    require_stock(clock_user, "time_ns")
    require_stock(random, "getrandbits")
    runtime = inspection.field(context, "_RUNTIME_CONTEXT")
    require(type(runtime) is ContextVarsRuntimeContext, "the context is not kept in a context variable")
    require_stock(runtime, "attach detach get_current")
    return Api(
        inspection.field(runtime, "_current_context"),
        propagation._SPAN_KEY,
        trace.INVALID_SPAN,
        tuple(map(trace.TraceFlags, range(4))),
        trace.DEFAULT_TRACE_STATE,
        inspection.field(clock_user, "time_ns"),
        inspection.field(random, "getrandbits"),
    )
