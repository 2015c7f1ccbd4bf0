"""A pipeline for a command, which blocks when the destination is slow, and counts every outcome."""

import contextlib
import logging
import math
import queue
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from batchproc.cli import output
from batchproc.daemon.routes import options_for
from batchproc.host import clock, diagnostics
from batchproc.host.diagnostics import counted
from batchproc.otlp.payloads import Counts
from batchproc.otlp.sender import ExportResult, Outcome, Target
from batchproc.pipeline.wiring import Hooks, build_pipeline
from batchproc.settings.options import Options
from batchproc.signals import Signal
from batchproc.stores.contract import Batch
from batchproc.stores.memory import MemoryStore
from batchproc.wal.contract import Storage

MEMORY_BYTES = 32 << 20
WAITING_BATCHES = 8
POLL_SECONDS = 0.02
MAX_REASONS = 20


class Unreachable(Exception):
    """The destination has failed for longer than the command allows."""

    def __init__(self, target: Target, result: ExportResult) -> None:
        super().__init__(f"gave up on {target.name}: {result.detail}")
        self.code = output.Exit.FAILED if result.outcome is Outcome.REFUSED else output.Exit.UNREACHABLE


@dataclass
class Tally:
    """One signal's records, by outcome."""

    delivered: int = 0
    rejected: int = 0  # Rejected by a partial success. OTLP forbids sending them again.
    refused: int = 0
    unsent: int = 0
    reasons: Counter[str] = field(default_factory=Counter)

    def explain(self, reason: str, count: int) -> None:
        known = reason in self.reasons or len(self.reasons) < MAX_REASONS
        self.reasons[reason if known else "other reasons"] += count

    def lines(self, signal: Signal) -> Iterator[str]:
        losses = {"rejected": self.rejected, "refused": self.refused, "not sent": self.unsent}
        rest = "".join(f", {count:,} {word}" for word, count in losses.items() if count)
        yield f"{counted(self.delivered, signal.noun)} delivered{rest}"
        yield from (f"  {count:,}: {reason}" for reason, count in self.reasons.most_common())


class _ReportingStore(MemoryStore):
    """Workers put each finished batch on the queue `left`, with whether it was delivered and why not."""

    def __init__(self) -> None:
        super().__init__(MEMORY_BYTES)
        self.left: queue.SimpleQueue[tuple[Batch, bool, str | None]] = queue.SimpleQueue()

    def acknowledge(self, batch: Batch) -> None:
        super().acknowledge(batch)
        self.left.put((batch, True, None))

    def release(self, batch: Batch, delay: float, parts: Sequence[Batch] = ()) -> None:
        for part in parts:
            part.handle = batch.handle  # so that a replay can tell which item it came from
        super().release(batch, delay, parts)

    def dead_letter(self, batch: Batch, reason: str) -> None:
        super().acknowledge(batch)
        self.left.put((batch, False, reason))

    def close(self) -> None:
        for batch in self._empty():
            self.observer.dropped(batch, "abandoned")
            self.left.put((batch, False, None))


