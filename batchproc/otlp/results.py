"""Classifies each response, or the lack of one, for both protocols.

Details still hold the backend's own text: the sender masks and trims them.
"""

import contextlib
import json
import math
import re
from collections.abc import Collection, Mapping
from email.utils import mktime_tz, parsedate_tz

from google.protobuf.message import DecodeError
from google.rpc import code_pb2, error_details_pb2, status_pb2  # type: ignore[import-untyped]
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from batchproc.host import clock
from batchproc.otlp.sender import ExportResult, Outcome

MAX_RESPONSE_BYTES = 4 << 20

HTTP_OK = ExportResult(Outcome.DELIVERED, code="200")
GRPC_OK = ExportResult(Outcome.DELIVERED, code="OK")
CANCELLED = ExportResult(Outcome.UNREACHABLE, "the send was cancelled", "CANCELLED")
OVERSIZED = ExportResult(Outcome.DENIED, "the answer is larger than 4 MiB", "ResponseTooLarge")

RETRYABLE_GRPC = frozenset(
    "CANCELLED DEADLINE_EXCEEDED RESOURCE_EXHAUSTED ABORTED OUT_OF_RANGE UNAVAILABLE DATA_LOSS".split()
)
_REFUSED_GRPC = frozenset(["INVALID_ARGUMENT", "FAILED_PRECONDITION", "ALREADY_EXISTS"])
_GRPC_OUTCOMES = {"DEADLINE_EXCEEDED": Outcome.TIMED_OUT, "RESOURCE_EXHAUSTED": Outcome.THROTTLED}
# Any other 4xx is REFUSED, and any other status at all is DENIED.
_HTTP_OUTCOMES = {
    **dict.fromkeys([401, 402, 403, 404, 405, 407, 408, 410, 415, 421, 426, 431], Outcome.DENIED),
    **dict.fromkeys([502, 503, 504], Outcome.RETRY),
    413: Outcome.TOO_LARGE,
    429: Outcome.THROTTLED,
}
_LAST_SUCCESS = 207  # Loki answers 260 for data that it discards
# How the Collector and the gRPC libraries report a size limit. Matching these only saves requests, since
# the policy also learns a limit that is reported in other words.
_TOO_LARGE = re.compile(
    "(request body|message|message length) too large"
    "|message (after decompression )?(larger than max|exceeds maximum size)"
)
_THROTTLED = re.compile("(?i)throttl|rate (limit|exceeded)|quota")  # AWS gives these as 400
# grpcio makes up a code, often INTERNAL or UNKNOWN, for a call that ended before the backend gave one.
_CUT_OFF = re.compile(
    "(INTERNAL|UNKNOWN) (Stream removed|Received RST_STREAM|Failed parsing HTTP/2)"
    "|RESOURCE_EXHAUSTED .*Received RST_STREAM"
)
GRPC_CODES = frozenset(code_pb2.Code.keys())


class ProtocolError(Exception):
    """The peer does not speak the protocol."""


