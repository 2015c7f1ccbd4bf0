"""A target whose settings a reload can replace, while its pipeline and backlog go on."""

from typing import Any

from batchproc.otlp.results import CANCELLED
from batchproc.otlp.sender import ExportResult, Sender, Target, Tenant


class ReplaceableTarget:
    """See `Target`. The event loop sets `current`, and each worker notices before its next attempt."""

    def __init__(self, current: Target) -> None:
        self.current = current

    @property
    def name(self) -> str:
        return self.current.name

    @property
    def protocol(self) -> str:
        return self.current.protocol

    @property
    def timeout(self) -> float:
        return self.current.timeout

    @property
    def max_request_bytes(self) -> int | None:
        return self.current.max_request_bytes

    def identity(self) -> bytes | None:
        return self.current.identity()

    def open(self) -> Sender:
        return _Sender(self)


class _Sender:
    def __init__(self, target: ReplaceableTarget) -> None:
        self._target = target
        self._opened = target.current
        self._sender = self._opened.open()
        self._cancelled = False

    def send(self, payload: Any, tenant: Tenant, /) -> ExportResult:
        if (current := self._target.current) is not self._opened:
            self._sender.close()
            self._opened, self._sender = current, current.open()
        return CANCELLED if self._cancelled else self._sender.send(payload, tenant)

    def cancel(self) -> None:
        self._cancelled = True  # first, since the sender may be about to be replaced
        self._sender.cancel()

    def close(self) -> None:
        self._sender.close()
