"""The daemon's pipelines, and the one way into them."""

from collections.abc import Callable
from typing import Protocol

from batchproc.daemon.routes import Route, options_for
from batchproc.daemon.settings import Settings
from batchproc.daemon.stores import store_maker
from batchproc.host import clock, diagnostics
from batchproc.host.threads import Mutex
from batchproc.otlp.sender import Tenant
from batchproc.otlp.signals import Signal
from batchproc.pipeline.pipeline import Pipeline

Stored = Callable[[bool], None]


class Intake(Protocol):
    """Something that feeds the relay. The daemon's stop ends every intake first, and waits for it."""

    async def start(self) -> str:
        """Returns where it receives, for the log. A `SettingsError` ends the daemon."""

    async def stop(self, deadline: float) -> None:
        """Take no more, and finish the rest by *deadline*. It may be called twice, or before a start."""


class Relay:
    """One pipeline for each destination and signal. Any thread may call it."""

    def __init__(self, settings: Settings, routes: list[Route]) -> None:
        make_store = store_maker(settings)
        self._by_signal: dict[Signal, list[Pipeline]] = {signal: [] for signal in Signal}
        for route in routes:
            for signal, target in route.targets.items():
                options = options_for(target, settings.options)
                self._by_signal[signal].append(Pipeline(signal, target, make_store(route, signal), options))
        self.pipelines = [pipeline for pipelines in self._by_signal.values() for pipeline in pipelines]
        self._lasting = settings.store != "memory"
        self._waits = self._lasting and settings.sync == "always"
        self._unsynced: set[Signal] = set()
        self._mutex = Mutex()
        self._log = diagnostics.Throttle()
        self._closed = False

    def start(self) -> None:
        for pipeline in self.pipelines:
            pipeline.start()

    def has_room(self, signal: Signal, size: int) -> bool:
        pipelines = self._by_signal[signal]
        for pipeline in pipelines:
            if not pipeline.has_room(size, len(pipelines)):
                self._log.warn(
                    "full",
                    f"the store for {pipeline.target.name} is full or cannot be written, "
                    f"so clients are told to send their {signal.noun} again later",
                )
                return False
        return not self._closed

    def holds_back(self, signal: Signal, request: bytes, tenant: Tenant) -> bool:
        """Whether a backend is refusing this request's source, whose backlog must leave room for others."""
        return any(pipeline.holds_back(tenant, request) for pipeline in self._by_signal[signal])

    def take(
        self, signal: Signal, request: bytes, lanes: tuple[int, int, int], tenant: Tenant, stored: Stored
    ) -> bool:
        """Queue a request for every destination, or return False and queue it for none.

        *lanes* is what `validate` gave for it. If it is taken, *stored* is called once, on this thread
        or another, with whether it may be acknowledged. *stored* must not block.
        """
        pipelines = self._by_signal[signal]
        if lanes == (0, 0, 0):
            stored(True)
            return True
        with self._mutex:
            if not self.has_room(signal, len(request)):
                return False
            for pipeline in pipelines:
                pipeline.submit(request, lanes, tenant, reserved=True)
            self._unsynced.add(signal)
        if self._waits:
            each = stored if len(pipelines) == 1 else _after_all(len(pipelines), stored)
            for pipeline in pipelines:
                pipeline.when_stored(each)
        else:
            stored(True)
        return True

    def sync(self) -> None:
        """Start to make safe what was acknowledged without waiting for that."""
        with self._mutex:
            signals, self._unsynced = self._unsynced, set()
        if self._lasting and not self._waits:
            for signal in signals:
                for pipeline in self._by_signal[signal]:
                    pipeline.when_stored(lambda _: None)

    def begin_stop(self, deadline: float) -> None:
        """A second call can only shorten the deadline."""
        self.sync()
        with self._mutex:
            self._closed = True
        for pipeline in self.pipelines:
            pipeline.begin_stop(deadline, shorten=True)

    def wait_stopped(self, deadline: float) -> None:
        """Past the deadline, a pipeline may still be writing out what it has not delivered."""
        for pipeline in self.pipelines:
            pipeline.wait_stopped(max(deadline, clock.monotonic()) + 1.0)

    def lost(self) -> int:
        """Records that were accepted, and are neither delivered nor in a store that outlives us."""
        lost = 0
        for stats in (pipeline.stats() for pipeline in self.pipelines):
            lost += sum(stats.dropped.values())
            if self._waits:  # what never reached the store was never acknowledged
                lost -= stats.dropped.get("abandoned", 0)
            lost += stats.dead_letters_discarded if self._lasting else stats.dead_lettered + stats.pending
        return lost


def _after_all(count: int, stored: Stored) -> Stored:
    answers: list[bool] = []
    mutex = Mutex()

    def one(safe: bool) -> None:
        with mutex:
            answers.append(safe)
            last = len(answers) == count
        if last:
            stored(all(answers))

    return one
