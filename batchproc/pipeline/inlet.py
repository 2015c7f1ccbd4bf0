"""The producers' side of a pipeline: adding to the ring, and waiting for room in it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from batchproc._native import ResourceScope, Ring, sigterm_seconds_left
from batchproc.host import clock, diagnostics
from batchproc.host.threads import Latch
from batchproc.otlp.payloads import Counts, Encoded
from batchproc.otlp.sender import Tenant
from batchproc.pipeline.ledger import Ledger
from batchproc.pipeline.limits import Limits
from batchproc.stores.contract import Priority
from batchproc.stores.sealing import encode_tenant

MAX_RESOURCE_SCOPES = 4096


class _Wait(NamedTuple):
    deadline: float
    room: Latch


@dataclass(eq=False, repr=False)
class Inlet:
    """The application's threads call the inlet, so it has no lock: each field is replaced whole.

    `ring` is only for the native intake, which appends to it from C.
    """

    ring: Ring
    _ledger: Ledger
    _limits: Limits
    _wake: Callable[[], None]
    _stopped: Latch

    def __post_init__(self) -> None:
        self._resource_scopes: dict[tuple[bytes, bytes | None], ResourceScope] = {}
        self._room = Latch()
        self._blocked = self.closed = False

    def resource_scope(self, head: bytes, scope: bytes | None) -> ResourceScope:
        """Equal resources and scopes share one, and so one envelope in a request."""
        if len(known := self._resource_scopes) >= MAX_RESOURCE_SCOPES:
            known = self._resource_scopes = {}
        key = head, scope
        return known.get(key) or known.setdefault(key, self.ring.resource_scope(*key))

    def append_request(
        self, request: Encoded, counts: Counts, tenant: Tenant, *, reserved: bool, backlog: bool
    ) -> None:
        shared = self.resource_scope(encode_tenant(tenant), None)
        for priority, piece in self._pieces(request, counts, backlog):
            waiting = None
            while not self.ring.append(shared, piece.data, piece.records, priority, reserved):
                if (waiting := self.wait_for_room(waiting)) is None:
                    reserved = True

    def _pieces(self, request: Encoded, counts: Counts, backlog: bool) -> Iterator[tuple[int, Encoded]]:
        """Priorities matter only under a backlog of spans. Until then a request keeps its highest."""
        if self._limits.oldest_first:  # whole requests of logs are never shed, so they need no priorities
            counts = (0, request.records, 0)
        present, most = [priority for priority in Priority if counts[priority]], self._limits.batch_bytes
        if len(present) > 1 and backlog:
            for priority in present:
                yield from ((priority, piece) for piece in request.split(most, priorities=1 << priority))
        elif present:
            for piece in request.split(most) if request.size > most else [request]:
                yield present[0], piece

    def append_object(self, record: object, size: int) -> None:
        waiting, may_wait = None, True
        while not self.ring.append_object(record, size, may_wait):
            may_wait = (waiting := self.wait_for_room(waiting)) is not None

    def wait_for_room(self, wait: _Wait | None) -> _Wait | None:
        """Call it with its last result each time that a blocking ring is full. None means give up."""
        if wait is None:  # take the latch before trying the ring again, or room could come and go unseen
            return _Wait(clock.monotonic() + self._limits.age, self._room)
        self._blocked = True
        self._wake()
        wait.room.wait(min(wait.deadline, clock.monotonic() + 1.0))
        return _Wait(wait.deadline, self._room) if clock.monotonic() < wait.deadline else None

    def count_lost(self, unencodable: int, too_large: int, where: str) -> None:
        self.ring.count_lost(unencodable, too_large, 0)
        self.note_loss(where if unencodable else "")

    def note_loss(self, unencodable: str = "") -> None:
        """The ring may have counted a lost record. *unencodable* says why, if it could not be encoded."""
        if unencodable:
            self._ledger.explain("unencodable", diagnostics.printable(unencodable))
        if self._stopped.is_set:  # no thread of ours is left to report it
            self._ledger.report()
        else:  # an idle pipeline may have no thread either
            self._wake()

    # For the rest of the pipeline

    def take_blocked(self) -> bool:
        """Whether a producer has waited for room since the last call."""
        if blocked := self._blocked:
            self._blocked = False
        return blocked

    def made_room(self) -> None:
        if self._limits.blocks:
            room, self._room = self._room, Latch()
            room.set()

    def stop_tracking(self) -> None:
        """If SIGTERM is killing the process, the spans that are still open stay for the next one to send."""
        self.ring.stop_tracking(sigterm_seconds_left() is None)

    def close(self) -> None:
        self.ring.close()
        self.stop_tracking()
        self.closed = True
        self.made_room()