class BlockingSender:
    """One signal's pipeline to one target. Waiting raises `Unreachable`; `close` must follow either way.

    The caller's thread owns all the state; the pipeline's threads report to it through two queues.
    *settled* is called on that thread with each batch or part, and whether the backend took it.
    """

    def __init__(
        self,
        signal: Signal,
        target: Target,
        options: Options,
        give_up_millis: float,
        tally: Tally,
        settled: Callable[[Batch, bool], None] = lambda batch, delivered: None,
    ) -> None:
        self._give_up_after = give_up_millis / 1000
        self.tally = tally
        self._settled = settled
        self._store = _ReportingStore()
        self._outstanding = self._created = 0
        self._rejections: queue.SimpleQueue[ExportResult] = queue.SimpleQueue()
        unlimited = replace(options, max_age_millis=math.inf, max_attempts=None, max_queue_size=None)
        ours = replace(unlimited, overflow="block", spool="off", max_memory_bytes=MEMORY_BYTES)
        if signal is Signal.LOGS and not ours.workers:  # concurrent requests would overtake each other
            ours = replace(ours, workers=1)
        storage, hooks = Storage.without_wal(self._store), Hooks(on_attempt=self._on_attempt)
        self._pipeline = build_pipeline(signal, target, storage, options_for(target, ours), hooks)
        self._pipeline.start()

    def submit(self, request: bytes, counts: Counts) -> None:
        """Send a valid request, merged with its neighbours."""
        try:
            self._wait_until(partial(self._pipeline.has_room, len(request)))
        finally:  # submit even after giving up, so that the tally counts this request
            self._outstanding += sum(counts)
            self._pipeline.submit(request, counts, reserved=True)

    def wait_for_room(self) -> None:
        def has_room() -> bool:
            usage = self._store.usage()
            return usage.batches < WAITING_BATCHES and usage.size < MEMORY_BYTES // 2

        self._wait_until(has_room)

    def put(self, batch: Batch, *, dead_letter: bool) -> None:
        """Send a stored batch, merged with no other, so that it gets its own result."""
        batch.created = self._created = max(batch.created, self._created + 1)  # the store sorts by it
        self._outstanding += batch.count
        self._pipeline.submit_batch(batch, was_dead_letter=dead_letter)

    def drain(self) -> None:
        self._pipeline.begin_flush(clock.monotonic() + POLL_SECONDS)  # it seals the last batch
        self._wait_until(lambda: self._outstanding == 0)

    def close(self) -> None:
        """Stop at once. What is left counts as refused if the last attempt was, else as not sent."""
        self._pipeline.begin_stop(clock.monotonic())
        self._pipeline.wait_stopped(clock.monotonic() + 10)
        self._collect(0)
        status = self._pipeline.status()
        failing = status.failing_since is not None
        if failing and status.last_failure.outcome is Outcome.REFUSED:
            self.tally.refused += self._outstanding
        else:
            self.tally.unsent += self._outstanding
        if failing and self._outstanding:
            self.tally.explain(status.last_failure.detail, self._outstanding)
        # A backend may claim more rejections than it was sent, so use the pipeline's checked count.
        rejected = self._pipeline.stats().dropped.get("rejected", 0)
        self.tally.rejected += rejected
        self.tally.delivered -= rejected

    def _on_attempt(self, seconds: float, result: ExportResult) -> None:
        if result.rejected:
            self._rejections.put(result)

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        self._collect(0)
        while not condition():
            status = self._pipeline.status()
            # An attempt is not cut short, since the backend may be about to accept it.
            now = status.failed_at if self._pipeline.stats().in_flight else clock.monotonic()
            if (since := status.failing_since) is not None and now > since + self._give_up_after:
                raise Unreachable(self._pipeline.target, status.last_failure)
            self._collect(POLL_SECONDS)

    def _collect(self, seconds: float) -> None:
        while not self._rejections.empty():
            result = self._rejections.get()
            self.tally.explain(result.detail, result.rejected)
        while seconds or not self._store.left.empty():
            try:
                batch, delivered, reason = self._store.left.get(timeout=seconds)
            except queue.Empty:
                return
            seconds = 0
            if delivered:
                self.tally.delivered += batch.count
                self._outstanding -= batch.count
            elif reason is not None:
                self.tally.refused += batch.count
                self._outstanding -= batch.count
                self.tally.explain(reason, batch.count)
            self._settled(batch, delivered)


class _Notes(logging.Handler):
    """Prints the pipeline's warnings, except those about lost records, which the `Tally` reports."""

    def emit(self, record: logging.LogRecord) -> None:
        line = record.getMessage().removeprefix("batchproc: ")
        if not line.startswith(("dropped ", "dead-lettered ")):
            output.note(line)


@contextlib.contextmanager
def pipeline_notes() -> Iterator[None]:
    diagnostics.logger.addHandler(handler := _Notes())
    try:
        yield
    finally:
        diagnostics.wait_until_written(math.inf)
        diagnostics.logger.removeHandler(handler)
