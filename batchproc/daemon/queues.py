"""The daemon's pipelines: opening one for each destination and signal, and retiring those that go."""

import os
from collections.abc import Callable
from dataclasses import dataclass

from batchproc.daemon.replaceable import ReplaceableTarget
from batchproc.daemon.routes import Route, options_for
from batchproc.daemon.stores import storage_maker
from batchproc.host import clock, diagnostics
from batchproc.otlp.lines import LineFile, LinesTarget
from batchproc.otlp.sender import Target
from batchproc.pipeline.pipeline import Pipeline
from batchproc.pipeline.wiring import Hooks, build_pipeline
from batchproc.settings.daemon import Settings
from batchproc.signals import Signal

LONGEST_DRAIN_SECONDS = 86400.0
LAST_ANSWER_SECONDS = 1.0  # for the attempts that a retired queue has in flight as it stops
LOSS_SHOWN_SECONDS = 600.0  # a stopped queue that lost data stays in the status, and for scrapes, this long
KAFKA_DEAD_LETTERS = Route(
    {Signal.LOGS: LinesTarget(LineFile(os.devnull), Signal.LOGS)}, "Kafka's dead letters"
)
"""They are log records, so they need a queue even if no destination takes logs."""


@dataclass(eq=False)
class Queue:
    """One destination's pipeline for one signal."""

    pipeline: Pipeline
    target: ReplaceableTarget
    key: object  # a reload keeps the queue if this is unchanged
    best_effort: bool


@dataclass(eq=False)
class _Retirement:
    drain_until: float
    synced: bool = False  # the builder thread sets it, once all the queue's data is safe in the store

    def note_sync(self, safe: bool) -> None:
        self.synced |= safe


Plan = dict[Queue, Route]
"""The queues that some routes need, and the route that each is to serve."""


class Queues:
    """Only the event loop's thread changes it, and not while `plan` or `wait_stopped` runs on another.

    Any thread may read `open`, which is replaced whole. A queue whose destination has gone is retired: it
    gets no more data, and stops once that loses nothing.
    """

    def __init__(self, settings: Settings, hooks_for: Callable[[Signal, Target], Hooks]) -> None:
        self._settings = settings
        self._hooks_for = hooks_for
        self._make_storage = storage_maker(settings)
        self.durable = settings.store != "memory"
        self.waits = self.durable and settings.sync == "always"  # clients are answered after the sync
        self.drain_seconds = min(settings.options.drain_millis / 1000, LONGEST_DRAIN_SECONDS)
        self.open: tuple[Queue, ...] = ()
        """Those in use, and then the retired ones that have not begun to stop."""
        self._retired: dict[Queue, _Retirement] = {}
        self._stopping: list[Queue] = []
        self._on_show: dict[Queue, float] = {}
        self._lost_by_stopped = 0
        self.had_best_effort = False

    @property
    def pipelines(self) -> list[Pipeline]:
        return [queue.pipeline for queue in (*self.open, *self._stopping, *self._on_show)]

    def plan(self, routes: list[Route]) -> Plan:
        """Open the queues that are new, which may block. Nothing else changes until `apply`."""
        if self._settings.kafka and not any(Signal.LOGS in route.targets for route in routes):
            routes = [*routes, KAFKA_DEAD_LETTERS]
        plan: Plan = {}
        try:
            for signal in Signal:
                for route in (route for route in routes if signal in route.targets):
                    plan[self._queue(route, signal)] = route
        except BaseException:
            for queue in plan.keys() - self.open:
                queue.pipeline.begin_stop(0.0)
            raise
        return plan

    def _queue(self, route: Route, signal: Signal) -> Queue:
        target = ReplaceableTarget(route.targets[signal])
        options = options_for(target, self._settings.options)
        key = signal, route.identity(signal), options.workers
        for queue in self.open:
            if queue.key == key:
                return queue
        storage = self._make_storage(route, signal, lambda: not made.best_effort)
        pipeline = build_pipeline(signal, target, storage, options, self._hooks_for(signal, target))
        made: Queue = Queue(pipeline, target, key, route.best_effort)
        return made

    def apply(self, plan: Plan) -> list[Queue]:
        """Returns the queues that are to get clients' data."""
        for queue in plan.keys() & self.open:
            queue.target.current = plan[queue].targets[queue.pipeline.signal]
            queue.best_effort = plan[queue].best_effort
            queue.pipeline.retry_now()
        until = clock.monotonic() + self.drain_seconds
        self._retired = {
            one: self._retired.get(one, _Retirement(until)) for one in self.open if one not in plan
        }
        self.open = (*plan, *self._retired)
        self.had_best_effort |= any(queue.best_effort for queue in plan)
        return [queue for queue, route in plan.items() if route is not KAFKA_DEAD_LETTERS]

    def start(self) -> None:
        for queue in self.open:
            queue.pipeline.start()

    def stop_retired(self) -> bool:
        """Call it every second. True if one has stopped, which may have left a backlog in the store."""
        for queue, retirement in list(self._retired.items()):
            stats, now = queue.pipeline.stats(), clock.monotonic()
            if not (stats.pending or stats.backlog_bytes) or (
                retirement.synced and now >= retirement.drain_until
            ):
                del self._retired[queue]
                self.open = tuple(one for one in self.open if one is not queue)
                self._stopping.append(queue)
                queue.pipeline.begin_stop(now + LAST_ANSWER_SECONDS)
                line = f"no longer sending {queue.pipeline.signal.label} to {queue.target.name}"
                if any(one.target.name == queue.target.name for one in self.open):
                    line += " with its former settings"
                if stats.backlog_bytes:
                    diagnostics.warn(f"{line}; its backlog stays in the store, for `batchproc spool replay`")
                else:
                    diagnostics.info(line)
            elif self.durable and not retirement.synced:
                queue.pipeline.sync(retirement.note_sync)
        stopped = [queue for queue in self._stopping if queue.pipeline.wait_stopped(0.0)]
        for queue in stopped:
            self._stopping.remove(queue)
            self._lost_by_stopped += self._lost_by(queue)
            if queue.pipeline.lost():
                self._on_show[queue] = clock.monotonic() + LOSS_SHOWN_SECONDS
        self._on_show = {queue: until for queue, until in self._on_show.items() if clock.monotonic() < until}
        return bool(stopped)

    def begin_stop(self, deadline: float) -> None:
        """A second call can only shorten the deadline."""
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
        return self._lost_by_stopped + sum(map(self._lost_by, (*self.open, *self._stopping)))

    def _lost_by(self, queue: Queue) -> int:
        if queue.best_effort:
            return 0
        stats = queue.pipeline.stats()
        lost = sum(stats.dropped.values())
        if self.waits:  # what never reached the store was never acknowledged
            lost -= stats.dropped.get("abandoned", 0)
        return lost + (stats.dead_letters_discarded if self.durable else stats.dead_lettered + stats.pending)
