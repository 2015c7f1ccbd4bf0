"""Turns a request's body into a valid serialized request, within limits of size and memory."""

import io
import math
from typing import NamedTuple

from isal import isal_zlib

from batchproc.daemon.errors import Reason, RequestError
from batchproc.otlp.from_json import from_json
from batchproc.otlp.requests import ValidRequest, repair
from batchproc.signals import Signal

WINDOW_BITS = {b"gzip": 31, b"x-gzip": 31, b"deflate": 15}  # zlib's `wbits` for each content encoding
_STEP = 1 << 20
_MOST_MEMBERS = 1024
_JSON_COSTS = {b"{": 200, b"[": 80, b",": 60}


class Body(NamedTuple):
    signal: Signal
    data: bytes
    window_bits: int  # zero if it is not compressed
    is_json: bool


def too_large(limit: int) -> RequestError:
    return RequestError(Reason.TOO_LARGE, f"the request is over the limit of {limit} bytes, decompressed")


def decode(body: Body, max_bytes: int, max_memory: int, max_repair_bytes: float = math.inf) -> ValidRequest:
    """Raises `RequestError` if the body is too large, or cannot be read as a request at all.

    Invalid protobuf of more than *max_repair_bytes* raises `TooLargeToRepair`.
    """
    signal, data, window_bits, is_json = body
    if window_bits and data:
        data = _inflate(data, window_bits, max_bytes)
    if len(data) > max_bytes:
        raise too_large(max_bytes)
    if is_json and _parsing_exceeds(data, max_memory):
        raise RequestError(
            Reason.TOO_LARGE, "the JSON needs too much memory; send smaller requests, or protobuf"
        )
    try:
        request = from_json(data, signal) if is_json and data else repair(signal, data, max_repair_bytes)
    except ValueError as error:
        raise RequestError(Reason.INVALID, f"invalid {signal.label}: {error}") from None
    if len(request.payload) > max_bytes:  # repaired text grows, and so do JSON's lists of numbers
        raise too_large(max_bytes)
    return request


def _parsing_exceeds(data: bytes, limit: int) -> bool:
    """Estimates JSON's cost in memory: a few copies of the text, and an object per container and value."""
    if (4 + max(_JSON_COSTS.values())) * len(data) <= limit:  # even the worst case fits, so skip the count
        return False
    return 4 * len(data) + sum(cost * data.count(mark) for mark, cost in _JSON_COSTS.items()) > limit


def _inflate(data: bytes, window_bits: int, limit: int) -> bytes:
    """Decompress in steps, and raise as soon as the output passes *limit*."""
    whole, size = io.BytesIO(), 0  # BytesIO gives up its bytes without a copy
    for _ in range(_MOST_MEMBERS):  # gzip files may be joined end to end
        stream = isal_zlib.decompressobj(window_bits)
        view, offset, waiting = memoryview(data), 0, b""
        while not stream.eof:
            if not waiting:
                waiting, offset = view[offset : offset + _STEP], offset + _STEP  # type: ignore[assignment]
            try:
                piece = stream.decompress(waiting, min(_STEP, limit + 1 - size))
            except isal_zlib.error as error:  # type: ignore[misc]
                raise RequestError(Reason.INVALID, f"the body cannot be decompressed: {error}") from None
            if not (piece or waiting or stream.eof):
                raise RequestError(Reason.INVALID, "the compressed body is cut short")
            if (size := size + len(piece)) > limit:
                raise too_large(limit)
            whole.write(piece)
            waiting = stream.unconsumed_tail
        if not (unread := len(stream.unused_data) + max(len(data) - offset, 0)):
            return whole.getvalue()
        data = view[-unread:]  # type: ignore[assignment]
    raise RequestError(Reason.INVALID, f"the body has more than {_MOST_MEMBERS} compressed parts")
