"""Trust, client certificates and their rotation."""

import ssl
import time

import grpc
import pytest
import trustme

from batchproc.otlp.sender import Outcome
from tests.support.backend import PROTOCOLS, Backend, Tls
from tests.support.sending import (
    Proxy,
    opened,
    payload,
    provide_credentials,
    send_once,
    target_for,
    write_identity,
    write_roots,
)

CA, CLIENTS, OTHER = trustme.CA(), trustme.CA(), trustme.CA()


@pytest.fixture
def roots(tmp_path):
    return write_roots(tmp_path, CA)


@pytest.fixture(params=PROTOCOLS)
def mutual(request):
    with Backend(request.param, tls=Tls(CA, CLIENTS)) as backend:
        yield backend


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("tls", [Tls(OTHER), Tls(CA, names=("elsewhere.test",))], ids=["authority", "name"])
def test_nothing_goes_to_a_server_with_the_wrong_certificate(protocol, tls, roots):
    with Backend(protocol, tls=tls) as backend:
        answers = [send_once(backend.destination(**options)) for options in ({}, {"certificate_file": roots})]
    assert {(a.outcome, a.code) for a in answers} == {(Outcome.UNREACHABLE, "SSLCertVerificationError")}
    assert not backend.requests


def test_a_client_certificate_from_variables_is_shown_only_to_their_endpoint(mutual, roots, env, tmp_path):
    files = write_identity(tmp_path, CLIENTS)
    env(ENDPOINT=mutual.url, PROTOCOL=mutual.protocol, CERTIFICATE=roots)
    env(CLIENT_CERTIFICATE=files["client_certificate_file"], TRACES_CLIENT_KEY=files["client_key_file"])
    assert send_once(mutual.destination(certificate_file=roots)).outcome in (
        Outcome.UNREACHABLE,
        Outcome.RETRY,
    )
    assert send_once(target_for(None), "x" * (1 << 20)).outcome is Outcome.DELIVERED


def test_the_last_valid_pair_serves_during_a_half_finished_swap(mutual, roots, tmp_path, logged):
    target = target_for(mutual.destination(certificate_file=roots, **write_identity(tmp_path, CLIENTS)))
    first_identity = target.identity()
    send_once(target, "old")
    leaf = OTHER.issue_cert("client.test")
    leaf.cert_chain_pems[0].write_to_path(tmp_path / "client.pem")
    send_once(target, "mismatched")
    (tmp_path / "client.key").unlink()
    send_once(target, "missing")
    leaf.private_key_pem.write_to_path(tmp_path / "client.key")
    mutual.stop()
    mutual.tls = Tls(CA, OTHER)
    mutual.start()
    send_once(target, "new")
    assert mutual.names == ["old", "mismatched", "missing", "new"]
    assert "keeping the previous TLS certificates" in logged()
    assert None is not first_identity != target.identity()


def test_a_live_connection_is_replaced_after_a_rotation(mutual, roots, tmp_path):
    with opened(mutual.destination(certificate_file=roots, **write_identity(tmp_path, CLIENTS))) as sender:
        sender.send(payload(), ())
        write_identity(tmp_path, CLIENTS)
        deadline = time.monotonic() + 30
        while mutual.requests[-1].peer == mutual.requests[0].peer:
            assert time.monotonic() < deadline
            time.sleep(0.1)
            assert sender.send(payload(), ()).outcome is Outcome.DELIVERED


def test_files_that_are_not_certificates_are_explained(mutual):
    answer = send_once(mutual.destination(certificate_file=__file__))
    assert answer.outcome is Outcome.UNREACHABLE
    assert "cannot load the TLS certificates" in answer.detail


@pytest.mark.parametrize(
    ("mutual", "proxy_tls"),
    [("grpc", False), ("http/protobuf", False), ("http/protobuf", True)],
    indirect=["mutual"],
)
def test_tls_passes_through_a_proxy_unread(mutual, roots, tmp_path, env, proxy_tls):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    CA.issue_cert("127.0.0.1").configure_cert(context)
    env("", SSL_CERT_FILE=roots)
    with Proxy(context=context if proxy_tls else None) as proxy:
        files = write_identity(tmp_path, CLIENTS)
        send_once(mutual.destination(proxy=proxy.url, headers={"key": "hunter2"}, **files))
    assert mutual.names == ["span"]
    assert proxy.heads[0].startswith(f"CONNECT 127.0.0.1:{mutual.port} ")
    assert "hunter2" not in proxy.heads[0]


def test_grpc_refuses_a_proxy_that_it_cannot_use_or_warns_of_one_in_a_variable(env, logged):
    with Backend("grpc") as backend, Proxy() as proxy:
        url = proxy.url.replace("http", "https")
        with pytest.raises(ValueError, match="only an http:// one"):
            target_for(backend.destination(proxy=url))
        env("", https_proxy=url)
        assert send_once(backend.destination()).outcome is Outcome.DELIVERED
    assert "ignoring https_proxy" in logged()


def test_a_credential_provider_supplies_the_channel_credentials(env, tmp_path, monkeypatch):
    tls, token = grpc.ssl_channel_credentials(CA.cert_pem.bytes()), grpc.access_token_call_credentials("t")
    provide_credentials(tmp_path, monkeypatch, grpc.composite_channel_credentials(tls, token))
    env("OTEL_PYTHON_EXPORTER_OTLP_", GRPC_CREDENTIAL_PROVIDER="mine")
    with Backend("grpc", tls=Tls(CA)) as backend:
        env(ENDPOINT=backend.url)
        send_once(target := target_for(None))
    assert backend.requests[0].headers["authorization"] == "Bearer t"
    assert target.identity() is None
