"""The daemon's pipelines, and the routing of requests to them."""

import os
from collections.abc import Callable, Iterable

from batchproc.daemon.errors import Reason, RequestError
from batchproc.daemon.routes import Route, options_for
from batchproc.daemon.stores import storage_maker
from batchproc.host import clock, diagnostics
from batchproc.host.threads import Mutex
from batchproc.otlp.lines import LineFile, LinesTarget
from batchproc.otlp.requests import ValidRequest
from batchproc.otlp.rules.compiled import RuleSet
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
        self.rules = {signal: RuleSet(settings.rules, signal) for signal in Signal}
        self._by_signal: dict[Signal, list[Pipeline]] = {signal: [] for signal in Signal}
        self._best_effort: set[Pipeline] = set()

        def build(route: Route, signal: Signal) -> Pipeline:
            target = route.targets[signal]
            options, hooks = options_for(target, settings.options), hooks_for(signal, target)
            return build_pipeline(signal, target, make_storage(route, signal), options, hooks)

        for route in routes:
            for signal in route.targets:
                self._by_signal[signal].append(pipeline := build(route, signal))
                self._best_effort |= {pipeline} if route.best_effort else set()
        self.signals = frozenset(signal for signal in Signal if self._by_signal[signal])
        self.pipelines = [pipeline for pipelines in self._by_signal.values() for pipeline in pipelines]
        if settings.kafka and Signal.LOGS not in self.signals:  # its dead letters are log records
            nowhere = LinesTarget(LineFile(os.devnull), Signal.LOGS)
            self.pipelines.append(build(Route({Signal.LOGS: nowhere}, "Kafka's dead letters"), Signal.LOGS))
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
            if pipeline not in self._best_effort and not pipeline.has_room(size, len(pipelines)):
                self._log.warn(
                    f"full {signal.label}",
                    f"the store for {pipeline.target.name} is full or cannot be written, "
                    f"so clients are told to send their {signal.noun} again later",
                )
                return False
        return not self._closed

    def holds_back(self, signal: Signal, request: bytes, tenant: Tenant) -> bool:
        """Whether to refuse the request, because a backend rejects its source and others need the room."""
        pipelines = self._by_signal[signal]
        return any(one.holds_back(tenant, request) for one in pipelines if one not in self._best_effort)

    def take(self, given: ValidRequest, tenant: Tenant, stored: OnStored, max_bytes: int) -> bool:
        """Apply the rules, and queue the request for its destinations. If False, it is queued for none.

        *stored* is then called once, on any thread, with whether to acknowledge it. It must not block.
        Raises `RequestError` if the rules make the request larger than *max_bytes*.
        """
        try:
            (signal, request, counts, _), dropped = self.rules[given.signal].apply_to(given, max_bytes)
        except (OverflowError, MemoryError, ValueError):
            message = f"with the rules applied, the request is over the limit of {max_bytes} bytes"
            raise RequestError(Reason.TOO_LARGE, message) from None
        pipelines = self._by_signal[signal] if any(counts) else []
        awaited = sum(pipeline not in self._best_effort for pipeline in pipelines) * self._waits
        each = _after_all(awaited, stored) if awaited else None
        with self._mutex:
            if pipelines and not self.has_room(signal, len(request)):
                return False
            for pipeline in pipelines:
                if pipeline not in self._best_effort:
                    pipeline.submit(request, counts, tenant, reserved=True, on_stored=each)
                elif pipeline.has_room(len(request)):
                    pipeline.submit(request, counts, tenant, reserved=True)
                else:
                    pipeline.shed(sum(counts))
            self._unsynced.add(signal)
        self.rules[signal].count(dropped)
        if not each:
            stored(True)
        return True

    def sync(self, signals: Iterable[Signal], stored: OnStored) -> None:
        """Call *stored* once all that was taken for the signals is as safe as the store can make it."""
        pipelines = [pipeline for signal in signals for pipeline in self._by_signal[signal] if self._durable]
        pipelines = [pipeline for pipeline in pipelines if pipeline not in self._best_effort]
        each = _after_all(len(pipelines), stored)
        for pipeline in pipelines:
            pipeline.sync(each)
        if not pipelines:
            stored(True)

    def sync_acknowledged(self) -> None:
        """Start to sync what was acknowledged unsynced: with `--sync interval`, or for best effort."""
        with self._mutex:
            signals, self._unsynced = self._unsynced, set()
        for pipeline in (pipeline for signal in signals for pipeline in self._by_signal[signal]):
            if self._durable and (pipeline in self._best_effort or not self._waits):
                pipeline.sync(lambda _: None)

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
        """Records that were accepted, and are neither delivered nor in a store that outlives us.

        Those for a best-effort destination do not count.
        """
        lost = 0
        for stats in (pipeline.stats() for pipeline in self.pipelines if pipeline not in self._best_effort):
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
