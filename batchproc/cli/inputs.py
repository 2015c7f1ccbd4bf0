"""Reading OTLP files a request at a time. The contents tell the format, since a pipe has no name."""

import codecs
import contextlib
import gzip
import io
import os
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from json import JSONDecodeError
from typing import Any, NamedTuple

from batchproc.cli.output import Exit, fail
from batchproc.otlp import saved_traces
from batchproc.otlp.from_json import from_json
from batchproc.otlp.json_text import is_json
from batchproc.otlp.requests import ValidRequest, repair
from batchproc.signals import Signal

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

STDIN = "-"
MAX_BYTES = 64 << 20  # the largest request, as in the OTLP specification

_GZIP, _ZSTD = b"\x1f\x8b", b"\x28\xb5\x2f\xfd"
_TOO_LARGE = f"the request is larger than {MAX_BYTES >> 20} MiB"
_UNREADABLE = (OSError, EOFError, zlib.error, zstd.ZstdError)

# These keys occur only at the top of a request, so they show where the next begins after a broken one.
# The exception is a request inside the wrapper of a saved trace.
_WRAPPER = "|".join(saved_traces.WRAPPERS).encode()
_REQUEST_KEY = b"resource(?:Spans|Logs|Metrics|_spans|_logs|_metrics)|" + saved_traces.BATCHES.encode()
_TOP_KEY = rb'\s*"(?:%b|%b)"\s*:' % (_REQUEST_KEY, _WRAPPER)
_ENDS_IN_WRAPPER = re.compile(rb'"(?:%b)"\s*:\s*(?:\{\s*)?\Z' % _WRAPPER).search
_STARTS_WITH_KEY = re.compile(_TOP_KEY).match
_OPENING = re.compile(rb"(?=\{" + _TOP_KEY + b")")
_STRING = re.compile(rb'"[^"\\]*(?:\\.[^"\\]*)*"?')


class Request(NamedTuple):
    place: str
    valid: ValidRequest


class Fault(NamedTuple):
    place: str  # Such as "line 3". Empty for the file as a whole.
    cause: str

    def in_file(self, path: str) -> str:
        return (
            f"{name_of(path)}, {self.place}: {self.cause}" if self.place else f"{name_of(path)}: {self.cause}"
        )


Entries = Iterator[Request | Fault]


class _Source(io.RawIOBase):
    """A stream's bytes as soon as they come, after a *head* that was already read from it."""

    def __init__(self, stream: Any, head: bytes, advance: Callable[[int], None]) -> None:
        self._stream, self._head, self._advance = stream, io.BytesIO(head), advance

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._head.read(len(buffer)) or self._stream.read1(len(buffer))
        buffer[: len(data)] = data
        self._advance(len(data))
        return len(data)


def name_of(path: str) -> str:
    return "standard input" if path == STDIN else path


def status_of(path: str) -> os.stat_result:
    """Ends the command if there is no such file."""
    try:
        return os.fstat(0) if path == STDIN else os.stat(path)
    except OSError as error:
        fail(f"cannot read {path}: {error.strerror}", Exit.USAGE)


def read_file(path: str, signal: Signal | None, advance: Callable[[int], None]) -> Entries:
    """As `read`, for a file or `STDIN`."""
    try:
        with contextlib.nullcontext(sys.stdin.buffer) if path == STDIN else open(path, "rb") as stream:
            yield from read(stream, signal, advance)
    except OSError as error:
        yield Fault("", f"cannot read it: {error.strerror}")


def read(stream: Any, signal: Signal | None, advance: Callable[[int], None]) -> Entries:
    """Each request in a binary stream, repaired, and each fault. *advance* is told of the bytes read."""
    try:
        head, stream = _peek(stream, advance)
        if head.startswith((_GZIP, _ZSTD)):
            unpacked = gzip.open(stream) if head.startswith(_GZIP) else zstd.open(stream)  # noqa: SIM115
            head, stream = _peek(unpacked, lambda _: None)
        if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            yield Fault("", "it is in UTF-16, and OTLP JSON must be in UTF-8")
        elif head and head[0] <= MAX_BYTES >> 24:
            yield from _framed(stream, signal)
        # Both a blank line and protobuf start with 0x0a, but JSON never holds the tag of a field 2.
        elif head.startswith(b"\n") and b"\x12" in head:
            yield from _protobuf(stream, signal)
        elif re.search(rb"[\x00-\x08]", head):
            yield Fault("", "it is neither OTLP JSON nor protobuf")
        else:
            yield from _json(stream, signal)
    except _UNREADABLE as error:
        yield Fault("", f"cannot read all of it: {getattr(error, 'strerror', None) or error}")


def _peek(stream: Any, advance: Callable[[int], None]) -> tuple[bytes, io.BufferedReader]:
    head = stream.read(4)
    if head.startswith(b"\n"):
        head += stream.read(1024)
    return head, io.BufferedReader(_Source(stream, head, advance), 1 << 18)


# Protobuf


def _framed(stream: io.BufferedReader, signal: Signal | None) -> Entries:
    """The Collector's file exporter puts a length before each request that is protobuf, or compressed."""
    number = 0
    while prefix := stream.read(4):
        number += 1
        place, size = f"request {number}", int.from_bytes(prefix, "big")
        if size > MAX_BYTES:
            yield Fault(place, f"{_TOO_LARGE}, or its length is damaged; the rest cannot be read")
            return
        data = stream.read(size)
        if len(prefix) < 4 or len(data) < size:
            yield Fault(place, "the file ends in the middle of it")
            return
        if data.startswith(_ZSTD):
            try:
                data = zstd.open(io.BytesIO(data)).read(MAX_BYTES + 1)
            except _UNREADABLE as error:
                yield Fault(place, f"cannot decompress it: {error}")
                continue
        if len(data) > MAX_BYTES:
            yield Fault(place, _TOO_LARGE)
        elif is_json(data):
            yield from _from_json(place, data, signal)
        else:
            yield from _from_protobuf(place, data, signal)


