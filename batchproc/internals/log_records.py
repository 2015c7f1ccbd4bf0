"""The copy of a log record that the SDK's own processor gives to its exporter."""

import copy
from dataclasses import fields
from typing import Any

from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource

from batchproc.internals import layout

_sdk = layout.logs_package("opentelemetry.sdk")
_ApiRecord = layout.logs_package("opentelemetry").LogRecord
_SLOTS = getattr(_ApiRecord, "__slots__", ())
_COPIES = layout.SDK >= (1, 44)
_CLEARS_EXCEPTION = layout.SDK >= (1, 46)
# The fields that a later SDK has added to both kinds of record.
_ADDED = {field.name for field in fields(_sdk.ReadableLogRecord) if field.init}
_ADDED &= {field.name for field in fields(_sdk.ReadWriteLogRecord)}
_ADDED -= {"log_record", "resource", "instrumentation_scope", "limits"}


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


def readable(record: Any) -> object:
    log, resource = record.log_record, record.resource
    if _COPIES:
        log = _copy(log)
        log.context = Context()
        if _CLEARS_EXCEPTION:
            log.exception = None
    resource = Resource.create({}) if resource is None else resource
    added = {name: getattr(record, name) for name in _ADDED} if _ADDED else {}
    return _sdk.ReadableLogRecord(log, resource, record.instrumentation_scope, record.limits, **added)
