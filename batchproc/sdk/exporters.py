"""Any of the SDK's exporters, as a target that takes the SDK's objects."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from batchproc._native import is_interrupt, on_own_thread
from batchproc.host import clock, diagnostics, green
from batchproc.host.forks import PerProcess
from batchproc.host.threads import Latch, calling_exporter, spawn
from batchproc.otlp.payloads import UNLIMITED
from batchproc.otlp.sender import EXPORTER, ExportResult, Outcome, Sender, Tenant
from batchproc.sdk.downstream import Downstream
from batchproc.settings.options import Options
from batchproc.signals import Signal

T = TypeVar("T")

DEFAULT_TIMEOUT_MILLIS = 30_000
_DELIVERED = Outcome.DELIVERED
_CANCELLED = ExportResult(Outcome.UNREACHABLE, "the send was cancelled")


class ExporterTarget:
    """A target that is its own sender, since an exporter owns its connections and cannot be cancelled."""

    protocol = EXPORTER
    max_request_bytes = None

    def __init__(self, exporter: Any, signal: Signal, options: Options) -> None:
        self.name = diagnostics.printable(type(exporter).__name__)
        self.timeout = (options.export_timeout_millis or DEFAULT_TIMEOUT_MILLIS) / 1000
        self._call_size = options.max_export_batch_size or UNLIMITED
        self._cancelled: PerProcess[bool] = PerProcess()
        self.exporter = exporter
        self._before_rules = options.rules.concern(signal)  # so an exception's text may quote a secret
        self.signal = signal
        self._flushing: Latch | None = None
        self.downstream = Downstream()

    def identity(self) -> None:
        return None

    def open(self) -> Sender:
        return self

    def send(self, payload: list[object], tenant: Tenant, /) -> ExportResult:
        return green.call(partial(_on_behalf_of, self, partial(self._export_all, payload)))

    def _export_all(self, records: list[object]) -> ExportResult:
        """`calls_per_attempt` says why there may be more records than one call is allowed."""
        if len(records) <= self._call_size:
            return self._export(records[:])
        failures = [result for result in map(self._export_one, records) if result.outcome is not _DELIVERED]
        if len(failures) == len(records):
            return failures[-1]
        return ExportResult(_DELIVERED, failures[-1].detail if failures else "", rejected=len(failures))

    def _export_one(self, record: object) -> ExportResult:
        try:
            return _CANCELLED if self._cancelled.get() else self._export([record])
        except BaseException as error:
            if is_interrupt(error) and not on_own_thread():
                raise
            return ExportResult(Outcome.UNREACHABLE, diagnostics.printable(repr(error)))

    def _export(self, batch: list[object]) -> ExportResult:
        try:
            if self.signal is Signal.METRICS:  # a metric exporter takes one collection
                result = self.exporter.export(batch[0], timeout_millis=self.timeout * 1000)
            else:
                result = self.exporter.export(batch)
        except Exception as error:
            if not self._before_rules or type(self.exporter).__module__.startswith("batchproc."):
                raise
            return ExportResult(
                Outcome.UNREACHABLE, f"it raised {type(error).__name__}", type(error).__name__
            )
        # The stock processor ignores the result, so many exporters return nothing.
        if result is False or getattr(result, "name", None) == "FAILURE":
            return ExportResult(Outcome.RETRY, "it returned FAILURE", "FAILURE")
        return ExportResult(_DELIVERED)

    def cancel(self) -> None:
        self._cancelled.set(True)

    def close(self) -> None:
        pass

    def flush(self, deadline: float, *, exclusive: bool = False) -> bool:
        """Call the exporter's `force_flush` on another thread, in case it hangs."""
        if not hasattr(self.exporter, "force_flush"):
            return True
        if self._flushing and not self._flushing.wait(deadline, exclusive=exclusive):
            return False
        results: list[object] = []
        flush = self.exporter.force_flush
        self._flushing = done = in_background(lambda: results.append(call(flush, deadline, self)))
        return done.wait(deadline, exclusive=exclusive) and results[0] is not False


def _on_behalf_of(target: object, function: Callable[[], T]) -> T:
    token = calling_exporter.set(target)
    try:
        return function()
    finally:
        calling_exporter.reset(token)


def call(method: Callable[..., object], deadline: float, target: object) -> object:
    """Call an exporter's method, with the time that is left if it takes that. False if it raises."""

    def invoke() -> object:
        if "timeout_millis" in inspect.getfullargspec(method).args:
            return method(timeout_millis=int(min(max(deadline - clock.monotonic(), 0.0), 86400.0) * 1000))
        return method()

    try:
        return green.call(partial(_on_behalf_of, target, invoke), exports=False)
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
