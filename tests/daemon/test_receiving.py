"""The receivers against the OTLP specification."""

import gzip
import json
import socket
import zlib

import grpc
import pytest
from google.rpc import status_pb2

from batchproc.otlp.to_json import to_json
from batchproc.signals import Signal
from tests.daemon.raw import RawClient, head
from tests.support.backend import Backend
from tests.support.daemon import PROTOBUF, Daemon, request_of

JSON = {"Content-Type": "application/json"}


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with Backend() as backend:
        flags = ("--to", backend.url, "--schedule-delay-millis", 0)
        with Daemon(tmp_path_factory.mktemp("daemon"), *flags) as daemon:
            yield daemon, backend


@pytest.fixture
def daemon(running):
    return running[0]


@pytest.fixture
def delivered(running):
    """Waits for a number of records, and gives the requests that the backend has had during this test."""
    backend = running[1]
    requests, records = len(backend.requests), len(backend.names)

    def wait(count):
        backend.wait_for(records + count)
        return backend.requests[requests:]

    return wait


def names(requests):
    return sorted(name for request in requests for name in request.names)


@pytest.mark.parametrize("kind", Signal)
def test_each_signal_arrives_in_every_form(daemon, delivered, kind):
    def body(name):
        return request_of([name], kind)

    as_json = to_json(kind, body("json gzip")).encode()
    responses = [
        daemon.post(body("plain"), kind),
        daemon.post(gzip.compress(body("gzip")), kind, {"Content-Encoding": "GZip"}),
        daemon.post(zlib.compress(body("deflate")), kind, {"Content-Encoding": "deflate"}),
        daemon.post(iter([body("chunked")[:5], body("chunked")[5:]]), kind),
        daemon.post(to_json(kind, body("json")), kind, {"Content-Type": "Application/JSON; charset=utf-8"}),
        daemon.post(gzip.compress(as_json), kind, JSON | {"Content-Encoding": "gzip"}),
    ]
    answers = [(one.status, one.headers["Content-Type"], one.body) for one in responses]
    assert answers == [(200, PROTOBUF, b"")] * 4 + [(200, "application/json", b"{}")] * 2
    for compression in grpc.Compression:
        call = daemon.export(request_of([compression.name], kind, padding=500), kind, compression=compression)
        assert call.result() == b""
    requests = delivered(9)
    assert {request.signal for request in requests} == {kind}
    assert names(requests) == sorted(
        ["plain", "gzip", "deflate", "chunked", "json", "json gzip", "NoCompression", "Deflate", "Gzip"]
    )


