import datetime
import errno
import os
import socket

import pytest
import trustme

from batchproc.otlp.streams import SocketStream
from batchproc.signals import Signal
from tests.cli.running import HOSTILE, assert_plain, run, to
from tests.support.backend import PROTOCOLS, Backend, Reply, Tls
from tests.support.sending import Proxy, answering

each_protocol = pytest.mark.parametrize("protocol", PROTOCOLS)


def problem(*arguments, env=None):
    """Run `check` for traces alone, and return what it found."""
    result = run("check", "--json", "--signal", "traces", *arguments, env=env)
    (found,) = result.json["destinations"]
    assert result.code == (3 if found["problem"] else 0)
    return found["problem"], found["advice"]


@pytest.fixture
def ca(tmp_path):
    authority = trustme.CA()
    authority.file = tmp_path / "ca.pem"
    authority.cert_pem.write_to_path(authority.file)
    return authority


def test_a_working_destination_gets_one_empty_request_for_each_signal(each_backend, isolated):
    result = run("check", *to(each_backend))
    assert result.code == 0
    assert f"OK {each_backend.url} (traces, logs, metrics)" in result.out
    assert sorted((x.signal, x.body) for x in each_backend.requests) == [(signal, b"") for signal in Signal]
    assert list(isolated.iterdir()) == []


def test_settings_are_shown_with_their_sources(backend, tmp_path):
    (config := tmp_path / "daemon.toml").write_text(f'to = "{backend.url}"\nworkers = 2')
    shown = run("check", "--config", config, "--json", env={"BATCHPROC_SYNC": "interval"}).json["settings"]
    assert shown["workers"] == {"value": "2", "source": f"workers in {config}"}
    assert shown["sync"] == {"value": "interval", "source": "BATCHPROC_SYNC"}
    assert shown["compression"] == {"value": "gzip", "source": ""}


@pytest.mark.parametrize("form", [(), ("--json",)])
@pytest.mark.parametrize("kind", ["daemon", "application"])
def test_secrets_are_masked_even_when_the_backend_repeats_them(backend, kind, form):
    backend.reply = lambda request: Reply.unauthorized(f"{HOSTILE} {request.headers['key']} {request.path}")
    url = backend.url.replace("//", "//me:hidden-1@") + "/?token=hidden-2"
    env = (
        {"BATCHPROC_TO": url, "BATCHPROC_HEADER": "key=hidden-3", "BATCHPROC_TOKEN": "hidden-4"}
        if kind == "daemon"
        else {
            "OTEL_EXPORTER_OTLP_ENDPOINT": url,
            "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf",
            "OTEL_EXPORTER_OTLP_HEADERS": "key=hidden-3",
        }
    )
    result = run("check", *form, env=env)
    assert result.code == 3
    assert "hidden" not in result.words
    assert "The credentials were refused" in result.words
    assert_plain(result)


def test_missing_credentials_are_explained(each_backend):
    each_backend.reply = lambda _: Reply.unauthorized()
    assert problem(*to(each_backend)) == (
        "authentication",
        "No credentials were sent. Give the backend's key in --header.",
    )


def test_the_other_protocols_port_is_recognized_without_sending_it_secrets(each_backend):
    (wrong,) = set(PROTOCOLS) - {each_backend.protocol}
    kind, advice = problem("--to", each_backend.url, "--protocol", wrong, "--header", "key=secret")
    assert kind == "protocol"
    assert f"Set --protocol {each_backend.protocol}," in advice
    assert [request.headers.get("key") for request in each_backend.requests] == [None]


def test_an_application_is_told_which_variable_to_set(backend):
    kind, advice = problem(env={"OTEL_EXPORTER_OTLP_ENDPOINT": backend.url})  # gRPC, as in the SDK
    assert kind == "protocol"
    assert "OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf" in advice


def test_only_the_signals_that_an_application_has_an_endpoint_for_are_tried(backend):
    env = {"OTEL_EXPORTER_OTLP_LOGS_ENDPOINT": f"{backend.url}/logs", "OTEL_EXPORTER_OTLP_PROTOCOL": "http"}
    assert run("check", env=env).code == 0
    assert [request.path for request in backend.requests] == ["/logs"]


def test_a_refused_connection_is_explained(each_backend):
    each_backend.stop()
    kind, advice = problem(*to(each_backend))
    assert kind == "refused"
    assert f"Nothing is listening at 127.0.0.1:{each_backend.port}" in advice


