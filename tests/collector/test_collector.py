"""The span processor against the real OpenTelemetry Collector, which relays to a recording backend."""

import signal

import pytest
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.trace import Link, SpanKind, StatusCode, set_span_in_context

import batchproc
from tests.support.backend import PROTOCOLS, Backend
from tests.support.collector import Collector

pytestmark = [pytest.mark.collector, pytest.mark.parametrize("protocol", PROTOCOLS)]

MIB = 1 << 20
DEFAULT_LIMIT = {"grpc": 4 * MIB, "http/protobuf": 20 * MIB}


@pytest.fixture
def downstream():
    with Backend("http/protobuf") as backend:
        yield backend


@pytest.fixture
def collector(tmp_path, downstream):
    with Collector(tmp_path / "collector", downstream.url, downstream.protocol) as collector:
        yield collector


@pytest.fixture
def connect(collector, protocol):
    """Returns a provider and its processor, aimed at the Collector."""
    provider = TracerProvider(resource=Resource({"service.name": "shop"}, "https://example.com/1"))

    def connect(compression="none", **options):
        destination = batchproc.Destination(
            collector.url(protocol), protocol=protocol, compression=compression
        )
        processor = batchproc.BatchSpanProcessor(destination, spool="off", **options)
        provider.add_span_processor(processor)
        return provider, processor

    yield connect
    provider.shutdown()


def end_spans(provider, names, size=0):
    for name in names:
        provider.get_tracer("test").start_span(name, attributes={"text": "x" * size}).end()


def numbered(start, stop):
    return [f"{number:04}" for number in range(start, stop)]


def by_span_id(requests):
    """Each span with all that surrounds it. The stock encoder omits the W3C flag bits, so they are masked."""
    found = {}
    for resource in (x for request in requests for x in request.resource_spans):
        for scope in resource.scope_spans:
            for span in scope.spans:
                for item in (span, *span.links):
                    item.flags &= ~0xFF
                span.status.SetInParent()
                found[span.span_id] = (resource.resource, resource.schema_url, scope.scope, span)
    return found


@pytest.mark.parametrize("compression", ["none", "gzip"])
def test_spans_arrive_intact(connect, downstream, compression):
    provider, processor = connect(compression)
    values = {"text": "naïve 日本語 🙂", "int": -(2**63), "float": 0.1, "bool": True, "array": ["a", ""]}
    spans = []
    for number in range(600):
        tracer = provider.get_tracer(f"library {number % 3}", "1.0")
        span = tracer.start_span(
            f"span {number}",
            set_span_in_context(spans[-1]) if number % 2 else None,
            list(SpanKind)[number % 5],
            values,
            [Link(earlier.get_span_context(), values) for earlier in spans[-2:]],
        )
        span.add_event("event", values)
        if number % 7 == 0:
            span.set_status(StatusCode.ERROR, "failed")
        span.end()
        spans.append(span)

    assert processor.force_flush()
    assert processor.stats().path == "native"
    assert len(downstream.spans) == 600
    assert by_span_id(request.message for request in downstream.requests) == by_span_id([encode_spans(spans)])


@pytest.mark.parametrize("compression", ["none", "gzip"])
def test_a_burst_past_the_size_limit_arrives_with_default_settings(
    connect, downstream, protocol, compression
):
    provider, processor = connect(compression)
    end_spans(provider, numbered(0, 500), DEFAULT_LIMIT[protocol] // 400)

    assert processor.force_flush()
    assert sorted(downstream.names) == numbered(0, 500)


@pytest.mark.parametrize("compression", ["none", "gzip"])
def test_a_batch_that_the_collector_finds_too_large_is_split(connect, downstream, protocol, compression):
    provider, processor = connect(compression, max_batch_bytes=32 * MIB, max_memory_bytes=256 * MIB)
    end_spans(provider, numbered(0, 50), DEFAULT_LIMIT[protocol] // 40)

    assert processor.force_flush()
    assert sorted(downstream.names) == numbered(0, 50)


def test_a_span_past_the_size_limit_costs_only_itself(connect, downstream, protocol):
    provider, processor = connect()
    end_spans(provider, numbered(0, 10))
    end_spans(provider, ["giant"], DEFAULT_LIMIT[protocol] + 1)
    end_spans(provider, numbered(10, 20))

    assert not processor.force_flush()
    assert sorted(downstream.names) == numbered(0, 20)
    stats = processor.stats()
    assert (stats.exported, stats.pending) == (20, 0)


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL], ids=lambda how: how.name)
def test_a_restart_of_the_collector_loses_nothing(connect, collector, downstream, how):
    provider, processor = connect()
    end_spans(provider, numbered(0, 100))
    assert processor.force_flush()

    # A request is inside the Collector when the signal comes.
    downstream.hold()
    answered = len(downstream.requests)
    end_spans(provider, numbered(100, 1000))
    downstream.wait_for_requests(answered + 1)
    collector.process.send_signal(how)
    downstream.release()
    collector.process.wait(60)
    collector.stop()

    end_spans(provider, numbered(1000, 2000))
    assert not processor.force_flush(200)
    collector.start()

    assert processor.force_flush()
    assert sorted(set(downstream.names)) == numbered(0, 2000)
    assert processor.stats().exported == 2000
