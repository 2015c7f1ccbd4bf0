"""Splitting, counting, validating and describing serialized requests, by example."""

import subprocess
import sys

import pytest

from batchproc._native import split, survey
from batchproc.otlp.requests import MAX_NESTING, describe, request_type, validate
from batchproc.signals import Signal

TRACES, LOGS, METRICS = Signal
ANY = sys.maxsize


def request(signal, records, resource=None):
    """A request of one resource and scope. For metrics, *records* are whole metrics."""
    noun, key = [("spans", "spans"), ("logs", "log_records"), ("metrics", "metrics")][signal]
    group = {"resource": resource, f"scope_{noun}": [{key: records}]}
    return request_type(signal)(**{f"resource_{noun}": [group]}).SerializeToString()


def padded(size):
    return {"attributes": [{"key": "padding", "value": {"string_value": "x" * size}}]}


def span_names(payload):
    parsed = request_type(TRACES).FromString(payload)
    return [span.name for r in parsed.resource_spans for scope in r.scope_spans for span in scope.spans]


def nest(numbers, body):
    """Wrap a short *body* in fields of these numbers, outermost first."""
    for number in reversed(numbers):
        body = bytes([number << 3 | 2, len(body)]) + body
    return body


def counts(pieces):
    return [count for _, count in pieces]


@pytest.mark.parametrize("kind", [bytes, bytearray, memoryview])
def test_a_payload_that_fits_exactly_is_returned_itself(kind):
    payload = kind(request(TRACES, [{"name": "a"}, {"name": "b"}]))
    [(piece, count)] = split(TRACES, payload, len(payload), 2)
    assert piece is payload
    assert count == 2
    assert counts(split(TRACES, payload, len(payload) - 1, 2)) == [1, 1]


@pytest.mark.parametrize("fitting", [1, 12, 13, 14, 1820, 1821])
def test_pieces_fill_to_the_last_byte_where_lengths_change_width(fitting):
    span = {"name": "12345"}
    full = request(TRACES, [span] * fitting)
    assert split(TRACES, request(TRACES, [span] * fitting * 3), len(full), ANY) == [(full, fitting)] * 3


@pytest.mark.parametrize("resource_size", [10, 700])
def test_an_oversize_record_gets_a_piece_of_its_own(resource_size):
    spans = [{"name": "a"}, {"name": "b"}, {"name": "big", **padded(5000)}, {"name": "c"}]
    pieces = split(TRACES, request(TRACES, spans, padded(resource_size)), 1000, ANY)
    assert [span_names(piece) for piece, _ in pieces] == [["a", "b"], ["big"], ["c"]]


def test_a_metric_is_split_between_its_data_points():
    def metric(*values):
        points = [{"as_int": value} for value in values]
        return {"name": "hits", "unit": "1", "sum": {"is_monotonic": True, "data_points": points}}

    assert split(METRICS, request(METRICS, [metric(1, 2, 3)]), ANY, 2) == [
        (request(METRICS, [metric(1, 2)]), 2),
        (request(METRICS, [metric(3)]), 1),
    ]


def test_a_metric_without_points_stays_beside_its_neighbours():
    idle, busy = {"name": "idle"}, {"name": "busy", "gauge": {"data_points": [{"as_int": 1}]}}
    assert split(METRICS, request(METRICS, [idle, busy, idle, busy]), ANY, 1) == [
        (request(METRICS, [idle, busy, idle]), 1),
        (request(METRICS, [busy]), 1),
    ]


@pytest.mark.parametrize("payload", [b"", request(LOGS, [], padded(10))])
def test_a_request_without_records_has_no_pieces(payload):
    assert validate(LOGS, payload) == (0, 0, 0)
    assert split(LOGS, payload, ANY, ANY) == []


