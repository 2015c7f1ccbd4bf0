"""Limits and access control on the receivers."""

import contextlib
import gzip
import json
import signal
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import trustme

from batchproc.signals import Signal
from tests.daemon.raw import RawClient, head, hooked
from tests.support.daemon import method_of, request_of

CODE = grpc.StatusCode
OWN_CONNECTION = [("grpc.use_local_subchannel_pool", 1)]
SMALL = request_of(["small"])


def test_a_request_over_the_size_limit_is_refused_for_good_however_it_comes(serve, backend):
    daemon = serve("--to", backend.url, "--max-request-bytes", "1MiB")
    large = request_of(["large"], padding=1 << 20)
    assert daemon.post(large).status == 413
    assert daemon.post(iter([large[:1000], large[1000:]])).status == 413
    assert daemon.post(gzip.compress(large), headers={"Content-Encoding": "gzip"}).status == 413
    for compression in grpc.Compression:
        call = daemon.export(large, compression=compression)
        assert call.code() is CODE.RESOURCE_EXHAUSTED
        assert b"RetryInfo" not in dict(call.trailing_metadata()).get("grpc-status-details-bin", b"")
    with RawClient(daemon) as client:
        client.send(head(1 << 40))
        assert client.status() == 413
    assert daemon.post(request_of(["fits"], padding=(1 << 20) - 100)).status == 200
    assert daemon.stop() == 0
    assert backend.names == ["fits"]


def test_a_gzip_bomb_is_not_unpacked_past_the_limit(serve):
    daemon = serve()
    # Its end is corrupt, so unpacking all of it would give another answer.
    bomb = gzip.compress(bytes(32 << 20), 1) * 100 + b"corrupt"
    assert daemon.post(bomb, headers={"Content-Encoding": "gzip"}).status == 413
    assert daemon.export(bomb).code() is CODE.RESOURCE_EXHAUSTED


def test_a_request_that_the_store_could_never_hold_is_too_large(serve):
    assert serve("--max-spool-bytes", "1MiB").post(request_of(["a"], padding=1 << 20)).status == 413


def test_json_that_would_swell_in_memory_is_refused_unparsed(serve, backend):
    daemon = serve("--to", backend.url, "--max-reading-bytes", "8MiB")
    headers = {"Content-Type": "application/json"}
    assert daemon.post('{"resourceSpans":[' + "{}," * 300_000 + "{}]}", headers=headers).status == 413
    plain = {"resourceSpans": [{"scopeSpans": [{"spans": [{"name": "x" * 900_000}]}]}]}
    assert daemon.post(json.dumps(plain), headers=headers).status == 200