def _protobuf(stream: io.BufferedReader, signal: Signal | None) -> Entries:
    """One request, or several end to end. Each of its resources is a request by itself."""
    position = 0
    while head := stream.read(2):
        place = f"byte {position}"
        while head[-1] & 0x80 and len(head) < 6 and (more := stream.read(1)):
            head += more
        size = sum((byte & 0x7F) << 7 * index for index, byte in enumerate(head[1:]))
        if head[0] != 0x0A or size > MAX_BYTES:
            cause = _TOO_LARGE if head[0] == 0x0A else "no resource starts here"
            yield Fault(place, f"{cause}; the rest cannot be read")
            return
        data = stream.read(size)
        if len(head) < 2 or len(data) < size:
            yield Fault(place, "the file ends in the middle of a resource")
            return
        position += len(head) + size
        yield from _from_protobuf(place, head + data, signal)


def _from_protobuf(place: str, data: bytes, signal: Signal | None) -> Entries:
    """Protobuf does not name its signal, so infer it, if the request fits one better than the others."""
    unknown = "it is not valid as traces, logs or metrics; with --signal, the cause is named"
    try:
        readings = [repair(candidate, data) for candidate in (Signal if signal is None else (signal,))]
    except ValueError as error:  # the framing is the same for every signal
        yield Fault(place, unknown if signal is None else str(error))
        return

    def fit(request: ValidRequest) -> tuple[bool, bool, int]:
        return any(request.counts), request.payload is data, sum(request.counts)

    best = [request for request in readings if fit(request) == max(map(fit, readings))]
    if signal is None and not any(best[0].counts):
        if any(request.rejection for request in readings):
            yield Fault(place, unknown)
    elif len(best) > 1:
        labels = " or ".join(request.signal.label for request in best)
        yield Fault(place, f"it could be {labels}; say which with --signal")
    else:
        yield Request(place, best[0])


# JSON


def _request_in(data: bytes, signal: Signal | None) -> ValidRequest:
    """Only JSON that is not valid OTLP pays for a second reading, as a saved trace."""
    try:
        request = from_json(data, signal)
    except JSONDecodeError:
        raise
    except ValueError:
        if converted := saved_traces.as_otlp(data):
            return from_json(converted, signal)
        raise
    if request.rejection and request.signal is Signal.TRACES and (converted := saved_traces.as_otlp(data)):
        return from_json(converted, signal)
    return request


def _from_json(place: str, data: bytes, signal: Signal | None, first_line: int | None = None) -> Entries:
    if data.strip() == b"{}":  # how an empty request is written
        return
    try:
        request = _request_in(data, signal)
    except ValueError as error:
        if first_line and isinstance(error, JSONDecodeError):
            yield Fault(f"line {first_line + error.lineno - 1}, column {error.colno}", error.msg)
        else:
            yield Fault(place, str(error))
    else:
        yield Request(place, request)


class _Document:
    """The lines of a request that does not fit on one, gathered until its brackets close."""

    def __init__(self, signal: Signal | None) -> None:
        self._signal = signal
        self.text = bytearray()
        self._first = self._last = self._depth = 0

    def add(self, number: int, piece: bytes) -> Entries:
        if _OPENING.match(piece) and not self._in_wrapper():
            yield from self.end()
        elif (
            _STARTS_WITH_KEY(piece)
            and not self._in_wrapper()
            and (before := self.text.rstrip()).endswith(b"{")
            and len(before) > 1
        ):
            self.text = before[:-1]
            yield from self.end()
            self.text, self._first, self._depth = bytearray(b"{\n"), number - 1, 1
        if not self.text:
            piece, self._first = piece.lstrip(), number
        self._last = number
        if len(self.text) <= MAX_BYTES:
            self.text += piece
        bare = _STRING.sub(b"", piece)
        self._depth += bare.count(b"{") - bare.count(b"}")
        if self._depth <= 0 or not self.text.startswith(b"{"):
            yield from self.end()

    def _in_wrapper(self) -> bool:
        return bool(_ENDS_IN_WRAPPER(self.text[-100:]))

    def end(self) -> Entries:
        text, self.text, self._depth = self.text, bytearray(), 0
        place = f"line {self._first}" if self._first == self._last else f"lines {self._first}-{self._last}"
        if len(text) > MAX_BYTES:
            yield Fault(place, _TOO_LARGE)
        elif text:
            yield from _from_json(place, bytes(text.rstrip()), self._signal, self._first)


def _json(stream: io.BufferedReader, signal: Signal | None) -> Entries:
    document, number = _Document(signal), 0
    while line := stream.readline(MAX_BYTES + 1):
        number += 1
        if len(line) > MAX_BYTES:
            yield from document.end()
            yield Fault(f"line {number}", _TOO_LARGE)
            while line and not line.endswith(b"\n"):
                line = stream.readline(1 << 20)
            continue
        line = line.removeprefix(codecs.BOM_UTF8)
        if number == 1 and re.match(rb"\s*\[\s*(\{|$)", line):
            yield Fault("", "it is a JSON array, not a series of requests; `jq -c '.[]'` converts it")
            return
        if not document.text and line.rstrip().endswith(b"}"):
            found = list(_from_json(f"line {number}", line, signal))
            if not (found and isinstance(found[0], Fault)):
                yield from found
                continue
        for piece in _OPENING.split(line) if b'"resource' in line else (line,):
            if piece:
                yield from document.add(number, piece)
    yield from document.end()
