"""What each processor and metric exporter has: a target, and a pipeline in each process that uses it."""

import contextlib
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from batchproc import _native
from batchproc.host import clock, diagnostics, files, interrupts
from batchproc.host.forks import PerProcess
from batchproc.host.lockfree import Once
from batchproc.host.threads import Latch, calling_exporter
from batchproc.otlp.sender import Target
from batchproc.pipeline.giving_up import ANSWER_SECONDS, GiveUpAfter, server_of
from batchproc.pipeline.ledger import Stats
from batchproc.pipeline.pipeline import Pipeline
from batchproc.pipeline.shutdown import HARD_STOP_SECONDS
from batchproc.pipeline.wiring import Hooks, build_pipeline
from batchproc.sdk import exit_hooks, exporters, forked_jobs
from batchproc.sdk.exit_hooks import Collect, Ending
from batchproc.sdk.exporters import ExporterTarget
from batchproc.sdk.spooling import Spooling
from batchproc.settings.options import Options
from batchproc.signals import Signal
from batchproc.wal.contract import WriteAheadLog

DEFAULT_TIMEOUT_MILLIS = 30_000
BRIEF_SECONDS = 0.5  # enough for a destination that has recovered
Waiter = Callable[..., object]


def deadline_after(timeout_millis: float | None) -> float:
    """Flush and shutdown never raise, so a timeout that is not a number means the default."""
    if not isinstance(timeout_millis, int | float) or timeout_millis != timeout_millis:
        timeout_millis = DEFAULT_TIMEOUT_MILLIS
    return clock.monotonic() + min(max(timeout_millis, 0), 1e15) / 1000


class _Running(NamedTuple):
    pipeline: Pipeline
    wal: WriteAheadLog


