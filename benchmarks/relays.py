"""Relays as processes on loopback, the clients that load them, and what a round costs them. Linux only."""

import contextlib
import ctypes
import re
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib.metadata import distribution
from pathlib import Path

import urllib3
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans

from batchproc.otlp.destination import Destination, resolve
from batchproc.otlp.sender import ExportResult, Outcome
from batchproc.otlp.to_json import to_json
from batchproc.signals import Signal
from benchmarks.apps import App
from benchmarks.trial import Sample
from tests.support.collector import Collector
from tests.support.daemon import Daemon

CLIENTS = 4


def flags_for(sink, gzip):
    """The destination, as our commands take it."""
    flags = ("--to", sink.url, "--protocol", sink.protocol, "--compression", "gzip" if gzip else "none")
    return (*flags, "--certificate-file", sink.ca_file) if sink.ca_file else flags


def batchproc(folder, sink, *, gzip, durable=False):
    return Daemon(folder / "batchproc", *flags_for(sink, gzip), store=None if durable else "memory")


def collector(folder, sink, *, gzip, durable=False):
    """It batches in the exporter's queue: the batch processor would acknowledge before the disk has it."""
    exporter = {"compression": "gzip" if gzip else "none"}
    if sink.ca_file:
        exporter["tls"] = {"ca_file": sink.ca_file}
    queue = "disk" if durable else "memory"
    relay = Collector(folder / "collector", sink.url, sink.protocol, queue=queue, exporter=exporter)
    (sending,) = relay.config["exporters"].values()
    sending["sending_queue"] |= {"batch": {"sizer": "items"}, "queue_size": 100_000}
    if durable:  # a stored request keeps its consumer until its batch is sent
        sending["sending_queue"]["num_consumers"] = 100
    return relay


class Rotel:
    """Its build on PyPI always gzips what it sends, and does not start if given an authority to trust."""

    def __init__(self, sink):
        self._sink = sink

    def __enter__(self):
        with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as two:
            self._ports = {"grpc": one.getsockname()[1], "http": two.getsockname()[1]}
        command = [distribution("rotel").locate_file("rotel/rotel-agent"), "start"]
        command += [f"--otlp-{name}-endpoint=127.0.0.1:{port}" for name, port in self._ports.items()]
        command += [
            "--otlp-exporter-endpoint",
            self._sink.url,
            "--otlp-exporter-protocol",
            self._sink.protocol,
        ]
        self.process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        for _ in range(1000):
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self._ports["http"])):
                return self
            time.sleep(0.01)
        self.__exit__()
        raise RuntimeError("rotel did not start")

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    def url(self, protocol):
        return f"http://127.0.0.1:{self._ports[protocol]}"


def peers_in_memory(folder, sink, gzip):
    """By name, those that can send as asked."""
    rotel = {"rotel": Rotel(sink)} if gzip and not sink.ca_file else {}
    return {"Collector": collector(folder, sink, gzip=gzip)} | rotel


@cache
def requests_of(size, shape="typical", as_json=False):
    """Distinct requests of *size* spans. Together they are far larger than gzip's window."""
    if as_json:
        return [to_json(Signal.TRACES, request).encode() for request in requests_of(size, shape)]
    app = App(shape)
    spans = [app.end_span(n) for n in range(app.shape.burst // size * size)]
    return [encode_spans(spans[n : n + size]).SerializeToString() for n in range(0, len(spans), size)]


def volume(shape, mib):
    """The spans in a request (512, or 1 MiB of them), and the number of requests that make about *mib*."""
    size = 50 if shape == "20 KB values" else 512
    return size, min((mib << 20) // len(requests_of(size, shape)[0]), 10 * mib)


class JsonSender:
    """What `Load` needs of a `Sender`, for OTLP/JSON."""

    def __init__(self, url):
        self._pool = urllib3.connection_from_url(url)
        self.close = self._pool.close

    def send(self, body, _tenant):
        response = self._pool.request(
            "POST", "/v1/traces", body, headers={"Content-Type": "application/json"}
        )
        return ExportResult(
            Outcome.DELIVERED if response.status == 200 else Outcome.REFUSED, response.data.decode()
        )


def cpu_seconds(pid):
    """Of all the process's threads, living or not."""
    clock = ctypes.c_int()
    if ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)):
        raise ProcessLookupError(pid)
    return time.clock_gettime(clock.value)


def resident_mib(pid, name="VmRSS"):
    return int(re.findall(rf"{name}:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())[0]) / 1024


class Load:
    """A trial: each round sends *count* requests of *size* spans, at most *rate* spans a second.

    It ends when the sink has every span. A refused request ends the benchmark. *protocol* may be "json".
    """

    def __init__(self, relay, sink, protocol, size, count, rate=None, *, shape="typical", clients=CLIENTS):
        self._relay, self._sink, self._protocol = relay, sink, protocol
        self._size, self._count, self._clients = size, count, clients
        self._requests = requests_of(size, shape, protocol == "json")
        self._pause = size / rate if rate else 0.0

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._relay)
            self._senders = [
                stack.enter_context(contextlib.closing(self._open())) for _ in range(self._clients)
            ]
            self._threads = stack.enter_context(ThreadPoolExecutor(self._clients))
            if warming := min(self._count // 2, 100):
                self._measure(warming)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def round(self):
        return self._measure(self._count)

    def _open(self):
        if self._protocol == "json":
            return JsonSender(self._relay.url("http"))
        destination = Destination(
            self._relay.url(self._protocol), protocol=self._protocol, compression="none"
        )
        return resolve(destination, Signal.TRACES).open()

    def offer(self, count):
        """Return once the relay has acknowledged *count* requests."""
        started = time.monotonic()

        def send(client):
            for n in range(client, count, self._clients):
                if self._pause:
                    time.sleep(max(started + n * self._pause - time.monotonic(), 0))
                answer = self._senders[client].send(self._requests[n % len(self._requests)], ())
                if answer.outcome is not Outcome.DELIVERED:
                    raise RuntimeError(f"round rejected: {answer.detail}")

        list(self._threads.map(send, range(self._clients)))

    def _measure(self, count):
        pid = self._relay.process.pid
        before, cpu, started = self._sink.count, cpu_seconds(pid), time.monotonic()
        self.offer(count)
        sent, seconds = count * self._size, time.monotonic() - started
        self._sink.wait_for(before + sent)
        figures = {"rate": sent / seconds, "resident": resident_mib(pid), "peak": resident_mib(pid, "VmHWM")}
        sample = Sample(sent, cpu_seconds(pid) - cpu, figures, self._sink.count - before)
        if sample.lost:
            raise RuntimeError(f"round rejected: {sample.delivered:,} of {sent:,} were delivered")
        return sample
