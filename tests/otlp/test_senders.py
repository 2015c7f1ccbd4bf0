"""Connections, deadlines, cancellation, headers and proxies."""

import _socket
import random
import socket
import threading
import time

import pytest

from batchproc.otlp.destination import Destination
from batchproc.otlp.sender import Outcome
from tests.support.backend import PROTOCOLS, Backend, Reply
from tests.support.sending import SETTINGS, Proxy, cancel_while_held, opened, payload, read_head, send_once
from tests.support.servers import Listener

DELIVERED, UNREACHABLE, RETRY, THROTTLED, TIMED_OUT, DENIED, TOO_LARGE, REFUSED = Outcome


@pytest.mark.parametrize("compression", ["none", "gzip", "deflate"])
def test_payloads_of_any_size_arrive_intact(backend, compression):
    noise = random.Random(1).randbytes(3 << 20).hex()
    bodies = [b"", *(payload(noise[:size]) for size in (1, *range(16355, 16380), 70_000, len(noise), 1))]
    with opened(backend.destination(compression=compression, timeout_millis=60_000)) as sender:
        assert {sender.send(memoryview(body), ()).outcome for body in bodies} == {DELIVERED}
    assert [request.body for request in backend.requests] == bodies


def test_an_http_connection_is_kept_whatever_the_answer():
    replies = iter([None, Reply.partial(1), Reply.bad_request(), None])
    with Backend(reply=lambda _: next(replies)) as backend, opened(backend.destination()) as sender:
        assert [sender.send(payload(), ()).code for _ in range(4)] == ["200", "200", "400", "200"]
    assert len({request.peer for request in backend.requests}) == 1


def test_a_sender_lets_go_of_its_payload(backend):
    with opened(backend.destination()) as sender:
        for step in (backend.start, backend.stop):
            step()
            with memoryview(buffer := bytearray(payload())) as view:
                sender.send(view, ())
            buffer.clear()  # a BufferError if any view is left
    assert backend.names == ["span"]


def test_the_first_attempt_after_a_restart_succeeds(backend):
    with opened(Destination(f"http://localhost:{backend.port}", protocol=backend.protocol)) as sender:
        sender.send(payload("before"), ())
        backend.stop()
        backend.start()
        assert sender.send(payload("stale"), ()).outcome is DELIVERED
        backend.stop()
        answers = {sender.send(payload(), ()) for _ in range(10)}
        assert {(answer.outcome, answer.code) for answer in answers} == {
            (UNREACHABLE, "ConnectionRefusedError")
        }
        backend.start()
        assert sender.send(payload("after"), ()).outcome is DELIVERED
    assert backend.names == ["before", "stale", "after"]


def test_a_silent_backend_times_out_and_its_late_answer_is_not_taken_for_the_next(backend):
    backend.reply = lambda request: Reply.bad_request() if request.names == ["slow"] else None
    with opened(backend.destination(timeout_millis=1000)) as sender:
        backend.hold()
        assert sender.send(payload("slow"), ()).outcome is TIMED_OUT
        backend.release()
        assert sender.send(payload("next"), ()).outcome is DELIVERED


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("size", [1, 16 << 20])
def test_the_timeout_bounds_a_backend_that_trickles(protocol, size):
    def trickle(connection, _):
        connection.sendall(
            SETTINGS + b"\0\x30\0\4\0\0\0\0\0" if protocol == "grpc" else b"HTTP/1.1 200 OK\r\nSlow: "
        )
        while True:
            connection.sendall(b"a")
            time.sleep(0.02)

    with Listener(trickle) as server:
        destination = Destination(f"127.0.0.1:{server.port}", protocol=protocol, timeout_millis=1000)
        assert send_once(destination, "x" * size).outcome is TIMED_OUT


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_timeout_while_connecting_does_not_blame_the_batch(protocol):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        url = f"https://127.0.0.1:{mute.getsockname()[1]}"
        answer = send_once(Destination(url, protocol=protocol, timeout_millis=100))
    assert (answer.outcome, answer.detail) == (UNREACHABLE, "cannot connect within the timeout")


def test_the_timeout_bounds_a_stuck_resolver(monkeypatch):
    released = threading.Event()

    def getaddrinfo(*arguments):
        if not arguments[-1] & socket.AI_NUMERICHOST:
            released.wait()
        raise socket.gaierror(socket.EAI_NONAME, "no such name")

    monkeypatch.setattr(_socket, "getaddrinfo", getaddrinfo)
    assert send_once(Destination("localhost:4317", timeout_millis=50)).code == "TimeoutError"
    released.set()
    assert send_once(Destination("localhost:4317")).detail == "cannot connect: no such name"