@pytest.mark.parametrize("size", [1_800_000, 40_000], ids=["many reads", "one read"])
def test_bytes_being_read_are_bounded_and_given_back(serve, backend, size):
    daemon = serve("--to", backend.url, "--max-reading-bytes", size * 9 // 8)
    large = request_of(["large"], padding=size)
    with contextlib.ExitStack() as stack:

        def is_crowded_out(_):  # if the two race, either may be the one that is refused
            stack.enter_context(RawClient(daemon)).send(head(3_000_000) + large)
            return daemon.post(large).status == 503

        daemon.wait_for_stats(is_crowded_out)
        assert daemon.post(SMALL).status == 200
    daemon.wait_for_stats(lambda _: daemon.post(large).status == 200)


def test_slow_clients_get_a_status_that_they_retry_and_silent_ones_are_cut_off(serve):
    daemon = serve("--read-timeout-millis", 300)
    with RawClient(daemon) as silent, RawClient(daemon) as in_head, RawClient(daemon) as in_body:
        in_head.send(head(10)[:20])
        in_body.send(head(10), b"half")
        assert in_head.status() == in_body.status() == 503
        assert in_body.headers["Retry-After"] == "1"
        assert [client.is_closed() for client in (silent, in_head, in_body)] == [True] * 3


@contextlib.contextmanager
def stalled_calls(daemon, count):
    """gRPC calls that never send their message."""
    ended = threading.Event()
    with grpc.insecure_channel(daemon.address("grpc"), OWN_CONNECTION) as channel:
        export = channel.stream_unary(method_of(Signal.TRACES))
        try:
            yield [export.future(iter(ended.wait, True), timeout=60) for _ in range(count)]
        finally:
            ended.set()


def test_stalled_grpc_calls_are_cut_off_and_make_way_for_others(serve, backend):
    daemon = serve("--to", backend.url, "--read-timeout-millis", 500)
    with stalled_calls(daemon, 20) as calls:
        assert {call.code() for call in calls} == {CODE.UNAVAILABLE}
    assert daemon.status()["requests"]["refused_by_reason"].keys() == {"too_slow", "busy"}
    with stalled_calls(daemon, 20) as calls:
        daemon.get("/healthz")
        assert all(call.cancel() or call.done() for call in calls)
    daemon.wait_for_stats(lambda _: daemon.export(SMALL).code() is CODE.OK)


def test_only_so_many_grpc_calls_wait_for_a_turn(serve):
    hook = "from batchproc.daemon import grpc_receiver; grpc_receiver.TURN_SECONDS = 600"
    daemon = serve("--max-reading-bytes", "1MiB", "--read-timeout-millis", 600_000, command=hooked(hook))
    with stalled_calls(daemon, 40) as some, stalled_calls(daemon, 40) as more:
        daemon.wait_for_stats(lambda _: sum(call.done() for call in some + more) == 80 - 1 - 64)
        assert daemon.status()["requests"]["refused_by_reason"] == {"busy": 15}


BODIES = """
import gc, os, signal
from batchproc.daemon.decoding import Body
gc.disable()
count = lambda: sum(type(one) is Body for one in gc.get_objects())
signal.signal(signal.SIGUSR1, lambda *_: os.write(2, b"%d bodies\\n" % count()))
"""


def test_a_refused_body_is_freed_without_the_garbage_collector(serve, backend):
    backend.hold()
    daemon = serve("--to", backend.url, "--max-memory-bytes", "1MiB", store="memory", command=hooked(BODIES))
    assert daemon.post(SMALL).status == 200
    for body, status in [(b"bad", 400), (request_of(["large"], padding=5 << 20), 503)]:
        assert daemon.post(iter([body])).status == status
        assert daemon.export(body).code() is not CODE.OK
    daemon.process.send_signal(signal.SIGUSR1)
    daemon.get("/healthz")
    assert daemon.wait_for_log("bodies") == "0 bodies\n"


def test_endless_headers_are_refused(serve):
    with RawClient(serve()) as client:
        client.send(b"POST /v1/traces HTTP/1.1\r\nX: ", b"x" * 200_000)
        assert client.status() == 431


def test_connections_past_the_limit_are_told_to_come_back_while_none_is_idle(serve, backend):
    hook = "from batchproc.daemon import grpc_receiver; grpc_receiver.CONNECTION_SECONDS = 600"
    daemon = serve("--to", backend.url, "--max-connections", 2, command=hooked(hook))
    with RawClient(daemon) as one, RawClient(daemon) as two:
        for client in (one, two):
            client.send(head(len(SMALL), "Expect: 100-continue"))
            assert client.status() == 100
        response = daemon.post(SMALL)
        assert (response.status, response.headers["Retry-After"]) == (503, "1")
        for client in (one, two):
            client.send(SMALL)
            assert client.status() == 200
    daemon.wait_for_stats(lambda _: daemon.post(SMALL).status == 200)
    with idle_channels(daemon, 2):
        assert daemon.export(SMALL).code() is CODE.UNAVAILABLE


@contextlib.contextmanager
def idle_channels(daemon, count):
    """Gives the export method of each connection, which has been called once."""
    with contextlib.ExitStack() as stack:
        exports = []
        for _ in range(count):
            channel = stack.enter_context(grpc.insecure_channel(daemon.address("grpc"), OWN_CONNECTION))
            exports.append(channel.unary_unary(method_of(Signal.TRACES)))
            exports[-1](SMALL, timeout=30)
        yield exports


def test_the_longest_idle_keep_alive_connection_gives_way_to_a_new_client(serve):
    daemon = serve("--max-connections", 2)
    with RawClient(daemon) as recent, RawClient(daemon) as oldest:
        for client in (oldest, recent):
            client.send(head(0))
            assert client.status() == 200
        assert daemon.post(b"").status == 200
        assert oldest.is_closed()
        recent.send(head(0))
        assert recent.status() == 200


def test_a_connection_that_never_sends_gives_way_too(serve):
    daemon = serve("--max-connections", 1, "--read-timeout-millis", 600_000)
    with RawClient(daemon) as silent:
        daemon.wait_for_stats(lambda _: daemon.post(b"").status == 200)
        assert silent.is_closed()


def test_idle_grpc_connections_give_way_and_their_clients_connect_again(serve):
    hook = "from batchproc.daemon import grpc_receiver; grpc_receiver.CONNECTION_SECONDS = 2"
    daemon = serve("--max-connections", 2, command=hooked(hook))
    with idle_channels(daemon, 2) as exports:
        daemon.wait_for_stats(lambda _: daemon.export(b"").code() is CODE.OK)
        assert exports[0](b"", timeout=30, wait_for_ready=True) == b""


def test_the_bearer_token_is_required_and_never_shown(serve, backend, tmp_path):
    (tmp_path / "token").write_bytes(b"\xef\xbb\xbfopen-sesame\r\n")
    daemon = serve("--to", backend.url, "--token-file", tmp_path / "token")
    for wrong in ({}, {"authorization": "Bearer open"}, {"authorization": "Basic open-sesame"}):
        response = daemon.post(SMALL, headers=wrong)
        assert (response.status, response.headers["WWW-Authenticate"]) == (401, "Bearer")
        assert daemon.export(SMALL, headers=wrong).code() is CODE.UNAUTHENTICATED
    right = {"authorization": "bearer open-sesame"}
    assert daemon.post(SMALL, headers=right).status == 200
    assert daemon.export(SMALL, headers=right).code() is CODE.OK
    shown = daemon.get("/status").body + daemon.get("/metrics").body
    assert daemon.stop() == 0
    assert backend.names == ["small"] * 2
    assert "sesame" not in f"{shown}{daemon.log}{backend.requests[0].headers}"


def accepts(daemon, authority, identity=None):
    """Whether each receiver takes a request from a client that trusts *authority*."""
    context = ssl.create_default_context()
    authority.configure_trust(context)
    pair = ()
    if identity:
        identity.configure_cert(context)
        pair = identity.private_key_pem.bytes(), identity.cert_chain_pems[0].bytes()
    try:
        over_http = daemon.post(SMALL, tls=context).status == 200
    except OSError:
        over_http = False
    credentials = grpc.ssl_channel_credentials(authority.cert_pem.bytes(), *pair)
    return over_http, daemon.export(SMALL, credentials=credentials).code() is CODE.OK


@pytest.fixture
def issue(tmp_path):
    """Writes the daemon's certificate and key from a new authority, which it returns."""

    def issue():
        authority = trustme.CA()
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
            tmp_path / "server.pem"
        )
        return authority

    return issue


