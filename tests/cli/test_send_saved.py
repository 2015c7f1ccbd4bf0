"""Traces that were saved from Tempo, Grafana or Jaeger."""

import base64
import json

import pytest

from tests.cli.running import run, to

TRACE, SPAN, PARENT = bytes(range(240, 256)), b"\xfb\xff" * 4, b"parent!!"


def resources(encode, scopes="scopeSpans", scope="scope"):
    span = {"traceId": encode(TRACE), "spanId": encode(SPAN), "parentSpanId": encode(PARENT), "name": "saved"}
    span |= {"kind": "SPAN_KIND_SERVER", "status": {"code": "STATUS_CODE_ERROR"}}
    span |= {"links": [{"traceId": encode(TRACE), "spanId": encode(PARENT)}]}
    span |= {"attributes": [{"key": "spanId", "value": {"stringValue": in_base64(SPAN)}}]}
    return [{"resource": {}, scopes: [{scope: {"name": "library"}, "spans": [span]}]}]


def in_base64(data):
    return base64.b64encode(data).decode()


OLD = "instrumentationLibrarySpans", "instrumentationLibrary"
SHAPES = {
    "Tempo": {"batches": resources(in_base64)},
    "older Tempo": {"batches": resources(in_base64, *OLD)},
    "Tempo v2": {"trace": {"resourceSpans": resources(in_base64)}, "metrics": {"inspectedBytes": "9"}},
    "Tempo v2, unwrapped": {"resourceSpans": resources(in_base64)},
    "Grafana": {"batches": resources(bytes.hex, *OLD)},
    "Jaeger": {"result": {"resourceSpans": resources(bytes.hex)}},
}


@pytest.mark.parametrize("shape", SHAPES)
def test_a_saved_trace_is_sent_as_otlp_and_drawn_however_it_is_laid_out(tmp_path, shape):
    one, pretty = json.dumps(SHAPES[shape]), json.dumps(SHAPES[shape], indent=2)
    text = "".join([one, "\n", one, one, pretty, pretty, "\n", one[:60], "\n", pretty.replace("\n", "\r\n")])
    (saved := tmp_path / "saved.json").write_bytes(text.encode())
    (plain := tmp_path / "plain.json").write_text(json.dumps({"resourceSpans": resources(bytes.hex)}))
    result = run("send", saved, plain, "--to", tmp_path / "out.jsonl", "--json")
    assert result.json["fault_count"] == 1  # the torn one
    lines = (tmp_path / "out.jsonl").read_text().splitlines()
    *sent, expected = (entry for line in lines for entry in json.loads(line)["resourceSpans"])
    assert sent == [expected] * 6
    assert f"trace {TRACE.hex()}" in run("view", saved).out


def test_the_wrapper_need_not_be_the_first_key(backend):
    text = json.dumps(SHAPES["Tempo v2"], indent=2, sort_keys=True) + "\n"
    assert run("send", *to(backend), stdin=text.encode() * 2).code == 0
    assert backend.names == ["saved"] * 2


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        ({"data": [{"traceID": "1", "spans": [], "processes": {}}]}, "save the trace from /api/v3/traces"),
        ({"batches": resources(lambda data: in_base64(data[:5]))}, "spans[0].traceId: expected 32"),
        ({"result": 7}, "expected exactly one of resourceSpans"),
        ({"batches": 7}, "expected an array"),
    ],
)
def test_what_is_not_a_saved_trace_is_named(backend, document, cause):
    result = run("send", *to(backend), stdin=json.dumps(document).encode())
    assert (result.code, backend.spans) == (1, [])
    assert cause in result.err


def test_the_daemon_still_takes_only_otlp(serve):
    daemon, headers = serve("--grpc=off"), {"Content-Type": "application/json"}
    for shape in ("Tempo", "Tempo v2", "Jaeger"):
        assert daemon.post(json.dumps(SHAPES[shape]), headers=headers).status == 400