def from_http(status: int, headers: Mapping[str, str], body: bytes) -> ExportResult:
    """*headers* is looked up by lower-case names."""
    code = str(status)
    kind = headers.get("content-type", "").lower()
    if len(body) > MAX_RESPONSE_BYTES:
        return OVERSIZED
    if status == 200 and not body and "html" not in kind:
        return HTTP_OK
    if 200 <= status <= _LAST_SUCCESS:
        if "html" in kind or re.match(rb"\s*<[!?a-zA-Z]", body):
            return _not_otlp("a web page")
        # Some backends acknowledge protobuf with JSON, or with a word of plain text.
        return _from_json(code, body) if "json" in kind else _from_protobuf(code, body, "protobuf" in kind)
    if status // 100 == 3:
        place = re.sub(r"[?#].*|(?<=//)[^/]*@", "", headers.get("location", "another address"))
        detail = f"HTTP {code}: redirected to {place}; use the final endpoint"
        return ExportResult(Outcome.DENIED, detail, code)
    message = _error_message(kind, body)
    detail = f"HTTP {code}: {message}" if message else f"HTTP {code}"
    outcome = _HTTP_OUTCOMES.get(status, Outcome.REFUSED if status // 100 == 4 else Outcome.DENIED)
    outcome = _refusal(message) if outcome is Outcome.REFUSED else outcome
    return ExportResult(outcome, detail, code, _retry_after(headers.get("retry-after", "")))


def from_grpc(
    code: str, message: str, trailers: Mapping[str, bytes], body: bytes, retryable: Collection[str]
) -> ExportResult:
    """*message* is the backend's, or grpcio's own account of a failure."""
    if code == "OK":
        return OVERSIZED if len(body) > MAX_RESPONSE_BYTES else _from_protobuf(code, body, True)
    if "CLIENT: Received message larger" in message:
        return OVERSIZED
    if foreign := re.search(r"Received http2 header with status: (\d+)", message):  # from a proxy
        return from_http(int(foreign[1]), {}, b"")
    if not trailers and _CUT_OFF.match(f"{code} {message}"):
        return ExportResult(Outcome.RETRY, f"no answer: {message}", code)
    if not trailers and code == "UNAVAILABLE" and message.startswith("failed to connect"):
        return from_error(ConnectionError(message.partition("last error: ")[2] or message), connected=False)
    detail = f"gRPC {code}: {message}" if message else f"gRPC {code}"
    delay = _retry_info(trailers)
    if delay is None and _TOO_LARGE.search(message) and code in ("RESOURCE_EXHAUSTED", "OUT_OF_RANGE"):
        return ExportResult(Outcome.TOO_LARGE, detail, code)
    if code in retryable:
        return ExportResult(_GRPC_OUTCOMES.get(code, Outcome.RETRY), detail, code, delay)
    return ExportResult(_refusal(message) if code in _REFUSED_GRPC else Outcome.DENIED, detail, code, delay)


def from_error(error: BaseException, *, connected: bool) -> ExportResult:
    """For an attempt that got no response."""
    code = type(error).__name__
    if isinstance(error, TimeoutError):
        if connected:
            return ExportResult(Outcome.TIMED_OUT, "no answer within the timeout", code)
        return ExportResult(Outcome.UNREACHABLE, "cannot connect within the timeout", code)
    cause = (error.strerror if isinstance(error, OSError) else "") or str(error) or code
    if refusal := re.search(r"proxy returned response code (\d+)", cause):
        cause = f"the proxy answered {refusal[1]}"
    elif re.search("CERTIFICATE_VERIFY_FAILED|Peer name|Hostname Verification", cause):  # from grpcio
        code = "SSLCertVerificationError"
    if connected:
        return ExportResult(Outcome.RETRY, f"no answer: {cause}", code)
    return ExportResult(Outcome.UNREACHABLE, f"cannot connect: {cause}", code)


def header_error(detail: str) -> ExportResult:
    return ExportResult(Outcome.UNREACHABLE, detail, "HeaderError")


def _refusal(message: str) -> Outcome:
    if _TOO_LARGE.search(message):
        return Outcome.TOO_LARGE
    return Outcome.THROTTLED if _THROTTLED.search(message) else Outcome.REFUSED


def _not_otlp(what: str) -> ExportResult:
    return ExportResult(Outcome.DENIED, f"the answer is {what}, not OTLP; check the endpoint", "NotOTLP")


def _delivered(code: str, rejected: int, message: str) -> ExportResult:
    detail = message or ("the backend gave no reason" if rejected > 0 else "")
    return ExportResult(Outcome.DELIVERED, detail, code, rejected=max(rejected, 0))


def _from_protobuf(code: str, body: bytes, declared: bool) -> ExportResult:
    try:
        # The three signals' responses have the same fields.
        partial = ExportTraceServiceResponse.FromString(body).partial_success
    except DecodeError:
        return _not_otlp("malformed protobuf") if declared else _delivered(code, 0, "")
    return _delivered(code, partial.rejected_spans, partial.error_message)


def _from_json(code: str, body: bytes) -> ExportResult:
    malformed = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError)
    with contextlib.suppress(*malformed):
        partial = json.loads(body)["partialSuccess"]
        rejected = sum(int(value) for key, value in partial.items() if key.startswith("rejected"))
        return _delivered(code, rejected, str(partial.get("errorMessage") or ""))
    return _delivered(code, 0, "")


def _error_message(kind: str, body: bytes) -> str:
    if "protobuf" in kind:
        with contextlib.suppress(DecodeError):
            return str(status_pb2.Status.FromString(body).message)
    return "" if "html" in kind else body.decode(errors="replace").strip()


def _retry_after(value: str) -> float | None:
    with contextlib.suppress(ValueError):
        return max(seconds, 0.0) if math.isfinite(seconds := float(value)) else None
    with contextlib.suppress(ValueError, OverflowError):
        if date := parsedate_tz(value):
            return max(mktime_tz((*date[:9], date[9] or 0)) - clock.time_ns() / 1e9, 0.0)
    return None


def _retry_info(trailers: Mapping[str, bytes]) -> float | None:
    with contextlib.suppress(DecodeError):
        details = status_pb2.Status.FromString(trailers.get("grpc-status-details-bin", b"")).details
        packed = (x.value for x in details if x.type_url.endswith("/google.rpc.RetryInfo"))
        # The second place is not in the specification, but the stock exporter reads it.
        if (info := next(packed, trailers.get("google.rpc.retryinfo-bin"))) is not None:
            delay = error_details_pb2.RetryInfo.FromString(info).retry_delay
            return max(float(delay.seconds + delay.nanos / 1e9), 0.0)
    return None
