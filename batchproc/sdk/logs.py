"""The drop-in for the SDK's BatchLogRecordProcessor."""

import copy
from dataclasses import fields
from typing import TYPE_CHECKING, Any

from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource

from batchproc.host import diagnostics
from batchproc.otlp.destination import Destination
from batchproc.otlp.signals import Signal
from batchproc.sdk import echoes, layout
from batchproc.sdk.chain import FREE_THREADED, Chains
from batchproc.sdk.processor import Processor

_sdk = layout.logs_package("opentelemetry.sdk")
_chains = getattr(_sdk, "_internal", _sdk)
_ApiRecord = layout.logs_package("opentelemetry").LogRecord
_SLOTS = getattr(_ApiRecord, "__slots__", ())
_COPIES = layout.SDK >= (1, 44)
_CLEARS_EXCEPTION = layout.SDK >= (1, 46)
# The fields that a later SDK has added to both kinds of record.
_ADDED = {field.name for field in fields(_sdk.ReadableLogRecord) if field.init}
_ADDED &= {field.name for field in fields(_sdk.ReadWriteLogRecord)}
_ADDED -= {"log_record", "resource", "instrumentation_scope", "limits"}

if TYPE_CHECKING:
    from opentelemetry.metrics import MeterProvider
    from opentelemetry.sdk.logs import LogRecordProcessor, ReadWriteLogRecord
    from opentelemetry.sdk.logs.export import LogRecordExporter
else:
    LogRecordProcessor = _sdk.LogRecordProcessor


def _copy(log: Any) -> Any:
    """As `copy.copy`, in a fraction of its time."""
    if type(log) is not _ApiRecord:
        return copy.copy(log)
    twin = object.__new__(_ApiRecord)
    for name in _SLOTS:
        setattr(twin, name, getattr(log, name))
    if hasattr(log, "__dict__"):
        vars(twin).update(vars(log))
    return twin


def _readable(record: Any) -> object:
    """What this SDK's own processor gives its exporter."""
    log, resource = record.log_record, record.resource
    if _COPIES:
        log = _copy(log)
        log.context = Context()
        if _CLEARS_EXCEPTION:
            log.exception = None
    resource = Resource.create({}) if resource is None else resource
    added = {name: getattr(record, name) for name in _ADDED} if _ADDED else {}
    return _sdk.ReadableLogRecord(log, resource, record.instrumentation_scope, record.limits, **added)


class BatchLogRecordProcessor(Processor, LogRecordProcessor):
    """Batches log records, and delivers them from background threads.

    *exporter* is any exporter, a `Destination`, or None for OTLP as the `OTEL_EXPORTER_OTLP_*` variables
    say. The keyword *options* are those in docs/settings.md. What is logged in the course of exporting is
    not exported.
    """

    _signal = Signal.LOGS
    _chains = Chains(
        _chains.SynchronousMultiLogRecordProcessor,
        _chains.ConcurrentMultiLogRecordProcessor,
        "on_emit",
        "_log_record_processors",
        "emit",
        "_multi_log_record_processor",
    )
    _snapshot = staticmethod(_readable)
    _is_echo = staticmethod(echoes.is_echo)

    def __init__(
        self,
        exporter: "LogRecordExporter | Destination | None" = None,
        schedule_delay_millis: float | None = None,
        max_export_batch_size: int | None = None,
        export_timeout_millis: float | None = None,
        max_queue_size: int | None = None,
        *,
        meter_provider: "MeterProvider | None" = None,
        **options: Any,
    ) -> None:
        options.update(
            max_queue_size=max_queue_size,
            schedule_delay_millis=schedule_delay_millis,
            max_export_batch_size=max_export_batch_size,
            export_timeout_millis=export_timeout_millis,
        )
        Processor.__init__(
            self, exporter, meter_provider, options, "OTEL_BLRP_", schedule_delay_millis=1000.0
        )
        echoes.install()

    def _meet(self, scope: object) -> bool:
        echoes.guard_handlers(blocks=self._delivery.options.overflow == "block")
        # Our own lines stay out on whatever thread they come.
        return getattr(scope, "name", None) != diagnostics.logger.name

    if TYPE_CHECKING:

        def on_emit(self, log_record: ReadWriteLogRecord) -> None: ...

    else:
        on_emit = Processor._on_emit


if FREE_THREADED:
    BatchLogRecordProcessor._chains.wrap_every_concurrent()
