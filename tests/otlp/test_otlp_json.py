"""OTLP/JSON in both directions, by example."""

import json
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchproc.otlp.from_json import from_json
from batchproc.otlp.requests import MAX_NESTING, request_type, validate
from batchproc.otlp.to_json import to_json
from batchproc.signals import Signal

pytestmark = pytest.mark.native

TRACE_ID, SPAN_ID = "0123456789abcdef0123456789abcdef", "fedcba9876543210"
IDS = {"traceId": TRACE_ID, "spanId": SPAN_ID}


def traces(**span):
    return {"resourceSpans": [{"scopeSpans": [{"spans": [span]}]}]}


def logs(**record):
    return {"resourceLogs": [{"scopeLogs": [{"logRecords": [record]}]}]}


def metrics(**metric):
    return {"resourceMetrics": [{"scopeMetrics": [{"metrics": [metric]}]}]}


def parsed(document):
    signal, payload, _, rejection = from_json(json.dumps(document))
    assert rejection is None
    return request_type(signal).FromString(payload)


def body(value):
    return parsed(logs(body=value)).resource_logs[0].scope_logs[0].log_records[0].body


@pytest.mark.parametrize(
    ("signal", "document"),
    [
        (Signal.TRACES, traces(**IDS, parentSpanId=SPAN_ID, kind=2, links=[IDS], endTimeUnixNano="17")),
        (Signal.LOGS, logs(**IDS, severityNumber=17, flags=1, body={"bytesValue": "+/8="})),
        (Signal.LOGS, logs(body={"intValue": "0"})),
        (Signal.METRICS, metrics(gauge={"dataPoints": [{"asInt": "-5", "exemplars": [IDS]}]})),
        (
            Signal.METRICS,
            metrics(histogram={"dataPoints": [{"sum": 0.0, "explicitBounds": ["-Infinity", 0.5, "NaN"]}]}),
        ),
        (
            Signal.METRICS,
            metrics(
                exponentialHistogram={"dataPoints": [{"scale": -3, "positive": {"bucketCounts": ["9"]}}]}
            ),
        ),
    ],
)
def test_canonical_json_comes_back_unchanged(signal, document):
    found, payload, *_ = from_json(json.dumps(document))
    assert found is signal
    assert validate(signal, payload) != (0, 0, 0)
    assert json.loads(to_json(signal, payload)) == document


def test_ids_are_hexadecimal_in_any_case():
    span = parsed(traces(traceId=TRACE_ID.upper(), parentSpanId="")).resource_spans[0].scope_spans[0].spans[0]
    assert span.trace_id == bytes.fromhex(TRACE_ID)
    assert span.parent_span_id == b""


@pytest.mark.parametrize(
    ("spelled", "canonical"),
    [
        (traces(kind="SPAN_KIND_SERVER"), traces(kind=2)),
        (traces(status={"code": "status_code_error"}), traces(status={"code": 2})),
        (traces(endTimeUnixNano=2**63 + 1), traces(endTimeUnixNano=str(2**63 + 1))),
        (traces(endTimeUnixNano=1e3, flags="1e2"), traces(endTimeUnixNano="1000", flags=100)),
        (traces(name="a", status=None, later={"traceId": [1]}), traces(name="a")),
        ({"resource_spans": [{"scope_spans": [{"spans": [{"span_id": SPAN_ID}]}]}]}, traces(spanId=SPAN_ID)),
        (logs(body={"bytesValue": "-_8"}), logs(body={"bytesValue": "+/8="})),
        (logs(body={"intValue": None, "boolValue": False}), logs(body={"boolValue": False})),
        (logs(body={"doubleValue": math.inf}), logs(body={"doubleValue": "Infinity"})),
    ],
)
def test_other_spellings_mean_the_same(spelled, canonical):
    assert parsed(spelled) == parsed(canonical)


def array(*values):
    return {"arrayValue": {"values": list(values)}}


def point(kind="gauge", **fields):
    return metrics(**{kind: {"dataPoints": [fields]}})


