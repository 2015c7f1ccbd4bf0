"""Tells whether a stock exporter or its encoder has been subclassed, patched or extended to any effect."""

import dis
import gc
import sys
from collections.abc import Callable, Iterator
from functools import cache, wraps
from itertools import pairwise
from types import CodeType, FunctionType, MethodType
from typing import Any

from batchproc._native import class_version
from batchproc.signals import Signal

_STUB_PACKAGES = ("opentelemetry.proto.", "grpc._channel", "batchproc.")
_PACKAGES = ("opentelemetry.exporter.otlp.", "opentelemetry.exporter.http.")

# The attributes that exporters.py reads, or that are known to have no say in what is sent.
_KNOWN_ATTRIBUTES = frozenset(
    """_certificate_file _channel _channel_options _client _client_cert _client_certificate_file
    _client_key_file _collector_kwargs _component_type _compression _credentials _endpoint _export_lock
    _get_proxy _headers _insecure _jitter _kind _logger _max_export_batch_size _max_request_size _metrics
    _parsed_url _pool _pool_kwargs _preferred_aggregation _preferred_temporality _proxy_managers _result
    _retryable_error_codes _session _shutdown _shutdown_event _shutdown_in_progress _shutdown_is_occuring
    _signal _stub _timeout _transport""".split()
)
# The attributes that tests and wrappers replace after construction.
_CONNECTION = ("_endpoint", "_session", "_pool")
_REPLACEABLE = frozenset([*_CONNECTION, "_client", "_transport", "_shutdown", "Export"])
# Methods that have no say in what is sent.
_BYSTANDERS = frozenset(["__init__", "shutdown", "force_flush", "close"])

_originals: dict[object, object] = {}
_hooked_classes: set[type] = set()


def is_stock(function: object) -> bool:
    """Whether a stock exporter package defines it. A wrapper can copy its name, but not its globals."""
    function = _unhooked(function)
    return type(function) is FunctionType and function.__globals__.get("__name__", "").startswith(_PACKAGES)


def hook_method(cls: type, name: str, make: Callable[[Any], Any]) -> None:
    """Replace a stock exporter's method with `make(original)`, which then does not count as a patch."""
    original = getattr(cls, name)
    _originals[hook := wraps(original)(make(original))] = original
    if name == "export" and is_stock(original):
        _hooked_classes.add(cls)
    setattr(cls, name, hook)


def _unhooked(function: object) -> object:
    return _originals.get(function, function) if type(function) is FunctionType else function


def is_hook(function: object) -> bool:
    return _unhooked(function) is not function


def has_hook(exporter: object) -> bool:
    """Whether `install` has hooked an unpatched `export` of one of the exporter's classes."""
    return not _hooked_classes.isdisjoint(type(exporter).__mro__)


def stock_classes(thing: object) -> list[type]:
    """The object's classes that a stock exporter package defines, the most derived first."""
    return [cls for cls in type(thing).__mro__ if cls.__module__.startswith(_PACKAGES)]


def _parts(exporter: object) -> list[object]:
    """The exporter, with its HTTP client and transport if it has them."""
    client = vars(exporter).get("_client")
    if client is None or _stub_of(exporter) is client:
        return [exporter]
    return [exporter, client, getattr(client, "_transport", None)]


def _stub_of(exporter: object) -> object:
    is_grpc = any(".grpc." in cls.__module__ for cls in stock_classes(exporter))
    return vars(exporter).get("_client") if is_grpc else None


def connection_of(exporter: object) -> list[object]:
    """The settings that we read only once. The last is its urllib3 `PoolManager`, or None."""
    return [vars(part).get(name) for part in filter(stock_classes, _parts(exporter)) for name in _CONNECTION]