class PipelineHandle:
    """No method waits for a lock that its own thread could hold, so signal handlers may call them.

    Each `begin_` method returns a function that waits for the result, and takes `Latch.wait`'s keywords.
    """

    def __init__(self, signal: Signal, exporter: Any, target: Target, options: Options, hooks: Hooks) -> None:
        """*exporter* is the SDK exporter that is ours to shut down, or None."""
        self.signal = signal
        self.exporter = exporter
        self.target = target
        self.options = options
        self.calls_export = isinstance(target, ExporterTarget)
        self.path = "exporter" if self.calls_export else "native"
        self.fed_by_export = False  # another of our pipelines may feed this one, so a drain stops it last
        self._hooks = hooks
        self._spooling = Spooling(signal, target, options, self._collect_from_children, exporter)
        self._running: PerProcess[_Running] = PerProcess()
        self._announced: PerProcess[bool] = PerProcess()
        self._exporter_closed: PerProcess[Latch] = PerProcess()
        self._built_here: PerProcess[bool] = PerProcess()
        self._built_here.set(True)
        self._deadline: Once[float] = Once()
        files.opt_out_of_pyfakefs()
        exit_hooks.guard(self, options)

    @property
    def pipeline(self) -> Pipeline | None:
        """This process's, if it has had a record."""
        return running.pipeline if (running := self._running.get()) else None

    @property
    def started(self) -> bool:
        return self._running.get() is not None

    @property
    def closed(self) -> bool:
        return self._deadline.get() is not None

    def open(self, resource: Any) -> Pipeline:
        """This process's pipeline. The *resource* of its first record names the service in the spool."""
        service = ""
        with interrupts.suppress(Exception):  # the record will be counted
            service = str(resource.attributes.get("service.name", ""))
        return self._open(service)

    def _open(self, service: str) -> Pipeline:
        if (pipeline := self.pipeline) is None:
            storage = self._spooling.new_storage(service, closed=self.closed)
            hooks = self._hooks._replace(on_tick=self._on_tick, on_stopped=self._close_exporter)
            ours = build_pipeline(self.signal, self.target, storage, self.options, hooks)
            if (pipeline := self._running.set(_Running(ours, storage.wal)).pipeline) is not ours:
                storage.close()  # another thread has built one meanwhile
            elif not self.closed:
                spool = diagnostics.printable(storage.store.location or "none", 1000)
                route = f"{self.signal.noun} to {self.target.name}"
                diagnostics.info(f"sending {route}; path: {self.path}; spool: {spool}")
        if not self._announced.get():  # apart, since a signal handler may have interrupted the first call
            self._spooling.jobs.announce(service)
            exit_hooks.activate(self)
            self._announced.set(True)
        if (deadline := self._deadline.get()) is not None:
            pipeline.begin_stop(deadline)
        pipeline.start()
        return pipeline

    def _on_tick(self) -> None:
        exit_hooks.refresh()
        self._hooks.on_tick()

    def _collect_from_children(self, *, final: bool = False) -> None:
        """Send what forked children have left in the spool, even if this process has had no record."""
        if (service := self._spooling.jobs.announced()) is None or self.closed:
            return
        if running := self._running.get():
            running.wal.recover_soon() if final else running.wal.recover_now()
        elif self._spooling.has_orphans(service):
            self._open(service)

    def collectors(self) -> list[Collect]:
        """What a drain calls first, to collect the metrics that the SDK still holds."""
        return []

    def take_open_spans(self) -> list[_native.OpenSpan]:
        """For a SIGTERM drain. Spans that start from now on are not tracked."""
        if not (pipeline := self.pipeline):
            return []
        pipeline.inlet.stop_tracking()
        return pipeline.inlet.ring.open_spans()

    def stats(self, native_path: str = "native") -> Stats:
        path = native_path if self.path == "native" else self.path
        if pipeline := self.pipeline:
            return pipeline.stats(path)
        spool = self._spooling.expected_folder()
        return Stats(path=path, spool=spool, signal=self.signal.label, destination=self.target.name)

    def finish_export(self) -> None:
        """What an `export` does once it has queued its records."""
        if caller := self.feeder():  # its flush will reach us, so it need not wait
            caller.downstream.add_exporter(self)
        elif pipeline := self.pipeline:
            pipeline.deliver_or_store(clock.monotonic() + self.target.timeout)

    def feeder(self) -> ExporterTarget | None:
        """The target of another of our pipelines for the signal, if its exporter is what has called us."""
        caller = calling_exporter.get()
        other = isinstance(caller, ExporterTarget) and caller is not self.target
        return caller if other and caller.signal is self.signal else None

    def feeds(self) -> list[object]:
        return self.target.downstream.all() if isinstance(self.target, ExporterTarget) else []

    def begin_flush(self, deadline: float) -> Callable[..., bool]:
        pipeline = self.pipeline
        finish_pipeline = pipeline and pipeline.begin_flush(deadline)

        def finish(*, exclusive: bool = False) -> bool:
            delivered = not finish_pipeline or finish_pipeline(exclusive=exclusive)
            if self.closed:
                return delivered and bool(finish_pipeline)
            if isinstance(self.target, ExporterTarget) and not _native.on_own_thread():
                # An exporter that is still busy with our batch has no time to flush either.
                busy = not delivered and pipeline and pipeline.stats().in_flight
                passed_on = not busy and self.target.downstream.begin_flush(deadline)(exclusive=exclusive)
                return passed_on and self.target.flush(deadline, exclusive=exclusive) and delivered
            return delivered

        return finish

    def shutdown(self, timeout_millis: float | None) -> None:
        """The shutdown that the application or the SDK asks for."""
        if calling_exporter.get() and (drain := exit_hooks.current_drain()):  # it has come through a wrapper
            self.begin_drain(*drain)(exclusive=True)
            return
        deadline = exit_hooks.cut_short(deadline_after(timeout_millis))
        finish = self.begin_stop(deadline, GiveUpAfter.STOCK_RETRIES)
        try:
            finish()
            wrapped = self.target.downstream.exporters() if isinstance(self.target, ExporterTarget) else []
            for one in wrapped:  # a wrapper need not pass the shutdown on
                stop = partial(one.begin_stop, after=GiveUpAfter.STOCK_RETRIES)
                (stop if one.closed else one.begin_flush)(deadline)()
        except KeyboardInterrupt:
            exit_hooks.note_interrupt()
            raise

    def begin_drain(self, deadline: float, ending: Ending) -> Waiter:
        """The shutdown that we start ourselves, as the process ends."""
        if ending is Ending.SIGTERM:
            after = GiveUpAfter.STOCK_RETRIES if self.options.spool == "on" else GiveUpAfter.ONE_SECOND
            finish = self.begin_stop(deadline, after, shorten=True)
            return finish if self.stats().pending else self.begin_stop(clock.monotonic(), after, shorten=True)
        # Children that run one after another wait in full only once for a destination that hangs.
        child, server, began = ending is Ending.CHILD_EXIT, server_of(self.target), clock.monotonic()
        if child and forked_jobs.sibling_waited_in_vain(server):
            deadline = began if self.stats().spool else min(deadline, began + BRIEF_SECONDS)
        finish = self.begin_stop(deadline, GiveUpAfter.ONE_ATTEMPT, shorten=True)

        def wait(*, exclusive: bool) -> None:
            finish(exclusive=exclusive)
            if child and clock.monotonic() > began + ANSWER_SECONDS and not self.stats().exported:
                forked_jobs.note_vain_wait(server)

        return wait

    def begin_stop(self, deadline: float, after: GiveUpAfter, *, shorten: bool = False) -> Waiter:
        self._collect_from_children(final=True)
        self._spooling.jobs.close()
        first_deadline = self._deadline.set(deadline)
        if pipeline := self.pipeline:
            pipeline.begin_stop(deadline, after, shorten=shorten)

        def finish(*, exclusive: bool = False) -> None:
            stopped = not pipeline or pipeline.wait_stopped(deadline, exclusive=exclusive)
            if not pipeline and self.exporter is not None:
                closing = exporters.in_background(lambda: self._close_exporter(deadline))
                closing.wait(deadline + HARD_STOP_SECONDS, exclusive=exclusive)
            if closed := self._exporter_closed.get():
                closed.wait(-math.inf if _native.on_own_thread() else deadline, exclusive=exclusive)
            diagnostics.wait_until_written(deadline + HARD_STOP_SECONDS, exclusive=exclusive)
            if stopped or clock.monotonic() >= first_deadline:
                exit_hooks.release(self)

        return finish

    def _close_exporter(self, deadline: float) -> None:
        if self._exporter_closed.set(ours := Latch()) is ours:
            # If we send in its place, its connections are those of the process that built it.
            if self.exporter is not None and (self.calls_export or self._built_here.get()):
                with contextlib.suppress(AttributeError):
                    exporters.call(self.exporter.shutdown, deadline, self.target)
            ours.set()
