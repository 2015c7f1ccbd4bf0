"""One signal's way to one destination, and its lifecycle.

Callers take no lock here: they leave a request, ring the bell and wait on a latch. So a signal handler
or finalizer may flush or stop while its thread is in the middle of doing so.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import fields
from typing import NamedTuple

from batchproc import _native
from batchproc.host import clock, diagnostics
from batchproc.host.threads import Latch, Mutex
from batchproc.otlp.sender import Target, Tenant
from batchproc.otlp.signals import Signal
from batchproc.pipeline.builder import Builder, State
from batchproc.pipeline.flushes import ADOPTED_SECONDS, ANSWER_SECONDS, Flush, Flushes
from batchproc.pipeline.keeper import TICK_SECONDS, Keeper
from batchproc.pipeline.ledger import REASONS, Ledger, Stats
from batchproc.pipeline.limits import UNLIMITED, Limits
from batchproc.pipeline.options import Options
from batchproc.pipeline.patience import Patience
from batchproc.pipeline.policy.outages import likely_cause
from batchproc.pipeline.settling import Settler
from batchproc.pipeline.starting import Starter, untraced
from batchproc.pipeline.workers import Pool
from batchproc.stores.contract import Lane, Store
from batchproc.stores.sealing import encode_tenant

HARD_STOP_SECONDS = 0.25
"""How far past a shutdown's deadline its caller waits for the hard stop to be finished and reported."""
FAULT_PAUSE = 0.5
MAX_ORIGINS = 4096
IDLE_SECONDS = 1.0
KEPT_IDLE = 8
"""So many idle pipelines keep their threads and connections, which a busy process might not get back."""

_COUNTERS = frozenset(field.name for field in fields(Stats))
_running: dict[int, set["Pipeline"]] = {}
"""The pipelines that have a builder thread, by fork generation."""


class _Wait(NamedTuple):
    deadline: float
    room: Latch


