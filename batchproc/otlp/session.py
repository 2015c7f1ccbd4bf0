"""OTLP over a `requests.Session`: the user's own, or ours for a SOCKS proxy or a patched library.

A session is not safe to share between threads, and cannot be interrupted. So one thread makes all its
requests, and workers wait for it. Under gevent or eventlet, it has their event loop (the hub) make them.
"""

import encodings.idna  # noqa: F401  (requests imports these two on first use)
import netrc  # noqa: F401
from collections import deque
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from urllib.parse import quote

import requests
from urllib3.exceptions import HTTPError, NewConnectionError, ReadTimeoutError

from batchproc import _native
from batchproc.host import clock, green
from batchproc.host.forks import PerProcess
from batchproc.host.threads import Latch, Mutex, spawn
from batchproc.otlp import results
from batchproc.otlp.headers import Headers, checked, redact
from batchproc.otlp.sender import ALL_BLOCKED, ExportResult, Outcome
from batchproc.otlp.target import OtlpTarget, Transport

_UNMATCHED = "Connection refused by Responses"
"""How the ConnectionError begins that the responses package raises for a URL that a test has not allowed."""
_BUSY = ExportResult(Outcome.UNREACHABLE, "the session is still busy with an earlier request", "SessionBusy")
_inherited: list[object] = []


@dataclass
class _Job:
    """One request. Its worker sets `withdrawn`, and the session's thread sets `result` and `response`."""

    target: OtlpTarget
    headers: Headers
    body: bytes
    result: ExportResult = _BUSY
    response: requests.Response | None = None
    withdrawn: bool = False
    started: Latch = field(default_factory=Latch)
    done: Latch = field(default_factory=Latch)


class SessionTransports:
    """Makes a target's transports. *options* go to the session with each request."""

    def __init__(self, session: requests.Session, url: str, **options: Any) -> None:
        self._session, self._url, self._options = session, url, options
        self._threads: PerProcess[_SessionThread] = PerProcess()
        self._has_own_pools: PerProcess[bool] = PerProcess()
        self._has_own_pools.set(True)

    def __call__(self, target: OtlpTarget) -> Transport:
        return _SessionTransport(target, self._threads.get_or_make(lambda: _SessionThread(self)))

    def post(self, job: _Job) -> ExportResult:
        try:
            self._leave_inherited_connections()
            headers = job.target.http_headers(job.headers)
            if "user-agent" not in job.headers:
                del headers["user-agent"]  # the session has its own
            response = self._send(
                data=job.body,
                headers={name: value.decode("latin-1") for name, value in headers.items()},
                # Connecting gives up first, so that it is not taken for a slow response.
                timeout=(job.target.timeout * 0.8, job.target.timeout),
                allow_redirects=False,
                stream=True,
                **self._options,
            )
            result = _read(job, response)
            return _masked(result, response) if result.detail else result
        except BaseException as error:
            return self._failure(error)

    def _send(self, **arguments: Any) -> Any:
        return self._session.post(self._url, **arguments)

    def _failure(self, error: BaseException) -> ExportResult:
        # The message may quote the URL or a header, so only the kind of error is shown.
        name = type(error).__name__
        if isinstance(error, requests.ReadTimeout) or isinstance(error.__context__, ReadTimeoutError):
            return results.from_error(TimeoutError(), connected=True)
        return ExportResult(Outcome.RETRY, f"the session raised {name}", name)

    def _leave_inherited_connections(self) -> None:
        """After a fork, give the session empty pools. The parent's must be neither used nor closed."""
        if self._has_own_pools.get():
            return
        self._has_own_pools.set(True)
        for adapter in self._session.adapters.values():
            if isinstance(adapter, requests.adapters.HTTPAdapter):
                for manager in (adapter.poolmanager, *adapter.proxy_manager.values()):
                    _inherited.append(pools := manager.pools)
                    manager.pools = type(pools)(requests.adapters.DEFAULT_POOLSIZE, pools.dispose_func)


class _PatchedTransports(SessionTransports):
    """Calls a plain session as the stock exporter would, so that patches see the same request."""

    def __init__(self, target: OtlpTarget, method: str) -> None:
        session = requests.sessions.Session()
        session.trust_env = False  # the target has already read the variables and netrc
        super().__init__(session, target.url.absolute, **route_options(target, session))
        self._method = method

    def _send(self, **arguments: Any) -> Any:
        if self._method == "post":
            return self._session.post(url=self._url, **arguments)
        return self._session.request(method="POST", url=self._url, **arguments)

    def _failure(self, error: BaseException) -> ExportResult:
        reason = getattr(error.__context__, "reason", None)
        if isinstance(reason, NewConnectionError) and isinstance(reason.__context__, OSError):
            return results.from_error(reason.__context__, connected=False)
        transient = isinstance(error, OSError | HTTPError | MemoryError) or not isinstance(error, Exception)
        if transient and not str(error).startswith(_UNMATCHED):
            return super()._failure(error)
        # No network error, so the patch forbids the request. A retry would send the data once it is lifted.
        name = type(error).__name__
        detail = f"a patch on requests, urllib3 or socket raised {name}"
        return ExportResult(Outcome.DELIVERED, detail, name, rejected=ALL_BLOCKED)


