"""Starts the daemon's parts, serves until a signal, and stops them in order."""

import asyncio
import contextlib
import gc
import os
import signal
import sys
from functools import partial
from typing import Any, NamedTuple, Protocol

from batchproc.daemon.admin import Admin
from batchproc.daemon.admission import Admission
from batchproc.daemon.background import in_background
from batchproc.daemon.http_receiver import http_receiver
from batchproc.daemon.kafka import KafkaReceiver
from batchproc.daemon.listening import Certificates
from batchproc.daemon.prometheus import Exposition
from batchproc.daemon.queues import Queues
from batchproc.daemon.reloading import checked, reread
from batchproc.daemon.router import Router
from batchproc.daemon.routes import Route
from batchproc.daemon.stores import stranded, warn_of
from batchproc.host import clock, diagnostics
from batchproc.settings.daemon import Settings
from batchproc.settings.files import SettingsError
from batchproc.signals import Signal
from batchproc.stores.spool.stranded import Stranded

SYNC_SECONDS = 1.0
CLOSE_SECONDS = 2.0
HURRIED_DRAWING_SECONDS = 1.0  # after a second signal
STRANDED_SECONDS = 10.0
RECEIVER_SHARE = 0.5
"""The part of the drain time that receivers may use, so that a slow client leaves time to deliver."""


class Receiver(Protocol):
    async def start(self) -> str:
        """Returns where it receives, for the log. A `SettingsError` ends the daemon."""

    async def stop(self, deadline: float) -> None:
        """Take no more, and finish the rest by *deadline*. It may be called twice, or before a start."""


class Stopped(NamedTuple):
    lost: int
    had_best_effort: bool
    all_drawn: bool


def serve(settings: Settings) -> Stopped:
    """Run until a signal. Raises SettingsError or StoreUnavailable."""

    async def main() -> Stopped:
        return await Daemon(settings).run()

    sys.setswitchinterval(0.001)  # or each of the loop's system calls could wait 5 ms for a thread doing JSON
    if sys.platform == "win32":
        return asyncio.run(main())
    else:
        import resource

        import uvloop

        # Connections must not use up the descriptors that the store needs.
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 1 << 16)), hard))
        try:
            return uvloop.run(main())
        finally:
            signal.signal(signal.SIGHUP, signal.SIG_IGN)


async def _is_set_within(event: asyncio.Event, seconds: float) -> bool:
    with contextlib.suppress(asyncio.TimeoutError):
        await asyncio.wait_for(event.wait(), seconds)
    return event.is_set()


def _describe(route: Route) -> str:
    name = route.first_target.name.removesuffix(f"/v1/{min(route.targets).label}")
    signals = " and ".join(signal.label for signal in route.targets)
    return name if len(route.targets) == len(Signal) else f"{name} ({signals})"


def _describe_rules(settings: Settings) -> str:
    count = len(settings.rules.rules)
    return f"; {diagnostics.counted(count, 'rules')} from {settings.source('rules')}" if count else ""


