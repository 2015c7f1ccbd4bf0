"""A stock exporter's settings hold when we send in its place."""

import functools
import inspect
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version

import grpc
import pytest
import requests
import trustme
from opentelemetry.exporter.otlp.proto.http import Compression
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import ConsoleSpanExporter

from batchproc.otlp.sender import Outcome
from batchproc.sdk.stock_exporters import target_of
from batchproc.signals import Signal
from tests.support.backend import PROTOCOLS, Backend, Reply, Tls
from tests.support.sending import (
    Proxy,
    cancel_while_held,
    opened,
    payload,
    send_once,
    target_for,
    write_identity,
    write_roots,
)

SDK = int(version("opentelemetry-sdk").split(".")[1])
CA, CLIENTS = trustme.CA(), trustme.CA()
BALANCED = (("grpc.lb_policy_name", "round_robin"),)  # only grpcio can do this


def target_at(backend, **options):
    if unknown := options.keys() - inspect.signature(type(backend.exporter())).parameters.keys():
        pytest.skip(f"this SDK has no {unknown}")
    target = target_of(backend.exporter(**options), Signal.TRACES)
    assert target is not None
    return target


def is_opaque(backend):
    """An old gRPC exporter keeps nothing but its channel."""
    return backend.protocol == "grpc" and SDK < 37


@pytest.fixture
def http():
    with Backend() as backend:
        yield backend


@pytest.fixture
def rpc():
    with Backend("grpc") as backend:
        yield backend


@pytest.fixture
def backend(each_backend):
    return each_backend


@pytest.fixture(params=["session", "channel"])
def foreign(request):
    """A backend, and options that make us send through the user's session or through grpcio."""
    if request.param == "session":
        session = requests.Session()
        session.params = {"customised": "yes"}
        yield request.getfixturevalue("http"), {"session": session}
    else:
        yield request.getfixturevalue("rpc"), {} if SDK < 37 else {"channel_options": BALANCED}


@pytest.mark.parametrize("signal", Signal)
def test_the_exporter_of_each_signal_is_read_for_that_signal_alone(backend, signal):
    exporter = backend.exporter(signal, timeout=7)
    assert [other for other in Signal if target_of(exporter, other)] == [signal]
    assert (target_of(exporter, signal).timeout, target_of(exporter, signal, timeout=2).timeout) == (7, 2)
    with opened(target_of(exporter, signal)) as sender:
        assert sender.send(b"", ()).outcome is Outcome.DELIVERED
    assert backend.requests[0].signal is signal


@pytest.mark.parametrize("login", ["none", "url", "netrc"])
def test_we_send_the_headers_that_the_exporter_sends(backend, env, tmp_path, login):
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login me password secret\n")
    env("", NETRC=tmp_path / ("netrc" if login == "netrc" else "absent"))
    env(HEADERS="from-env=a%20b")
    options = {"headers": {"key": "value"}}
    if backend.protocol == "grpc":
        options["headers"]["raw-bin"] = b"\0\xff\n"
    else:
        user = "you:p%40ss@" if login == "url" else ""
        options |= {
            "endpoint": f"http://{user}127.0.0.1:{backend.port}/odd?a=b",
            "compression": Compression.Gzip,
        }
    exporter = backend.exporter(**options)
    (span := TracerProvider().get_tracer("t").start_span("span")).end()
    target = target_of(exporter, Signal.TRACES)
    exporter.export([span])  # it still works
    send_once(target)
    incidental = {"accept-encoding", "connection", "content-length", "user-agent"}
    stock, ours = (
        (r.path, {k: v for k, v in r.headers.items() if k not in incidental}) for r in backend.requests
    )
    assert ours == stock
    assert "OTel-OTLP-Exporter-Python" in backend.requests[1].headers["user-agent"] or SDK < 35


@pytest.mark.parametrize("version", [grpc.__version__, "1.999.0"])
@pytest.mark.parametrize("algorithm", [grpc.Compression.Gzip, grpc.Compression.Deflate])
def test_grpc_compression_holds(rpc, env, monkeypatch, algorithm, version):
    with Proxy() as proxy:
        env("", grpc_proxy=proxy.url)
        target = target_at(rpc, compression=algorithm)
        monkeypatch.setattr(grpc, "__version__", version)
        send_once(target, "x" * 100_000)
    assert rpc.names == ["x" * 100_000]
    assert 0 < proxy.relayed < 10_000


def test_grpc_compression_holds_where_grpcio_names_it_in_bytes(rpc, monkeypatch):
    def as_in_1_66(algorithm):
        return ((b"grpc.default_compression_algorithm", int(algorithm)),)

    monkeypatch.setattr(grpc._compression, "create_channel_option", as_in_1_66)
    assert target_at(rpc, compression=grpc.Compression.Gzip).compression == "gzip"