def through_patches(target: OtlpTarget, method: str) -> Transport:
    """A transport that sends with *method* of a session of its own."""
    return _PatchedTransports(target, method)(target)


def route_options(target: OtlpTarget, session: requests.Session) -> dict[str, Any]:
    """The target's proxy and certificates, as arguments for a request."""
    proxy, tls = target.proxy, target.tls
    options: dict[str, Any] = {}
    if proxy or not session.proxies:  # a None would also hide the session's own proxy
        login = f"{quote(proxy.login, ':')}@" if proxy and proxy.login else ""
        address = proxy and f"{proxy.scheme}://{login}{proxy.address}"
        options["proxies"] = {target.url.scheme: address, "all": None}
    if tls:
        options |= {"verify": tls.roots, "cert": (tls.certificate, tls.key) if tls.key else tls.certificate}
    return options


def _read(job: _Job, response: Any) -> ExportResult:
    if not isinstance(response, requests.models.Response) or response.raw is None:  # a test's stand-in
        status = getattr(response, "status_code", None)
        return results.from_http(status if isinstance(status, int) else 200, {}, b"")
    with response:
        job.response = response
        body = b""
        for chunk in response.iter_content(65536):
            body += chunk
            if len(body) > results.MAX_RESPONSE_BYTES:
                break
        job.response = None
    return results.from_http(response.status_code, response.headers, body)


def _masked(result: ExportResult, response: Any) -> ExportResult:
    """The session may have added secrets of its own."""
    request = getattr(response, "request", None)
    sent = checked(request.headers) if isinstance(request, requests.PreparedRequest) else {}
    return result._replace(detail=redact(result.detail, sent, ()))


class _SessionThread:
    """Makes a session's requests while any transport is open.

    `_lock` guards `_jobs`, `_running` and additions to `users`. A user removes itself and then notifies.
    """

    def __init__(self, transports: SessionTransports) -> None:
        self.users: set[object] = set()
        self.notifier = _native.Notifier()
        self._transports = transports
        self._jobs: deque[_Job] = deque()
        self._running = False
        self._lock = Mutex()

    def submit(self, job: _Job, user: object) -> None:
        with self._lock:
            self.users.add(user)
            if not self._running:
                spawn("batchproc-http", self._run)
                self._running = True
            self._jobs.append(job)
        self.notifier.notify()

    def withdraw(self, job: _Job) -> None:
        job.withdrawn = True
        with self._lock:
            self._jobs = deque(other for other in self._jobs if other is not job)
        if (response := job.response) is not None:
            green.call_soon(lambda: response.raw.shutdown())  # a custom adapter's may have no such method

    def _run(self) -> None:
        while True:
            with self._lock:
                job = self._jobs.popleft() if self._jobs else None
                if job is None and not self.users:
                    self._running = False
                    return
            if job is None:
                self.notifier.wait(3600)
            else:
                green.call(partial(self._post, job))
                del job  # an idle thread must not keep a batch in memory

    def _post(self, job: _Job) -> None:
        if job.withdrawn:  # its worker gave up while the hub was busy
            return
        job.result = results.from_error(TimeoutError(), connected=True)
        job.started.set()
        job.result = self._transports.post(job)
        job.done.set()


class _SessionTransport:
    compresses = False

    def __init__(self, target: OtlpTarget, thread: _SessionThread) -> None:
        self._target, self._thread = target, thread
        self._awaited = Latch()
        self._cancelled = False

    def exchange(self, headers: Headers, body: Any, deadline: float) -> ExportResult:
        job = _Job(self._target, headers, bytes(body))
        self._thread.submit(job, self)
        # Time spent behind other workers is not the backend's: a request gets its whole timeout.
        if self._wait(job.started, deadline):
            self._wait(job.done, clock.monotonic() + self._target.timeout)
        result = job.result
        self._thread.withdraw(job)
        return result

    def _wait(self, latch: Latch, deadline: float) -> bool:
        self._awaited = latch
        return not self._cancelled and latch.wait(deadline, exclusive=True)

    def cancel(self) -> None:
        self._cancelled = True
        self._awaited.set()

    def close(self) -> None:
        self._thread.users.discard(self)
        self._thread.notifier.notify()
