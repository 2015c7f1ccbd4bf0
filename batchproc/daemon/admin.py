"""The admin port: health, readiness, metrics and status."""

import asyncio
import json
import os
from dataclasses import asdict
from functools import partial
from typing import Any

from batchproc.daemon import http, prometheus
from batchproc.daemon.admission import Admission
from batchproc.daemon.http import TEXT
from batchproc.daemon.router import Router
from batchproc.host import clock
from batchproc.settings.daemon import Settings
from batchproc.signals import Signal
from batchproc.stores.spool.stranded import Stranded

MAX_CONNECTIONS, READ_SECONDS = 64, 10.0


class Admin(http.Server):
    def __init__(
        self, settings: Settings, router: Router, admission: Admission, metrics: prometheus.Exposition
    ) -> None:
        super().__init__(settings, "admin", partial(_Query, self))
        self.max_connections, self.read_timeout = MAX_CONNECTIONS, READ_SECONDS
        self.ready = False
        self.stranded: list[Stranded] = []
        self._router = router
        self._admission = admission
        self._started = clock.monotonic()
        self._metrics = metrics
        self._scrapes: set[asyncio.Future[None]] = set()

    def answer(self, request: http.Request) -> None:
        path = request.target.partition(b"?")[0]
        if path not in (b"/healthz", b"/readyz", b"/metrics", b"/status"):
            request.answer(404, TEXT, b"this is the admin port: /healthz, /readyz, /metrics and /status\n")
        elif request.method not in (b"GET", b"HEAD"):
            request.answer(405, TEXT, b"the method must be GET\n", b"Allow: GET, HEAD\r\n")
        elif path == b"/metrics":
            self._scrapes.add(scrape := asyncio.ensure_future(self._answer_scrape(request)))
            scrape.add_done_callback(self._scrapes.remove)
        elif path == b"/status":
            request.answer(200, b"application/json", json.dumps(self._status()).encode())
        elif path == b"/readyz" and not self.ready:
            request.answer(503, TEXT, b"not ready\n")
        else:
            request.answer(200, TEXT, b"ok\n")

    async def _answer_scrape(self, request: http.Request) -> None:
        text = await self._metrics.render(self._router, self._admission, self.stranded)
        request.answer(200, prometheus.CONTENT_TYPE, text)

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
                "last_refused_as": self._admission.refusing(),
            },
            "filtered": {signal.label: self._router.rules(signal).filtered() for signal in Signal},
            "stranded": [backlog._asdict() for backlog in self.stranded],
            "pipelines": [
                {
                    "id": id(one),
                    "signal": one.signal.label,
                    "destination": one.target.name,
                    "stats": asdict(one.stats()),
                    "has_room": one.has_room(0),
                    "last_attempt_failed": one.status().last_attempt_failed,
                }
                for one in self._router.queues.pipelines
            ],
        }


class _Query(http.Request):
    def __init__(self, admin: Admin, connection: http.Connection) -> None:
        super().__init__(connection)
        self._admin = admin

    def end(self) -> None:
        self._admin.answer(self)
