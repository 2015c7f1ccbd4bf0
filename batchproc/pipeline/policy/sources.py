"""Tenants and resources that fail while others pass. Each gets a breaker, and requests of its own."""

import math
from collections.abc import Hashable
from typing import NamedTuple

from batchproc import _native
from batchproc.host.clock import Clock
from batchproc.host.lockfree import Once
from batchproc.otlp.sender import ExportResult, Outcome, Tenant
from batchproc.pipeline import splitting
from batchproc.pipeline.policy.breaker import CircuitBreaker
from batchproc.pipeline.policy.history import REFUSALS, History
from batchproc.signals import Signal
from batchproc.stores.contract import Batch

MOST_ISOLATED = 256
RECOVERED_SECONDS = 60.0
"""How long a source stays isolated after its last failure, in case it is at the edge of a rate limit."""
MOST_THROTTLED = 3
"""If more sources than this are throttled with no success between, the limit is the destination's."""
PROBE_WAIT, SECONDS_PER_BATCH, DUE_SPREAD = 0.25, 0.01, 0.05


class Source(NamedTuple):
    tenant: Tenant
    resource: bytes | None  # none for all of the tenant's


class SourceBreaker(CircuitBreaker):
    def __init__(self, signal: Signal, clock: Clock, source: Source, parent: CircuitBreaker) -> None:
        super().__init__(signal, clock)
        self.source = source
        self.parent = parent
        self.suspected_at = clock.monotonic()
        self.data_failed_at = math.inf  # when the data that it is failing with had failed before that
        self.waits_until = -math.inf
        self._waiting = 0
        self._newest_waiting = self._newest_sent = 0
        """Creation times. While the first is later, new batches queue behind the source's backlog."""

    @property
    def fails_alone(self) -> bool:
        """Other sources have passed since it began to fail."""
        return self.failing and min(self.failing_since, self.data_failed_at) < self.parent.accepted_at

    @property
    def has_backlog(self) -> bool:
        return self._newest_sent < self._newest_waiting

    def has_others_than(self, batch: Batch) -> bool:
        return self.has_backlog and self._newest_waiting > batch.created

    def wait(self, batch: Batch, *, in_turn: bool) -> float | None:
        """Seconds for which a batch of this source must go back to the store, or None if it may be sent.

        All are given the same moment, and it is never brought forward, so that they return in order.
        A batch that is not *in_turn* first takes its place in the source's group.
        """
        now = self._clock.monotonic()
        if now >= self.waits_until:
            until = now + PROBE_WAIT if self.failing and self.in_flight else self.opens_at()
            if until > now:
                # A shared store offers all of them again each time, so a long backlog is seen less often.
                self.waits_until, self._waiting = max(until, now + self._waiting * SECONDS_PER_BATCH), 0
            elif in_turn:
                self._newest_sent = max(self._newest_sent, batch.created)
                return None
        self._waiting += 1
        self._newest_waiting = max(self._newest_waiting, batch.created)
        return max(self.waits_until - now, 0.0)


class SeenSources:
    """Whether data has come from more than one source. Until then, a source's failure is the destination's.

    Producers use it too, so it takes no lock: `several` only ever becomes true.
    """

    def __init__(self) -> None:
        self._first: Once[Source] = Once()
        self.several = False

    def note(self, tenant: Tenant, request: bytes) -> None:
        if not self.several:
            for resource, _ in _native.resources(request, 2):
                if self._first.set(source := Source(tenant, resource)) != source:
                    self.several = True