def find_change(exporter: object, export: object = None) -> str | None:
    """What may make an exporter send differently from a stock one that we know. None if nothing does.

    An attribute or method that we do not know is harmless unless the sending code uses it.
    A hook gives the *export* that it replaced. Whatever overrides or wraps the hook has run already.
    """
    if vars(exporter).get("_shutdown"):
        return "it is already shut down"
    if (stub := _stub_of(exporter)) is not None:
        homes = [type(one).__module__ for one in (stub, getattr(stub, "Export", None))]
        if not all(home.startswith(_STUB_PACKAGES) for home in homes):
            return "its connection has been customised"
    members: list[tuple[str, object]] = []
    for part in (parts := _parts(exporter)):
        if not (classes := stock_classes(part)):
            return f"it sends through a {type(part).__name__}"
        own = [item for cls in classes for item in vars(cls).copy().items()]
        if export and part is exporter:
            own = [*(item for item in own if item[0] != "export"), ("export", export)]
        members += own
        members += [item for item in _module_of(part).copy().items() if item[0].startswith("encode_")]
    used, initialised, sending, foreign = {"export"}, set[str](), list[CodeType](), list[str]()
    for name, member in members:
        function = member.fget if type(member) is property else getattr(member, "__func__", member)
        function = _unhooked(function)
        if not (type(function) is FunctionType and is_stock(function)):
            foreign += [name] if callable(member) or hasattr(member, "__get__") else []
        elif name == "__init__":
            initialised |= _names_in(function.__code__)
        elif name not in _BYSTANDERS:
            used |= {name, *_names_in(function.__code__)}
            sending.append(function.__code__)
    if patched := next((name for name in foreign if name in used - _KNOWN_ATTRIBUTES and _sends(name)), None):
        return f"its `{patched}` is patched"
    defined = {name for name, _ in members}
    for part in parts:
        watched = used - {"export"} if export and part is exporter else used
        for name in _overrides(part):
            if name == "__getattribute__" or (name in watched and _sends(name)):
                return f"its class overrides `{name}`"
        for name, value in vars(part).copy().items():
            if name in _KNOWN_ATTRIBUTES or name not in watched:
                continue
            if name in defined:
                # Undoing a patch can leave the original behind as a bound method.
                if not (type(value) is MethodType and value.__self__ is part and is_stock(value.__func__)):
                    return f"its `{name}` is patched"
            # The code also names other objects' public attributes, which a subclass may happen to share.
            elif (name.startswith("_") or name in initialised) and any(_reads(x, name) for x in sending):
                return f"it has a setting, `{name}`, that batchproc does not know"
    return None


def snapshot(exporter: object) -> tuple[object, ...]:
    """All that `find_change` depends on, as the triples of a `Snapshot`."""
    parts = list(filter(stock_classes, _parts(exporter)))
    triples: list[object] = [vars(exporter), "export", vars(exporter).get("export", vars(exporter))]
    for one in (*parts, _stub_of(exporter), connection_of(exporter)[-1]):
        if hasattr(one, "__dict__"):
            triples += _entries(vars(one), lambda name: name in _REPLACEABLE or hasattr(type(one), name))  # noqa: B023
            if version := class_version(type(one), "export"):
                triples += one, None, version
            else:  # Python 3.13 and later give a class only so many versions
                for cls in type(one).__mro__[:-1]:
                    triples += _entries(gc.get_referents(vars(cls))[0], _sends)
    for module in map(_module_of, parts):
        triples += _entries(module, lambda name: name.startswith("encode_"))[3:]
    return tuple(triples)


def _entries(namespace: dict[str, object], wanted: Callable[[str], bool]) -> list[Any]:
    items = namespace.copy().items()
    entries = [x for item in items if wanted(item[0]) for x in (namespace, *item)]
    return [namespace, None, len(items), *entries]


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


_REDACTABLE = ("_encode_span", "_encode_log", "_encode_attributes", "_encode_key_value", "_encode_value")


def stock_encoder(signal: Signal) -> Callable[[Any], Any]:
    if signal is Signal.TRACES:
        from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans

        return encode_spans
    if signal is Signal.METRICS:
        from opentelemetry.exporter.otlp.proto.common.metrics_encoder import encode_metrics

        return encode_metrics
    try:
        from opentelemetry.exporter.otlp.proto.common.log_encoder import encode_logs
    except ImportError:  # before SDK 1.46
        from opentelemetry.exporter.otlp.proto.common._log_encoder import encode_logs
    return encode_logs


def _helpers(signal: Signal) -> list[tuple[dict[str, object], str, object]]:
    """Each of the stock encoder's private functions, with its module's namespace and its name."""
    try:
        home = stock_encoder(signal).__module__
    except ImportError:
        return []
    namespaces = [getattr(sys.modules.get(name), "__dict__", {}) for name in (home, home.rpartition(".")[0])]
    members = [(names, name, value) for names in namespaces for name, value in names.copy().items()]
    return [member for member in members if member[1].startswith(("_encode_", "encode_"))]


def is_encoder_patched(signal: Signal) -> bool:
    """A patch of the encoder's helpers may redact only certain values, which no sample would show."""
    return not all(is_stock(function) for _, _, function in _helpers(signal))


def encoder_snapshot(signal: Signal) -> tuple[object, ...]:
    """As `snapshot`, for the helpers through which a record's text passes."""
    return tuple(item for helper in _helpers(signal) if helper[1] in _REDACTABLE for item in helper)
