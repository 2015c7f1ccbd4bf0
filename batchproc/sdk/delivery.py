"""What every front has: a target, options, and a pipeline in each process that uses it."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

from batchproc import _native
from batchproc.host import clock, diagnostics, fake_files
from batchproc.host.threads import Latch
from batchproc.otlp.signals import Signal
from batchproc.pipeline.ledger import Stats
from batchproc.pipeline.options import Options
from batchproc.pipeline.patience import Patience
from batchproc.pipeline.pipeline import HARD_STOP_SECONDS, Pipeline
from batchproc.sdk import endings, exporters
from batchproc.sdk.exporters import ExporterTarget
from batchproc.sdk.spooling import Spooling
from batchproc.sdk.targets import choose_target
from batchproc.stores.disk import DiskStore

DEFAULT_TIMEOUT_MILLIS = 30_000


def deadline_after(timeout_millis: float | None) -> float:
    """Flush and shutdown never raise, so a timeout that is not a number means the default."""
    if not isinstance(timeout_millis, int | float) or timeout_millis != timeout_millis:
        timeout_millis = DEFAULT_TIMEOUT_MILLIS
    return clock.monotonic() + min(max(timeout_millis, 0), 1e15) / 1000


class Delivery:
    """Its methods take no lock, so finalizers and signal handlers may call them."""

    def __init__(self, signal: Signal, exporter: Any, options: Options, *, adopts: bool = True) -> None:
        """*exporter* is an SDK exporter, a `Destination`, or None for OTLP as the variables say."""
        self.signal = signal
        self.options = options
        self.exporter, self.target = choose_target(signal, exporter, options, adopts=adopts)
        self.encodes = not isinstance(self.target, ExporterTarget)
        self._spooling = Spooling(signal, self.target, options, encodes=self.encodes, collect=self._collect)
        self._generation = _native.fork_generation()
        self._pipelines: dict[int, Pipeline] = {}
        self._exporter_closed: dict[int, Latch] = {}
        self._deadlines: dict[None, float] = {}
        fake_files.opt_out()
        endings.guard(self)

    @property
    def pipeline(self) -> Pipeline | None:
        """This process's, if it has had a record."""
        return self._pipelines.get(_native.fork_generation())

    @property
    def closed(self) -> bool:
        return bool(self._deadlines)

    def open(self, service: str) -> Pipeline:
        """This process's pipeline. Threads that race to make it do not wait for each other: one wins."""
        pipeline = self.pipeline
        if pipeline is None:
            ours = Pipeline(
                self.signal,
                self.target,
                self._spooling.new_store(service, closed=self.closed),
                self.options,
                encodes=self.encodes,
            )
            ours.on_stopped = self._close_exporter
            ours.keeper.on_tidy.append(endings.refresh)
            pipeline = self._pipelines.setdefault(_native.fork_generation(), ours)
            if pipeline is not ours:
                ours.store.close()
            self._spooling.jobs.announce(service)
            endings.activate(self)
        if self.closed:
            pipeline.begin_stop(self._deadlines[None])
        pipeline.start()
        return pipeline

    def _collect(self, *, final: bool = False) -> None:
        """Send what forked children have left in the spool, even if this process has had no record."""
        if (service := self._spooling.jobs.announced()) is None or self.closed:
            return
        if self.pipeline is None and self._spooling.has_orphans(service):
            self.open(service)
        elif self.pipeline and isinstance(store := self.pipeline.store, DiskStore):
            store.adopt_in_next_round() if final else store.adopt()

    def stats(self, path: str) -> Stats:
        pipeline = self.pipeline
        return pipeline.stats(path) if pipeline else Stats(path=path, spool=self._spooling.expected_folder())

    def begin_flush(self, deadline: float) -> Callable[..., bool]:
        """Start a flush. The result waits for it, taking `Latch.wait`'s keywords, and says how it went."""
        pipeline = self.pipeline
        finish_pipeline = pipeline and pipeline.begin_flush(deadline)

        def finish(*, exclusive: bool = False) -> bool:
            delivered = not finish_pipeline or finish_pipeline(exclusive=exclusive)
            if self.closed:
                return delivered and bool(finish_pipeline)
            if isinstance(self.target, ExporterTarget) and not _native.on_own_thread():
                # An exporter that is still busy with our batch has no time to flush either.
                busy = not delivered and pipeline and pipeline.pool.sending
                return not busy and self.target.flush(deadline, exclusive=exclusive) and delivered
            return delivered

        return finish

    def shutdown(self, timeout_millis: float | None) -> Callable[[], None]:
        """Start the shutdown that the application or the SDK has asked for. The result waits for it."""
        deadline = endings.cut_short(deadline_after(timeout_millis))
        finish = self.begin_shutdown(deadline, patience=Patience.STOCK)

        def wait() -> None:
            try:
                finish()
            except KeyboardInterrupt:
                endings.note_interrupt()
                raise

        return wait

    def begin_shutdown(
        self, deadline: float, *, shorten: bool = False, patience: Patience | None = None
    ) -> Callable[..., object]:
        """Start the ordered shutdown, once. The result waits for it, taking `Latch.wait`'s keywords."""
        self._collect(final=True)
        self._spooling.jobs.close()
        self._deadlines.setdefault(None, deadline)
        if pipeline := self.pipeline:
            pipeline.begin_stop(deadline, shorten=shorten, patience=patience)

        def finish(*, exclusive: bool = False) -> None:
            if pipeline:
                pipeline.wait_stopped(deadline, exclusive=exclusive)
            elif self.exporter is not None:
                closing = exporters.in_background(lambda: self._close_exporter(deadline))
                closing.wait(deadline + HARD_STOP_SECONDS, exclusive=exclusive)
            if closed := self._exporter_closed.get(_native.fork_generation()):
                closed.wait(-math.inf if _native.on_own_thread() else deadline, exclusive=exclusive)
            diagnostics.wait_until_written(deadline + HARD_STOP_SECONDS, exclusive=exclusive)
            if not pipeline or pipeline.stopped.is_set or clock.monotonic() >= self._deadlines[None]:
                endings.release(self)

        return finish

    def begin_child_drain(self, deadline: float) -> Callable[..., object]:
        """As `begin_shutdown`, in a forked child. Children that run in turn wait once for a hung backend."""
        stored = self.pipeline and self.pipeline.store.location
        if stored and self._spooling.sibling_went_unanswered():
            return self.begin_shutdown(clock.monotonic(), shorten=True)
        finish = self.begin_shutdown(deadline, shorten=True, patience=Patience.NONE)

        def wait(*, exclusive: bool) -> None:
            finish(exclusive=exclusive)
            if (stats := self.stats("")).abandoned_in_flight and not stats.exported:
                self._spooling.note_unanswered()

        return wait

    def _close_exporter(self, deadline: float) -> None:
        generation, ours = _native.fork_generation(), Latch()
        if self._exporter_closed.setdefault(generation, ours) is ours:
            # An adopted exporter's connections are those of the process that made it.
            if self.exporter is not None and (generation == self._generation or not self.encodes):
                with contextlib.suppress(AttributeError):
                    exporters.call(self.exporter.shutdown, deadline)
            ours.set()
