"""Chooses between the native encoder and the stock one, by encoding a sample record with both."""

import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from opentelemetry.sdk.version import __version__

from batchproc._native import Codec
from batchproc.host.diagnostics import printable
from batchproc.host.once import warn_once
from batchproc.otlp.requests import field_values
from batchproc.otlp.signals import Signal
from batchproc.sdk import layout
from batchproc.sdk.patches import is_stock
from batchproc.sdk.samples import sample

STOCK_PATH = "stock-encoder"
"""The value of `Stats.path` while the stock encoder is in use."""

_REDACTABLE = ("_encode_span", "_encode_log", "_encode_key_value", "_encode_value")


class StockEncoder:
    """Encodes one span or log record at a time with the SDK's encoder, in the pieces that the ring stores.

    A record on which the SDK's encoder raises goes to the native one, which repairs what it can.
    """

    def __init__(self, signal: Signal, snapshot: Callable[[Any], object] | None) -> None:
        """*snapshot* turns a processor's record into an exporter's, if the two differ."""
        self._encode = _stock_function(signal)
        self._snapshot = snapshot
        self._codec = layout.codec(signal, private=False)

    def messages(self, record: object) -> tuple[Any, Any, Any]:
        """The record's resource, scope and own message. The first two are emptied of their children."""
        request = self._encode([self._snapshot(record) if self._snapshot else record])
        (resource,) = field_values(request, 1)
        scope = field_values(resource, 2).pop()
        return resource, scope, field_values(scope, 2).pop()

    def origin(self, record: object) -> tuple[bytes, bytes]:
        """As `Codec.resource` and `Codec.scope`."""
        try:
            resource, scope, _ = self.messages(record)
            return resource.SerializeToString(), scope.SerializeToString()
        except Exception:
            resource, scope = self._codec.source(record)
            return self._codec.resource(resource), self._codec.scope(scope)

    def encode(self, record: object) -> bytes:
        """As `Codec.encode`."""
        try:
            body: bytes = self.messages(record)[2].SerializeToString()
        except Exception:
            return self._codec.encode(record)
        return body


def choose(signal: Signal, snapshot: Callable[[Any], object] | None, *, encodes: bool) -> tuple[Codec, bool]:
    """The signal's codec, and whether the stock encoder must write the records. The latter is logged.

    Unless the pipeline *encodes*, the codec only filters and ranks records, and nothing is compared.
    """
    if not encodes:
        with suppress(Exception):
            return layout.codec(signal), False
        return layout.codec(signal, private=False), False
    try:
        _stock_function(signal)
    except ImportError as error:
        warn_once(
            f"cannot find the stock encoder of {signal.noun} ({printable(str(error))}), so fields that are "
            "new in this SDK are not sent. Upgrade batchproc"
        )
        return layout.codec(signal, private=False), False
    try:
        if not layout.recognised(signal):
            cause = "have fields that batchproc does not know"
        elif not is_stock(_stock_function(signal)) or is_patched(signal):
            cause = "have a patched encoder"
        elif not _encoders_agree(signal, snapshot):
            cause = "are encoded differently by batchproc"
        else:
            return layout.codec(signal), False
    except Exception as error:
        cause = f"cannot be read by batchproc ({printable(repr(error))})"
    warn_once(
        f"the {signal.noun} of opentelemetry-sdk {__version__} {cause}, so the slower stock encoder is in "
        "use. The spool and retries still apply. For full speed, upgrade batchproc, or use an SDK that is "
        "older or unpatched"
    )
    return layout.codec(signal, private=False), True


def _stock_function(signal: Signal) -> Callable[[Any], Any]:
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
        home = _stock_function(signal).__module__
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


def _encoders_agree(signal: Signal, snapshot: Callable[[Any], object] | None) -> bool:
    codec, record = layout.codec(signal), sample(signal)
    if signal is Signal.METRICS:
        stock = _stock_function(signal)(record)
        ours = type(stock).FromString(codec.collection(record, 1 << 20)[0])
        _ignore_omitted(*(request.resource_metrics[0].scope_metrics[0] for request in (stock, ours)))
        return bool(stock == ours)
    codec.wanted(record)  # raises if a private field that it reads has gone
    resource, scope = codec.source(record)
    encoded = codec.resource(resource), codec.scope(scope), codec.encode(record)
    stock = StockEncoder(signal, snapshot).messages(record)
    ours = tuple(type(message).FromString(data) for message, data in zip(stock, encoded, strict=True))
    _ignore_omitted(stock[1], ours[1])
    return bool(stock == ours)


def _ignore_omitted(stock: Any, ours: Any) -> None:
    """The oldest stock encoders leave out a scope's attributes and schema URL. We send them all the same."""
    if not stock.scope.attributes:
        ours.scope.ClearField("attributes")
    if not stock.schema_url:
        ours.ClearField("schema_url")