def test_json_ids_are_hexadecimal_in_either_case(daemon, delivered):
    span = {
        "name": "a",
        "traceId": "5B8EFFF798038103d269b633813fc60c",
        "spanId": "EEE19B7EC3C1B174",
        "new": 1,
    }
    assert (
        daemon.post(json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": [span]}]}]}), headers=JSON)[0]
        == 200
    )
    (arrived,) = delivered(1)[0].records
    assert (arrived.trace_id.hex(), arrived.span_id.hex()) == (
        span["traceId"].lower(),
        span["spanId"].lower(),
    )


def test_large_bodies_take_the_slow_path_to_the_same_place(daemon, delivered):
    sent = [f"{n:04}" for n in range(600)]
    large = request_of(sent, padding=10_000)
    assert daemon.post(large).status == 200
    assert daemon.post(gzip.compress(large, 1), headers={"Content-Encoding": "gzip"}).status == 200
    assert daemon.post(to_json(Signal.TRACES, large), headers=JSON).status == 200
    assert daemon.export(large, compression=grpc.Compression.Gzip).code() is grpc.StatusCode.OK
    requests = delivered(2400)
    assert names(requests) == sorted(sent * 4)
    assert max(len(request.body) for request in requests) <= 3 << 20


def test_joined_gzip_files_are_one_body(daemon, delivered):
    body = gzip.compress(request_of(["a"])) + gzip.compress(request_of(["b"]))
    assert daemon.post(body, headers={"Content-Encoding": "gzip"}).status == 200
    assert names(delivered(2)) == ["a", "b"]


def test_unknown_protobuf_fields_pass_through(daemon, delivered):
    span = b"\x2a\x01a" + b"\xc2\x0c\x06future"
    for tag in (b"\x12", b"\x12", b"\x0a"):
        span = tag + bytes([len(span)]) + span
    assert daemon.post(span).status == 200
    assert b"\xc2\x0c\x06future" in delivered(1)[0].body


def test_an_empty_request_is_a_success(daemon):
    assert daemon.post(b"").status == daemon.post(b"{}", headers=JSON).status == 200
    assert daemon.export(b"").code() is grpc.StatusCode.OK


GZIP = {"Content-Encoding": "gzip"}


@pytest.mark.parametrize(
    ("body", "headers", "cause"),
    [
        (request_of(["a"])[:-3], {}, "invalid traces"),
        (b"not gzip at all", GZIP, "decompressed"),
        (gzip.compress(request_of(["a"]))[:-6], GZIP, "cut short"),
        (gzip.compress(request_of(["a"]))[:-8] + b"\0" * 8, GZIP, "decompressed"),
        (gzip.compress(b"") * 2000, GZIP, "parts"),
    ],
    ids=range(5),
)
def test_bad_protobuf_is_refused_with_its_cause_and_costs_no_neighbour(
    daemon, delivered, body, headers, cause
):
    response = daemon.post(body, headers=headers)
    assert (response.status, response.headers["Content-Type"]) == (400, PROTOBUF)
    assert cause in status_pb2.Status.FromString(response.body).message
    assert daemon.post(request_of(["good"])).status == 200
    assert names(delivered(1)) == ["good"]


@pytest.mark.parametrize(
    ("body", "cause"),
    [("{", "invalid JSON"), ("[" * 1_000_000, "nested"), ('{"resourceLogs":[]}', "logs")],
    ids=range(3),
)
def test_bad_json_is_refused_in_json(daemon, body, cause):
    response = daemon.post(body, headers=JSON)
    assert response.status == 400
    assert cause.lower() in json.loads(response.body)["message"].lower()


@pytest.mark.parametrize("body", ['{"spans":[{"name":"a"}]}', '{"ResourceSpans":[]}', '{"batches":null}'])
def test_json_with_no_known_top_level_key_is_refused_with_the_key_that_it_needs(daemon, body):
    response = daemon.post(body, headers=JSON)
    assert response.status == 400
    assert "expected resourceSpans at the top level" in json.loads(response.body)["message"]


def test_unreadable_framing_over_grpc_is_an_invalid_argument(daemon):
    call = daemon.export(request_of(["a"])[:-3])
    assert call.code() is grpc.StatusCode.INVALID_ARGUMENT
    assert "truncated field" in call.details()


def test_wrong_paths_methods_and_types_get_their_own_statuses(daemon):
    assert daemon.call("http", "POST", "/v1/spans", b"", {"Content-Type": PROTOBUF}).status == 404
    response = daemon.call("http", "GET", "/v1/traces")
    assert (response.status, response.headers["Allow"]) == (405, "POST")
    assert daemon.post(b"", headers={"Content-Type": "text/plain"}).status == 415
    assert daemon.post(b"", headers={"Content-Encoding": "br"}).status == 415


def test_requests_sent_ahead_are_answered_in_order(daemon, delivered):
    good = request_of(["good"])
    with RawClient(daemon) as client:
        client.send(*[head(len(good)), good, head(3), b"bad", head(0, path="/x")] * 20)
        assert [client.status() for _ in range(60)] == [200, 400, 404] * 20
    assert names(delivered(20)) == ["good"] * 20


def test_a_request_may_arrive_a_byte_at_a_time_and_then_half_close(daemon, delivered):
    body = request_of(["slow"])
    with RawClient(daemon) as client:
        client.send(*(bytes([byte]) for byte in head(len(body)) + body))
        client.socket.shutdown(socket.SHUT_WR)
        assert client.status() == 200
    assert names(delivered(1)) == ["slow"]


def test_spaces_around_a_length_are_ignored(daemon):
    with RawClient(daemon) as client:
        client.send(head("0" + " " * 40))
        assert client.status() == 200


def test_a_client_that_expects_100_is_told_to_go_on(daemon, delivered):
    body = request_of(["curl"])
    with RawClient(daemon) as client:
        client.send(head(len(body), "Expect: 100-continue"))
        assert client.status() == 100
        client.send(body)
        assert client.status() == 200
    assert names(delivered(1)) == ["curl"]


def test_an_offer_to_upgrade_is_declined_and_the_body_is_kept(daemon, delivered):
    body = request_of(["java"])
    with RawClient(daemon) as client:
        for _ in range(2):
            client.send(
                head(len(body), "Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c") + body[:9], body[9:]
            )
            assert client.status() == 200
    assert names(delivered(2)) == ["java"] * 2


@pytest.mark.parametrize(
    "data",
    [
        b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
        b"\x16\x03\x01\x02\x00",
        head(3, "Transfer-Encoding: chunked"),
        head("-1"),
    ],
    ids=range(4),
)
def test_what_is_not_http_ends_the_connection(daemon, data):
    with RawClient(daemon) as client:
        client.send(data)
        assert client.status() in (400, 405)
        assert client.is_closed()
