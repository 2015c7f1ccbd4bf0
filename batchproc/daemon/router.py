"""The daemon's pipelines, and the routing of requests to them."""

from collections.abc import Callable, Iterable

from batchproc.daemon.routes import Route, options_for
from batchproc.daemon.stores import storage_maker
from batchproc.host import clock, diagnostics
from batchproc.host.threads import Mutex
from batchproc.otlp.payloads import Counts
from batchproc.otlp.sender import Target, Tenant
from batchproc.pipeline.pipeline import Pipeline
from batchproc.pipeline.scheduler import OnStored
from batchproc.pipeline.wiring import Hooks, build_pipeline
from batchproc.settings.daemon import Settings
from batchproc.signals import Signal


class Router:
    """One pipeline for each destination and signal. Any thread may call it.

    `_mutex` makes the check for room and the submission one step, and guards `_unsynced`. `_closed` is
    set under it, and `has_room` may also read it without.
    """

    def __init__(
        self, settings: Settings, routes: list[Route], hooks_for: Callable[[Signal, Target], Hooks]
    ) -> None:
        make_storage = storage_maker(settings)
        self._by_signal: dict[Signal, list[Pipeline]] = {signal: [] for signal in Signal}
        for route in routes:
            for signal, target in route.targets.items():
                options, hooks = options_for(target, settings.options), hooks_for(signal, target)
                storage = make_storage(route, signal)
                self._by_signal[signal].append(build_pipeline(signal, target, storage, options, hooks))
        self.pipelines = [pipeline for pipelines in self._by_signal.values() for pipeline in pipelines]
        self._durable = settings.store != "memory"
        self._waits = self._durable and settings.sync == "always"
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
        """Whether to refuse the request, because a backend rejects its source and others need the room."""
        return any(pipeline.holds_back(tenant, request) for pipeline in self._by_signal[signal])

    def take(self, signal: Signal, request: bytes, counts: Counts, tenant: Tenant, stored: OnStored) -> bool:
        """Queue a request for every destination, or return False and queue it for none.

        *stored* is then called once, on any thread, with whether to acknowledge it. It must not block.
        """
        pipelines = self._by_signal[signal]
        if counts == (0, 0, 0):
            stored(True)
            return True
        each = _after_all(len(pipelines), stored) if self._waits else None
        with self._mutex:
            if not self.has_room(signal, len(request)):
                return False
            for pipeline in pipelines:
                pipeline.submit(request, counts, tenant, reserved=True, on_stored=each)
            self._unsynced.add(signal)
        if not self._waits:
            stored(True)
        return True

    def sync(self, signals: Iterable[Signal], stored: OnStored) -> None:
        """Call *stored* once all that was taken for the signals is as safe as the store can make it."""
        pipelines = [pipeline for signal in signals for pipeline in self._by_signal[signal] if self._durable]
        each = _after_all(len(pipelines), stored)
        for pipeline in pipelines:
            pipeline.sync(each)
        if not pipelines:
            stored(True)

    def sync_acknowledged(self) -> None:
        """With `--sync interval`, start to sync the requests that were acknowledged since the last call."""
        with self._mutex:
            signals, self._unsynced = self._unsynced, set()
        if not self._waits:
            self.sync(signals, lambda _: None)

    def begin_stop(self, deadline: float) -> None:
        """A second call can only shorten the deadline."""
        self.sync_acknowledged()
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
            lost += stats.dead_letters_discarded if self._durable else stats.dead_lettered + stats.pending
        return lost


def _after_all(count: int, stored: OnStored) -> OnStored:
    """A callback that calls *stored* after *count* calls, with whether all of them succeeded."""
    if count == 1:
        return stored
    answers: list[bool] = []
    mutex = Mutex()

    def one(safe: bool) -> None:
        with mutex:
            answers.append(safe)
            last = len(answers) == count
        if last:
            stored(all(answers))

    return one
