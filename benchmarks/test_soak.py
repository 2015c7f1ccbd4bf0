"""Long runs: the library and the daemon under every fault, and the daemon under full load. Linux only."""

import collections
import contextlib
import json
import os
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from batchproc.otlp.destination import Destination, resolve
from batchproc.otlp.sender import Outcome
from batchproc.signals import Signal
from benchmarks import relays
from benchmarks.sink import serve
from benchmarks.trial import Sample
from tests.support.backend import PROTOCOLS
from tests.support.daemon import Daemon, request_of
from tests.support.processes import Children
from tests.support.spools import data_files
from tests.trust.faults import CYCLE, TIMEOUT, FaultyBackend
from tests.trust.producer import PADDING

SECONDS = int(os.environ.get("SOAK_SECONDS", "20"))
SIGNALS = (Signal.TRACES, Signal.LOGS)
RATE = 300
"""Records a second, of each signal."""
SPOOL_MIB = 8
"""Each outage overfills it."""
SETTINGS = {
    "BATCHPROC_MAX_SPOOL_BYTES": f"{SPOOL_MIB}MiB",
    "BATCHPROC_EXPORT_TIMEOUT_MILLIS": f"{TIMEOUT}000",
}
MOST_SPOOL_MIB = SPOOL_MIB * 17 / 16
"""The two signals share the folder, and each surveys it again only when it has added a 32nd."""
MOST_GROWTH = {"resident MiB": 5, "descriptors": 4, "threads": 4}
"""A leak of one descriptor or thread in each cycle of faults exceeds it."""