@pytest.mark.parametrize(
    ("written", "repaired"),
    [
        (logs(body=array(None, {"intValue": 1})), logs(body=array({}, {"intValue": 1}))),
        (traces(events=[None, {}], attributes=[None]), traces(events=[{}])),
        ({"resourceSpans": [None, {"scopeSpans": [None, {"spans": [None, {}]}]}]}, traces()),
        (point("histogram", bucketCounts=[1, None]), point("histogram", bucketCounts=[1, 0])),
        (logs(body={"stringValue": "a", "intValue": 1}), logs(body={"stringValue": "a"})),
        (logs(body={"stringValue": "", "intValue": "0", "doubleValue": 2}), logs(body={"doubleValue": 2})),
        (point(asDouble=0, asInt="7"), point(asInt=7)),
        (traces(droppedAttributesCount=-1, droppedLinksCount="-1"), traces()),
        (traces(droppedEventsCount=2**40), traces(droppedEventsCount=2**32 - 1)),
        (logs(body={"intValue": str(2**63)}), logs(body={"stringValue": str(2**63)})),
        (logs(body={"intValue": -(10**200)}), logs(body={"stringValue": str(-(10**200))})),
        (logs(body={"intValue": 1e21}), logs(body={"stringValue": str(10**21)})),
        (
            traces(endTimeUnixNano=1.75, startTimeUnixNano="0.9"),
            traces(endTimeUnixNano=2, startTimeUnixNano=1),
        ),
        (traces(name=5), traces(name="5")),
        (logs(body={"stringValue": {"é": [True]}}), logs(body={"stringValue": '{"é": [true]}'})),
        (logs(body="text"), logs(body={"stringValue": "text"})),
        (
            logs(body=array(1, 0.5, True)),
            logs(body=array({"intValue": 1}, {"doubleValue": 0.5}, {"boolValue": True})),
        ),
        (traces(kind="Server", status={"code": "ERROR"}), traces(kind=2, status={"code": 2})),
        (traces(kind="SPAN_KIND_LATER", flags=-1), traces()),
    ],
)
def test_what_the_librarys_encoder_would_repair_is_repaired(written, repaired):
    assert parsed(written) == parsed(repaired)


@pytest.mark.parametrize("encoding", [None, "utf-8", "utf-16-le"])
def test_a_byte_order_mark_and_windows_line_ends_change_nothing(encoding):
    text = json.dumps(traces(name="é"), ensure_ascii=False, indent=1)
    saved = "\ufeff" + text.replace("\n", "\r\n") + "\r\n"
    assert from_json(saved.encode(encoding) if encoding else saved) == from_json(text)


def test_half_an_emoji_is_replaced():
    assert body({"stringValue": "🦊\ud83e"}).string_value == "🦊\ufffd"


def test_output_is_one_line_that_is_safe_for_a_terminal():
    name = "a\n\x1b[2J\x7f\x9b\u2028é"
    line = to_json(*from_json(json.dumps(traces(name=name)))[:2])
    assert line.isprintable()
    assert json.loads(line) == traces(name=name)


@pytest.mark.parametrize(
    ("document", "message"),
    [
        (
            traces(links=[IDS, {"traceId": "ASNFZ4mrze8BI0VniavN7w=="}]),
            "resourceSpans[0].scopeSpans[0].spans[0].links[1].traceId: expected 32 hexadecimal digits",
        ),
        (traces(spanId=TRACE_ID), "spanId: expected 16 hexadecimal digits"),
        (traces(endTimeUnixNano=-1), "endTimeUnixNano: expected an integer from 0 to"),
        (point(flags=2**32), "flags: expected an integer"),
        (traces(spanId="fedcba987654321g"), "spanId: expected 16 hexadecimal digits"),
        (point(asInt=1.5), "asInt: expected an integer"),
        (point(asInt=2**63), "asInt: expected an integer"),
        (point(asInt=True), "asInt: expected an integer"),
        (point("histogram", explicitBounds=[None]), "explicitBounds: expected a number"),
        (point("histogram", bucketCounts="12"), "bucketCounts: expected an array"),
        (traces(attributes={"a": 1}), "attributes: expected an array"),
        (traces(events=[{}, 1]), "events[1]: expected an object"),
        (logs(body=[]), "body: expected an object"),
        (logs(body={"intValue": "many"}), "intValue: expected an integer"),
        (logs(body={"doubleValue": "1,5"}), "doubleValue: expected a number"),
        (logs(body={"boolValue": "false"}), "boolValue: expected true or false"),
        (logs(body={"bytesValue": "a b!"}), "bytesValue: expected base64"),
        (metrics(sum={"dataPoints": [{}]}, gauge={}), "sum: a metric has a second data field"),
        ({"resourceLogs": ["text"]}, "resourceLogs[0]: expected an object"),
        ({"resourceSpans": [{"instrumentationLibrarySpans": [{"spans": [{}]}]}]}, "retired"),
    ],
)
def test_a_rejection_names_the_cause_and_the_place(document, message):
    _, payload, _, rejection = from_json(json.dumps(document))
    assert (payload, rejection.records) == (b"", 1)
    assert message in rejection.message


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ({"resourceSpans": {}}, "resourceSpans: expected an array"),
        ([], "expected a JSON object"),
        (
            {},
            "exactly one of resourceSpans, resourceLogs, resourceMetrics at the top level",
        ),
        (traces() | logs(), "found resourceSpans and resourceLogs"),
    ],
)
def test_what_is_no_request_is_an_error_that_names_the_cause(document, message):
    with pytest.raises(ValueError) as caught:
        from_json(json.dumps(document))
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b'{\n"a": }', "line 2 column 6"),
        (b'{"a": \xff}', "line 1 column 7"),
        (b"", "invalid JSON"),
        ('{"é": 1 2}'.encode(), "line 1 column 9"),
        (b'{"resourceSpans": 1, "a', "cut short"),
    ],
)
def test_broken_text_is_refused_with_its_place(data, message):
    with pytest.raises(ValueError, match=message):
        from_json(data)


