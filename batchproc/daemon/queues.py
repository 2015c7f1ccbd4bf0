"""The daemon's pipelines: opening one for each destination and signal, and retiring those that go."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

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


@dataclass(eq=False)
class Queue:
    """One destination's pipeline for one signal."""

    pipeline: Pipeline
    target: ReplaceableTarget
    key: object  # a reload keeps the queue if this is unchanged
    best_effort: bool
    synced: object = None  # the retirement for which all its data was found safe in the store


class Queues:
    """Only the event loop's thread changes it. Other threads may read `open`, which is replaced whole.

    A queue whose destination has gone is retired: it gets no more data, and stops once that loses nothing.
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
        self._retired: dict[Queue, object] = {}
        self._stopping: list[Queue] = []
        self._lost_by_stopped = 0

    @property
    def pipelines(self) -> list[Pipeline]:
        return [queue.pipeline for queue in (*self.open, *self._stopping)]

    def for_routes(self, routes: list[Route]) -> list[Queue]:
        """The routes' queues. Those that they had before are kept, and take on the new targets."""
        queues = [
            self._queue(route, signal) for signal in Signal for route in routes if signal in route.targets
        ]
        in_use = list(queues)
        if self._settings.kafka and not any(Signal.LOGS in route.targets for route in routes):
            nowhere = LinesTarget(LineFile(os.devnull), Signal.LOGS)  # Kafka's dead letters are log records
            in_use.append(self._queue(Route({Signal.LOGS: nowhere}, "Kafka's dead letters"), Signal.LOGS))
        self._retired = {queue: object() for queue in self.open if queue not in in_use}
        self.open = (*in_use, *self._retired)
        return queues

    def _queue(self, route: Route, signal: Signal) -> Queue:
        given = route.targets[signal]
        options = options_for(given, self._settings.options)
        key = signal, route.identity(signal), route.best_effort, options.workers
        for queue in self.open:
            if queue.key == key:
                queue.target.current = given
                queue.pipeline.retry_soon()
                return queue
        target, storage = ReplaceableTarget(given), self._make_storage(route, signal)
        pipeline = build_pipeline(signal, target, storage, options, self._hooks_for(signal, target))
        return Queue(pipeline, target, key, route.best_effort)

    def start(self) -> None:
        for queue in self.open:
            queue.pipeline.start()

    def stop_retired(self) -> bool:
        """Call it every second. True if one has stopped, which may have left a backlog in the store."""
        for queue, retirement in list(self._retired.items()):
            if queue.synced is retirement or not queue.pipeline.stats().pending:
                del self._retired[queue]
                self.open = tuple(one for one in self.open if one is not queue)
                self._stopping.append(queue)
                queue.pipeline.begin_stop(clock.monotonic() + self.drain_seconds)
            elif self.durable:
                queue.pipeline.sync(partial(_note_synced, queue, retirement))
        stopped = [queue for queue in self._stopping if queue.pipeline.wait_stopped(0.0)]
        for queue in stopped:
            self._stopping.remove(queue)
            self._lost_by_stopped += self._lost_by(queue)
            diagnostics.info(f"no longer sending {queue.pipeline.signal.label} to {queue.target.name}")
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


def _note_synced(queue: Queue, retirement: object, safe: bool) -> None:
    if safe:
        queue.synced = retirement