class Sources:
    def __init__(self, signal: Signal, clock: Clock, destination: CircuitBreaker, seen: SeenSources) -> None:
        self._signal = signal
        self._clock = clock
        self.destination = destination
        self.seen = seen
        self.isolated: dict[Source, SourceBreaker] = {}

    def at_fault(self, batch: Batch, history: History, result: ExportResult) -> CircuitBreaker:
        """The breaker that a failed attempt counts against. *history* does not include that attempt yet.

        A source is the first suspect, since only trying the others can clear it.
        """
        breakers = self.breakers_of(batch.tenant, batch.request.data)
        own = breakers[-1] if breakers else None
        if own and (own.failing or own.source.resource is not None or own.accepted_at < history.failed_at):
            own.suspected_at = self._clock.monotonic()
            own.data_failed_at = own.data_failed_at if own.failing else history.failed_at
            suspected = own.fails_alone or self._may_suspect(own.parent, history, result, own)
            return own if suspected else own.parent
        parent = own or self.destination
        if not self.seen.several or not self._may_suspect(parent, history, result):
            return parent
        source = _within(parent, batch)
        if source is None or len(self.isolated) >= MOST_ISOLATED:
            return parent
        self.isolated[source] = breaker = SourceBreaker(self._signal, self._clock, source, parent)
        breaker.data_failed_at = history.failed_at
        return breaker

    def _may_suspect(
        self, parent: CircuitBreaker, history: History, result: ExportResult, own: SourceBreaker | None = None
    ) -> bool:
        if parent.usual_pauses(result):  # every source is meeting a rate limit
            return history.strikes > 0
        if history.failed_at < parent.accepted_at:  # others have passed since this data last failed
            return True
        if parent.pauses or result.outcome in REFUSALS:
            return False
        others = {one for one in self.isolated.values() if one.failing and not one.fails_alone} - {own}
        alone = sum(one.fails_alone for one in self.isolated.values())  # where some do, more are likely to
        return len(others) < (MOST_THROTTLED if result.outcome is Outcome.THROTTLED else 1) + 2 * alone

    def note_failure(self, breaker: CircuitBreaker, batch: Batch) -> None:
        failed = breaker.control.failed_sources
        if len(failed) < MOST_ISOLATED and (source := _within(breaker, batch)):
            failed.add(source)

    def wait(self, batch: Batch, breakers: list[SourceBreaker]) -> float | None:
        """Put the batch in its source's group. Returns how long it must wait there, if at all."""
        in_turn = batch.group is not None or bool(batch.history and batch.history.failures)
        batch.group = breakers[-1].source if breakers else None
        waits = (breaker.wait(batch, in_turn=in_turn) for breaker in breakers)
        return next((seconds for seconds in waits if seconds is not None), None)

    def is_probe_due(self) -> bool:
        """Whether a failing source's wait has just ended. Workers that lease together may reorder it."""
        now = self._clock.monotonic()
        waiting = (breaker for breaker in self.isolated.values() if breaker.failing and not breaker.in_flight)
        return any(-DUE_SPREAD < now - breaker.waits_until < 2 * PROBE_WAIT for breaker in waiting)

    def breakers_of(self, tenant: Tenant, payload: bytes) -> list[SourceBreaker]:
        """The tenant's and then the resource's, where they have one."""
        if not self.isolated:
            return []
        sources = [Source(tenant, None), sole_source(tenant, payload)]
        return [breaker for source in sources if source and (breaker := self.isolated.get(source))]

    def separate(self, batch: Batch) -> splitting.Parts:
        """The batch with each isolated resource in a part of its own. None if it is like that already."""
        now = self._clock.monotonic()
        parents = {breaker.parent for breaker in self.isolated.values()}
        for breaker in list(self.isolated.values()):
            if self.destination.pauses:  # its group is kept in order only while it is isolated
                breaker.suspected_at = now
            quiet = now - max(breaker.suspected_at, breaker.failed_at)
            # A source that has vanished while failing must not keep its breaker for good.
            lapsed = quiet > RECOVERED_SECONDS * (60 if breaker.failing or breaker.has_backlog else 1)
            shared_limit = not breaker.failing and breaker.parent.usual_pauses(breaker.result)
            if (lapsed or (shared_limit and not breaker.has_backlog)) and breaker not in parents:
                del self.isolated[breaker.source]
        groups: dict[bytes | None, list[memoryview]] = {}
        for resource, entry in batch.request.entries():
            key = resource if (batch.tenant, resource) in self.isolated else None
            groups.setdefault(key, []).append(entry)
        return splitting.from_entries(batch, groups.values()) if len(groups) > 1 else ()


def governing(breakers: list[CircuitBreaker]) -> CircuitBreaker:
    """A source answers for its own data, unless it may only be sharing in a wider outage."""
    breaker = breakers[-1]
    while isinstance(breaker, SourceBreaker) and breaker.parent.failing and not breaker.fails_alone:
        breaker = breaker.parent
    return breaker


def count_against(history: History, breaker: CircuitBreaker, batch: Batch) -> None:
    """Strikes that other sources' successes gave a batch are void once its own source is in question."""
    if isinstance(breaker, SourceBreaker) and history.breaker not in (None, breaker):
        history.clear()
        breaker.note_new_failure(batch.created)
    history.breaker = breaker


def by_failure(batch: Batch, failed: set[Hashable]) -> tuple[list[memoryview], list[memoryview]]:
    """The batch's entries whose source is not among the *failed*, and those whose source is."""
    groups: tuple[list[memoryview], list[memoryview]] = ([], [])
    for resource, entry in batch.request.entries():
        groups[(batch.tenant, None) in failed or (batch.tenant, resource) in failed].append(entry)
    return groups


def _within(breaker: CircuitBreaker, batch: Batch) -> Source | None:
    """The batch's source one level below the breaker: its tenant, or else its resource if it has only one."""
    if not isinstance(breaker, SourceBreaker):
        return Source(batch.tenant, None) if batch.tenant else sole_source((), batch.request.data)
    return sole_source(batch.tenant, batch.request.data) if breaker.source.resource is None else None


def sole_source(tenant: Tenant, payload: bytes) -> Source | None:
    """None if the request holds several resources."""
    resources = {resource for resource, _ in _native.resources(payload)}
    return Source(tenant, resources.pop()) if len(resources) == 1 else None
