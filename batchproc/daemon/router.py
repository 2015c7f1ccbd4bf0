"""Applies the rules to each request, and queues it for its destinations."""

from collections.abc import Collection
from typing import NamedTuple

from batchproc.daemon.errors import Reason, RequestError
from batchproc.daemon.queues import Plan, Queue, Queues
from batchproc.daemon.routes import Route
from batchproc.host import clock, diagnostics
from batchproc.host.threads import Mutex
from batchproc.otlp.requests import ValidRequest
from batchproc.otlp.rules.compiled import RuleSet
from batchproc.otlp.rules.model import Rules
from batchproc.otlp.sender import Tenant
from batchproc.pipeline.scheduler import OnStored
from batchproc.signals import Signal

ROOM_AGAIN_SECONDS = 2.0  # a store that has refused nothing for this long, and has room, has recovered


class _Routing(NamedTuple):
    """What a reload replaces, for one signal."""

    rules: RuleSet
    queues: list[Queue]


class Change(NamedTuple):
    rules: Rules
    compiled: list[RuleSet]  # by signal
    plan: Plan


class Router:
    """Any thread may call it, but only the event loop's calls `apply`, `maintain` and `close`.

    `_mutex` makes the check for room and the submission one step, and guards `_unsynced`. `_routing` and
    `_closed` are set under it, and may be read without. `_full` needs no lock, since it only feeds the log.
    """

    def __init__(self, queues: Queues, routes: list[Route], rules: Rules) -> None:
        self.queues = queues
        self._rules: Rules | None = None
        self._routing: dict[Signal, _Routing] = {}
        self._unsynced: set[Signal] = set()
        self._full: dict[Queue, tuple[float, int]] = {}  # when each last refused a request, and of what size
        self._mutex = Mutex()
        self._log = diagnostics.Throttle()
        self._closed = False
        self.apply(self.prepare(routes, rules))

    def prepare(self, routes: list[Route], rules: Rules) -> Change:
        """All of a reload that can block or fail."""
        compiled = [self.rules(one) if rules == self._rules else RuleSet(rules, one) for one in Signal]
        return Change(rules, compiled, self.queues.plan(routes))

    def apply(self, change: Change) -> None:
        """Each request gets the old rules and queues, or the new ones, and never a mixture."""
        with self._mutex:
            queues = self.queues.apply(change.plan)
            self._routing = {
                one: _Routing(
                    change.compiled[one], [queue for queue in queues if queue.pipeline.signal is one]
                )
                for one in Signal
            }
        self._rules = change.rules

    def rules(self, signal: Signal) -> RuleSet:
        return self._routing[signal].rules

    def check_signal(self, signal: Signal) -> None:
        """Refuse a signal that has no destination, as the Collector refuses one that has no pipeline."""
        if not self._routing[signal].queues:
            message = f"no destination takes {signal.label}; add it to one's signals"
            raise RequestError(Reason.NOT_FOUND, message)

    def has_room(self, signal: Signal, size: int) -> bool:
        queues = self._routing[signal].queues
        for queue in queues:
            if not queue.best_effort and not queue.pipeline.has_room(size, len(queues)):
                line = (
                    f"the store for {queue.target.name} is full or cannot be written, "
                    f"so clients are told to send their {signal.noun} again later"
                )
                if self._log.warn(f"full {signal.label}", line) or queue in self._full:
                    self._full[queue] = clock.monotonic(), size * len(queues)
                return False
        return not self._closed

    def holds_back(self, signal: Signal, request: bytes, tenant: Tenant) -> bool:
        """Whether to refuse the request, because a backend rejects its source and others need the room."""
        queues = self._routing[signal].queues
        return any(one.pipeline.holds_back(tenant, request) for one in queues if not one.best_effort)

    def take(self, given: ValidRequest, tenant: Tenant, stored: OnStored, max_bytes: int) -> bool:
        """Apply the rules, and queue the request for its destinations. If False, it is queued for none.

        *stored* is then called once, on any thread, with whether to acknowledge it. It must not block.
        Raises `RequestError` if it has no destination, or the rules make it larger than *max_bytes*.
        """
        routing = self._routing[given.signal]
        try:
            request, dropped = routing.rules.apply_to(given, max_bytes)
        except (OverflowError, MemoryError, ValueError):
            message = f"with the rules applied, the request is over the limit of {max_bytes} bytes"
            raise RequestError(Reason.TOO_LARGE, message) from None
        queues = routing.queues if any(request.counts) else []
        awaited = sum(not queue.best_effort for queue in queues) * self.queues.waits
        each = _after_all(awaited, stored) if awaited else None
        with self._mutex:
            reloaded = routing is not self._routing[given.signal]
            if not reloaded and not self._submit(queues, request, tenant, each):
                return False
        if reloaded:
            return self.take(given, tenant, stored, max_bytes)
        routing.rules.count(dropped)
        if not each:
            stored(True)
        return True

    def _submit(
        self, queues: list[Queue], request: ValidRequest, tenant: Tenant, each: OnStored | None
    ) -> bool:
        signal, payload, counts, _ = request
        self.check_signal(signal)
        if queues and not self.has_room(signal, len(payload)):
            return False
        for queue in queues:
            if not queue.best_effort:
                queue.pipeline.submit(payload, counts, tenant, reserved=True, on_stored=each)
            elif queue.pipeline.has_room(len(payload)):
                queue.pipeline.submit(payload, counts, tenant, reserved=True)
            else:
                queue.pipeline.shed(sum(counts))
        self._unsynced.add(signal)
        return True

    def _stored_queues(self, signals: Collection[Signal]) -> list[Queue]:
        return [one for one in self.queues.open if self.queues.durable and one.pipeline.signal in signals]

    def sync(self, signals: Collection[Signal], stored: OnStored) -> None:
        """Call *stored* once all that was taken for the signals is as safe as the store can make it."""
        queues = [queue for queue in self._stored_queues(signals) if not queue.best_effort]
        each = _after_all(len(queues), stored)
        for queue in queues:
            queue.pipeline.sync(each)
        if not queues:
            stored(True)

    def maintain(self) -> None:
        """Call it every second."""
        self._sync_acknowledged()
        for queue, (refused_at, size) in self._full.copy().items():
            if queue not in self.queues.open:
                del self._full[queue]
            elif clock.monotonic() > refused_at + ROOM_AGAIN_SECONDS and queue.pipeline.has_room(size):
                del self._full[queue]
                diagnostics.info(
                    f"the store for {queue.target.name} takes {queue.pipeline.signal.noun} again"
                )

    def _sync_acknowledged(self) -> None:
        """Start to sync what was acknowledged unsynced: with `--sync interval`, or for best effort."""
        with self._mutex:
            signals, self._unsynced = self._unsynced, set()
        for queue in self._stored_queues(signals):
            if queue.best_effort or not self.queues.waits:
                queue.pipeline.sync(lambda _: None)

    def close(self) -> None:
        self._sync_acknowledged()
        with self._mutex:
            self._closed = True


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