def growth(series):
    """From the second quarter to the last. The first is the warm-up."""
    quarter = max(len(series) // 4, 1)
    return statistics.median(series[-quarter:]) - statistics.median(series[quarter : 2 * quarter])


class Subject(contextlib.ExitStack):
    """A process of ours, with its own spool and backend."""

    def __init__(self, folder, protocol):
        super().__init__()
        self.label = f"{type(self).__name__} over {protocol.partition('/')[0]}"
        self.folder = folder / self.label.replace(" ", "-")
        self.spool = self.folder / "spool"
        self.spool.mkdir(0o700, parents=True)
        self.backend = self.enter_context(FaultyBackend(protocol))
        self.peaks = {name: [] for name in MOST_GROWTH}
        """One for each cycle of faults."""
        self.fullest = 0

    def begin_cycle(self):
        for series in self.peaks.values():
            series.append(0)

    def measure(self):
        """Peaks, since descriptors and threads come and go with each connection."""
        now = {
            "resident MiB": relays.resident_mib(self.pid),
            "descriptors": len(os.listdir(f"/proc/{self.pid}/fd")),
            "threads": len(os.listdir(f"/proc/{self.pid}/task")),
        }
        for name, series in self.peaks.items():
            series[-1] = max(series[-1], now[name])
        # Listing first and weighing afterwards counts only files that existed together. Recovery moves some.
        sizes = {}
        for path in [Path(folder, name) for folder, _, names in os.walk(self.spool) for name in names]:
            with contextlib.suppress(FileNotFoundError):
                sizes[path.name] = path.stat().st_blocks * 512
        self.fullest = max(self.fullest, sum(sizes.values()) / 2**20)


class Library(Subject):
    def start(self):
        settings = {
            **SETTINGS,
            "BATCHPROC_SPOOL": str(self.spool),
            "PYTHONPATH": str(Path(__file__).parents[1]),
        }
        children = self.enter_context(Children(self.folder, **settings))
        self._child = children.python(
            "-m", "tests.trust.producer", self.backend.url, self.backend.protocol, RATE
        )
        self._child.expect("ready")
        self.pid = self._child.pid

    def finish(self):
        """For each signal, how many records were made, and the ledgers that account for them."""
        self._child.tell()
        report = self._child.stdout.read()
        status, _, log = self._child.finish()
        assert status == 0 and "Traceback" not in log, log[-5000:]
        return json.loads(report)


class Sidecar(Subject):
    """It receives and sends over the same protocol. Its clients send a refused request again."""

    def start(self):
        flags = ("--to", self.backend.url, "--protocol", self.backend.protocol)
        self._daemon = self.enter_context(Daemon(self.folder, *flags, store=self.spool, env=SETTINGS))
        self.pid = self._daemon.process.pid
        self._stopping = threading.Event()
        threads = self.enter_context(ThreadPoolExecutor())
        self.callback(self._stopping.set)
        self._clients = {signal: threads.submit(self._send, signal) for signal in SIGNALS}

    def _send(self, signal, size=RATE // 5):
        protocol, acknowledged = self.backend.protocol, 0
        target = resolve(
            Destination(self._daemon.url(protocol), protocol=protocol, timeout_millis=60_000), signal
        )
        with contextlib.closing(target.open()) as sender:
            while not self._stopping.wait(size / RATE):
                names = [str(number) for number in range(acknowledged, acknowledged + size)]
                answer = sender.send(request_of(names, signal, padding=2 * PADDING), ())
                assert answer.outcome in (Outcome.DELIVERED, Outcome.RETRY), answer
                acknowledged += size * (answer.outcome is Outcome.DELIVERED)
        return acknowledged

    def finish(self):
        self._stopping.set()
        report = {
            signal.label: [client.result(), [self._daemon.wait_for_stats(lambda s: not s["pending"], signal)]]
            for signal, client in self._clients.items()
        }
        self._daemon.stop()
        assert not any("Traceback" in line for line in self._daemon.log), self._daemon.log
        return report


class Faults(contextlib.nullcontext):
    """A trial: each round takes every subject through one cycle of faults."""

    def __init__(self, subjects):
        super().__init__(self)
        self._subjects = subjects

    def round(self):
        cpu, records = self._used()
        for subject in self._subjects:
            subject.begin_cycle()
        end = time.monotonic()
        for fault, seconds in CYCLE:
            for subject in self._subjects:
                subject.backend.suffer(fault)
            end = max(end + seconds, time.monotonic() + seconds / 2)
            while time.monotonic() < end:
                for subject in self._subjects:
                    subject.measure()
                time.sleep(0.5)
        cpu_after, records_after = self._used()
        return Sample(records_after - records, cpu_after - cpu, {}, records_after - records)

    def _used(self):
        tallies = [subject.backend.tally(signal) for subject in self._subjects for signal in SIGNALS]
        return sum(relays.cpu_seconds(one.pid) for one in self._subjects), sum(t["accepted"] for t in tallies)


def audit(made, ledgers, tally):
    """Returns the sum of the ledgers, and each figure in it that is not what was seen from outside."""
    total = collections.Counter()
    for ledger in ledgers:
        total.update({name: count for name, count in ledger.items() if isinstance(count, int)})
        total.update(ledger.get("dropped"))
    total["shed"] = total["spool_full"] + total["abandoned"]  # the latter by a child that left in an outage
    expected = {
        "received": made,
        "recovered": total["handed_over"],
        "pending": 0,
        "exported": tally["accepted"] - tally["rejected"],
        "rejected": tally["rejected"],
        "dead_lettered": 0,
        "shed": made - tally["accepted"],
    }
    return total, [f"{name} is {total[name]}, not {n}" for name, n in expected.items() if total[name] != n]


@pytest.mark.skipif(SECONDS < 120, reason="it needs two minutes or more: make soak")
def test_faults(bench, tmp_path):
    cycles = SECONDS // sum(seconds for _, seconds in CYCLE)
    with contextlib.ExitStack() as stack:
        subjects = [stack.enter_context(kind(tmp_path, p)) for kind in (Library, Sidecar) for p in PROTOCOLS]
        for subject in subjects:
            subject.start()
        bench.interleave([Faults(subjects)], cycles)
        findings = [f"{one.label}: {finding}" for one in subjects for finding in review(bench, one)]
    assert not findings, "\n".join(findings)


def review(bench, subject):
    """Stop the subject and report its figures. Yields what is wrong with them."""

    def report(line, unit, figure, limit=None):
        line += f", {unit} (at most {limit:g})" if limit else f", {unit}"
        place = (f"{SECONDS // 60} minutes of faults", line, subject.label)
        bench.report(f"{subject.label}: {line}", unit, figure, limit=limit, place=place)

    for name, series in subject.peaks.items():
        report("Last cycle's peak", name, series[-1])
        report("Growth", name, growth(series), MOST_GROWTH[name])
        if growth(series) > MOST_GROWTH[name]:
            yield f"{name} grew: {series}"
    report("Fullest spool", "MiB", subject.fullest, MOST_SPOOL_MIB)
    if subject.fullest > MOST_SPOOL_MIB:
        yield f"the spool reached {subject.fullest} MiB"
    made, figures = subject.finish(), collections.Counter()
    for signal in SIGNALS:
        total, errors = audit(*made[signal.label], tally := subject.backend.tally(signal))
        yield from (f"{signal.noun}: {error}" for error in errors)
        figures += total + collections.Counter(repeated=tally["repeated"], unexplained=tally["unexplained"])
    for name in ("received", "recovered", "exported", "dead_lettered", "rejected", "shed", "repeated"):
        report(name.replace("_", "-").capitalize(), "records", figures[name])
    # Not a finding: a fork cancels slow gRPC calls, and a busy machine can make any answer too late.
    report("Repeated with no restart", "records", figures["unexplained"])
    if isinstance(subject, Sidecar) and figures["shed"]:
        yield "it dropped what it had acknowledged"
    if left := [path for path in data_files(subject.spool) if path.parent.name != "dead"]:
        yield f"files were left: {left}"


def test_relay_memory(bench, tmp_path, protocol):
    """Default settings at 50,000 spans a second."""
    with serve("http") as sink:
        daemon = relays.batchproc(tmp_path, sink, gzip=True, durable=True)
        load = relays.Load(daemon, sink, protocol, 512, 200, 51_200)
        (samples,) = bench.interleave([load], max(SECONDS // 2, 4))
    label = f"Relay from {protocol} for {SECONDS} s at {samples.median('rate'):,.0f} spans/s"
    resident = [sample.figures["resident"] for sample in samples]
    bench.report(f"{label}, peak resident", "MiB", samples[-1].figures["peak"], limit=80)
    bench.report(f"{label}, growth from the second quarter to the last", "MiB", growth(resident), limit=5)
