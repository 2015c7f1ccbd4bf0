"""The threads that lease, send and settle. They start as they are needed."""

import contextlib
import math
from collections.abc import Callable
from functools import partial

from batchproc._native import Bell, on_own_thread
from batchproc.host import clock, diagnostics
from batchproc.host.threads import Latch, Mutex
from batchproc.otlp.sender import Answer, Sender, Target, Verdict
from batchproc.pipeline.limits import UNLIMITED, Limits
from batchproc.pipeline.policy.steps import Attempt
from batchproc.pipeline.settling import Settler
from batchproc.pipeline.starting import Starter
from batchproc.stores.contract import Batch, Store, StoreError

FAULT_PAUSE = 0.5
# A shared store gets each request as it is acknowledged, so small ones gather there, not in the ring.
GATHER_SECONDS, GATHER_BYTES = 0.2, 128 << 10


class _Worker:
    ended: Latch

    def __init__(self) -> None:
        self.mutex = Mutex()  # held while it leases or settles, so that a hard stop sees neither half done
        self.sender: Sender | None = None
        self.batch: Batch | None = None
        self.started = math.inf
        self.dismissed = False

    def close(self) -> None:
        if self.sender:
            with contextlib.suppress(Exception):
                self.sender.close()


class Pool:
    def __init__(
        self, target: Target, store: Store, settler: Settler, limits: Limits, changed: Callable[[], None]
    ) -> None:
        """*changed* is called on a worker's thread when it has made room, or is free again."""
        self._target = target
        self._store = store
        self._settler = settler
        self._limits = limits
        self._changed = changed
        self._mutex = settler.mutex
        self._bell = Bell()
        self._starter = Starter("batchproc-send", target.name)
        self._log = diagnostics.Throttle()
        self._workers: tuple[_Worker, ...] = ()
        self._claims = 0  # workers that are leasing or sending
        self._turned_away = self._nudged = False
        self._gather_until = 0.0
        self.halted = False
        self.sending = 0
        self.hurried_since: float | None = None
        """When the latest waiting flush began."""
        self.own_first = False
        """A flush is waiting, so this process's batches go ahead of adopted ones."""
        self.closing = False
        self.last_attempt_failed = False
        self.on_attempt: Callable[[float, Answer], None] | None = None
        """Told the seconds that each attempt took, and its answer."""

    @property
    def in_flight(self) -> int:
        return sum(batch.count for worker in self._workers if (batch := worker.batch))

    @property
    def oldest_attempt(self) -> float:
        return min([worker.started for worker in self._workers], default=math.inf)

    def wake(self) -> None:
        """There may be a batch to lease."""
        with self._mutex:
            if self.sending >= len(self._workers) < self._limits.workers and not self.halted:
                worker = _Worker()
                if ended := self._starter.start(partial(self._run, worker)):
                    worker.ended = ended
                    self._workers += (worker,)
        self._bell.ring()

    def stand_in(self) -> float:
        """If no worker can be started, make one attempt on this thread. Returns when to call again."""
        if not self._workers:
            self.wake()
        if self._workers or self.halted:
            return math.inf
        worker = _Worker()
        try:
            return self._work(worker) + clock.monotonic()
        finally:
            worker.close()

    def dismiss(self) -> bool:
        """End the workers and their connections, if all are idle. `wake` starts new ones."""
        with self._mutex:
            if self._claims:
                return False
            for worker in self._workers:
                worker.dismissed = True
            self._workers = ()
        self._bell.ring()
        return True

    def nudge(self) -> bool:
        """Have an idle worker call *changed*, if all are idle. It takes no lock."""
        if not self._workers or self._claims:
            return False
        self._nudged = True
        self._bell.ring()
        return True

    def halt(self) -> None:
        """Start no more attempts. Each worker ends when it is free."""
        with self._mutex:
            self.halted = True
        self._bell.ring()

    def join(self, deadline: float) -> None:
        for worker in self._workers:
            worker.ended.wait(deadline)

    def abandon(self, deadline: float) -> int:
        """Cancel the attempts in flight and release their batches. Returns how many records they held."""
        count = 0
        for worker in self._workers:
            if not worker.mutex.acquire(timeout=min(max(deadline - clock.monotonic(), 0.0), 60.0)):
                continue
            try:
                batch, worker.batch = worker.batch, None
                if batch:
                    count += batch.count
                    if worker.sender:
                        worker.sender.cancel()
                    self._settler.release(batch)
            except Exception as error:
                self._fault(error)
            finally:
                worker.mutex.release()
        return count

    def _run(self, worker: _Worker) -> None:
        while not (self.halted or worker.dismissed):
            try:
                if self._nudged:
                    self._nudged = False
                    self._changed()
                pause = self._work(worker)
            except Exception as error:
                self._fault(error)
                pause = FAULT_PAUSE
            if pause > 0 and not (self.halted or worker.dismissed):
                self._bell.wait(pause)
        self._bell.ring()
        worker.close()

    def _fault(self, error: Exception) -> None:
        if isinstance(error, StoreError):
            self._log.warn("store", str(error))
            return
        self._log.warn(
            "fault", f"a worker for {self._target.name} failed: {diagnostics.printable(repr(error))}"
        )

    def _work(self, worker: _Worker) -> float:
        """Make one attempt if there is one to make. Returns how long to wait for the next."""
        policy, hurried_since = self._settler.policy, self.hurried_since
        gathering = self._gather_until - clock.monotonic()
        if gathering > 0 and hurried_since is None and self._store.usage().size < GATHER_BYTES:
            return gathering
        with self._mutex:
            if worker.dismissed:
                return 0.0
            if policy.one_at_a_time and self._claims:
                self._turned_away = True
                return math.inf
            if (pause := policy.opens_at(hurried_since) - clock.monotonic()) > 0:
                return pause
            self._claims += 1
        batch = attempt = None
        try:
            with worker.mutex:
                if not self.halted:
                    batch = self._settler.lease(closing=self.closing, own_first=self.own_first)
                    attempt = batch and self._begin(worker, batch)
            if attempt:
                self._attempt(worker, attempt)
        finally:
            with self._mutex:
                self._claims -= 1
                self.sending -= attempt is not None
                worker.started = math.inf
                if self._turned_away:
                    self._turned_away = False
                    self._bell.ring()
        if batch is None:
            return self._store.due_in()
        del batch, attempt
        self._changed()
        return 0.0

    def _begin(self, worker: _Worker, batch: Batch) -> Attempt | None:
        if (attempt := self._settler.prepare(batch)) is None:
            return None
        more_waiting = self._store.usage().batches > 0
        if self._store.shared and not more_waiting and batch.count < self._limits.seal_items:
            self._gather_until = clock.monotonic() + min(self._limits.delay, GATHER_SECONDS)
        with self._mutex:
            self.sending += 1
            worker.batch = batch
            wakes_another = more_waiting and not self._settler.policy.one_at_a_time
        if wakes_another:
            self.wake()
        return attempt

    def _attempt(self, worker: _Worker, attempt: Attempt) -> None:
        payload = b"" if attempt.empty else attempt.batch.payload
        try:
            worker.sender = worker.sender or self._target.open()
            worker.started = clock.monotonic()  # opening may import a transport, which is not a slow answer
            # A leased batch no longer counts as waiting, and a shutdown may not wait long for the answer.
            if self._limits.queue_items != UNLIMITED or self.closing:
                self._changed()
            if worker.batch is None:
                return
            answer = worker.sender.send(payload, attempt.batch.tenant)
        except BaseException as error:  # even SystemExit, from an exporter, must not end the worker
            if not (isinstance(error, Exception) or on_own_thread()):  # a signal handler's, such as Ctrl-C
                self._settler.settle(attempt, Answer(Verdict.UNREACHABLE, "interrupted"))
                raise
            answer = Answer(Verdict.UNREACHABLE, diagnostics.printable(repr(error)), type(error).__name__)
        with worker.mutex:
            if worker.batch is None:  # the hard stop has taken it back
                return
            worker.batch = None
            if not attempt.empty:
                self.last_attempt_failed = answer.verdict is not Verdict.DELIVERED
            self._settler.settle(attempt, answer)
        if self.on_attempt:
            self.on_attempt(clock.monotonic() - attempt.started, answer)
