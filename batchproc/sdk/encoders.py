"""Chooses between the native encoder and the stock one, by encoding a sample record with both."""

from collections.abc import Callable
from typing import Any

from opentelemetry.sdk.version import __version__

from batchproc._native import Codec
from batchproc.host.diagnostics import printable, warn_once
from batchproc.host.interrupts import suppress
from batchproc.internals import layout
from batchproc.internals.patches import is_encoder_patched, is_stock, stock_encoder
from batchproc.internals.samples import sample
from batchproc.otlp.requests import field_values
from batchproc.otlp.sender import EXPORTER, Target
from batchproc.signals import Signal

STOCK_PATH = "stock-encoder"  # the value of `Stats.path` while the stock encoder is in use


class StockEncoder:
    """Encodes one span or log record at a time with the SDK's encoder, in the pieces that the ring stores.

    A record on which the SDK's encoder raises goes to the native one, which repairs what it can.
    """

    def __init__(self, signal: Signal, snapshot: Callable[[Any], object] | None) -> None:
        """*snapshot* turns a processor's record into an exporter's, if the two differ."""
        self._encode = stock_encoder(signal)
        self._snapshot = snapshot
        self._codec = layout.codec(signal, private=False)

    def messages(self, record: object) -> tuple[Any, Any, Any]:
        """The record's resource, scope and own message. The first two are emptied of their children."""
        request = self._encode([self._snapshot(record) if self._snapshot else record])
        (resource,) = field_values(request, 1)
        scope = field_values(resource, 2).pop()
        return resource, scope, field_values(scope, 2).pop()

    def resource_scope(self, record: object) -> tuple[bytes, bytes]:
        """As `Codec.resource` and `Codec.scope`."""
        with suppress(Exception):
            resource, scope, _ = self.messages(record)
            return resource.SerializeToString(), scope.SerializeToString()
        resource, scope = self._codec.source(record)
        return self._codec.resource(resource), self._codec.scope(scope)

    def encode(self, record: object) -> bytes:
        """As `Codec.encode`."""
        with suppress(Exception):
            body: bytes = self.messages(record)[2].SerializeToString()
            return body
        return self._codec.encode(record)


def choose(signal: Signal, target: Target, snapshot: Callable[[Any], object] | None) -> tuple[Codec, bool]:
    """The signal's codec, and whether the stock encoder must write the records. The latter is logged."""
    if target.protocol == EXPORTER:  # the codec only filters and ranks records
        with suppress(Exception):
            return layout.codec(signal), False
        return layout.codec(signal, private=False), False
    try:
        stock_encoder(signal)
    except ImportError as error:
        warn_once(
            f"cannot find the stock encoder of {signal.noun} ({printable(str(error))}), so fields that are "
            "new in this SDK are not sent. Upgrade batchproc"
        )
        return layout.codec(signal, private=False), False
    try:
        if not layout.recognised(signal):
            cause = "have fields that batchproc does not know"
        elif not is_stock(stock_encoder(signal)) or is_encoder_patched(signal):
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


def _encoders_agree(signal: Signal, snapshot: Callable[[Any], object] | None) -> bool:
    codec, record = layout.codec(signal), sample(signal)
    if signal is Signal.METRICS:
        stock = stock_encoder(signal)(record)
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
