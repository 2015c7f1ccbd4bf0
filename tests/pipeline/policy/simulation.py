"""The real policy, result handler and memory store, run against a model backend in virtual time."""

import collections
import heapq
import itertools
import math
import random
from dataclasses import dataclass, field
from types import SimpleNamespace

from batchproc.host.clock import Clock
from batchproc.otlp import results
from batchproc.otlp.payloads import Encoded
from batchproc.otlp.requests import request_type
from batchproc.pipeline.ledger import Ledger
from batchproc.pipeline.limits import Limits
from batchproc.pipeline.policy.decisions import Policy
from batchproc.pipeline.policy.sources import SeenSources
from batchproc.pipeline.result_handler import Demand, ResultHandler
from batchproc.settings.options import Options
from batchproc.signals import Signal
from batchproc.stores.contract import Batch, Priority
from batchproc.stores.memory import MemoryStore

EPOCH_NS = 1_800_000_000 * 10**9
TARGET = SimpleNamespace(name="backend", protocol="grpc", timeout=10.0, max_request_bytes=None)
LATENCY = 0.02

Record = collections.namedtuple("Record", "number service tenant time series")
"""A backend tells records apart by their number, which travels in a timestamp."""


def encode(signal, service, records, size):
    """One client's request."""
    message = request_type(signal)()
    entry = getattr(message, message.DESCRIPTOR.fields[0].name).add()
    entry.resource.attributes.add(key="service.name").value.string_value = service
    scope = getattr(entry, entry.DESCRIPTOR.fields_by_number[2].name).add()
    points = scope.metrics.add(name="m").gauge.data_points if signal is Signal.METRICS else None
    for record in records:
        if signal is Signal.TRACES:
            scope.spans.add(start_time_unix_nano=record.number, name="x" * size)
        elif signal is Signal.LOGS:
            scope.log_records.add(time_unix_nano=record.number, severity_text="x" * size)
        else:
            points.add(time_unix_nano=record.number).attributes.add(key=str(record.series))
    return message.SerializeToString()


def numbers_in(signal, payload):
    message = request_type(signal).FromString(payload)
    if signal is Signal.TRACES:
        return [
            x.start_time_unix_nano for r in message.resource_spans for s in r.scope_spans for x in s.spans
        ]
    if signal is Signal.LOGS:
        return [x.time_unix_nano for r in message.resource_logs for s in r.scope_logs for x in s.log_records]
    metrics = (m for r in message.resource_metrics for s in r.scope_metrics for m in s.metrics)
    return [point.time_unix_nano for metric in metrics for point in metric.gauge.data_points]


@dataclass
class Request:
    time: float
    size: int
    records: list
    status: int | None = None


@dataclass
class ModelBackend:
    """A status of 0 stands for no connection."""

    outages: list = field(default_factory=list)
    """(start, end, status): every request fails."""
    max_bytes: float = math.inf
    max_records: float = math.inf
    size_status: int = 400
    requests_per_second: float = math.inf
    bytes_per_second: float = math.inf
    rate_status: int = 429
    retry_after: float | None = None
    is_poison: object = lambda record: False
    poison_status: int = 400
    keeps_valid_part: bool = False
    """Or else it rolls the whole request back."""
    source_status: object = lambda record, now: None
    flaky: float = 0.0
    flaky_status: int = 503
    max_lag: float = math.inf
    """It refuses a record that is this far behind the newest of its stream or series."""
    takes_empty: bool = True

    def __post_init__(self):
        self.stored = collections.Counter()
        self.stored_at = {}
        self.requests = []
        self._newest = {}
        self._request_tokens, self._byte_tokens, self._filled_at = 1.0, self.bytes_per_second, 0.0

    def answer(self, request, chance):
        self.requests.append(request)
        request.status = status = self._status(request, chance)
        if status == 0:
            return results.from_error(ConnectionRefusedError(), connected=False)
        headers = {"retry-after": str(self.retry_after)} if self.retry_after and status == 429 else {}
        return results.from_http(status, headers, b"")

    def _status(self, request, chance):
        now, records = request.time, request.records
        for start, end, status in self.outages:
            if start <= now < end:
                return status
        if chance < self.flaky:
            return self.flaky_status
        if request.size > self.max_bytes or len(records) > self.max_records:
            return self.size_status
        if status := next(filter(None, (self.source_status(record, now) for record in records)), None):
            return status
        if not self._within_rate(request):
            return self.rate_status
        if not records and not self.takes_empty:
            return 400
        valid = [record for record in records if not self.is_poison(record) and not self._is_late(record)]
        if len(valid) == len(records) or self.keeps_valid_part:
            for record in valid:
                self.stored[record.number] += 1
                self.stored_at.setdefault(record.number, now)
                stream = (record.tenant, record.service, record.series)
                self._newest[stream] = max(self._newest.get(stream, 0.0), record.time)
        if any(map(self.is_poison, records)):
            return self.poison_status
        return 200 if len(valid) == len(records) else 400

    def _is_late(self, record):
        return (
            record.time < self._newest.get((record.tenant, record.service, record.series), 0.0) - self.max_lag
        )

    def _within_rate(self, request):
        elapsed, self._filled_at = request.time - self._filled_at + 1e-9, request.time
        self._request_tokens = min(self._request_tokens + elapsed * self.requests_per_second, 1.0)
        self._byte_tokens = min(self._byte_tokens + elapsed * self.bytes_per_second, self.bytes_per_second)
        if self._request_tokens < 1 or self._byte_tokens < request.size:
            return False
        self._request_tokens -= 1
        self._byte_tokens -= request.size
        return True