def test_tls_follows_a_renewed_certificate_and_ignores_a_broken_one(serve, tmp_path, issue):
    first = issue()
    daemon = serve("--tls-certificate-file", tmp_path / "server.pem")
    assert accepts(daemon, first) == (True, True)
    assert daemon.export(SMALL).code() is CODE.UNAVAILABLE
    second = issue()
    assert (accepts(daemon, second), accepts(daemon, first)) == ((True, True), (False, False))
    (tmp_path / "server.pem").write_text("half written")
    assert accepts(daemon, second) == (True, True)


def test_unfinished_tls_handshakes_are_limited_and_keep_nobody_out(serve, tmp_path, issue):
    authority = issue()
    hook = "from batchproc.daemon import http; http.HANDSHAKE_SECONDS = 600"
    flags = ("--tls-certificate-file", tmp_path / "server.pem", "--read-timeout-millis", 600_000)
    daemon = serve(*flags, "--max-connections", 2, command=hooked(hook))
    with RawClient(daemon) as oldest, RawClient(daemon), RawClient(daemon):
        assert oldest.is_closed()
        assert accepts(daemon, authority) == (True, True)
        assert daemon.stop() == 0


def test_mutual_tls_takes_only_clients_of_the_named_authority(serve, tmp_path, issue):
    authority, clients = issue(), trustme.CA()
    clients.cert_pem.write_to_path(tmp_path / "ca.pem")
    daemon = serve(
        "--tls-certificate-file", tmp_path / "server.pem", "--tls-client-ca-file", tmp_path / "ca.pem"
    )
    assert accepts(daemon, authority, clients.issue_cert("client")) == (True, True)
    assert accepts(daemon, authority, authority.issue_cert("stranger")) == (False, False)
    assert accepts(daemon, authority) == (False, False)


def test_parallel_large_requests_cannot_overfill_a_stalled_queue(serve, backend):
    """They are small on the wire: what counts is their size decompressed, and what is in flight."""
    backend.hold()
    daemon = serve("--to", backend.url, "--max-memory-bytes", "16MiB", store="memory")
    body = gzip.compress(request_of(["a"] * 50, padding=100_000))

    def is_taken(n):
        if n % 2:
            return daemon.export(body).code() is CODE.OK
        return daemon.post(body, headers={"Content-Encoding": "gzip"}).status == 200

    with ThreadPoolExecutor(12) as threads:
        taken = sum(threads.map(is_taken, range(24)))
    assert taken in (2, 3)
    assert daemon.status()["requests"]["refused_by_reason"] == {"store_full": 24 - taken}
    backend.release()
    backend.wait_for(50 * taken)
