"""The SDK's own encoders, and whether anyone has patched them."""

import sys
from collections.abc import Callable
from typing import Any

from batchproc.internals.patches import is_stock
from batchproc.signals import Signal

_REDACTABLE = ("_encode_span", "_encode_log", "_encode_attributes", "_encode_key_value", "_encode_value")


def stock_function(signal: Signal) -> Callable[[Any], Any]:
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
        home = stock_function(signal).__module__
    except ImportError:
        return []
    namespaces = [getattr(sys.modules.get(name), "__dict__", {}) for name in (home, home.rpartition(".")[0])]
    members = [(names, name, value) for names in namespaces for name, value in names.copy().items()]
    return [member for member in members if member[1].startswith(("_encode_", "encode_"))]


def is_patched(signal: Signal) -> bool:
    """A patch of the encoder's helpers may redact only certain values, which no sample would show."""
    return not all(is_stock(function) for _, _, function in _helpers(signal))


def snapshot(signal: Signal) -> tuple[object, ...]:
    """As `patches.snapshot`, for the helpers through which a record's text passes."""
    return tuple(item for helper in _helpers(signal) if helper[1] in _REDACTABLE for item in helper)