class Pipeline:
    def __init__(
        self, signal: Signal, target: Target, store: Store, options: Options, *, encodes: bool = True
    ) -> None:
        """It opens the store, but starts no thread. *encodes* is false for an exporter that takes objects."""
        self.signal = signal
        self.target = target
        self.store = store
        self.limits = limits = Limits.of(options, signal, target, encodes=encodes)
        self.ledger = ledger = Ledger(signal.noun, target.name)
        settler = Settler(signal, target, store, ledger, limits)
        self.pool = pool = Pool(target, store, settler, limits, self._on_worker)
        store.open(ledger, pool.wake)
        self._bell = _native.Bell()
        self.ring = ledger.ring = ring = _native.Ring(
            self._bell,
            encodes=encodes,
            blocks=limits.blocks,
            max_bytes=limits.memory_bytes,
            max_items=UNLIMITED if store.location else limits.queue_items,
            grow=store.grow,
            start=self.start,
        )
        self.builder = builder = Builder(ring, store, ledger, pool, settler, limits)
        self.keeper = Keeper(signal, ring, store, ledger, limits, self._account, pool.wake)
        self._flushes = Flushes(builder, ledger, store, pool, settler.policy, target, limits)
        self._drain_patience = Patience.STOCK if options.spool == "on" else Patience.SHORT
        self.policy = settler.policy
        self._mutex = Mutex()
        self._log = diagnostics.Throttle()
        self._origins: dict[tuple[bytes, bytes | None], _native.Origin] = {}
        self._to_store: deque[Callable[[bool], None]] = deque()
        self._stops: dict[None, Flush] = {}
        self._starter = Starter("batchproc-build", target.name)
        self._vacancy = [True]  # whichever thread pops the token is the builder
        self._wakes_at = math.inf
        self._room = Latch()
        self._blocked = False
        self._acknowledged_loss = 0
        self.stopped = Latch()
        self.on_stopped: Callable[[float], None] | None = None
        """Called last of all, on the builder thread, with the shutdown's deadline."""

    # For producers

    def origin(self, head: bytes, scope: bytes | None) -> _native.Origin:
        """Equal resources and scopes share one, and so one envelope in a request."""
        if len(self._origins) >= MAX_ORIGINS:
            self._origins = {}
        key = (head, scope)
        return self._origins.get(key) or self._origins.setdefault(key, self.ring.origin(head, scope))

    def has_room(self, size: int, copies: int = 1) -> bool:
        """Whether a request of this size can be taken without shedding anything, or being less safe.

        It is to have that many *copies* in stores that share one limit.
        """
        state = self.builder.state()
        fits = state.used + size <= self.limits.memory_bytes or state.used == 0
        if not self.store.has_room(state.size + size * copies):
            self._wake()  # an idle builder would never find out that the store has recovered
            return False
        return fits and not (state.over or self.builder.stalled)

    def holds_back(self, tenant: Tenant, request: bytes) -> bool:
        """Whether the request's source fails while others pass, and the room that is left is for them."""
        if not any(breaker.fails_alone for breaker in self.policy.sources.breakers_of(tenant, request)):
            return False
        half_full = self.builder.state().used > self.limits.memory_bytes // 2
        return half_full or not self.store.has_room(self.builder.usage.size)

    def submit(
        self, request: bytes, lanes: tuple[int, int, int], tenant: Tenant = (), *, reserved: bool
    ) -> None:
        """Queue a valid serialized request that has *lanes* records in each lane.

        *reserved* says that `has_room` allowed it. If not, the overflow option applies.
        """
        self.policy.sources.notice(tenant, request)
        origin = self.origin(encode_tenant(tenant), None)
        for lane, piece, count in self._pieces(request, lanes):
            waiting = None
            while not self.ring.append(origin, piece, count, lane, reserved):
                if (waiting := self.wait_for_room(waiting)) is None:
                    reserved = True

    def _pieces(self, request: bytes, lanes: tuple[int, int, int]) -> Iterator[tuple[Lane, bytes, int]]:
        """Lanes matter only under a backlog of spans. Until then a request stays in its highest lane."""
        if self.limits.oldest_first:  # whole requests of logs are never shed, so they need no lanes
            lanes = (0, sum(lanes), 0)
        present, most = [lane for lane in Lane if lanes[lane]], self.limits.batch_bytes
        if len(present) > 1 and self.builder.usage.batches:
            for lane in present:
                for piece, count in _native.split(self.signal, request, most, UNLIMITED, 1 << lane):
                    yield lane, piece, count
        elif len(request) > most:
            for piece, count in _native.split(self.signal, request, most, UNLIMITED):
                yield present[0], piece, count
        elif present:
            yield present[0], request, sum(lanes)

    def when_stored(self, callback: Callable[[bool], None]) -> None:
        """Call back, on the builder thread, once all that was submitted is as safe as the store can make it.

        The argument is False if it could not be made so. Callers that arrive together share one sync.
        """
        self._to_store.append(callback)
        self._wake()
        if self.stopped.is_set:
            self._answer_stored(len(self._to_store), False)

    def wait_for_room(self, wait: _Wait | None) -> _Wait | None:
        """Call it with its last result each time that a blocking ring is full. None means give up."""
        if wait is None:  # look at the latch before the ring, or the room could come and go unseen
            return _Wait(clock.monotonic() + self.limits.age, self._room)
        self._blocked = True
        self._wake()
        wait.room.wait(min(wait.deadline, clock.monotonic() + 1.0))
        return _Wait(wait.deadline, self._room) if clock.monotonic() < wait.deadline else None

    # For callers

    def start(self) -> bool:
        """Start the builder thread, if there is none. If that fails, the next record or flush tries again."""
        started = False
        try:
            # An attended ring is not enough: a signal handler may have interrupted the call that attended it.
            started = not (self.ring.attend() or self._vacancy) or bool(self._starter.start(self._run))
        finally:  # a signal handler may also raise
            if not started:
                self.ring.leave()
        return started

    def _become_builder(self) -> bool:
        try:
            return self._vacancy.pop()
        except IndexError:
            return False

    def _resign(self) -> None:
        self._vacancy.append(True)
        self.ring.leave()

    def _wake(self) -> None:
        self._bell.ring()
        self.start()

    def begin_flush(self, deadline: float) -> Callable[..., bool]:
        """Start a flush. The result waits for it, taking `Latch.wait`'s keywords, and says how it went."""
        flush, lost_before = Flush(deadline), self._acknowledged_loss
        if self._stops:
            flush.done.set()
        elif self.ledger.counts()["pending"] == 0 and not self.store.adopting:
            flush.drained = True
            flush.done.set()
        else:
            self._request(flush)

        def finish(*, exclusive: bool = False) -> bool:
            if not _native.on_own_thread():  # or it could be waiting for itself
                self._stand_in(flush, exclusive=exclusive)
                flush.done.wait(deadline, exclusive=exclusive)
            self._acknowledged_loss = lost = self.ledger.counts()["lost"]
            if lost != lost_before:
                self.ledger.report()
                diagnostics.wait_until_written(deadline, exclusive=exclusive)
            return flush.drained and lost == lost_before

        return finish

    def begin_stop(self, deadline: float, *, shorten: bool = False, patience: Patience | None = None) -> None:
        """Close the ring and start the ordered shutdown. A later call can only *shorten* it.

        The default *patience* is that of a drain on SIGTERM.
        """
        self.ring.close()
        stop = self._stops.setdefault(None, Flush(deadline, patience or self._drain_patience, final=True))
        if shorten:
            stop.deadline = min(stop.deadline, deadline)
        if stop.deadline <= clock.monotonic():  # an attempt that we cannot wait for could only be repeated
            self.pool.halted = True
        if not stop.done.is_set:  # every caller asks, since a signal handler may have interrupted the first
            self.pool.closing = True
            self._request(stop)

    def wait_stopped(self, deadline: float, *, exclusive: bool = False) -> bool:
        if not _native.on_own_thread():
            if stop := self._stops.get(None):
                self._stand_in(stop, exclusive=exclusive)
            self.stopped.wait(deadline + HARD_STOP_SECONDS, exclusive=exclusive)
            diagnostics.wait_until_written(deadline + HARD_STOP_SECONDS, exclusive=exclusive)
        return self.stopped.is_set

    def _request(self, flush: Flush) -> None:
        self._flushes.requests.append(flush)
        if flush.final or not self.pool.nudge():  # which saves a thread switch
            self._bell.ring()
        self.start()
        if self.stopped.is_set:
            flush.done.set()

    def _stand_in(self, flush: Flush, *, exclusive: bool) -> None:
        """If no builder can be started, the caller does its work, as it would with the stock processor."""
        if not (self._starter.failing and self._become_builder()):
            return
        try:
            with untraced():
                while not flush.done.is_set and clock.monotonic() < flush.deadline:
                    wake = self._guarded(self._round)
                    until = min(flush.deadline, clock.monotonic() + FAULT_PAUSE)
                    flush.done.wait(until if wake is None else min(wake, until), exclusive=exclusive)
                if flush.final:
                    self._finish(flush)
        finally:
            if not self.stopped.is_set:
                self._resign()
                self.start()

    def stats(self, path: str = "native") -> Stats:
        counts, usage = self.ledger.counts(), self.builder.usage
        return Stats(
            **{name: count for name, count in counts.items() if name in _COUNTERS},
            dropped={reason: counts[reason] for reason in REASONS if counts.get(reason)},
            in_flight=min(self.pool.in_flight, counts["pending"]),
            backlog_bytes=usage.size + self.builder.state().size,
            backlog_age_millis=max(clock.time_ns() - usage.oldest, 0) / 1e6 if usage.oldest else 0.0,
            last_error=self.ledger.last_error,
            spool=self.store.location,
            path=path,
        )

    # On our own threads

    def _run(self) -> None:
        if not self._become_builder():
            return
        running = _running.setdefault(_native.fork_generation(), set())
        running.add(self)
        if self.limits.oldest_first:  # what a dead process left must go before anything of ours
            self._guarded(self._adopt_all)
        while not self.pool.halted:
            if self._stops and clock.monotonic() >= self._stops[None].deadline:
                break
            self._wakes_at = math.inf
            wake = self._guarded(self._round)
            self._wakes_at = wake = clock.monotonic() + FAULT_PAUSE if wake is None else wake
            if self._stops:
                wake = min(wake, self._stops[None].deadline)
            if self.pool.halted:
                break
            if wake < math.inf or len(running) <= KEPT_IDLE:
                self._bell.wait(wake - clock.monotonic())
            elif not self._bell.wait(IDLE_SECONDS) and self._retire(running):
                return
        running.discard(self)
        self._finish(self._stops[None])

    def _retire(self, running: set["Pipeline"]) -> bool:
        """Give up the workers and this thread, if there is nothing to do. `start` brings them back."""
        if self.store.usage().size or not self.pool.dismiss():
            return False
        running.discard(self)
        self._resign()
        # Whoever came before that took it that this thread would serve them.
        wanted = self._bell.wait(0) or self._flushes.requests or self.ledger.counts()["pending"]
        if wanted and self._become_builder():
            running.add(self)
            return False
        if wanted:  # the bell may have been rung for our successor
            self._bell.ring()
        return True

    def _guarded(self, step: Callable[[], float | None]) -> float | None:
        try:
            return step()
        except BaseException as error:  # nothing may end this thread but a shutdown
            if not (isinstance(error, Exception) or _native.on_own_thread()):
                raise
            self.ledger.last_error = detail = diagnostics.printable(repr(error))
            self._log.warn("fault", f"the builder for {self.target.name} failed: {detail}")
            return None

    def _adopt_all(self) -> None:
        keeps_callers_until = clock.monotonic() + ADOPTED_SECONDS
        while self.store.maintain() == 0:
            if self._flushes.requests and clock.monotonic() > keeps_callers_until:
                return

    def _round(self) -> float:
        if waiting := len(self._to_store):
            safe = False
            try:
                safe = self._secure()
            finally:
                self._answer_stored(waiting, safe)
        wake = min(self._advance(), self.keeper.tend(self.builder.sealed_at), self.ledger.report())
        if self.builder.usage.batches:
            wake = min(wake, self.pool.stand_in())
        with self._mutex:  # the keeper may have settled what a flush waits for
            return min(wake, self._flushes.resolve())

    def _advance(self) -> float:
        with self._mutex:
            wanted = self._flushes.admit()
            if self._blocked:
                self._blocked, wanted = False, UNLIMITED
            return min(self.builder.seal_due(wanted), self._flushes.resolve())

    def _on_worker(self) -> None:
        """A worker does the builder's next step itself, which saves two thread switches a batch."""
        wake = self._advance() if not self.pool.halted else 0.0
        self._made_room()
        if self.builder.usage.batches:
            wake = min(wake, clock.monotonic() + TICK_SECONDS)
        if min(wake, self.ledger.report()) < self._wakes_at or self.pool.halted:
            self._wake()

    def _account(self) -> State:
        with self._mutex:
            before = self.builder.usage.memory_size
            state = self.builder.account()
        if self.builder.usage.memory_size < before:
            self._made_room()
        return state

    def _made_room(self) -> None:
        if self.limits.blocks:
            room, self._room = self._room, Latch()
            room.set()

    def _secure(self) -> bool:
        if not (self.store.grow or self.store.shared):
            return True
        synced = bool(self.store.grow) and self.keeper.sync_ring()
        if not synced:
            with self._mutex:
                self.builder.seal_all()
            # With the heap's records out of the ring, those in its files need no file of their own.
            synced = bool(self.store.grow) and self.keeper.sync_ring()
        with self._mutex:
            placed = not self.builder.unplaced
        return placed and self.store.secure(ring_synced=synced)

    def _answer_stored(self, count: int, safe: bool) -> None:
        for _ in range(count):
            try:
                callback = self._to_store.popleft()
            except IndexError:
                return
            self._guarded(lambda: callback(safe))  # noqa: B023

    def _finish(self, stop: Flush) -> None:
        """The soft stop is over: the ring is closed, and the backlog delivered or given up on."""
        self.pool.halt()
        self._made_room()
        # An attempt that is cut short may be delivered twice. The deadline can be shortened meanwhile.
        answering = stop.drained and self.policy.destination.accepted_at > -math.inf
        limit = math.inf if self.store.shared else clock.monotonic() + ANSWER_SECONDS * answering
        while self.pool.sending and clock.monotonic() < (until := min(stop.deadline, limit)):
            self.pool.join(min(until, clock.monotonic() + HARD_STOP_SECONDS / 5))
        for step in (self._take_back, self.keeper.persist, self._close_store):
            self._guarded(step)
        failure = self.policy.last_failure
        why = self.policy.failing_since is not None and failure.detail
        if why and self.limits.encodes:
            why += f". {likely_cause(failure)}"
        if (kept := self.ledger.counts().get("handed_over")) and not self.store.shared:
            records = diagnostics.counted(kept, f"undelivered {self.signal.noun}")
            folder = diagnostics.printable(self.store.location or "")
            diagnostics.warn(
                f"kept {records} for {self.target.name} in {folder}; "
                "the next process with this destination sends them" + (f". {why}" if why else "")
            )
        if why:
            self.ledger.explain("abandoned", why)
        self.ledger.report(final=True)
        self._flushes.fail_all()
        # A cancelled send returns soon. An exporter that hangs may need its own shutdown to free it.
        self.pool.join(
            clock.monotonic() + HARD_STOP_SECONDS * (2 if self.limits.encodes or stop.drained else 0.2)
        )
        if self.on_stopped:
            self._guarded(lambda: self.on_stopped and self.on_stopped(stop.deadline))
            self.pool.join(clock.monotonic() + HARD_STOP_SECONDS / 5)
        self.stopped.set()
        self._flushes.fail_all()
        self._answer_stored(len(self._to_store), False)

    def _take_back(self) -> None:
        self.ledger.add(abandoned_in_flight=self.pool.abandon(clock.monotonic() + HARD_STOP_SECONDS))
        with self._mutex:
            self.builder.seal_all()

    def _close_store(self) -> None:
        with self._mutex:
            while self.builder.unplaced:
                self.ledger.dropped(self.builder.unplaced.popleft(), "abandoned")
            self.keeper.trim(0)
            self.store.close()
            self.builder.account()
