"""A backend that goes through every fault in turn, and remembers only what became of each record."""

import collections
import threading
import time

from opentelemetry.proto.logs.v1.logs_pb2 import LogsData
from opentelemetry.proto.trace.v1.trace_pb2 import TracesData

from batchproc.signals import Signal
from tests.support.backend import Backend, Reply, Request

TIMEOUT = 5
"""The seconds that senders are to allow an attempt."""

# A minute. A restart may cut an answer off, so what follows it accepts the batch again; an outage, in which
# the batch could be shed instead, begins with refusals. The calm at the end lets every backlog drain.
CYCLE = (
    ("slow", 3),
    ("refusing", 1),
    ("partial", 1),
    ("small", 3),
    ("restart", 4),
    ("hanging up", 2),
    ("hanging", 3),
    ("healthy", 6),
    ("throttled", 2),
    ("unavailable", 3),
    ("down", 12),
    ("healthy", 20),
)


class FaultyBackend(Backend):
    def __init__(self, protocol):
        super().__init__(protocol)
        self._fault = "healthy"
        self._counting = threading.Lock()
        self._stops = []
        self._answered = collections.defaultdict(dict)
        self._counts = collections.defaultdict(collections.Counter)

    def suffer(self, fault):
        self._fault = fault
        if fault in ("down", "restart"):
            self._stops.append(time.monotonic())
            self.stop()
        if fault != "down":
            self.start()

    def tally(self, signal):
        """How many distinct records were accepted, and rejected in a partial success."""
        return self._counts[signal]

    def _handle(self, path, headers, body, peer):
        fault = self._fault
        time.sleep({"slow": 1, "hanging": TIMEOUT + 1}.get(fault, 0))
        if fault in ("hanging", "hanging up", "down"):
            return None
        if fault == "unavailable":
            return Reply.unavailable()
        if fault == "refusing":
            return Reply.bad_request()
        if fault == "throttled":
            return Reply.throttled()
        if fault == "small" and len(body) > 20_000:
            return Reply.too_large()
        signal, kind = (Signal.LOGS, LogsData) if "logs" in path else (Signal.TRACES, TracesData)
        names = Request(signal, path, headers, body, kind.FromString(body), peer, 0).names
        with self._counting:
            answered, counts = self._answered[signal], self._counts[signal]
            fresh = {name for name in names if name not in answered}
            for when in [answered[name] for name in names if name in answered]:
                counts["unexplained"] += all(abs(when - stop) > 1 for stop in self._stops)
            answered.update(dict.fromkeys(names, time.monotonic()))
            counts["repeated"] += len(names) - len(fresh)
            counts["accepted"] += len(fresh)
            counts["rejected"] += fault == "partial"
        return Reply.partial(1) if fault == "partial" else Reply()