class Daemon:
    def __init__(self, settings: Settings) -> None:
        """Every setting is checked before the store is touched."""
        self._checked = checked(settings)
        certificates, metrics = Certificates.of(settings), Exposition(settings.options)
        self._queues = Queues(settings, metrics.hooks_for)
        self._router = router = Router(self._queues, self._checked.routes, settings.rules)
        self._admission = admission = Admission(settings, router, self._checked.authenticator)
        self._admin = Admin(settings, router, admission, metrics) if settings.admin else None
        self._receivers: list[Receiver] = []
        if settings.grpc:
            from batchproc.daemon.grpc_receiver import GrpcReceiver

            self._receivers.append(GrpcReceiver(settings, admission, certificates))
        if settings.http:
            self._receivers.append(http_receiver(settings, admission, certificates))
        self._kafka = KafkaReceiver(settings, router) if settings.kafka else None
        self._receivers += [self._kafka] if self._kafka else []
        # A terminal holds traces until they are whole.
        self._draw_held = getattr(self._checked.routes[0].first_target, "finish", None)
        self._all_drawn = True
        self._reloading = False
        self._had_terminal = os.isatty(2)
        self._stranded: list[Stranded] = []
        self._stop, self._hard_stop = asyncio.Event(), asyncio.Event()
        self._reload_wanted, self._queue_stopped = asyncio.Event(), asyncio.Event()

    async def run(self) -> Stopped:
        loop = asyncio.get_running_loop()
        if sys.platform == "win32":
            for number in (signal.SIGTERM, signal.SIGINT):
                signal.signal(number, lambda *_: loop.call_soon_threadsafe(self._on_signal))
        else:
            loop.add_signal_handler(signal.SIGTERM, self._on_signal)
            loop.add_signal_handler(signal.SIGINT, self._on_signal)
            # The loop's own handlers end with it, and SIGHUP would then kill us.
            signal.signal(
                signal.SIGHUP, lambda *_: loop.is_closed() or loop.call_soon_threadsafe(self._on_hangup)
            )
        drain, tasks = 0.0, []
        try:
            await self._start()
            tasks = [loop.create_task(self._reload_on_request()), loop.create_task(self._watch_stranded())]
            drain = self._queues.drain_seconds
            while not await _is_set_within(self._stop, SYNC_SECONDS):
                self._router.maintain()
                if not self._reloading and self._queues.stop_retired():
                    self._queue_stopped.set()
            diagnostics.logger.info("batchproc: stopping within %g s; a second signal stops at once", drain)
        finally:
            for task in tasks:
                task.cancel()
            await self._shut_down(drain)
        return Stopped(self._queues.lost(), self._queues.had_best_effort, self._all_drawn)

    def _on_signal(self) -> None:
        (self._hard_stop if self._stop.is_set() else self._stop).set()

    def _on_hangup(self) -> None:
        """SIGHUP also comes when our terminal is closed, and then nobody could stop us with Ctrl-C."""
        (self._stop if self._had_terminal and not os.isatty(2) else self._reload_wanted).set()

    async def _start(self) -> None:
        self._note_stranded(stranded(self._checked.settings))
        places = [await server.start() for server in (*self._receivers, self._admin) if server]
        self._queues.start()
        gc.freeze()
        if self._admin:
            self._admin.ready = True
        store = self._queues.pipelines[0].stats().spool or "memory"
        line = f"ready: {', '.join(places)}; {self._sending()}; storing in {store}"
        line += _describe_rules(self._checked.settings)
        diagnostics.logger.info("batchproc: %s", diagnostics.printable(line, 2000))

    def _sending(self) -> str:
        return f"sending to {', '.join(map(_describe, self._checked.routes))}"

    async def _reload_on_request(self) -> None:
        while await self._reload_wanted.wait():
            self._reload_wanted.clear()
            self._reloading = True
            try:
                await self._reload()
            except Exception as error:  # whatever the cause, the daemon must go on
                cause = str(error) if isinstance(error, SettingsError) else repr(error)
                diagnostics.error(
                    f"not reloaded, so the old settings stay: {diagnostics.printable(cause, 2000)}"
                )
            self._reloading = False

    async def _reload(self) -> None:
        new, ignored = await in_background(partial(reread, self._checked))
        self._router.apply(await in_background(partial(self._router.prepare, new.routes, new.settings.rules)))
        self._checked = new
        self._admission.configure(new.settings, new.authenticator)
        if self._kafka:
            self._kafka.configure(new.settings)
        self._queues.start()
        if ignored:
            diagnostics.warn(f"only a restart changes {', '.join(ignored)}")
        line = f"reloaded: {self._sending()}{_describe_rules(new.settings) or '; no rules'}"
        diagnostics.info(diagnostics.printable(line, 2000))

    async def _watch_stranded(self) -> None:
        """A reload can strand a backlog or take it up again. Backlogs also expire, and may be replayed."""
        while True:
            if await _is_set_within(self._queue_stopped, STRANDED_SECONDS) or self._stranded:
                self._queue_stopped.clear()
                self._note_stranded(await in_background(partial(stranded, self._checked.settings)))

    def _note_stranded(self, backlogs: list[Stranded]) -> None:
        known = {backlog.replay for backlog in self._stranded}
        warn_of([backlog for backlog in backlogs if backlog.replay not in known])
        self._stranded = backlogs
        if self._admin:
            self._admin.stranded = backlogs

    async def _shut_down(self, drain: float) -> None:
        """Stop the receivers, then the pipelines, and last the admin port. A second signal skips waits."""
        started = clock.monotonic()
        deadline = started + drain
        if self._admin:
            self._admin.ready = False
        hard_stop = asyncio.ensure_future(self._hard_stop.wait())

        async def wait_for(work: asyncio.Future[Any]) -> None:
            timeout = max(deadline - clock.monotonic(), 0.0)
            await asyncio.wait([work, hard_stop], timeout=timeout, return_when=asyncio.FIRST_COMPLETED)

        stops = [receiver.stop(started + drain * RECEIVER_SHARE) for receiver in self._receivers]
        receivers = asyncio.gather(*stops, return_exceptions=True)
        await wait_for(receivers)
        self._admission.close()
        self._router.close()
        self._queues.begin_stop(deadline)
        pipelines = asyncio.ensure_future(asyncio.to_thread(self._queues.wait_stopped, deadline))
        await wait_for(pipelines)
        self._queues.begin_stop(clock.monotonic())
        await pipelines
        if self._draw_held:
            drawing = in_background(self._draw_held)
            await asyncio.wait([drawing, hard_stop], return_when=asyncio.FIRST_COMPLETED)
            await asyncio.wait([drawing], timeout=HURRIED_DRAWING_SECONDS)
            self._all_drawn = drawing.done() and drawing.result()
        last = [receiver.stop(0.0) for receiver in self._receivers if not receivers.done()]
        last += [self._admin.stop(0.0)] if self._admin else []
        await asyncio.wait([asyncio.gather(*last, return_exceptions=True)], timeout=CLOSE_SECONDS)
