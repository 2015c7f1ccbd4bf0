"""Tells whether a stock exporter has been subclassed, patched or extended in a way that affects sending."""

import dis
import sys
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from types import CodeType, FunctionType, MethodType

from batchproc._native import class_version

_PACKAGES = ("opentelemetry.exporter.otlp.", "opentelemetry.exporter.http.")

# The attributes that adoption reads, or that are known to have no say in what is sent.
_KNOWN_ATTRIBUTES = frozenset(
    [
        "_certificate_file",
        "_channel",
        "_channel_options",
        "_client",
        "_client_cert",
        "_client_certificate_file",
        "_client_key_file",
        "_collector_kwargs",
        "_component_type",
        "_compression",
        "_credentials",
        "_endpoint",
        "_export_lock",
        "_headers",
        "_insecure",
        "_jitter",
        "_kind",
        "_logger",
        "_max_export_batch_size",
        "_max_request_size",
        "_metrics",
        "_parsed_url",
        "_preferred_aggregation",
        "_preferred_temporality",
        "_result",
        "_retryable_error_codes",
        "_session",
        "_shutdown",
        "_shutdown_event",
        "_shutdown_in_progress",
        "_shutdown_is_occuring",
        "_signal",
        "_stub",
        "_timeout",
        "_transport",
        "_get_proxy",
        "_pool",
        "_pool_kwargs",
        "_proxy_managers",
    ]
)
# The attributes that tests and wrappers replace after construction.
_REPLACEABLE = frozenset(["_client", "_endpoint", "_session", "_transport", "_pool"])
# Methods that have no say in what is sent.
_BYSTANDERS = frozenset(["__init__", "shutdown", "force_flush", "close"])


def is_stock(function: object) -> bool:
    """Whether a stock exporter package defines it. A wrapper can copy its name, but not its globals."""
    return type(function) is FunctionType and function.__globals__.get("__name__", "").startswith(_PACKAGES)


def stock_classes(thing: object) -> list[type]:
    """Those of its classes that a stock exporter package defines, the most derived first."""
    return [cls for cls in type(thing).__mro__ if cls.__module__.startswith(_PACKAGES)]


def find_change(*parts: object) -> str | None:
    """What may make an exporter send differently from a stock one that we know. None if nothing does.

    The *parts* are the exporter and the objects that it sends through. An attribute that we do not know is
    harmless unless their sending code reads it.
    """
    methods: list[tuple[str, object]] = []
    for part in parts:
        if not (classes := stock_classes(part)):
            return f"it sends through a {type(part).__name__}"
        module = _module_of(part).copy()
        methods += [item for cls in classes for item in vars(cls).copy().items()]
        methods += [(name, value) for name, value in module.items() if name.startswith("encode_")]
    used, initialised, sending = set[str](), set[str](), list[CodeType]()
    for name, member in methods:
        function = member.fget if type(member) is property else member
        if type(function) is FunctionType and is_stock(function):
            if name == "__init__":
                initialised |= _names_in(function.__code__)
            elif name not in _BYSTANDERS:
                used |= {name, *_names_in(function.__code__)}
                sending.append(function.__code__)
        elif callable(member) and not isinstance(member, type | staticmethod) and _sends(name):
            return f"its `{name}` is patched"
    defined = {name for name, _ in methods}
    for part in parts:
        for name in _overrides(part):
            if name == "__getattribute__" or (name in used and _sends(name)):
                return f"its class overrides `{name}`"
        for name, value in vars(part).copy().items():
            if name in _KNOWN_ATTRIBUTES or name not in used:
                continue
            if name in defined:
                # Undoing a patch can leave the original behind as a bound method.
                if not (type(value) is MethodType and value.__self__ is part and is_stock(value.__func__)):
                    return f"its `{name}` is patched"
            # The code also names other objects' public attributes, which a subclass may happen to share.
            elif (name.startswith("_") or name in initialised) and any(_reads(x, name) for x in sending):
                return f"it has a setting, `{name}`, that batchproc does not know"
    return None


def snapshot(*parts: object) -> tuple[object, ...]:
    """All that `find_change` depends on, in a form that C can compare for every record.

    It is a run of triples: a dict, a key and its value; a dict, None and its size; or a class, None and its
    version. Take it before calling `find_change`, so that no patch can come between the two unseen.
    """
    triples: list[object] = []
    for part in filter(stock_classes, parts):
        attributes, module = vars(part), _module_of(part)
        for watched in (part, attributes.get("_pool")):
            if hasattr(watched, "__dict__"):
                triples += type(watched), None, class_version(type(watched), "export")
                triples += vars(watched), None, len(vars(watched))
        for name, value in attributes.copy().items():
            if name in _REPLACEABLE or hasattr(type(part), name):
                triples += attributes, name, value
        for name, value in module.copy().items():
            if name.startswith("encode_"):
                triples += module, name, value
    return tuple(triples)


def _module_of(part: object) -> dict[str, object]:
    return getattr(sys.modules.get(stock_classes(part)[0].__module__), "__dict__", {})


def _sends(name: str) -> bool:
    return name not in _BYSTANDERS and not name.startswith("__")


def _overrides(part: object) -> Iterator[str]:
    """The names that subclasses and mixins define in front of the stock class."""
    classes = type(part).__mro__
    for cls in classes[: classes.index(stock_classes(part)[0])]:
        yield from (name for name in vars(cls) if name.startswith("_") or hasattr(super(cls, part), name))


@cache
def _names_in(code: CodeType) -> frozenset[str]:
    """The attributes that the code may use, directly or through `getattr`."""
    names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names |= _names_in(constant)
        elif isinstance(constant, str):
            names.add(constant)
    return frozenset(names)


def _reads(code: CodeType, name: str) -> bool:
    """False if the code only assigns the attribute, or updates it in place as it would a counter."""
    if name not in _names_in(code):
        return False
    if any(_reads(x, name) if isinstance(x, CodeType) else x == name for x in code.co_consts):
        return True
    return any(
        step.argval == name and step.opname != "STORE_ATTR" and before.opname not in ("COPY", "DUP_TOP")
        for before, step in pairwise(dis.get_instructions(code))
    )
