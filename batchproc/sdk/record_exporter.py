"""What the span and log record exporters share."""

from collections.abc import Callable
from typing import Any

from batchproc.pipeline.ledger import Stats
from batchproc.sdk.processor import Processor


class RecordExporter:
    """A processor that is given whole batches. Its caller has done the waiting, so it sends at once."""

    def __init__(self, make: Callable[..., Processor], exporter: Any, options: dict[str, Any]) -> None:
        self._processor = make(exporter, **options | {"schedule_delay_millis": 0})
        self._handle = self._processor._handle
        self._handle.fed_by_export = True

    def force_flush(self, timeout_millis: float | None = 30_000) -> bool:
        """True only if all that was exported is delivered, and nothing was lost since the previous flush."""
        return self._processor.force_flush(timeout_millis)

    def shutdown(self, timeout_millis: float | None = 30_000, **_: object) -> None:
        """Deliver what is queued, and stop. What is undelivered in time stays in the spool, or is counted."""
        self._processor.shutdown(timeout_millis)

    def stats(self) -> Stats:
        """Where this process's records have gone. It takes no lock and never waits."""
        return self._processor.stats()
