"""Decodes each HTTP or gRPC request within the memory limits, and passes it to the router or refuses it."""

import asyncio
import math
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from threading import get_ident

from batchproc.daemon.authenticator import Authenticator
from batchproc.daemon.decoding import Body, decode, too_large
from batchproc.daemon.errors import Reason, RequestError
from batchproc.daemon.router import Router
from batchproc.daemon.stores import largest_request
from batchproc.host import clock, diagnostics
from batchproc.host.diagnostics import printable
from batchproc.otlp.requests import Rejection, TooLargeToRepair
from batchproc.otlp.sender import Tenant
from batchproc.settings.daemon import Settings
from batchproc.signals import Signal

AdmissionResult = RequestError | Rejection | None
"""The request was refused, or stored without some of its records, or stored whole."""
Done = Callable[[AdmissionResult], None]

# The most that is decoded on the event loop: a few milliseconds' worth.
QUICK_PROTOBUF, QUICK_REPAIR, QUICK_JSON = 4 << 20, 128 << 10, 32 << 10
QUICK_RULES, QUICK_MERGE = 512 << 10, 16 << 10
MIN_JOB_BYTES = 256 << 10
"""A request waiting for the decoder thread counts as at least this many bytes, to keep that queue short."""
RECENT_SECONDS = 60.0
_BAD_DATA = (Reason.INVALID, Reason.TOO_LARGE, Reason.UNSUPPORTED, Reason.HEADERS_TOO_LARGE)
_NOT_EXPORTS = (Reason.NOT_FOUND, Reason.WRONG_METHOD)  # a load balancer's probe, or an unwanted signal


class Admission:
    """The event loop's thread owns the counters. Other threads send their results to it."""

    def __init__(self, settings: Settings, router: Router, authenticator: Authenticator) -> None:
        self.configure(settings, authenticator)
        self.check_signal = router.check_signal
        self.accepted = 0
        self._accepted_at, self._last_refusal = -math.inf, (Reason.INVALID, -math.inf)
        self.refused: Counter[str] = Counter()
        self.rejected = dict.fromkeys(Signal, 0)  # records that were left out of accepted requests
        self._held = 0  # bytes of requests that are being read, or wait for the decoder
        self._max_held = settings.max_reading_bytes
        self._router = router
        self._loop = asyncio.get_running_loop()
        self._thread = get_ident()
        # One at a time, which bounds the memory that decoding takes.
        self._decoder = ThreadPoolExecutor(1, "batchproc-decode")
        self._log = diagnostics.Throttle()

    def configure(self, settings: Settings, authenticator: Authenticator) -> None:
        self.authenticator = authenticator
        self.max_bytes = largest_request(settings)

    def refusing(self) -> str | None:
        """Why requests are being refused, if the latest was. One bad request among good ones is no sign."""
        (reason, refused_at), recent = self._last_refusal, clock.monotonic() - RECENT_SECONDS
        if refused_at <= max(self._accepted_at, recent) or (
            self._accepted_at > recent and reason in _BAD_DATA
        ):
            return None
        return reason.value[0]

    def check_size(self, signal: Signal, size: int) -> None:
        """Refuse, before it is read or decoded, a request that is too large or has no room."""
        if size > self.max_bytes:
            raise too_large(self.max_bytes)
        if not self._router.has_room(signal, size):
            raise _full()

    def hold(self, size: int, already: int = 0) -> None:
        """Reserve *size* more bytes for a request that holds *already*, or raise. A lone request fits."""
        if self._held + size > self._max_held and self._held > already:
            raise busy()
        self._held += size

    def release(self, size: int) -> None:
        self._held -= size

    def count(self, result: AdmissionResult, client: Callable[[], str]) -> None:
        """*client* gives the sender's address and user agent, for the log."""
        if isinstance(result, RequestError):
            self.refused[result.label] += 1
            if result.reason not in _NOT_EXPORTS:
                self._last_refusal = result.reason, clock.monotonic()
            self._warn(result.label, "refused a request", client, result.message)
            return
        self.accepted += 1
        self._accepted_at = clock.monotonic()
        if result:
            self.rejected[result.signal] += result.records
            self._warn(result.signal.label, "rejected part of a request", client, result.message)

    def _warn(self, kind: str, action: str, client: Callable[[], str], cause: str) -> None:
        self._log.warn(kind, f"{action} from {printable(client(), 160)}: {printable(cause, 1000)}")

    def receive(self, body: Body, tenant: Tenant, done: Done) -> None:
        """Call *done* on the loop, perhaps at once, when the request is stored or refused."""
        try:
            if not self._take_quickly(body, tenant, done):
                self.check_size(body.signal, len(body.data))
                self.hold(size := max(len(body.data), MIN_JOB_BYTES))
                self._decoder.submit(self._take_slowly, [body], tenant, done, size)
        except RequestError as error:
            done(error.bare())

    def close(self) -> None:
        self._decoder.shutdown(wait=False, cancel_futures=True)

    def _take(self, body: Body, tenant: Tenant, done: Done, max_bytes: int, max_repair_bytes: float) -> None:
        request = decode(body, max_bytes, self._max_held, max_repair_bytes)
        if self._router.holds_back(request.signal, request.payload, tenant):
            message = "the backend is not taking this client's data; try again later"
            raise RequestError(Reason.STORE_FULL, message)
        if not self._router.take(request, tenant, partial(self._stored, done, request.rejection), max_bytes):
            raise _full()

    def _take_quickly(self, body: Body, tenant: Tenant, done: Done) -> bool:
        """False if the request is too much work for the event loop."""
        quick = QUICK_JSON if body.is_json else QUICK_PROTOBUF
        if self._router.rules(body.signal).compiled:
            quick = min(quick, QUICK_MERGE if body.signal is Signal.METRICS else QUICK_RULES)
        try:
            self._take(body, tenant, done, min(quick, self.max_bytes), QUICK_REPAIR)
        except TooLargeToRepair:
            return False
        except RequestError as error:
            if error.reason is not Reason.TOO_LARGE or quick >= self.max_bytes:
                raise
            return False
        return True

    def _take_slowly(self, box: list[Body], tenant: Tenant, done: Done, size: int) -> None:
        """Runs on the decoder thread. The body is popped from *box*, so the executor cannot keep it alive."""
        try:
            self._take(box.pop(), tenant, done, self.max_bytes, math.inf)
        except RequestError as error:
            self._reply(done, error.bare())
        except Exception as error:
            self._reply(done, RequestError(Reason.BUSY, f"cannot take the request: {error!r}"))
        finally:
            self._loop.call_soon_threadsafe(self.release, size)

    def _stored(self, done: Done, rejection: Rejection | None, safe: bool) -> None:
        result: AdmissionResult = rejection
        if not safe:
            result = RequestError(Reason.STORE_FULL, "the store cannot be written; try again later")
        self._reply(done, result)

    def _reply(self, done: Done, result: AdmissionResult) -> None:
        if get_ident() == self._thread:
            done(result)
        else:
            self._loop.call_soon_threadsafe(done, result)


def busy() -> RequestError:
    return RequestError(Reason.BUSY, "too much data is being read; try again later")


def _full() -> RequestError:
    return RequestError(Reason.STORE_FULL, "the store is full or unavailable; try again later")
