"""What is particular to gRPC, and both protocols against the Collector."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from batchproc.otlp.destination import Destination
from batchproc.otlp.sender import Outcome
from tests.support.backend import PROTOCOLS, Backend, Reply
from tests.support.collector import Collector
from tests.support.sending import SETTINGS, opened, payload, send_once
from tests.support.servers import Listener


def frame(kind, flags, stream, data):
    return len(data).to_bytes(3, "big") + bytes([kind, flags]) + stream.to_bytes(4, "big") + data


def http_status(status):
    return frame(1, 5, 1, b"\x08\x03%d" % status)


@pytest.mark.parametrize(
    ("ending", "outcome"),
    [
        (frame(3, 0, 1, b"\0\0\0\7"), Outcome.RETRY),
        (frame(3, 0, 1, b"\0\0\0\2"), Outcome.RETRY),
        (frame(3, 0, 1, b"\0\0\0\x0b"), Outcome.RETRY),
        (b"\xff" * 40, Outcome.RETRY),
        (frame(7, 0, 0, bytes(8)), Outcome.RETRY),
        (http_status(503), Outcome.RETRY),
        (http_status(413), Outcome.TOO_LARGE),
        (http_status(200), Outcome.DENIED),
    ],
    ids=["refused-stream", "reset", "calm-down", "garbage", "goaway", "503", "413", "200"],
)
def test_an_ending_without_a_grpc_status_is_never_a_success(ending, outcome):
    def serve(connection, _):
        connection.sendall(SETTINGS)
        heard = b""
        while data := connection.recv(65536):
            if b"the-span" in (heard := heard + data):
                connection.sendall(frame(4, 1, 0, b"") + ending)
                heard = b""

    with Listener(serve) as server:
        answer = send_once(Destination(f"127.0.0.1:{server.port}", protocol="grpc"), "the-span")
    assert answer.outcome is outcome, answer


@pytest.mark.parametrize("message", ["failed to connect to the database", "Stream removed upstream"])
def test_a_relay_that_quotes_its_own_trouble_still_gets_the_delay_that_it_asks_for(message):
    with Backend("grpc") as backend, opened(backend.destination()) as sender:
        sender.send(payload(), ())
        backend.reply = lambda _: Reply(grpc="UNAVAILABLE", message=message, retry_after=7)
        assert sender.send(payload(), ()).retry_after == 7
    assert len(backend.requests) == 2


def test_instrumentation_that_wraps_the_applications_channels_leaves_ours_alone(monkeypatch):
    class Interceptor(grpc.UnaryUnaryClientInterceptor):
        def intercept_unary_unary(self, proceed, call, request):
            return proceed(call._replace(metadata=[("intercepted", "yes")]), request)

    plain = grpc.insecure_channel
    monkeypatch.setattr(grpc, "insecure_channel", lambda *x: grpc.intercept_channel(plain(*x), Interceptor()))
    with Backend("grpc", reply=lambda _: Reply.bad_request()) as backend:
        assert send_once(backend.destination()).code == "INVALID_ARGUMENT"
    assert "intercepted" not in backend.requests[0].headers


def test_a_unix_socket_works_and_its_servers_own_size_limit_is_a_size_refusal(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # a socket's path must be short
    export = {"Export": grpc.unary_unary_rpc_method_handler(lambda *_: b"")}
    service = grpc.method_handlers_generic_handler(
        "opentelemetry.proto.collector.trace.v1.TraceService", export
    )
    server = grpc.server(ThreadPoolExecutor(1), [service])
    server.add_insecure_port("unix:otlp.sock")
    server.start()
    with opened(Destination("unix:otlp.sock")) as sender:
        outcomes = [sender.send(bytes(size), ()).outcome for size in (1, 9 << 20, 1)]
    server.stop(None).wait()
    assert outcomes == [Outcome.DELIVERED, Outcome.TOO_LARGE, Outcome.DELIVERED]


@pytest.mark.collector
@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("compression", ["none", "gzip"])
def test_the_collector_takes_our_requests_and_we_understand_its_refusals(tmp_path, protocol, compression):
    retries_off = {"retry_on_failure": {"enabled": False}}
    with Backend("grpc") as backend, Collector(tmp_path, backend.url, exporter=retries_off) as collector:
        with opened(
            Destination(collector.url(protocol), protocol=protocol, compression=compression)
        ) as sender:
            names = [str(n) * size for n in range(5) for size in (1, 200_000, 3 << 20)]
            assert {sender.send(payload(name), ()).outcome for name in names} == {Outcome.DELIVERED}
            assert sender.send(payload("x" * (24 << 20)), ()).outcome is Outcome.TOO_LARGE
            malformed = sender.send(b"\xff\xff", ())
            expected = (Outcome.DENIED, "INTERNAL") if protocol == "grpc" else (Outcome.REFUSED, "400")
            assert (malformed.outcome, malformed.code) == expected
            backend.reply = lambda _: Reply.throttled(7)
            answer = sender.send(payload(), ())
            assert (answer.outcome, answer.retry_after) == (Outcome.THROTTLED, 7)
        assert backend.names == names