def test_an_empty_request_is_fine_when_the_signal_is_known():
    assert from_json(" { }\n", Signal.LOGS)[:2] == (Signal.LOGS, b"")
    assert to_json(Signal.LOGS, b"") == "{}"


def test_another_signal_is_not_taken_for_an_empty_request():
    with pytest.raises(ValueError, match="expected resourceSpans at the top level, but found resourceLogs"):
        from_json(json.dumps(logs()), Signal.TRACES)


def test_nesting_is_limited_as_it_is_for_protobuf():
    def nested(values):
        for _ in range((MAX_NESTING - 6) // 2):
            values = [{"arrayValue": {"values": values}}]
        return logs(body={"arrayValue": {"values": values}})

    signal, payload, *_ = from_json(json.dumps(nested([])))
    assert validate(signal, payload) == (0, 1, 0)
    assert to_json(signal, payload).count("arrayValue") == (MAX_NESTING - 4) // 2
    for values in [{}], [None]:
        assert (
            f"nested more than {MAX_NESTING} deep" in from_json(json.dumps(nested(values))).rejection.message
        )
    with pytest.raises(ValueError, match=f"nested more than {MAX_NESTING} deep"):
        from_json("[" * 1_000_000)


def test_nesting_beyond_the_parsers_stack_costs_one_record_or_none():
    deep = '{"arrayValue":{"values":[' * 50_000 + '{"stringValue":"]\\"}"}' + "]}}" * 50_000
    records = f'{{"body":{deep}}},{{"unknown":{deep},"severityText":"[kept"}}'
    _, payload, _, rejection = from_json(json.dumps(logs()).replace("{}", records))
    assert json.loads(to_json(Signal.LOGS, payload)) == logs(severityText="[kept")
    assert (rejection.records, "nested more than" in rejection.message) == (1, True)


def test_a_damaged_payload_is_refused_with_its_cause():
    with pytest.raises(ValueError, match="truncated field"):
        to_json(Signal.TRACES, b"\x0a\x05")


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.sampled_from(["\ud83e", "\udd8a", "\\", '"', "ud83e", "NaN", "-Infinity", ":", "é"])))
def test_mending_a_request_changes_no_text_but_its_lone_surrogates(pieces):
    text = "".join(pieces)
    values = [{"stringValue": text}, {"doubleValue": -math.inf}] * 2
    got = body({"arrayValue": {"values": values}}).array_value.values
    expected = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    assert [value.string_value or value.double_value for value in got] == [expected or 0, -math.inf] * 2


def test_a_surrogate_that_is_not_escaped_is_replaced_too():
    text = json.dumps(traces(name="a\ud83e"), ensure_ascii=False)
    assert from_json(text.encode(errors="surrogatepass")) == from_json(json.dumps(traces(name="a\ufffd")))


def test_the_last_of_two_equal_keys_counts():
    text = json.dumps(traces(name="a", later="b")).replace("later", "name")
    assert from_json(text) == from_json(json.dumps(traces(name="b")))


@pytest.mark.parametrize("number", ["1e999", "9" * 5000, str(2**64)], ids=["float", "long", "65 bits"])
def test_a_number_out_of_range_rejects_its_record(number):
    rejection = from_json(json.dumps(traces(endTimeUnixNano=0)).replace("0", number)).rejection
    assert "spans[0].endTimeUnixNano: expected an integer" in rejection.message


def test_a_null_list_still_tells_the_signal():
    assert from_json('{"resourceLogs": null}')[:2] == (Signal.LOGS, b"")
