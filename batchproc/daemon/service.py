"""Starts the daemon's parts, serves until a signal, and stops them in order."""

import asyncio
import contextlib
import gc
import signal
import sys
from importlib.util import find_spec
from typing import Any, Protocol

from batchproc.daemon.admin import Admin
from batchproc.daemon.admission import Admission
from batchproc.daemon.authenticator import Authenticator
from batchproc.daemon.http_receiver import http_receiver
from batchproc.daemon.kafka import KafkaReceiver
from batchproc.daemon.listening import Certificates, refuse_loops
from batchproc.daemon.prometheus import Exposition
from batchproc.daemon.router import Router
from batchproc.daemon.routes import Route, routes
from batchproc.daemon.stores import stranded, warn_of
from batchproc.host import clock, diagnostics
from batchproc.settings.daemon import Settings
from batchproc.settings.files import SettingsError
from batchproc.signals import Signal

SYNC_SECONDS = 1.0
CLOSE_SECONDS = 2.0
STRANDED_SECONDS = 10.0
RECEIVER_SHARE = 0.5
"""The part of the drain time that receivers may use, so that a slow client leaves time to deliver."""


class Receiver(Protocol):
    async def start(self) -> str:
        """Returns where it receives, for the log. A `SettingsError` ends the daemon."""

    async def stop(self, deadline: float) -> None:
        """Take no more, and finish the rest by *deadline*. It may be called twice, or before a start."""


def serve(settings: Settings) -> int:
    """Run until a signal, and return how many records were lost. Raises SettingsError or StoreUnavailable."""

    async def main() -> int:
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
        return uvloop.run(main())


def _describe(route: Route) -> str:
    name = route.first_target.name.removesuffix(f"/v1/{min(route.targets).label}")
    signals = " and ".join(signal.label for signal in route.targets)
    return name if len(route.targets) == len(Signal) else f"{name} ({signals})"


class Daemon:
    def __init__(self, settings: Settings) -> None:
        """Every setting is checked before the store is touched."""
        self._settings = settings
        self._routes = routes(settings)
        refuse_loops(settings, self._routes)
        authenticator, certificates = Authenticator(settings), Certificates.of(settings)
        metrics = Exposition(settings.options)
        self._router = router = Router(settings, self._routes, metrics.hooks_for)
        self._admission = admission = Admission(settings, router, authenticator)
        self._admin = Admin(settings, router, admission, metrics) if settings.admin else None
        self._receivers: list[Receiver] = []
        if settings.grpc:
            if not find_spec("grpc"):
                raise SettingsError("gRPC needs grpcio, which has no free-threaded build; give --grpc off")
            from batchproc.daemon.grpc_receiver import GrpcReceiver

            self._receivers.append(GrpcReceiver(settings, admission, certificates))
        if settings.http:
            self._receivers.append(http_receiver(settings, admission, certificates))
        if settings.kafka:
            self._receivers.append(KafkaReceiver(settings, router))
        self._stop = asyncio.Event()
        self._hard_stop = asyncio.Event()

    async def run(self) -> int:
        loop = asyncio.get_running_loop()
        for number in (signal.SIGTERM, signal.SIGINT):
            if sys.platform == "win32":
                signal.signal(number, lambda *_: loop.call_soon_threadsafe(self._on_signal))
            else:
                loop.add_signal_handler(number, self._on_signal)
        drain = 0.0
        try:
            await self._start()
            drain = self._settings.options.drain_millis / 1000
            while not self._stop.is_set():
                with contextlib.suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(self._stop.wait(), SYNC_SECONDS)
                self._router.sync_acknowledged()
            diagnostics.logger.info("batchproc: stopping within %g s; a second signal stops at once", drain)
        finally:
            await self._shut_down(min(drain, 86400.0))
        return self._router.lost()

    def _on_signal(self) -> None:
        (self._hard_stop if self._stop.is_set() else self._stop).set()

    async def _start(self) -> None:
        if not self._receivers:
            raise SettingsError("--grpc and --http are both off, so nothing can be received; turn one on")
        warn_of(backlogs := stranded(self._settings))
        places = [await server.start() for server in (*self._receivers, self._admin) if server]
        self._router.start()
        gc.freeze()
        if self._admin:
            self._admin.ready, self._admin.stranded = True, backlogs
            self._watcher = asyncio.ensure_future(self._watch_stranded(self._admin))
        names = list(map(_describe, self._routes))
        store = self._router.pipelines[0].stats().spool or "memory"
        line = f"ready: {', '.join(places)}; sending to {', '.join(names)}; storing in {store}"
        if rules := self._settings.rules.rules:
            line += f"; {diagnostics.counted(len(rules), 'rules')} from {self._settings.source('rules')}"
        diagnostics.logger.info("batchproc: %s", diagnostics.printable(line, 2000))

    async def _watch_stranded(self, admin: Admin) -> None:
        """They expire, and may be replayed or purged."""
        while admin.stranded:
            await asyncio.sleep(STRANDED_SECONDS)
            admin.stranded = await asyncio.to_thread(stranded, self._settings)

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
        self._router.begin_stop(deadline)
        pipelines = asyncio.ensure_future(asyncio.to_thread(self._router.wait_stopped, deadline))
        await wait_for(pipelines)
        self._router.begin_stop(clock.monotonic())
        await pipelines
        last = [receiver.stop(0.0) for receiver in self._receivers if not receivers.done()]
        last += [self._admin.stop(0.0)] if self._admin else []
        await asyncio.wait([asyncio.gather(*last, return_exceptions=True)], timeout=CLOSE_SECONDS)
