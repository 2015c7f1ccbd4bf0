"""Gives a stock OTLP exporter a pipeline of its own, for whatever calls its `export`.

A wrapper or subclass has masked or withheld its records by then, so only what it passes on reaches the spool.
"""

import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from batchproc.host.forks import per_process
from batchproc.host.threads import Mutex
from batchproc.internals import patches
from batchproc.internals.exporters import Unfamiliar, exporters_in, require
from batchproc.otlp.urls import first_set
from batchproc.sdk import enforcing
from batchproc.sdk.bypass import Bypass
from batchproc.sdk.stock_exporters import warn_of_own_export
from batchproc.settings.rules import with_ambient
from batchproc.signals import Signal

STOCK_QUEUE_SIZE = 2048
MOST_UNOWNED = 16
"""Exporters that no processor or reader is known to hold. Some programs build one for every batch."""

_KEY = "_batchproc"


class _Delegate(NamedTuple):
    """`ours` is the exporter that sends in the stock one's place, or None if the stock one must."""

    stock: object
    bypass: Bypass | None = None
    ours: Any = None


class _Hook(NamedTuple):
    signal: Signal
    export: object  # the method that we replaced
    options: Mapping[str, Any]


_hooks: dict[type, _Hook] = {}
_mutex = per_process(Mutex)  # held while a delegate is made, since that closes a gRPC exporter's channel
_unowned: list["weakref.ref[Any]"] = []  # guarded by `_mutex`


def hold_as_many_as_stock(handle: Any, options: Mapping[str, Any]) -> None:
    """The stock queue takes records however large, so the default budget must not drop those it would."""
    if options.get("max_memory_bytes") is None and not first_set("BATCHPROC_MAX_MEMORY_BYTES")[1]:
        least = handle.options.max_queue_size or STOCK_QUEUE_SIZE
        handle.options = replace(handle.options, min_queue_size=least)


def _our_class(signal: Signal) -> Any:
    if signal is Signal.TRACES:
        from batchproc.sdk.span_exporter import SpanExporter

        return SpanExporter
    if signal is Signal.LOGS:
        from batchproc.sdk.log_exporter import LogRecordExporter

        return LogRecordExporter
    from batchproc.sdk.metrics import MetricExporter

    return MetricExporter


def _import_transport(*, grpc: bool) -> None:
    from batchproc.otlp import tls  # noqa: F401

    if grpc:
        from batchproc.otlp import channel  # noqa: F401
    else:
        from batchproc.otlp import http  # noqa: F401


def _make(stock: object, hook: _Hook, limits: Mapping[str, Any] | None) -> _Delegate:
    """*limits* are those of the processor or reader that holds the exporter, or None if none is known."""
    signal, options = hook.signal, {**hook.options, **(limits or {})}
    try:
        _unowned[:] = [one for one in _unowned if (handle := one()) and not handle.closed]
        crowded = limits is None and len(_unowned) >= MOST_UNOWNED
        require(not crowded, f"{MOST_UNOWNED} others were never shut down; build one, and keep it")
        kind = _our_class(signal)
        if (bypass := Bypass.of(stock, signal, options, hook.export)) is None:
            return _Delegate(stock)
        ours = kind(bypass.target, **options | ({"priority": None} if signal is Signal.METRICS else {}))
    except Exception as error:
        known = isinstance(error, ImportError | Unfamiliar)
        warn_of_own_export(stock, signal, str(error) if known else f"of {type(error).__name__}")
        return _Delegate(stock)
    ours._handle.owner = weakref.ref(stock)  # a drain collects from the readers that hold this
    hold_as_many_as_stock(ours._handle, options)
    if limits is None:
        _unowned.append(weakref.ref(ours._handle))
    return _Delegate(stock, bypass, ours)


