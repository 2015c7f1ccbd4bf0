"""The admin port: health, readiness, metrics and status."""

import json
import os
from dataclasses import asdict
from typing import Any

from batchproc.daemon import http, prometheus
from batchproc.daemon.admission import Admission
from batchproc.daemon.errors import RequestError
from batchproc.daemon.listening import address_of, listen
from batchproc.daemon.router import Router
from batchproc.host import clock
from batchproc.settings.daemon import Settings

TEXT = b"text/plain; charset=utf-8"
MAX_CONNECTIONS, READ_SECONDS = 64, 10.0


class Admin:
    """Its server's `Handler`."""

    def __init__(
        self, settings: Settings, router: Router, admission: Admission, metrics: prometheus.Exposition
    ) -> None:
        self.ready = False
        self._settings = settings
        self._router = router
        self._admission = admission
        self._started = clock.monotonic()
        self._metrics = metrics
        self._server = http.Server(self, MAX_CONNECTIONS, READ_SECONDS)
        self.stop = self._server.stop

    async def start(self) -> str:
        sockets = listen(self._settings, "admin")
        self._server.start(sockets)
        return f"admin on {address_of(sockets[0])}"

    def begin(self, request: http.Request) -> "_Query":
        return _Query(self, request)

    def refuse(self, request: http.Request, error: RequestError) -> None:
        request.answer(error.http, TEXT, f"{error.message}\n".encode())

    def answer(self, request: http.Request) -> None:
        path = request.target.partition(b"?")[0]
        if path not in (b"/healthz", b"/readyz", b"/metrics", b"/status"):
            request.answer(404, TEXT, b"this is the admin port: /healthz, /readyz, /metrics and /status\n")
        elif request.method not in (b"GET", b"HEAD"):
            request.answer(405, TEXT, b"the method must be GET\n", b"Allow: GET, HEAD\r\n")
        elif path == b"/metrics":
            request.answer(
                200, prometheus.CONTENT_TYPE, self._metrics.render(self._router.pipelines, self._admission)
            )
        elif path == b"/status":
            request.answer(200, b"application/json", json.dumps(self._status()).encode())
        elif path == b"/readyz" and not self.ready:
            request.answer(503, TEXT, b"not ready\n")
        else:
            request.answer(200, TEXT, b"ok\n")

    def _status(self) -> dict[str, Any]:
        accepted, refused = self._admission.accepted, self._admission.refused
        return {
            "pid": os.getpid(),
            "ready": self.ready,
            "uptime_seconds": clock.monotonic() - self._started,
            "requests": {
                "received": accepted + refused.total(),
                "refused": refused.total(),
                "refused_by_reason": refused,
            },
            "pipelines": [
                {
                    "signal": one.signal.label,
                    "destination": one.target.name,
                    "stats": asdict(one.stats()),
                    "last_attempt_failed": one.status().last_attempt_failed,
                }
                for one in self._router.pipelines
            ],
        }


class _Query:
    """A `BodyConsumer` that ignores the body."""

    def __init__(self, admin: Admin, request: http.Request) -> None:
        self._admin = admin
        self._request = request

    def feed(self, data: bytes) -> None:
        pass

    def abandon(self) -> None:
        pass

    def end(self) -> None:
        self._admin.answer(self._request)
