"""Where every record went."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from batchproc._native import Ring
from batchproc.host import clock, diagnostics
from batchproc.host.lockfree import Once
from batchproc.host.threads import Mutex
from batchproc.otlp.sender import Target
from batchproc.stores.contract import Batch

DEAD_LETTERED, DISCARDED = "dead_lettered", "dead_letters_discarded"

# The ring counts the first four, in this order.
REASONS = {
    "queue_full": "the memory budget or max_queue_size was reached",
    "too_large": "larger than max_memory_bytes",
    "unencodable": "could not be encoded",
    "already_shutdown": "arrived after shutdown",
    "spool_full": "max_spool_bytes was reached",
    "expired": "older than max_age_millis",
    "rejected": "rejected by the backend",
    "export_failed": "the exporter failed",
    "damaged": "damaged in the spool",
    "abandoned": "not delivered by the end of shutdown",
}
_LOSSES = (*REASONS, DEAD_LETTERED)


@dataclass(frozen=True)
class Stats:
    """A snapshot of one process's records for one destination. In every snapshot:

    received + recovered == exported + dead_lettered + handed_over + pending + sum(dropped.values())
    """

    received: int = 0
    recovered: int = 0
    """Taken over from another process."""
    exported: int = 0
    dead_lettered: int = 0
    handed_over: int = 0
    """Left in the spool, or put in a shared store, for another process."""
    pending: int = 0
    dropped: Mapping[str, int] = field(default_factory=dict)
    """By reason. A reason that has cost nothing is absent."""
    in_flight: int = 0
    """The part of `pending` that is being sent."""
    retried: int = 0
    """Records in failed attempts that are to be made again."""
    abandoned_in_flight: int = 0
    """Records whose attempt shutdown cut short. The backend may have them."""
    dead_letters_discarded: int = 0
    backlog_bytes: int = 0
    backlog_age_millis: float = 0.0
    last_error: str | None = None
    spool: str | None = None
    """Where data outlives the process, if anywhere."""
    path: str = "native"
    """One of "native", "native-after-chain", "native-deferred", "stock-encoder" and "exporter"."""
    signal: str = ""
    """One of "traces", "logs" and "metrics"."""
    destination: str = ""
    """The endpoint without its secrets, or the name of another exporter's class."""
    accelerated: int = 0
    """The part of `received` that stayed in the accelerator from start to end."""
    filtered: Mapping[str, int] = field(default_factory=dict)
    """What rules have dropped, by rule. It is not lost, and not part of `received`."""
    untracked: int = 0
    """Spans that were over the limits while open, so that a death then would have lost them."""


class _Report(NamedTuple):
    """One log line about a loss. Of the threads that race to set `following`, the winner logs it."""

    total: int
    quiet_until: float
    following: "Once[_Report]"


