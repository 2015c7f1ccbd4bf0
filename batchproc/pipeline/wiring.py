"""The one place that puts a pipeline together."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from batchproc._native import Notifier, Ring
from batchproc.host import clock, diagnostics
from batchproc.host.threads import Latch
from batchproc.otlp.payloads import UNLIMITED
from batchproc.otlp.sender import EXPORTER, ExportResult, Target
from batchproc.pipeline import giving_up
from batchproc.pipeline.builder import ObjectBuilder, RequestBuilder
from batchproc.pipeline.builder_thread import BuilderThread
from batchproc.pipeline.flushes import Flushes
from batchproc.pipeline.inlet import Inlet
from batchproc.pipeline.ledger import Ledger
from batchproc.pipeline.limits import Limits
from batchproc.pipeline.maintenance import Maintenance
from batchproc.pipeline.pipeline import Pipeline
from batchproc.pipeline.policy.decisions import ExporterPolicy, Policy
from batchproc.pipeline.policy.sources import SeenSources
from batchproc.pipeline.result_handler import ResultHandler
from batchproc.pipeline.scheduler import Scheduler
from batchproc.pipeline.shutdown import Shutdown
from batchproc.pipeline.workers import Pool
from batchproc.settings.options import Options
from batchproc.signals import Signal
from batchproc.wal.contract import Storage


def _ignore(*_: object) -> None:
    pass


class Hooks(NamedTuple):
    """What a pipeline calls, on its own threads."""

    on_attempt: Callable[[float, ExportResult], None] = _ignore
    """With the seconds that an attempt took, and its result."""
    on_tick: Callable[[], None] = _ignore  # about once a second while records flow
    on_stopped: Callable[[float], None] = _ignore  # last of all, with the shutdown's deadline
    encode_held: Callable[[int], None] = _ignore
    """To encode that many of the records that the native intake has left in the ring as objects."""
    delay: Callable[[], float | None] = _ignore  # seconds that replace `schedule_delay_millis`, if any


def build_pipeline(
    signal: Signal, target: Target, storage: Storage, options: Options, hooks: Hooks
) -> Pipeline:
    """Open the storage and wire the parts, but start no thread.

    Each part is given only earlier ones. The three lambdas are the only calls the other way.
    """
    takes_objects = target.protocol == EXPORTER  # which decides the policy, the builder and the give-up rule
    (store, wal), name = storage, target.name
    limits = Limits.of(options, signal, target)
    notifier, stopped, seen = Notifier(), Latch(), SeenSources()
    ring = Ring(
        notifier,
        encodes=not takes_objects,
        blocks=limits.blocks,
        max_bytes=limits.memory_bytes,
        max_items=UNLIMITED if store.location else limits.queue_items,
        min_items=options.min_queue_size,
        grow=wal.add_segment,
        grow_slots=wal.add_slots,
        start=lambda: thread.start(),
    )
    ledger = Ledger(ring, signal.noun, target)
    inlet = Inlet(ring, ledger, limits, wake := lambda: thread.wake(), stopped)
    policy_type = ExporterPolicy if takes_objects else Policy
    policy = policy_type(signal, target, limits, clock.SYSTEM, diagnostics.warn, seen)
    handler = ResultHandler(target, store, ledger, policy, clock.SYSTEM)
    status = partial(getattr, handler, "status")
    pool = Pool(target, store, handler, limits, lambda: scheduler.on_worker(), hooks.on_attempt)
    kind = ObjectBuilder if takes_objects else RequestBuilder
    builder = kind(signal, ring, storage, ledger, pool, limits, status, hooks.encode_held, hooks.delay)
    rule = giving_up.for_exporter if takes_objects else giving_up.for_otlp
    flushes = Flushes(target, storage, ledger, builder, pool, limits, status, rule)
    maintenance = Maintenance(storage, ledger, inlet, builder, pool, limits, hooks.on_tick)
    scheduler: Scheduler
    scheduler = Scheduler(name, wal, ledger, inlet, builder, pool, flushes, maintenance, wake, stopped)
    parts = storage, ledger, inlet, builder, handler, pool, flushes, scheduler, limits, stopped
    shutdown = Shutdown(*parts, maintenance, hooks.on_stopped)
    thread: BuilderThread = BuilderThread(
        name, ring, notifier, store, ledger, pool, flushes, scheduler, shutdown, limits, stopped
    )
    store.open(ledger, pool.wake)
    wal.open(ring, ledger, pool.wake)
    return Pipeline(signal, target, *parts, seen, shutdown, thread)