@pytest.mark.parametrize("option", [("grpc.default_compression_algorithm", 1), ("grpc.minimal_stack", 1)])
def test_a_channel_option_may_overrule_the_compression(rpc, option):
    send_once(target_at(rpc, compression=grpc.Compression.Gzip, channel_options=(option,)), "x" * 1000)
    assert rpc.names == ["x" * 1000]


@pytest.mark.parametrize("algorithm", ["identity", "deflate"])
def test_no_header_changes_the_compression_that_is_announced(rpc, algorithm):
    headers = {"grpc-internal-encoding-request": algorithm, "grpc-encoding": algorithm}
    send_once(target_at(rpc, compression=grpc.Compression.Gzip, headers=headers), "x" * 1000)
    assert rpc.names == ["x" * 1000]


def test_proxy_variables_hold(backend, env):
    with Proxy() as proxy:
        env("", http_proxy=proxy.url)
        backend.exporter().export([])
        by_stock = len(proxy.heads)  # none in the first 1.45 releases, over HTTP
        send_once(target_at(backend), "x" * 100_000)
        env("", no_proxy="127.0.0.1")
        send_once(target_at(backend), "x" * 200_000)
    assert by_stock == 1 or (SDK == 45 and backend.protocol != "grpc")
    # Bytes tell what went through, where connections do not: old exporters' channels may share one.
    assert (len(backend.names), proxy.relayed // 100_000) == (2, by_stock)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_certificates_from_variables_hold_and_rotate(protocol, env, tmp_path):
    files = write_identity(tmp_path, CLIENTS)
    env(CERTIFICATE=write_roots(tmp_path, CA))
    env(CLIENT_CERTIFICATE=files["client_certificate_file"], CLIENT_KEY=files["client_key_file"])
    with Backend(protocol, tls=Tls(CA, CLIENTS)) as backend:
        target = target_at(backend)
        assert send_once(target).outcome is Outcome.DELIVERED
        if not is_opaque(backend):
            backend.stop()
            backend.tls = Tls(CA, trustme.CA())
            write_identity(tmp_path, backend.tls.client_ca)
            backend.start()
            assert send_once(target).outcome is Outcome.DELIVERED


@pytest.mark.skipif(SDK == 45, reason="that exporter does not read the variable")
def test_the_requests_ca_bundle_holds(env, tmp_path):
    with Backend(tls=Tls(CA)) as backend:
        assert send_once(target_at(backend)).code == "SSLCertVerificationError"
        env("", REQUESTS_CA_BUNDLE=write_roots(tmp_path, CA))
        assert send_once(target_at(backend)).outcome is Outcome.DELIVERED


@pytest.mark.skipif(SDK != 45, reason="only that exporter trusts the system's authorities alone")
def test_we_trust_no_authority_that_the_exporter_does_not(monkeypatch, tmp_path):
    monkeypatch.setattr("certifi.where", lambda: write_roots(tmp_path, CA))
    with Backend(tls=Tls(CA)) as backend:
        assert send_once(target_at(backend)).code == "SSLCertVerificationError"


def test_grpc_credentials_hold_and_decide_the_identity():
    def tls(leaf):
        pair = (leaf.private_key_pem.bytes(), leaf.cert_chain_pems[0].bytes())
        return grpc.ssl_channel_credentials(CA.cert_pem.bytes(), *pair)

    alice, bob = CLIENTS.issue_cert("alice.test"), CLIENTS.issue_cert("bob.test")
    with_token = grpc.composite_channel_credentials(tls(alice), grpc.access_token_call_credentials("t"))
    with Backend("grpc", tls=Tls(CA, CLIENTS)) as backend:
        targets = [target_at(backend, credentials=c) for c in (tls(alice), tls(alice), tls(bob), with_token)]
        assert {send_once(target).outcome for target in targets} == {Outcome.DELIVERED}
    assert backend.requests[-1].headers["authorization"] == "Bearer t"
    first, again, other, opaque = (target.identity() for target in targets)
    assert opaque is None
    assert first is other is None if is_opaque(backend) else again == first != other


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_server_only_tls_has_the_identity_of_the_same_destination(protocol):
    with Backend(protocol, tls=Tls(CA)) as backend:
        expected = target_for(backend.destination(headers={"key": "k"})).identity()
        assert target_at(backend, headers={"key": "k"}).identity() == (
            None if is_opaque(backend) else expected
        )


def test_channel_options_hold(rpc):
    options = (("grpc.primary_user_agent", "mine"), ("grpc.max_send_message_length", 100))
    for extra in ((), BALANCED):
        target = target_at(rpc, channel_options=options + extra)
        assert [send_once(target, name).outcome for name in ("a", "b" * 100)] == [
            Outcome.DELIVERED,
            Outcome.TOO_LARGE,
        ]
    assert [request.headers["user-agent"].split()[0] for request in rpc.requests] == ["mine", "mine"]


def test_options_that_reroute_a_channel_hold_and_change_its_identity():
    credentials = grpc.ssl_channel_credentials(CA.cert_pem.bytes())
    with Backend("grpc", tls=Tls(CA, names=("other.test",))) as backend, Proxy() as proxy:
        plain, tuned, rerouted = (
            target_at(backend, credentials=credentials, channel_options=options)
            for options in (
                None,
                (("grpc.keepalive_time_ms", 10_000),),
                (("grpc.ssl_target_name_override", "other.test"), ("grpc.http_proxy", proxy.url)),
            )
        )
        assert [send_once(target).outcome for target in (plain, rerouted)] == [
            Outcome.UNREACHABLE,
            Outcome.DELIVERED,
        ]
    assert len(proxy.heads) == 1
    assert is_opaque(backend) or plain.identity() == tuned.identity() != rerouted.identity()


def test_retryable_codes_hold(rpc):
    rpc.reply = lambda request: Reply(grpc=request.names[0])
    target = target_at(rpc, retryable_error_codes=[grpc.StatusCode.INTERNAL])
    assert [send_once(target, code).outcome for code in ("INTERNAL", "ABORTED")] == [
        Outcome.RETRY,
        Outcome.DENIED,
    ]


def test_the_request_size_limit_holds(http):
    target = target_at(http, max_request_size=50)
    assert (target.max_request_bytes, send_once(target, "x" * 50).outcome) == (50, Outcome.TOO_LARGE)
    assert not http.requests


def test_a_session_that_its_owner_changes_later_is_really_used(http):
    session = requests.Session()
    target = target_at(http, session=session, headers={"key": "k"})
    session.auth = ("me", "hunter2")
    http.reply = lambda request: Reply.bad_request(request.headers["authorization"])
    assert send_once(target).detail == "HTTP 400: ***"
    assert http.requests[0].headers["key"] == "k"
    assert target.identity() is None


def test_a_custom_session_is_used_by_one_thread(http):
    threads = []

    class Recording(requests.Session):
        def request(self, *args, **kwargs):
            threads.append(threading.get_ident())
            return super().request(*args, **kwargs)

    target = target_at(http, session=Recording())
    with opened(target) as lasting, ThreadPoolExecutor(4) as pool:
        lasting.send(payload(), ())
        assert {answer.outcome for answer in pool.map(send_once, [target] * 20)} == {Outcome.DELIVERED}
    assert (len(threads), len(set(threads))) == (21, 1)


def test_sessions_and_channels_classify_answers_and_survive_a_restart(foreign):
    backend, options = foreign
    replies = {
        "a": Reply.throttled(3),
        "b": Reply.partial(1),
        "c": Reply.too_large(),
        "d": Reply(body=bytes(5 << 20)),
    }
    backend.reply = lambda request: replies.get(request.names[0])
    with opened(target_at(backend, **options)) as sender:
        a, b, c, d = (sender.send(payload(name), ()) for name in replies)
        assert (a.retry_after, b.rejected, c.outcome, d.code) == (3, 1, Outcome.TOO_LARGE, "ResponseTooLarge")
        backend.stop()
        outcomes = {sender.send(payload(), ()).outcome for _ in range(3)}
        assert outcomes <= {Outcome.RETRY, Outcome.UNREACHABLE if is_opaque(backend) else Outcome.RETRY}
        backend.start()
        assert is_opaque(backend) or sender.send(payload(), ()).outcome is Outcome.DELIVERED


def test_sessions_and_channels_time_out(foreign):
    backend, options = foreign
    backend.hold()
    assert send_once(target_at(backend, timeout=1, **options)).outcome is Outcome.TIMED_OUT


def test_sessions_and_channels_can_be_cancelled(foreign):
    backend, options = foreign
    answers = cancel_while_held(backend, target_at(backend, timeout=600, **options))
    assert [answer.code for answer in answers] == ["CANCELLED"] * 2


def test_an_exporter_that_may_behave_differently_is_left_alone(backend, monkeypatch):
    stock = type(backend.exporter())
    patched, closed = backend.exporter(), backend.exporter()
    patched.export = print
    closed.shutdown()
    subclass = type(stock.__name__, (stock,), {"__module__": stock.__module__, "export": print})(
        endpoint=backend.url
    )
    for exporter in (patched, closed, subclass, ConsoleSpanExporter(), None):
        assert target_of(exporter, Signal.TRACES) is None
    for owner, name in ((stock, "export"), (sys.modules[stock.__module__], "encode_spans")):
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, functools.wraps(getattr(owner, name))(lambda *_: None))
            assert target_of(backend.exporter(), Signal.TRACES) is None
    assert target_of(backend.exporter(), Signal.TRACES) is not None
