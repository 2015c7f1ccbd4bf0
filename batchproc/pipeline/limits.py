"""The options as one pipeline applies them, with every default filled in."""

import sys
from typing import NamedTuple

from batchproc.otlp.sender import Target
from batchproc.otlp.signals import Signal
from batchproc.pipeline.options import Options

UNLIMITED = sys.maxsize


class Limits(NamedTuple):
    encodes: bool
    """Batches are OTLP requests, not lists of objects."""
    oldest_first: bool
    """Priority decides only what is shed."""
    custom_lanes: bool
    """A function gives the lanes, so they cannot be read back from a batch, and no batch mixes them."""
    blocks: bool
    workers: int
    memory_bytes: int
    spare_bytes: int
    """Empty segments that the ring keeps for the next burst."""
    queue_items: int
    batch_bytes: int
    batch_items: int
    seal_items: int
    attempts: int
    delay: float
    age: float

    @classmethod
    def of(cls, options: Options, signal: Signal, target: Target, *, encodes: bool) -> "Limits":
        metrics = signal is Signal.METRICS
        queue_items = options.max_queue_size or (UNLIMITED if encodes else 16384)
        # Left to itself a batch is at most half the queue, so that one can fill while another leaves.
        seal_items = min(options.max_export_batch_size or min(512, queue_items // 2 or 1), queue_items)
        spool_bytes = UNLIMITED if options.spool == "off" else options.max_spool_bytes
        workers = 1 if metrics else options.workers or (4 if encodes else 1)
        # What is in flight cannot be shed, so batches are small beside the budgets.
        request_bytes = min(
            options.max_batch_bytes,
            target.max_request_bytes or UNLIMITED,
            options.max_memory_bytes // 8,
            spool_bytes // 16,
        )
        return cls(
            encodes=encodes,
            oldest_first=signal is not Signal.TRACES or not encodes,
            custom_lanes=options.priority is not None,
            blocks=options.overflow == "block",
            workers=workers,
            memory_bytes=options.max_memory_bytes,
            spare_bytes=min(options.max_memory_bytes // 4, spool_bytes // 8),
            queue_items=queue_items,
            batch_bytes=(request_bytes if encodes else options.max_memory_bytes // (4 * workers)) or 1,
            batch_items=seal_items if options.max_export_batch_size or not encodes else UNLIMITED,
            seal_items=seal_items,
            attempts=options.max_attempts or (UNLIMITED if encodes else 1),
            delay=options.schedule_delay_millis / 1000,
            age=options.max_age_millis / 1000,
        )
