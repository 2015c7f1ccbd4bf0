"""The ways to refuse a client's request or some of its records, in both protocols."""

from enum import Enum
from typing import Any

from google.protobuf.message_factory import GetMessageClass
from google.rpc import code_pb2, error_details_pb2, status_pb2  # type: ignore[import-untyped]

from batchproc.otlp.requests import Rejection, request_type

RETRY_SECONDS = 1


class Reason(Enum):
    """Why a request is refused. Each value is a label for metrics, an HTTP status and a gRPC code."""

    INVALID = "invalid", 400, "INVALID_ARGUMENT"
    UNAUTHENTICATED = "unauthenticated", 401, "UNAUTHENTICATED"
    NOT_FOUND = "not_found", 404, "UNIMPLEMENTED"
    WRONG_METHOD = "wrong_method", 405, "UNIMPLEMENTED"
    TOO_SLOW = "too_slow", 503, "UNAVAILABLE"  # OTLP clients do not retry a 408
    TOO_LARGE = "too_large", 413, "RESOURCE_EXHAUSTED"
    UNSUPPORTED = "unsupported", 415, "UNIMPLEMENTED"
    HEADERS_TOO_LARGE = "headers_too_large", 431, "RESOURCE_EXHAUSTED"
    BUSY = "busy", 503, "UNAVAILABLE"  # older Python SDKs do not retry a 429
    STORE_FULL = "store_full", 503, "UNAVAILABLE"


class RequestError(Exception):
    def __init__(self, reason: Reason, message: str) -> None:
        self.reason = reason
        self.message = message
        self.label, self.http, self.grpc = reason.value
        self.retryable = self.grpc == "UNAVAILABLE"

    def bare(self) -> "RequestError":
        """A copy with no traceback or cause, since those would keep the request's body in memory."""
        return RequestError(self.reason, self.message)

    def status(self) -> status_pb2.Status:
        status = status_pb2.Status(code=code_pb2.Code.Value(self.grpc), message=self.message)
        if self.retryable:
            status.details.add().Pack(error_details_pb2.RetryInfo(retry_delay={"seconds": RETRY_SECONDS}))
        return status


def partial_success(rejection: Rejection) -> Any:
    """The export response, as a protobuf message, that reports the rejected records."""
    request: Any = request_type(rejection.signal).DESCRIPTOR
    count = "rejected_" + rejection.signal.noun.replace(" ", "_")
    name = request.name.replace("Request", "Response")
    response: Any = GetMessageClass(request.file.message_types_by_name[name])
    return response(partial_success={count: rejection.records, "error_message": rejection.message})
