"""The receivers repair what they can, and reject a record that they cannot without its neighbours."""

import json

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from batchproc.otlp.to_json import to_json
from batchproc.signals import Signal
from tests.support.daemon import request_of

pytestmark = pytest.mark.native

JSON = {"Content-Type": "application/json"}


def field(number, *parts):
    """A length-delimited protobuf field."""
    body, header = b"".join(parts), bytearray()
    for value in number << 3 | 2, len(body):
        while value >= 0x80:
            header.append(value & 0x7F | 0x80)
            value >>= 7
        header.append(value)
    return bytes(header) + body


def span(name, *more):
    return field(2, field(5, name.encode()), *more)


def request(*records):
    return field(1, field(2, *records))


def nested(depth):
    value = b""
    for _ in range(depth):
        value = field(5, field(1, value))
    return field(9, field(2, value))


BAD_ID, NOT_A_MESSAGE = field(1, b"short"), b"\x08\x01"


@pytest.fixture
def daemon(serve, backend):
    return serve("--to", backend.url, "--schedule-delay-millis", 0)


def reported(daemon, body, kind=Signal.TRACES):
    """The partial success, which must be the same over HTTP and gRPC. The signals' are alike on the wire."""
    response = daemon.post(body, kind)
    assert (response.status, response.body) == (200, daemon.export(body, kind).result())
    partial = ExportTraceServiceResponse.FromString(response.body).partial_success
    return partial.rejected_spans, partial.error_message


def test_text_that_is_not_utf8_arrives_with_replacement_characters(daemon, backend):
    for kind in Signal:
        body = request_of(["good", "caf?"], kind)
        assert reported(daemon, body.replace(b"caf?", b"caf\xe9"), kind) == (0, "")
        for bad in b"\xe9", rb"\ud83e":
            assert daemon.post(to_json(kind, body).encode().replace(b"?", bad), kind, JSON).body == b"{}"
    assert daemon.stop() == 0
    assert sorted(backend.names) == ["caf\ufffd"] * 12 + ["good"] * 12


def test_json_with_a_null_a_value_of_two_types_or_a_negative_count_arrives_whole(daemon, backend):
    values = [None, {"stringValue": "a", "intValue": 1}]
    record = {"droppedAttributesCount": -1, "attributes": [{"value": {"arrayValue": {"values": values}}}]}
    body = json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": [record]}]}]})
    assert daemon.post(body, headers=JSON).body == b"{}"
    backend.wait_for(1)
    null, text = backend.spans[0].attributes[0].value.array_value.values
    assert (null.WhichOneof("value"), text.string_value) == (None, "a")


def test_a_record_that_is_beyond_repair_is_rejected_alone_counted_and_logged(daemon, backend):
    cases = [
        (span("bad", BAD_ID), "spans[1].trace_id: a trace id must be 16 bytes"),
        (span("bad", b"\x38\x01"), "spans[1].start_time_unix_nano: wrong wire type"),
        (span("bad", b"\x4a\x7f"), "spans[1]: truncated field"),
        (span("bad", nested(60)), "nested more than 100 deep"),
        (b"\x10\x01", "spans[1]: wrong wire type"),
    ]
    for bad, cause in cases:
        count, message = reported(daemon, request(span("a"), bad, span("b")))
        assert (count, cause in message) == (1, True), message
    metrics = daemon.get("/metrics").body.decode()
    assert 'batchproc_rejected_records_total{signal="traces"} 10' in metrics
    assert 'batchproc_rejected_records_total{signal="logs"} 0' in metrics
    assert "resource_spans[0].scope_spans[0].spans[1].trace_id" in daemon.wait_for_log("1 span rejected")
    assert (daemon.stop(), sorted(backend.names)) == (0, ["a"] * 10 + ["b"] * 10)


def test_a_fault_in_a_resource_or_scope_costs_only_the_records_under_it(daemon, backend):
    lost = span("lost") + span("lost", BAD_ID)
    for body, place in [
        (
            field(1, field(1, NOT_A_MESSAGE), field(2, lost)) + request(span("a")),
            "[0].resource.attributes[0]",
        ),
        (field(1, field(2, field(1, NOT_A_MESSAGE), lost), field(2, span("a"))), "[0].scope.name"),
        (field(1, field(2, span("lost"), b"\x12\x7f"), field(2, span("a"))), "scope_spans[0]: truncated"),
        (field(1, field(1000, lost)) + request(span("a")), "retired instrumentation_library field"),
    ]:
        count, message = reported(daemon, body)
        assert (count, place in message) == (2, True), message
    assert (daemon.stop(), backend.names) == (0, ["a"] * 8)


def test_a_bad_data_point_costs_no_other_and_leaves_no_empty_metric(daemon, backend):
    good, bad = field(1), field(1, b"\x18\x01")
    metrics = [
        field(2, field(1, name), field(5, *points)) for name, *points in [(b"a", good, bad), (b"b", bad)]
    ]
    assert reported(daemon, request(*metrics), Signal.METRICS)[0] == 2
    assert daemon.stop() == 0
    assert [(one.name, len(one.gauge.data_points)) for one in backend.metrics] == [("a", 1)] * 2


@pytest.mark.parametrize(
    ("kind", "count"),
    list(zip(Signal, ["rejectedSpans", "rejectedLogRecords", "rejectedDataPoints"], strict=True)),
)
def test_a_json_request_gets_its_partial_success_in_json(daemon, backend, kind, count):
    body = to_json(kind, request_of(["bad", "good"], kind, padding=1))
    response = daemon.post(body.replace('"stringValue":"x"', '"intValue":"x"', 1), kind, JSON)
    partial = json.loads(response.body)["partialSuccess"]
    assert (response.status, response.headers["Content-Type"]) == (200, "application/json")
    assert partial[count] == "1"
    assert "[0].attributes[0].value.intValue: expected an integer" in partial["errorMessage"]
    assert (daemon.stop(), backend.names) == (0, ["good"])


def test_very_many_bad_records_take_linear_time(daemon, backend):
    """Quadratic work would outlast the test's timeout."""
    count = 500_000
    assert reported(daemon, request(span("bad", BAD_ID) * count, span("good")))[0] == count
    spans = [{"spanId": "x"}] * count + [{"name": "good"}]
    response = daemon.post(json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}), headers=JSON)
    assert json.loads(response.body)["partialSuccess"]["rejectedSpans"] == str(count)
    assert (daemon.stop(), backend.names) == (0, ["good"] * 3)
