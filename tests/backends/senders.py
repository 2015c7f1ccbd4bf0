"""The library and the daemon behind one interface, sending numbered records to nginx."""

import math
import random
import time
from collections import Counter
from types import SimpleNamespace

from opentelemetry.metrics import Observation
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.resources import Resource

from batchproc import Destination, MetricExporter
from batchproc.signals import Signal
from tests.backends.nginx import KEY, KEY_HEADER
from tests.backends.servers import METRIC
from tests.support.app import App, eventually
from tests.support.backend import Backend
from tests.support.daemon import Daemon
from tests.support.logs import LogApp

DEADLINE = 60
"""Seconds to wait for an outcome: twice the longest backoff between probes."""


def lost(stats):
    """The records that will never be delivered by themselves."""
    return stats["dead_lettered"] + sum(stats["dropped"].values())


def stock_exporters(nginx, protocol):
    place = SimpleNamespace(url=nginx.url(protocol), protocol=protocol)
    return {kind: Backend.exporter(place, kind, headers={KEY_HEADER: KEY}) for kind in nginx.backends}


class GaugeApp:
    """An application with one gauge, which is collected on demand."""

    def __init__(self, exporter):
        exporter = MetricExporter(exporter)
        self._reader = PeriodicExportingMetricReader(exporter, export_interval_millis=math.inf)
        # With an attribute besides the service's name, Prometheus also writes target_info for each request.
        resource = Resource({"service.name": "test", "host.name": "test"})
        self._provider = MeterProvider([self._reader], resource, shutdown_on_exit=False)
        # A synchronous gauge would repeat a series' last value in later collections.
        self._observed = []
        self._provider.get_meter("tests").create_observable_gauge(METRIC, [lambda _: self._observed])
        self.flush, self.shutdown, self.stats = exporter.force_flush, exporter.shutdown, exporter.stats

    def collect(self, points):
        """One collection of (value, attributes) pairs, in which the n-th has the label slot="n"."""
        self._observed = [
            Observation(value, {"slot": slot, **attributes})
            for slot, (value, attributes) in enumerate(points)
        ]
        self._reader.collect()
        # Prometheus keeps milliseconds, and refuses a second value for the same one.
        later = time.time() + 0.002
        eventually(lambda: time.time() > later)


class Library:
    """An application with default settings. *exporters* maps each signal to an exporter or `Destination`."""

    def __init__(self, exporters, closing):
        kinds = {Signal.TRACES: App, Signal.LOGS: LogApp, Signal.METRICS: GaugeApp}
        self.apps = {kind: closing(kinds[kind](exporter)) for kind, exporter in exporters.items()}
        self.sent = 0
        """Each signal has had the records numbered `range(sent)`."""

    def send(self, count, padding=0):
        """*count* records of each signal, the metrics as one collection. Each has *padding* random bytes."""
        records = [
            (number, {"padding": random.Random(number).randbytes(padding // 2).hex()} if padding else {})
            for number in range(self.sent, self.sent + count)
        ]
        self.sent += count
        for kind, app in self.apps.items():
            if kind is Signal.METRICS:
                app.collect(records)
                continue
            for number, attributes in records:
                if kind is Signal.TRACES:
                    app.end(str(number), **attributes)
                else:
                    app.emit(str(number), attributes=attributes)

    def flush(self):
        for app in self.apps.values():
            assert app.flush(), app.stats()

    def stats(self, kind):
        return vars(self.apps[kind].stats())

    def wait_for_stats(self, condition, kind):
        try:
            eventually(lambda: condition(self.stats(kind)), DEADLINE)
        except AssertionError:
            raise AssertionError(f"{kind.label}: {self.stats(kind)}") from None
        return self.stats(kind)

    def settle(self, kind):
        """Wait until every record is delivered or lost, without a flush, which would cut a backoff short."""
        return self.wait_for_stats(lambda stats: stats["exported"] + lost(stats) >= self.sent, kind)


class Relay(Daemon):
    """A daemon that sends to nginx, with default settings but for *flags*."""

    def __init__(self, folder, nginx, protocol, *flags):
        destination = ("--to", nginx.url(protocol), "--protocol", protocol, "--backlog-name", "main")
        super().__init__(folder, *destination, *flags)
        self.use_key(KEY)

    def use_key(self, key):
        """It applies from the next start."""
        self.env["BATCHPROC_HEADER"] = f"{KEY_HEADER}={key}"


class ThroughDaemon(Library):
    """An application that sends through *daemon*. The statistics are the daemon's."""

    def __init__(self, daemon, signals, closing):
        super().__init__(dict.fromkeys(signals, Destination(daemon.url("http"))), closing)
        self.daemon = daemon
        self._exported_earlier = Counter()

    def send(self, count, padding=0):
        """Return once the daemon has acknowledged the records."""
        super().send(count, padding)
        super().flush()

    def flush(self):
        for kind in self.apps:
            assert not lost(stats := self.settle(kind)), stats

    def stats(self, kind):
        stats = self.daemon.stats(kind)
        return stats | {"exported": stats["exported"] + self._exported_earlier[kind]}

    def restart(self, key):
        """Call it while nothing can be delivered, so that the counts carry over exactly."""
        self._exported_earlier = Counter({kind: self.stats(kind)["exported"] for kind in self.apps})
        assert self.daemon.stop() == 0, self.daemon.log
        self.daemon.use_key(key)
        self.daemon.start()
