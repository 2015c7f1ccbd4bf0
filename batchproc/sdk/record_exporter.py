"""What the span and log record exporters share."""

from collections.abc import Callable, Sequence
from typing import Any

from batchproc.host import diagnostics
from batchproc.host.threads import calling_exporter
from batchproc.internals.exporters import is_stock_exporter
from batchproc.pipeline.ledger import Stats
from batchproc.sdk import enforcing, exporters
from batchproc.sdk.bypass import Bypass
from batchproc.sdk.handle import deadline_after
from batchproc.sdk.processor import Processor
from batchproc.settings.options import read_options
from batchproc.settings.rules import with_ambient


class RecordExporter:
    """A processor that is given whole batches. Its caller has done the waiting, so it sends at once.

    An exporter that we cannot send for is called directly, since a queue would gain it nothing.
    """

    def __init__(self, kind: type[Processor], exporter: Any, options: dict[str, Any]) -> None:
        self._signal = signal = kind._signal
        self._theirs = exporter if callable(getattr(exporter, "export", None)) else None
        self._rules = rules = read_options({"rules": options.get("rules")}).rules
        options = options | {"rules": rules}
        self._bypass = None
        self._processor: Processor | None = None
        if self._theirs is not None:
            settings = {name: value for name, value in options.items() if name != "meter_provider"}
            self._bypass = Bypass.of(exporter, signal, settings)
            if not is_stock_exporter(exporter):
                name = diagnostics.printable(type(exporter).__name__)
                diagnostics.warn_once(f"{name} is not a stock OTLP exporter, so it gets no retries or spool")
        if self._theirs is not None and not (self._bypass or enforcing.enforces(exporter, rules, signal)):
            enforcing.refusal(rules, signal, self._theirs, may_raise=True)
        if self._theirs is None or self._bypass:
            make: Callable[..., Processor] = kind
            given = self._bypass.target if self._bypass else exporter
            self._processor = make(given, **options | {"schedule_delay_millis": 0})
            self._handle = self._processor._handle
            self._handle.fed_by_export = True

    def _export(self, records: Sequence[Any], results: Any) -> Any:
        """*results* is the SDK's enumeration of results."""
        if self._processor and (self._bypass is None or self._handle.closed or self._bypass.holds()):
            return results.SUCCESS if self._processor._export(records) else results.FAILURE
        assert self._theirs is not None
        rules, signal = with_ambient(self._rules), self._signal
        if not enforcing.enforces(self._theirs, rules, signal) and enforcing.refusal(
            rules, signal, self._theirs
        ):
            return results.FAILURE
        return self._theirs.export(records)

    def force_flush(self, timeout_millis: float | None = 30_000) -> bool:
        """True only if all that was exported is delivered, and nothing was lost since the previous flush."""
        if self._processor:
            return self._processor.force_flush(timeout_millis)
        return self._call_theirs("force_flush", deadline_after(timeout_millis)) is not False

    def shutdown(self, timeout_millis: float | None = 30_000, **_: object) -> None:
        """Deliver what is queued, and stop. What is undelivered in time stays in the spool, or is counted."""
        deadline, again = deadline_after(timeout_millis), self._processor and self._handle.closed
        if self._processor:
            self._processor.shutdown(timeout_millis)
        if not again:
            self._call_theirs("shutdown", deadline)

    def stats(self) -> Stats:
        """Where this process's records have gone. Those that another exporter was given are not counted."""
        if self._processor:
            return self._processor.stats()
        return Stats(path="exporter", signal=self._signal.label, destination=type(self._theirs).__name__)

    def _call_theirs(self, name: str, deadline: float) -> object:
        method = getattr(self._theirs, name, None)
        return method and exporters.call(method, deadline, calling_exporter.get())