@pytest.mark.parametrize("per_scope", [1, 30_000])
def test_a_large_envelope_is_not_repeated_for_each_record(per_scope):
    scopes = [{"spans": [{"name": "x" * 100}] * per_scope}] * (30_000 // per_scope)
    group = {"resource": padded(1 << 20), "scope_spans": scopes}
    payload = request_type(TRACES)(resource_spans=[group]).SerializeToString()
    pieces = split(TRACES, payload, 64 << 10, ANY)
    assert sum(counts(pieces)) == 30_000
    assert sum(len(piece) for piece, _ in pieces) < 2 * len(payload)
    assert max(len(piece) for piece, _ in pieces) < (2 << 20) + 1000
    assert counts(split(TRACES, payload, 64 << 10, 5000)) == [5000] * 6


def test_large_envelopes_that_are_not_shared_keep_to_the_limit():
    one = request(TRACES, [{"name": "a"}], padded(700))
    assert split(TRACES, one * 3, 1000, ANY) == [(one, 1)] * 3


def test_only_failed_spans_are_high():
    payload = request(TRACES, [{"name": str(code), "status": {"code": code}} for code in (0, 1, 2, 3)])
    assert survey(TRACES, payload) == (1, 3, 0)
    assert [span_names(piece) for piece, _ in split(TRACES, payload, ANY, ANY, priorities=1)] == [["2"]]
    assert split(TRACES, payload, ANY, ANY, priorities=4) == []


@pytest.mark.parametrize(
    ("severity", "priority"), [(0, 1), (1, 2), (8, 2), (9, 1), (16, 1), (17, 0), (24, 0)]
)
def test_severity_decides_the_priority_of_a_log(severity, priority):
    assert survey(LOGS, request(LOGS, [{"severity_number": severity}])).index(1) == priority


@pytest.mark.parametrize("arguments", [(3, b"", 1, 1), (TRACES, b"", -1, 1), (TRACES, b"", 1, 0)])
def test_impossible_arguments_are_refused(arguments):
    with pytest.raises(ValueError, match=r"not a signal|must be at least"):
        split(*arguments)


@pytest.mark.parametrize(
    ("payload", "cause"),
    [
        (b"\x0a\x05\x00", "truncated field"),
        (b"\x0a\xff\xff\xff\xff\xff\xff\xff\xff\xff\x01", "overlong length"),
        (b"\x10" + b"\x80" * 10 + b"\x00", "overlong varint"),
        (b"\x00\x00", "invalid field tag"),
        (b"\x08\x01", "wrong wire type"),
        (b"\x13\x14", "invalid wire type"),
        (nest([1, 2, 2], nest([5], b"") + nest([7], b"")), "second data field"),
    ],
)
@pytest.mark.parametrize("read", [survey, validate, lambda *arguments: split(*arguments, ANY, ANY)])
def test_bad_framing_is_refused_with_its_cause(read, payload, cause):
    with pytest.raises(ValueError, match=cause):
        read(METRICS, payload)


@pytest.mark.parametrize(
    ("signal", "payload", "message"),
    [
        (
            TRACES,
            request(TRACES, [{}, {"links": [{"trace_id": b"short"}]}]),
            "resource_spans[0].scope_spans[0].spans[1].links[0].trace_id: a trace id must be 16 bytes",
        ),
        (TRACES, request(TRACES, [{"parent_span_id": bytes(16)}]), "parent_span_id: a span id must be 8"),
        (LOGS, request(LOGS, [{"span_id": b"1"}]), "log_records[0].span_id: a span id"),
        (
            METRICS,
            request(METRICS, [{"gauge": {"data_points": [{"exemplars": [{"trace_id": b"1"}]}]}}]),
            "exemplars[0].trace_id: a trace id",
        ),
        (TRACES, nest([1, 2, 2, 5], b"\xed\xa0\xbe"), "spans[0].name: invalid UTF-8"),
        (TRACES, nest([1, 2, 2], b"\x38\x01"), "start_time_unix_nano: wrong wire type"),
        (METRICS, nest([1, 2, 2, 9, 1, 6], bytes(9)), "bucket_counts[0]: truncated packed number"),
        (LOGS, nest([1], b"\xc2\x3e\x01\xff"), "invalid field tag"),  # in the retired field 1000
    ],
)
def test_validation_names_the_cause_and_the_place(signal, payload, message):
    with pytest.raises(ValueError) as caught:
        validate(signal, payload)
    assert message in str(caught.value)


def test_nesting_is_accepted_up_to_a_limit_that_protobuf_can_parse():
    message = request_type(LOGS)()
    value = message.resource_logs.add().scope_logs.add().log_records.add().body
    for _ in range((MAX_NESTING - 6) // 2):
        value = value.array_value.values.add()
    value.array_value.SetInParent()
    deepest = message.SerializeToString()
    assert validate(LOGS, deepest) == (0, 1, 0)
    assert request_type(LOGS).FromString(deepest).SerializeToString() == deepest

    value.array_value.values.add()
    with pytest.raises(ValueError, match=f"nested more than {MAX_NESTING} deep") as caught:
        validate(LOGS, message.SerializeToString())
    assert len(str(caught.value)) < 300


def test_a_request_of_many_megabytes_is_validated_and_split():
    one = request(LOGS, [padded(1 << 20)])
    assert validate(LOGS, one * 6) == (0, 6, 0)
    assert split(LOGS, one * 6, 3 << 20, ANY) == [(one * 2, 2)] * 3
    with pytest.raises(ValueError, match="truncated"):
        validate(LOGS, (one * 6)[:-1])


IDS = {"trace_id": b"\xab" * 16, "span_id": b"\x01" * 8}
SHOWN_IDS = f"(trace id {'ab' * 16}, span id {'01' * 8})"


@pytest.mark.parametrize(
    ("signal", "records", "expected"),
    [
        (TRACES, [{"name": "a\n\x1b[2J", **IDS, **padded(9)}, {}], f'span "a\\n\\x1b[2J" {SHOWN_IDS}'),
        (TRACES, [{"name": "n" * 5000}], f'span "{"n" * 100}..."'),
        (LOGS, [{"severity_number": 17, **IDS}], f"log record of severity ERROR {SHOWN_IDS}"),
        (LOGS, [{"severity_text": "loud", "body": {"string_value": "no"}}], "log record of severity loud"),
        (METRICS, [{"name": "idle"}, {"name": "hits", "sum": {"data_points": [{}]}}], 'metric "hits"'),
        (METRICS, [], "an empty request"),
    ],
)
def test_the_first_record_is_described_without_its_content(signal, records, expected):
    assert describe(signal, memoryview(request(signal, records))) == expected


def test_describing_a_damaged_request_does_not_raise():
    assert describe(TRACES, b"\xff") == "an unreadable record"


def test_importing_loads_neither_protobuf_nor_grpc():
    code = "import sys, batchproc.otlp.requests; print({'google.protobuf', 'grpc'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
