"""What the span and log processors share."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, ClassVar

from batchproc import _native
from batchproc.host import clock
from batchproc.host.forks import PerProcess
from batchproc.host.interrupts import suppress
from batchproc.internals import chains
from batchproc.pipeline.ledger import Stats
from batchproc.pipeline.wiring import Hooks
from batchproc.sdk import encoders, registry
from batchproc.sdk.diversion import DivertingHandle
from batchproc.sdk.handle import PipelineHandle, deadline_after
from batchproc.sdk.intake import IntakeResolver
from batchproc.sdk.open_spans import Tracker
from batchproc.sdk.sources import Sources
from batchproc.sdk.stock_exporters import STALE
from batchproc.settings.options import read_options
from batchproc.signals import Signal

ROOM_CHECK_RECORDS = 4
HANDOVER_SECONDS = 5.0
_STOCK_OPTIONS = ("max_queue_size", "schedule_delay_millis", "max_export_batch_size", "export_timeout_millis")


class Processor(_native.ProcessorBase):
    _signal: ClassVar[Signal]
    _copy_record: Callable[[Any], object] | None = None
    """Makes what an exporter that takes objects is given, if that is not the record itself."""

    def __init__(self, exporter: Any, meter_provider: Any, stock: Iterable[object], given: Any) -> None:
        """*stock* holds the stock processor's four options, and *given* maps the others by name."""
        given, signal = given | dict(zip(_STOCK_OPTIONS, stock, strict=True)), self._signal
        if signal is Signal.TRACES:
            options = read_options(given, "OTEL_BSP_")
        else:
            options = read_options(given, "OTEL_BLRP_", schedule_delay_millis=1000.0)
        self._chains = chains.watched_chains(signal)
        self._resolvers: PerProcess[dict[PipelineHandle, IntakeResolver]] = PerProcess()
        self._patch: str | None = None
        self._delay: float | None = None  # in seconds, if it was changed after construction
        hooks = Hooks(on_tick=self._on_tick, encode_held=self._encode_held, delay=lambda: self._delay)
        self._handle = handle = DivertingHandle(signal, exporter, options, hooks, meter_provider)
        self._codec, stock_encodes = encoders.choose(signal, handle.target, self._copy_record)
        self._stock_encoder = encoders.StockEncoder(signal, self._copy_record) if stock_encodes else None
        handle.path = encoders.STOCK_PATH if stock_encodes else handle.path
        if handle.bypassed:
            self._set_patched(False, STALE)
        self._track_spans(signal is Signal.TRACES and options.open_spans)
        registry.register(self)

    def force_flush(self, timeout_millis: float | None = 30_000) -> bool:
        """Wait until what this process had queued before the call is delivered, and flush the exporter.

        True only if it all was, and nothing has been lost since the previous flush. It returns False when
        the time is up, or when the stock exporter would have stopped retrying; the data then stays queued.
        """
        if deferred := self._commit_current():
            deferred.then(self.force_flush, timeout_millis)
        return not self._handle.closed and self._handle.begin_flush(deadline_after(timeout_millis))()

    def shutdown(self, timeout_millis: float | None = 30_000, **_: object) -> None:
        """Refuse new records, deliver the rest, stop every thread and shut the exporter down.

        What is undelivered when the time is up, or when the stock exporter would have stopped retrying,
        stays in the spool, or else is reported as abandoned. It never raises, and may be called again.
        """
        self._commit_current()
        self._stop_tracking()
        try:
            self._handle.shutdown(timeout_millis)
        finally:
            self._on_tick()

    def stats(self) -> Stats:
        """Where this process's records have gone. It takes no lock and never waits."""
        resolver = self._own_resolvers().get(self._handle)
        if not resolver:
            return self._handle.stats()
        stats = self._handle.stats(resolver.path)
        return replace(stats, accelerated=resolver.intake.accelerated(), untracked=resolver.tracker.untracked)

    def _commit_current(self) -> _native.DeferredCommit | None:
        """A later processor that flushes means to include the record that it was called for.

        If yet another is still to see that record, its commit stays deferred, and is returned.
        """
        commits = [resolver.intake.commit for resolver in self._own_resolvers().values()]
        deferred, last = self._chains.running()
        if not (commits and deferred):
            return None
        # The early commits are grouped, so that all are made even if a signal handler interrupts one.
        stays, early = None, _native.DeferredCommit({}, None, None)
        for commit, record in deferred.take():
            ours = commit in commits
            (early if ours and last else deferred).then(commit, record)
            stays = deferred if ours and not last else stays
        early.end()
        return stays

    def _stop_tracking(self) -> None:
        self._track_spans(False)
        for resolver in self._own_resolvers().values():
            resolver.tracker.stop()

    def _renew_rules(self) -> None:
        self._handle.renew_rules()
        self._on_tick()

    def _own_resolvers(self) -> dict[PipelineHandle, IntakeResolver]:
        return (self._resolvers.get() or {}).copy()

    # Called by the pipeline

    def _on_tick(self) -> None:
        for resolver in self._own_resolvers().values():
            resolver.forget()
        if self._handle.bypassed:  # check in full, since the snapshot misses some of the encoder's helpers
            self._set_patched(False, STALE)

    def _encode_held(self, count: int) -> None:
        self._own_resolvers()[self._handle].intake.encode_held(count)

    # Called from C

    def _wants_scope(self, scope: object) -> bool:
        """Whether to export a scope's records. It is asked at the first, and again every second or so."""
        return True

    def _check_patches(self) -> bool:
        """Look for patches, as the exporter has changed. True if records must go through its `export`."""
        assert self._handle.watch
        snapshot, patch = self._handle.watch.look()
        patch = None if self._handle.closed else patch
        self._patch = patch or self._patch
        self._set_patched(bool(patch), snapshot)
        return bool(patch)

    def _open_intake(self, record: object, patched: int) -> _native.Intake | None:
        """The intake for this process's records, or for those that end while the exporter is *patched*."""
        with suppress(Exception):  # the intake will count it
            if not self._codec.wanted(record):
                return None
        handle = self._handle.current((self._patch or "it could not be checked") if patched else None)
        return self._intake_of(handle, record)

    def _intake_of(self, handle: PipelineHandle, record: object) -> _native.Intake:
        if resolver := self._own_resolvers().get(handle):
            return resolver.intake
        resource = None
        with suppress(Exception):
            resource = self._codec.source(record)[0]
        inlet, priority = handle.open(resource).inlet, handle.options.priority
        sources = Sources(inlet, self._handle.rule_set)
        tracker = Tracker(self, handle.target.name, inlet, sources, self._codec, self._stock_encoder is None)
        ours = IntakeResolver(
            self, inlet, sources, tracker, self._codec, self._chains, self._stock_encoder, priority
        )
        return self._resolvers.get_or_make(dict).setdefault(handle, ours).intake

    # For our exporters, and for a stock processor that runs on this one

    def _export(self, records: Iterable[object]) -> bool:
        """Queue records that nothing will change any more, sampled or not. False after a shutdown."""
        handle, deadline = self._handle, clock.monotonic() + self._handle.target.timeout
        if caller := handle.feeder():  # before a record can be lost
            caller.downstream.add_exporter(handle)
        intake = pipeline = None
        for number, record in enumerate(records):
            intake = intake or self._intake_of(handle, record)
            if number % ROOM_CHECK_RECORDS == 0 and (pipeline := pipeline or handle.pipeline):
                pipeline.wait_for_room(deadline)
            intake.commit(record)
        accepted = not handle.closed
        handle.finish_export()
        return accepted

    def _give_exporter_back(self) -> None:
        """Send what is queued, and leave the exporter for someone else to call and to shut down."""
        self._handle.exporter = None
        self._stop_tracking()
        if pipeline := self._handle.pipeline:
            finish = pipeline.begin_flush(clock.monotonic() + HANDOVER_SECONDS)
            if self._handle.calls_export:  # which must not be called from two threads at once
                finish()