def hook(cls: type, signal: Signal, options: Mapping[str, Any]) -> None:
    """The *options* are read when an exporter is first used."""

    def hook_init(original: Any) -> Callable[..., None]:
        def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
            original(self, *args, **kwargs)
            # The first export may be on any thread, and a fork during an import can hang the child.
            with suppress(ImportError):
                _our_class(signal)
                _import_transport(grpc=".grpc." in cls.__module__)

        return __init__

    def hook_export(original: Any) -> Callable[..., Any]:
        _hooks[cls] = hook = _Hook(signal, original, options)

        def export(self: Any, *args: Any, **kwargs: Any) -> Any:
            _, bypass, ours = _delegate_of(self, hook, None)
            if bypass is None or ours._handle.closed or not bypass.holds():
                refused = enforcing.refusal(with_ambient(), signal, self)
                return enforcing.failure(signal) if refused else original(self, *args, **kwargs)
            result = ours.export(*args, **kwargs)
            if signal is Signal.METRICS:
                ours._handle.finish_export()
            return result

        return export

    def hook_flush(original: Any) -> Callable[..., Any]:
        def force_flush(self: Any, *args: Any, **kwargs: Any) -> Any:
            ours = _ours(self)
            return (not ours or ours.force_flush(*args, **kwargs)) and original(self, *args, **kwargs)

        return force_flush

    def hook_shutdown(original: Any) -> Callable[..., Any]:
        def shutdown(self: Any, *args: Any, **kwargs: Any) -> Any:
            if ours := _ours(self):
                ours.shutdown(*args, **kwargs)
            return original(self, *args, **kwargs)

        return shutdown

    patches.hook_method(cls, "__init__", hook_init)
    patches.hook_method(cls, "export", hook_export)
    patches.hook_method(cls, "force_flush", hook_flush)
    patches.hook_method(cls, "shutdown", hook_shutdown)


def _existing(stock: object) -> _Delegate | None:
    delegate = vars(stock).get(_KEY)
    return delegate if isinstance(delegate, _Delegate) and delegate.stock is stock else None  # or a copy's


def _ours(stock: object) -> Any:
    """The exporter that has been sending in the stock one's place, unless it is shut down."""
    ours = (delegate := _existing(stock)) and delegate.ours
    return ours if ours and not ours._handle.closed else None


def _delegate_of(stock: object, hook: _Hook, limits: Mapping[str, Any] | None) -> _Delegate:
    if delegate := _existing(stock):
        return delegate
    with _mutex():
        vars(stock)[_KEY] = delegate = _existing(stock) or _make(stock, hook, limits)
    return delegate


def prepare(exporters: list[Any], **limits: Any) -> list[Any]:
    """Set up the hooked ones now, since the first export may come only with the drain at SIGTERM.

    Returns the handles of our pipelines among the exporters.
    """
    for exporter in exporters:
        if hook := next(filter(None, map(_hooks.get, type(exporter).__mro__)), None):
            _delegate_of(exporter, hook, limits)
    return [ours._handle for ours in _ours_among(exporters) if hasattr(ours, "_handle")]


def _ours_among(exporters: list[Any]) -> list[Any]:
    found = [_ours(one) if patches.stock_classes(one) else one for one in exporters]
    return [one for one in found if type(one).__module__.startswith("batchproc.sdk.")]


def leave_alone(holder: object) -> None:
    """Keep the exporters of a processor that predates `install` on stock code."""
    for exporter in filter(patches.stock_classes, exporters_in(holder)):
        vars(exporter).setdefault(_KEY, _Delegate(exporter))


def flush_within(holder: object, *args: Any, **kwargs: Any) -> bool:
    """Flush what our pipelines hold for a processor whose own `force_flush` never reaches its exporter."""
    exporters = exporters_in(holder)
    flushed = _ours_among(exporters)
    if not flushed and any(handle.stats().pending for one in _unowned[:] if (handle := one())):
        flushed = [one for one in exporters[:1] if hasattr(one, "force_flush")]  # it may hide one of ours
    return all([one.force_flush(*args, **kwargs) is not False for one in flushed])  # noqa: C419
