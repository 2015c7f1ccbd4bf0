"""What the pipeline needs from anything that it delivers to."""

import sys
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol

Tenant = tuple[tuple[str, str], ...]
"""Headers that travel with one batch. Batches of different tenants never merge."""

EXPORTER = "exporter"  # `Target.protocol` for an exporter that takes the SDK's objects

ALL_BLOCKED = sys.maxsize  # `ExportResult.rejected` when a test tool in this process forbade the request


class Outcome(Enum):
    """The kind of result. From several, the pipeline's policy decides if the data or the backend is bad."""

    DELIVERED = auto()
    UNREACHABLE = auto()  # the request never left, so its data cannot be the cause
    RETRY = auto()  # A response that OTLP says to retry, or a connection that broke
    THROTTLED = auto()
    TIMED_OUT = auto()  # connected, but no response in time
    DENIED = auto()
    """A response that OTLP calls final, but that usually means broken credentials, route or backend."""
    TOO_LARGE = auto()
    REFUSED = auto()  # 400 and the like. The backend may have kept the valid part of the request.


class ExportResult(NamedTuple):
    """The outcome of one attempt."""

    outcome: Outcome
    detail: str = ""  # One short printable line for people. It holds no secret.
    code: str = ""  # A low-cardinality name for metrics: "503", "UNAVAILABLE", "ConnectionRefusedError"
    retry_after: float | None = None  # seconds that the backend asked us to wait
    rejected: int = 0  # records refused within a delivered request


class Sender(Protocol):
    """One worker's connection. It is opened, used and closed on that worker's thread."""

    def send(self, payload: Any, tenant: Tenant, /) -> ExportResult:
        """Make one attempt, bounded by the target's timeout.

        *payload* is a serialized request, or a list of the SDK's objects for another exporter.
        """

    def cancel(self) -> None:
        """From any thread and without blocking, make the current and any later `send` return soon."""

    def close(self) -> None: ...


class Target(Protocol):
    """A destination with every setting resolved. It holds no connection, so it survives a fork."""

    @property
    def name(self) -> str:
        """The endpoint, for messages and metrics. It holds no secret."""

    @property
    def protocol(self) -> str:
        """One of "grpc", "http/protobuf", "json-lines" and `EXPORTER`."""

    @property
    def timeout(self) -> float:
        """Seconds allowed for one attempt."""

    @property
    def max_request_bytes(self) -> int | None:
        """A size limit that the user set on the exporter."""

    def identity(self) -> bytes | None:
        """All that decides who receives the data, and as whom: endpoint, headers, client certificate.

        It is secret, and equal across runs and SDK versions. None when it cannot be determined.
        """

    def open(self) -> Sender: ...