class Simulation:
    def __init__(self, backend, signal=Signal.TRACES, seed=0, **options):
        self.backend, self.signal = backend, signal
        self.now = 0.0
        self.random = random.Random(seed)
        self.records = [None]  # no record has the number 0, which protobuf would leave out
        self.log = []
        clock = Clock(lambda: self.now, self._wall_ns, self.random.random)
        self.store = MemoryStore(1 << 40, time=clock)
        self._limits, self._seen = Limits.of(Options(**options), signal, TARGET), SeenSources()
        self._ledger = Ledger(None, signal.noun, TARGET)
        policy = Policy(signal, TARGET, self._limits, clock, self.log.append, self._seen)
        self._handler = ResultHandler(TARGET, self.store, self._ledger, policy, clock)
        self.store.open(self._ledger, lambda: None)
        self._events, self._sequence = [], itertools.count()
        self._in_flight = self._created = 0

    def produce(self, at, count, *, services=("shop",), tenant="", size=20, ages=(0,)):
        """At that time, one batch is sealed: a request of *count* records per age and service, merged."""
        payloads, numbers = [], []
        for age, service in itertools.product(ages, services):
            first = len(self.records)
            series = range(count) if self.signal is Signal.METRICS else [0] * count
            records = [
                Record(first + index, service, tenant, at - age, one) for index, one in enumerate(series)
            ]
            self.records += records
            numbers += range(first, first + count)
            payloads.append(encode(self.signal, service, records, size))
        self._at(at, self._put, b"".join(payloads), len(numbers), (("x-org", tenant),) if tenant else ())
        return numbers

    def run(self, until):
        """Until that time, or until nothing is left to do."""
        while self.now < until:
            wake = self._dispatch()
            due = self._events[0][0] if self._events else math.inf
            if min(wake, due) == math.inf:
                break
            self.now = max(self.now, min(wake, due))
            while self._events and self._events[0][0] <= self.now:
                _, _, function, arguments = heapq.heappop(self._events)
                function(*arguments)
        return self

    @property
    def dead(self):
        return {
            n for batch, _ in self.store.dead_letters for n in numbers_in(self.signal, batch.payload.data)
        }

    @property
    def missing(self):
        return set(range(1, len(self.records))) - self.backend.stored.keys()

    @property
    def failed_requests(self):
        return [request for request in self.backend.requests if request.status != 200]

    def delay_of(self, numbers):
        return max(self.backend.stored_at.get(one, math.inf) - self.records[one].time for one in numbers)

    def _wall_ns(self):
        return EPOCH_NS + int(self.now * 1e9)

    def _at(self, time, function, *arguments):
        heapq.heappush(self._events, (time, next(self._sequence), function, arguments))

    def _put(self, payload, count, tenant):
        self._created = max(self._created + 1, self._wall_ns())
        self._seen.note(tenant, payload)
        self._ledger.recovered(count)
        self.store.put(
            Batch(Encoded.of(self.signal, payload, count), Priority.NORMAL, self._created, tenant=tenant)
        )

    def _dispatch(self):
        """Do as the workers do. Returns when one of them would wake by itself."""
        for _ in range(100_000):
            if self._in_flight >= (1 if self._handler.one_at_a_time() else self._limits.workers):
                return math.inf
            if (opens_at := self._handler.opens_at(None)) > self.now:
                return opens_at
            if (batch := self._handler.lease(Demand())) is None:
                return self.now + self.store.due_in() + 1e-6
            if attempt := self._handler.prepare(batch):
                self._in_flight += 1
                self._at(self.now + LATENCY * self.random.uniform(0.25, 0.75), self._arrive, attempt)
        raise AssertionError("the workers spin without sending")

    def _arrive(self, attempt):
        payload = b"" if attempt.empty else bytes(attempt.batch.payload.data)
        records = [self.records[number] for number in numbers_in(self.signal, payload)]
        answer = self.backend.answer(Request(self.now, len(payload), records), self.random.random())
        self._at(self.now + LATENCY / 2, self._answer, attempt, answer)

    def _answer(self, attempt, answer):
        self._in_flight -= 1
        self._handler.settle(attempt, answer)