class Ledger:
    """Counts where records went, knows which of the ring's records are still unsettled, and reports loss.

    `_mutex` guards `_unsettled`, and changes to `_counts` and `orphaned`. Any thread may read those two, and
    may set a detail or report in one atomic step. It is the `Observer` of the store and the write-ahead log.
    """

    def __init__(self, ring: Ring, noun: str, target: Target) -> None:
        self._ring = ring
        self._noun = noun
        self._target = target
        self._mutex = Mutex()
        self._counts: dict[str, int] = {}
        self._unsettled: dict[int, int] = {}  # by sequence number, oldest first
        self._details: dict[str, str] = {}
        self._reports: dict[str, _Report] = {}
        self.orphaned = 0  # the records recovered from dead processes that are still unsettled
        self.last_error: str | None = None

    def add(self, **changes: int) -> None:
        with self._mutex:
            counts = self._counts.copy()
            for name, change in changes.items():
                counts[name] = counts.get(name, 0) + change
            self._counts = counts

    def sealed(self, sequence: int, count: int) -> None:
        with self._mutex:
            self._unsettled[sequence] = self._unsettled.get(sequence, 0) + count

    def settled(self, batch: Batch, fate: str, detail: str = "", count: int | None = None) -> None:
        count = batch.count if count is None else count
        with self._mutex:
            if detail:
                self.explain(fate, detail)
            inherited_loss = batch.sequence is None and fate in _LOSSES
            self.add(**{fate: count}, lost_for_others=count * inherited_loss)
            if batch.sequence is None:
                self.orphaned = max(self.orphaned - count, 0)
            elif left := self._unsettled[batch.sequence] - count:
                self._unsettled[batch.sequence] = left
            else:
                del self._unsettled[batch.sequence]

    def explain(self, fate: str, detail: str) -> None:
        self._details[fate] = self.last_error = detail

    def oldest_sequence(self) -> float:
        with self._mutex:
            return next(iter(self._unsettled), math.inf)

    # Observer

    dropped = settled

    def recovered(self, count: int) -> None:
        with self._mutex:
            self.add(recovered=count)
            self.orphaned += count

    def borrowed(self, count: int) -> None:
        self.add(recovered=count)

    def handed_over(self, batch: Batch) -> None:
        self.settled(batch, "handed_over")

    def cleared(self, count: int, reason: str, detail: str = "") -> None:
        if detail:
            self._details[reason] = detail
        self.add(recovered=count, lost_for_others=count, **{reason: count})

    def discarded(self, count: int) -> None:
        self.add(**{DISCARDED: count})

    # Readers

    def counts(self) -> dict[str, int]:
        """The counters by name. `lost` counts only this process's own records."""
        counts = self._counts.copy()  # departures are read before arrivals, so `pending` is never negative
        counts["received"], refused = self._ring.counts()
        if any(refused):
            for reason, count in zip(REASONS, refused, strict=False):
                counts[reason] = counts.get(reason, 0) + count
        lost = sum([count for name, count in counts.items() if name in _LOSSES])
        left = counts.get("exported", 0) + counts.get("handed_over", 0) + lost
        counts["pending"] = counts["received"] + counts.get("recovered", 0) - left
        counts["lost"] = lost - counts.pop("lost_for_others", 0)
        return counts

    def report(self, *, final: bool = False) -> float:
        """Log each kind of new loss, unless it was logged lately. Returns when to call again.

        It takes no lock: the application's threads call it, and a signal handler may interrupt them to flush.
        """
        now, again = clock.monotonic(), math.inf
        if all(now >= report.quiet_until for report in self._reports.copy().values()):
            self._ring.watch_for_loss()
        counts = self.counts()
        if counts["lost"] == counts.get("recovered", 0) == counts.get(DISCARDED, 0) == 0:
            return math.inf
        for fate in filter(counts.get, (*_LOSSES, DISCARDED)):
            last = self._reports.setdefault(fate, _Report(0, -math.inf, Once()))
            ours = _Report(counts[fate], now + diagnostics.REPEAT_SECONDS, Once())
            while last.following.get() or (ours.total > last.total and (final or now >= last.quiet_until)):
                previous, last = last, last.following.set(ours)
                if last is ours:
                    diagnostics.warn(self._describe(fate, ours.total - previous.total))
            self._reports[fate] = last
            if now < last.quiet_until:
                again = min(again, last.quiet_until)
        return again

    def report_kept(self, count: int, location: str, why: str) -> None:
        """Log the records that a shutdown has left in the spool."""
        diagnostics.warn(
            f"kept {diagnostics.counted(count, f'undelivered {self._noun}')} for {self._target.name} in "
            f"{diagnostics.printable(location)}; the next process with this destination sends them"
            + (why and f". {why}")
        )

    def _describe(self, fate: str, count: int) -> str:
        records = f"{diagnostics.counted(count, self._noun)} for {self._target.name}"
        detail = self._details.get(fate)
        if fate == DEAD_LETTERED:
            return f"dead-lettered {records}: {detail}"
        if fate == DISCARDED:
            lost = diagnostics.counted(count, "dead-lettered records")
            return f"lost {lost}: their room was needed, they reached max_age_millis, or they had no file"
        return f"dropped {records} ({fate}: {REASONS[fate]})" + (f": {detail}" if detail else "")
