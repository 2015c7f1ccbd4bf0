"""Any of the SDK's exporters, as a target that takes the SDK's objects."""

import inspect
from collections.abc import Callable
from typing import Any

from batchproc.host import clock, diagnostics, green
from batchproc.host.threads import Latch, spawn
from batchproc.otlp.sender import EXPORTER, ExportResult, Outcome, Sender, Tenant
from batchproc.signals import Signal

DEFAULT_TIMEOUT = 30.0


class ExporterTarget:
    """A target that is its own sender, since an exporter owns its connections and cannot be cancelled."""

    protocol = EXPORTER
    max_request_bytes = None

    def __init__(self, exporter: Any, signal: Signal, timeout: float | None) -> None:
        self.name = diagnostics.printable(type(exporter).__name__)
        self.timeout = timeout or DEFAULT_TIMEOUT
        self._exporter = exporter
        self._signal = signal
        self._flushing: Latch | None = None

    def identity(self) -> None:
        return None

    def open(self) -> Sender:
        return self

    def send(self, payload: list[object], tenant: Tenant, /) -> ExportResult:
        if self._signal is Signal.METRICS:  # a metric exporter takes one collection
            result = green.call(lambda: self._exporter.export(payload[0], timeout_millis=self.timeout * 1000))
        else:
            result = green.call(lambda: self._exporter.export(payload[:]))
        # The stock processor ignores the result, so many exporters return nothing.
        if result is False or getattr(result, "name", None) == "FAILURE":
            return ExportResult(Outcome.RETRY, "it returned FAILURE", "FAILURE")
        return ExportResult(Outcome.DELIVERED)

    def cancel(self) -> None:
        pass

    def close(self) -> None:
        pass

    def flush(self, deadline: float, *, exclusive: bool = False) -> bool:
        """Call the exporter's `force_flush` on another thread, in case it hangs."""
        if not hasattr(self._exporter, "force_flush"):
            return True
        if self._flushing and not self._flushing.wait(deadline, exclusive=exclusive):
            return False
        results: list[object] = []
        flush = self._exporter.force_flush
        self._flushing = done = in_background(lambda: results.append(call(flush, deadline)))
        return done.wait(deadline, exclusive=exclusive) and results[0] is not False


def call(method: Callable[..., object], deadline: float) -> object:
    """Call an exporter's method, with the time that is left if it takes that. False if it raises."""

    def invoke() -> object:
        if "timeout_millis" in inspect.getfullargspec(method).args:
            return method(timeout_millis=int(min(max(deadline - clock.monotonic(), 0.0), 86400.0) * 1000))
        return method()

    try:
        return green.call(invoke, exports=False)
    except BaseException as error:
        name = getattr(method, "__qualname__", "an exporter")
        diagnostics.warn(diagnostics.printable(f"{name} raised {error!r}"))
        return False


def in_background(function: Callable[[], object]) -> Latch:
    """Run the application's code without waiting for it. The latch is set when it has returned."""
    try:
        return spawn("batchproc-call", lambda: green.call(function, exports=False))
    except RuntimeError:  # no thread can be had, so take the risk that the stock processor always takes
        function()
        done = Latch()
        done.set()
        return done
