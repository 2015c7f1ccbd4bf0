"""Sending in a stock exporter's place when its `export` is called, for as long as that is the same thing."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from batchproc._native import is_interrupt
from batchproc.otlp.headers import Headers
from batchproc.sdk.stock_exporters import PatchWatch, target_of, warn_of_own_export
from batchproc.settings.options import read_options
from batchproc.signals import Signal

if TYPE_CHECKING:
    from batchproc.otlp.target import OtlpTarget


class Bypass:
    """A caller may switch tenants between exports, so `target` keeps the headers of the first one."""

    def __init__(self, stock: object, target: "OtlpTarget", export: object) -> None:
        self._stock, self._following = stock, target
        self._watch = PatchWatch(stock, target.signal, export)
        self._first_headers: Headers | None = None
        self.target = replace(target, headers=self._headers, successor=lambda: None)

    @classmethod
    def of(
        cls, stock: object, signal: Signal, options: Mapping[str, Any], export: object = None
    ) -> "Bypass | None":
        """None if the exporter must do its own sending. A hook passes the *export* that it replaced."""
        millis = read_options(options).export_timeout_millis
        target = target_of(stock, signal, timeout=millis and millis / 1000, export=export)
        if target and target.protocol != "grpc" and not target.identifiable:
            warn_of_own_export(stock, signal, "it has a session of its own, which may also retry")
            return None
        return cls(stock, target, export) if target else None

    def _headers(self) -> Headers:
        return self._following.headers() if self._first_headers is None else self._first_headers

    def holds(self) -> bool:
        """Whether we may make this export. If not, that is logged."""
        try:
            self._first_headers = self._headers()
            if self._following.headers() != self._first_headers or self._following.successor():
                cause: str | None = "its headers or session have changed since its first export"
            else:
                cause = self._watch.find_cheaply()
        except Exception as error:  # its message may hold a secret
            if is_interrupt(error):
                raise
            cause = f"it could not be checked ({type(error).__name__})"
        if cause:
            warn_of_own_export(self._stock, self.target.signal, cause)
        return not cause