def test_a_name_that_does_not_resolve_is_explained(monkeypatch):
    def no_such_name(*_, **__):  # a real look-up would leave this machine
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", no_such_name)
    kind, advice = problem("--to", "http://backend.invalid:4318")
    assert kind == "dns"
    assert "The name backend.invalid does not resolve" in advice


@pytest.mark.parametrize("number", [errno.ENETUNREACH, errno.EHOSTUNREACH])
def test_a_host_with_no_route_is_explained(each_backend, monkeypatch, number):
    def no_route(*_, **__):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(SocketStream, "connect", no_route)
    assert problem(*to(each_backend))[0] == "network"


@pytest.mark.parametrize(("protocol", "scheme"), [("grpc", "http"), ("http", "http"), ("http", "https")])
def test_a_proxy_that_refuses_is_named(backend, protocol, scheme):
    with Proxy(b"HTTP/1.1 407 Login\r\ncontent-length: 0\r\n\r\n") as proxy:
        env = {"http_proxy": proxy.url, "https_proxy": proxy.url}
        kind, advice = problem("--to", backend.url.replace("http", scheme), "--protocol", protocol, env=env)
    assert kind == "proxy"
    assert proxy.url in advice


def test_a_redirect_is_named_and_not_followed(backend):
    backend.reply = lambda _: Reply(307, headers={"location": f"{backend.url}/elsewhere"})
    assert problem(*to(backend))[0] == "redirect"
    assert len(backend.requests) == 1


@each_protocol
def test_certificate_files_that_do_not_load_are_explained(protocol, ca):
    ca.file.write_text("not PEM")
    with Backend(protocol, tls=Tls(ca)) as backend:
        assert problem(*to(backend), "--certificate-file", ca.file)[0] == "tls_files"


@each_protocol
def test_tls_faults_are_told_apart(protocol, ca):
    with Backend(protocol, tls=Tls(ca)) as backend:
        assert problem(*to(backend))[0] == "tls_trust"
        assert problem(*to(backend), "--certificate-file", ca.file)[0] is None
        plain = backend.url.replace("https", "http")
        assert problem("--to", plain, "--protocol", protocol) == (
            "tls_mismatch",
            "This port uses TLS. Start the endpoint with https://.",
        )
    with Backend(protocol, tls=Tls(ca, names=("elsewhere.invalid",))) as backend:
        assert problem(*to(backend), "--certificate-file", ca.file)[0] == "tls_name"
    with Backend(protocol, tls=Tls(ca, client_ca=ca)) as backend:
        assert problem(*to(backend), "--certificate-file", ca.file)[0] == "tls_client"


def test_an_expired_certificate_is_explained(ca):
    issue, past = ca.issue_cert, datetime.datetime(2020, 1, 1)
    ca.issue_cert = lambda *names: issue(*names, not_after=past)
    with Backend(tls=Tls(ca)) as backend:
        assert problem(*to(backend), "--certificate-file", ca.file)[0] == "tls_dates"


def test_tls_to_a_plain_port_is_explained_and_no_secret_goes_in_the_clear(each_backend):
    url = each_backend.url.replace("http://", "https://me:secret@")
    kind, advice = problem(
        "--to",
        url,
        "--protocol",
        each_backend.protocol,
        "--header=key=secret",
        "--export-timeout-millis=2000",
    )
    assert (kind, advice) == ("tls_mismatch", "This port has no TLS. Start the endpoint with http://.")
    (request,) = each_backend.requests
    assert not {"key", "authorization"} & request.headers.keys()


@pytest.mark.parametrize(
    ("reply", "kinds"),
    [
        (Reply(404, "UNIMPLEMENTED"), ("signal", "path")),
        (Reply.unavailable(), ("unavailable",) * 2),
        (Reply.bad_request(), ("rejected",) * 2),
    ],
)
def test_other_answers_are_explained(each_backend, reply, kinds):
    each_backend.reply = lambda _: reply
    assert problem(*to(each_backend))[0] == kinds[PROTOCOLS.index(each_backend.protocol)]


def test_a_backend_that_never_answers_is_a_timeout(backend):
    backend.hold()
    assert problem(*to(backend), "--export-timeout-millis", 200)[0] == "timeout"


def test_a_web_server_is_not_taken_for_a_backend():
    page = b"HTTP/1.1 200 OK\r\ncontent-type: text/html\r\ncontent-length: 6\r\n\r\n<html>"
    with answering(page) as server:
        assert problem("--to", f"http://127.0.0.1:{server.port}")[0] == "not_otlp"