def test_cancel_interrupts_a_send_and_fails_later_ones(backend):
    answers = cancel_while_held(backend, backend.destination(timeout_millis=600_000))
    assert [(answer.outcome, answer.code) for answer in answers] == [(UNREACHABLE, "CANCELLED")] * 2
    assert len(backend.requests) == 1


def test_a_refusal_sent_before_the_body_was_read_is_still_heard():
    def refuse(connection, _):
        read_head(connection)
        connection.sendall(b"HTTP/1.1 413 Too Large\r\nContent-Length: 0\r\n\r\n")

    with Listener(refuse) as server:
        assert send_once(Destination(f"127.0.0.1:{server.port}"), "x" * (16 << 20)).outcome is TOO_LARGE


def test_the_wrong_protocol_for_a_port_is_explained(backend):
    [other] = set(PROTOCOLS) - {backend.protocol}
    answer = send_once(Destination(backend.url, protocol=other))
    assert answer.outcome in (RETRY, UNREACHABLE)
    assert "the peer does not speak" in answer.detail


def test_a_headers_function_is_asked_each_time_and_once_more_after_a_401(backend):
    tokens = iter(range(100))
    backend.reply = lambda request: None if request.headers["token"] in "02" else Reply.unauthorized()
    with opened(backend.destination(headers=lambda: {"token": str(next(tokens))})) as sender:
        assert [sender.send(payload(), ()).outcome for _ in range(3)] == [DELIVERED, DELIVERED, DENIED]
    assert [request.headers["token"] for request in backend.requests] == list("01234")


@pytest.mark.parametrize(
    ("function", "detail"),
    [
        (lambda: {}["hunter2"], "the headers function raised KeyError"),
        (lambda: None, "not be a NoneType"),
        (lambda: {"key": "hunter2\r\nevil: 1"}, "header key holds a line break"),
        (lambda: {"key\r\nevil": "hunter2"}, "header name"),
    ],
)
def test_a_faulty_headers_function_sends_nothing(backend, function, detail):
    answer = send_once(backend.destination(headers=function))
    assert answer.outcome is UNREACHABLE
    assert detail in answer.detail and "hunter2" not in answer.detail
    assert not backend.requests


def test_a_tenants_headers_go_with_its_batch_alone(backend):
    with opened(backend.destination(headers={"org": "default", "content-length": "1"})) as sender:
        for tenant in ((("Org", "a"),), (), (("org", "b"),), (("org", "c\nd"),)):
            sender.send(payload(), tenant)
    assert [request.headers["org"] for request in backend.requests] == ["a", "default", "b"]


def test_a_proxy_serves_only_its_own_destination(backend):
    with Proxy() as proxy:
        send_once(backend.destination(proxy=proxy.url.replace("//", "//me:p%40ss@")), "proxied")
        send_once(backend.destination(), "direct")
    assert backend.names == ["proxied", "direct"]
    [head] = proxy.heads
    assert "proxy-authorization: Basic bWU6cEBzcw==" in head


@pytest.mark.parametrize(
    ("host", "no_proxy", "proxied"),
    [
        ("localhost", "", True),
        ("localhost", "host,localhost:1,127.0.0.1", True),
        ("localhost", "other, .LOCALHOST", False),
        ("localhost", "localhost:{port}", False),
        ("127.0.0.1", "127.0.0.0/8", False),
        ("127.0.0.1", "*", False),
    ],
)
def test_the_standard_proxy_variables_hold(backend, env, host, no_proxy, proxied):
    with Proxy() as proxy:
        env("", http_proxy=proxy.url, NO_PROXY=no_proxy.format(port=backend.port))
        send_once(Destination(f"http://{host}:{backend.port}", protocol=backend.protocol))
        send_once(backend.destination(proxy=""))
    assert (len(backend.names), len(proxy.heads)) == (2, proxied)


def test_a_proxy_that_refuses_a_tunnel_is_named(backend):
    with Proxy(refusal=b"HTTP/1.1 407 No\r\n\r\n") as proxy:
        answer = send_once(
            Destination(f"https://127.0.0.1:{backend.port}", protocol=backend.protocol, proxy=proxy.url)
        )
    assert (answer.outcome, answer.detail) == (UNREACHABLE, "cannot connect: the proxy answered 407")
