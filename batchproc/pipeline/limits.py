"""The options as one pipeline applies them, with every default filled in."""

from typing import NamedTuple

from batchproc.otlp.payloads import UNLIMITED
from batchproc.otlp.sender import EXPORTER, Target
from batchproc.settings.options import Options
from batchproc.signals import Signal

EXPORTER_QUEUE_ITEMS = {Signal.TRACES: 16384, Signal.LOGS: 16384, Signal.METRICS: 64}
"""The default queue for another exporter. For metrics, an item is a whole collection."""
CALLS_PER_ATTEMPT = 64


def calls_per_attempt(options: Options, signal: Signal) -> int:
    """An attempt costs far more than a call of another exporter, so batches of one record share one."""
    plain = not (options.max_queue_size or options.max_attempts or options.workers)
    single = options.max_export_batch_size == 1 and signal is not Signal.METRICS
    return CALLS_PER_ATTEMPT if plain and single else 1


class Limits(NamedTuple):
    oldest_first: bool  # priority decides only what is shed
    custom_priorities: bool
    """A function gives the priorities, so they cannot be read back from a batch, and no batch mixes them."""
    blocks: bool
    sheds_batches: bool
    """Memory is freed by shedding from the store. Otherwise producers wait, or the ring sheds."""
    can_cancel: bool  # an attempt in flight can be cut short
    workers: int
    memory_bytes: int
    spare_bytes: int  # empty segments that the ring keeps for the next burst
    queue_items: int
    batch_bytes: int
    batch_items: int
    seal_items: int
    attempts: int
    delay: float
    age: float

    @classmethod
    def of(cls, options: Options, signal: Signal, target: Target) -> "Limits":
        queue_items = options.max_queue_size or UNLIMITED
        # By default a batch is at most half the queue, so that one can fill while another is sent.
        seal_items = min(options.max_export_batch_size or min(512, queue_items // 2 or 1), queue_items)
        spool_bytes = UNLIMITED if options.spool == "off" else options.max_spool_bytes
        # What is in flight cannot be shed, so batches are small beside the budgets.
        budget_share = min(options.max_memory_bytes // 8, spool_bytes // 16) or 1
        otlp = cls(
            oldest_first=signal is not Signal.TRACES,
            custom_priorities=options.priority is not None,
            blocks=options.overflow == "block",
            sheds_batches=options.overflow != "block",
            can_cancel=True,
            workers=1 if signal is Signal.METRICS else options.workers or 4,
            memory_bytes=options.max_memory_bytes,
            spare_bytes=min(options.max_memory_bytes // 4, spool_bytes // 8),
            queue_items=queue_items,
            batch_bytes=min(options.max_batch_bytes, target.max_request_bytes or UNLIMITED, budget_share),
            batch_items=seal_items if options.max_export_batch_size else UNLIMITED,
            seal_items=seal_items,
            attempts=options.max_attempts or UNLIMITED,
            delay=options.schedule_delay_millis / 1000,
            age=options.max_age_millis / 1000,
        )
        return otlp._for_exporter(options, signal) if target.protocol == EXPORTER else otlp

    def _for_exporter(self, options: Options, signal: Signal) -> "Limits":
        """We call another exporter as the stock processor would: in order, once, and on one thread."""
        metrics = signal is Signal.METRICS
        workers = 1 if metrics else options.workers or 1
        queue_items = options.max_queue_size or EXPORTER_QUEUE_ITEMS[signal]
        batch_items = 1 if metrics else min(self.seal_items, queue_items)
        return self._replace(
            oldest_first=True,
            sheds_batches=False,
            can_cancel=False,
            workers=workers,
            queue_items=queue_items,
            batch_bytes=self.memory_bytes // (4 * workers) or 1,
            batch_items=batch_items * calls_per_attempt(options, signal),
            seal_items=batch_items,
            attempts=options.max_attempts or 1,
        )
