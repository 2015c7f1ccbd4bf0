"""Gives a stock OTLP exporter a pipeline of its own, for whatever calls its `export`.

A wrapper or subclass has masked or withheld its records by then, so only what it passes on reaches the spool.
"""

import weakref
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from batchproc.host.forks import per_process
from batchproc.host.threads import Mutex
from batchproc.internals import patches
from batchproc.internals.exporters import exporters_in
from batchproc.otlp.headers import Headers
from batchproc.sdk.stock_exporters import PatchWatch, target_of, warn_of_own_export
from batchproc.settings.options import read_options
from batchproc.signals import Signal

_KEY = "_batchproc"

_hooks: dict[type, Callable[[Any], "_Delegate"]] = {}
"""For each hooked class, the function that makes an instance's delegate."""
_mutex = per_process(Mutex)  # held while a delegate is made, since that closes a gRPC exporter's channel


class _Delegate:
    """`ours` is the exporter that sends in the stock one's place, or None if the stock one must."""

    def __init__(self, stock: object) -> None:
        self.stock = stock
        self.ours: Any = None

    def build(self, signal: Signal, export: object, options: Mapping[str, Any]) -> None:
        millis = read_options(options).export_timeout_millis
        if (target := target_of(self.stock, signal, timeout=millis and millis / 1000, export=export)) is None:
            return
        self._signal, self._read_headers = signal, target.headers
        self._first_headers: Headers | None = None
        self._is_customised = target.successor
        self._watch = PatchWatch(self.stock, signal, export)
        target = replace(target, headers=self._headers, successor=lambda: None)
        if signal is Signal.TRACES:
            from batchproc.sdk.span_exporter import SpanExporter

            self.ours = SpanExporter(target, **options)  # type: ignore[arg-type]
        elif signal is Signal.LOGS:
            from batchproc.sdk.log_exporter import LogRecordExporter

            self.ours = LogRecordExporter(target, **options)  # type: ignore[arg-type]
        else:
            from batchproc.sdk.metrics import MetricExporter

            self.ours = MetricExporter(target, **{**options, "priority": None})  # type: ignore[arg-type]
            self.ours._handle.owner = weakref.ref(self.stock)

    def _headers(self) -> Headers:
        """A wrapper may switch tenants between calls, so what is queued keeps the headers that it had."""
        return self._read_headers() if self._first_headers is None else self._first_headers

    def takes_over(self) -> bool:
        """Whether this call of `export` is ours. If it is not, that is logged."""
        if self.ours is None or self.ours._handle.closed:
            return False
        try:
            self._first_headers = self._headers()
            if self._read_headers() != self._first_headers or self._is_customised():
                cause: str | None = "its headers or session have changed since its first export"
            else:
                cause = self._watch.find_cheaply()
        except Exception as error:  # its message may hold a secret
            cause = f"it could not be checked ({type(error).__name__})"
        if cause:
            warn_of_own_export(self.stock, self._signal, cause)
        return not cause


def hook(cls: type, signal: Signal, options: Mapping[str, Any]) -> None:
    """The *options* are read when an exporter is first used."""

    def hook_export(original: Any) -> Callable[..., Any]:
        def make(stock: object) -> _Delegate:
            delegate = _Delegate(stock)
            try:
                delegate.build(signal, original, options)
            except Exception as error:
                warn_of_own_export(
                    stock, signal, str(error) if type(error) is ImportError else f"of {error!r}"
                )
            return delegate

        def export(self: Any, *args: Any, **kwargs: Any) -> Any:
            if not (delegate := _delegate_of(self, make)).takes_over():
                return original(self, *args, **kwargs)
            result = delegate.ours.export(*args, **kwargs)
            if signal is Signal.METRICS:
                delegate.ours._handle.finish_export()
            return result

        _hooks[cls] = make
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


def _delegate_of(stock: object, make: Callable[[Any], _Delegate]) -> _Delegate:
    if delegate := _existing(stock):
        return delegate
    with _mutex():
        vars(stock)[_KEY] = delegate = _existing(stock) or make(stock)
    return delegate


def prepare(*exporters: object) -> None:
    """Set the hooked ones up now, since the first export may come only with the drain at SIGTERM."""
    for exporter in exporters:
        if make := next(filter(None, map(_hooks.get, type(exporter).__mro__)), None):
            _delegate_of(exporter, make)


def leave_alone(holder: object) -> None:
    """Keep the exporters of a processor that predates `install` on stock code."""
    for exporter in filter(patches.stock_classes, exporters_in(holder)):
        vars(exporter).setdefault(_KEY, _Delegate(exporter))


def flush_within(holder: object, *args: Any, **kwargs: Any) -> bool:
    """Flush what our pipelines hold for a processor whose own `force_flush` never reaches its exporter."""
    found = [_ours(one) if patches.stock_classes(one) else one for one in exporters_in(holder)]
    ours = [one for one in found if type(one).__module__.startswith("batchproc.sdk.")]
    return all([one.force_flush(*args, **kwargs) for one in ours])  # noqa: C419
