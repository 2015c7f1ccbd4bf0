"""The threads that lease, send and settle. They start as they are needed."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from batchproc._native import Notifier, is_interrupt, on_own_thread
from batchproc.host import clock, diagnostics
from batchproc.host.diagnostics import printable
from batchproc.host.threads import Latch, Mutex, spawn
from batchproc.otlp.payloads import UNLIMITED
from batchproc.otlp.sender import ExportResult, Outcome, Sender, Target
from batchproc.pipeline.limits import Limits
from batchproc.pipeline.policy.preparing import Attempt
from batchproc.pipeline.result_handler import Demand, ResultHandler
from batchproc.stores.contract import Batch, Store, StoreError

FAULT_PAUSE = 0.5


class Starter:
    """Starts threads of one name, and logs when that stops working and when it works again."""

    def __init__(self, name: str, destination: str) -> None:
        self._name = name
        self._destination = destination
        self.failing = False

    def start(self, function: Callable[[], object]) -> Latch | None:
        """A latch that is set when the thread ends. None if no thread can be had."""
        was_failing, self.failing = self.failing, False
        try:
            ended = spawn(self._name, function)
        except RuntimeError as error:
            if is_interrupt(error):
                raise
            self.failing = True
            if not was_failing:
                diagnostics.warn(
                    f"cannot start a thread for {self._destination} ({error}); until one can be started, "
                    "data may wait for a flush or shutdown. Check the process's thread limit"
                )
            return None
        if was_failing:
            diagnostics.warn(f"started the thread for {self._destination} that could not be started before")
        return ended


class _Worker:
    """A worker holds its mutex while it leases or settles, so that a hard stop sees neither half done."""

    ended: Latch

    def __init__(self) -> None:
        self.mutex = Mutex()
        self.sender: Sender | None = None
        self.batch: Batch | None = None
        self.started = math.inf
        self.dismissed = False

    def close(self) -> None:
        if self.sender:
            with contextlib.suppress(Exception):
                self.sender.close()


@dataclass(eq=False, repr=False)
class Pool:
    """`_mutex` guards changes to `_workers`, `_claims`, `sending` and `_turned_away`.

    Any thread may read `sending` and the properties without it, and may replace `demand` whole.
    The other flags only ever become true, except `_nudged`, for which a lost update costs one spare call.
    """

    _target: Target
    _store: Store
    _handler: ResultHandler
    _limits: Limits
    _changed: Callable[[], None]
    """A worker calls it when it has made room or is free again, and holds no lock then."""
    _on_attempt: Callable[[float, ExportResult], None]

    def __post_init__(self) -> None:
        self._mutex = Mutex()
        self._notifier = Notifier()
        self._starter = Starter("batchproc-send", self._target.name)
        self._log = diagnostics.Throttle()
        self._workers: tuple[_Worker, ...] = ()
        self._claims = 0  # workers that are leasing or sending
        self._turned_away = self._nudged = self._closing = self.halted = False
        self.sending = 0
        self.demand = Demand()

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
        self._notifier.notify()

    def work_inline(self) -> float:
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
        self._notifier.notify()
        return True

    def nudge(self) -> bool:
        """Have an idle worker call `_changed`, if all are idle. It takes no lock."""
        if not self._workers or self._claims:
            return False
        self._nudged = True
        self._notifier.notify()
        return True

    def begin_closing(self) -> None:
        self._closing = True

    def halt(self) -> None:
        """Lease no more batches. Each worker ends when it is free. It takes no lock."""
        self.halted = True
        self._notifier.notify()

    def join(self, deadline: float) -> None:
        with self._mutex:  # a worker that was being started as the pool halted is now among them
            workers = self._workers
        for worker in workers:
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
                    self._store.release(batch, 0.0)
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
                self._notifier.wait(pause)
        self._notifier.notify()
        worker.close()

    def _fault(self, error: Exception) -> None:
        if isinstance(error, StoreError):
            self._log.warn("store", str(error))
        else:
            self._log.warn("fault", f"a worker for {self._target.name} failed: {printable(repr(error))}")

    def _work(self, worker: _Worker) -> float:
        """Make one attempt if there is one to make. Returns how long to wait for the next."""
        demand = self.demand
        with self._mutex:
            if worker.dismissed:
                return 0.0
            if self._claims and self._handler.one_at_a_time():
                self._turned_away = True
                return math.inf
            if (pause := self._handler.opens_at(demand.flush_pending_since) - clock.monotonic()) > 0:
                return pause
            self._claims += 1
        batch = attempt = None
        try:
            with worker.mutex:
                if not self.halted:
                    batch = self._handler.lease(demand, closing=self._closing)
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
                    self._notifier.notify()
        leased, batch, attempt = batch is not None, None, None  # the batch's memory is freed here
        if leased or demand.flush_pending_since is not None:  # a lease may expire what a flush waits for
            self._changed()
        return 0.0 if leased else self._store.due_in()

    def _begin(self, worker: _Worker, batch: Batch) -> Attempt | None:
        if (attempt := self._handler.prepare(batch)) is None:
            return None
        with self._mutex:
            self.sending += 1
            worker.batch = batch
        if self._store.usage().batches and not self._handler.one_at_a_time():
            self.wake()
        return attempt

    def _attempt(self, worker: _Worker, attempt: Attempt) -> None:
        payload = b"" if attempt.empty else attempt.batch.payload.data
        try:
            worker.sender = worker.sender or self._target.open()
            worker.started = clock.monotonic()  # opening may import a transport, which is not a slow answer
            # A leased batch no longer counts as waiting, and a shutdown may not wait long for the answer.
            if self._limits.queue_items != UNLIMITED or self._closing:
                self._changed()
            if worker.batch is None:
                return
            result = worker.sender.send(payload, attempt.batch.tenant)
        except BaseException as error:  # even SystemExit, from an exporter, must not end the worker
            if is_interrupt(error) and not on_own_thread():
                self._handler.settle(attempt, ExportResult(Outcome.UNREACHABLE, "interrupted"))
                raise
            result = ExportResult(Outcome.UNREACHABLE, printable(repr(error)), type(error).__name__)
        with worker.mutex:
            if worker.batch is None:  # the hard stop has taken it back
                return
            worker.batch = None
            self._handler.settle(attempt, result)
        self._on_attempt(clock.monotonic() - attempt.started, result)
