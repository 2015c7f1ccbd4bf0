"""How arguments and variables turn into a target."""

import subprocess
import sys

import pytest
import requests

from batchproc.otlp.destination import Destination, resolve
from batchproc.otlp.sender import Outcome
from batchproc.signals import Signal
from tests.support.backend import Backend
from tests.support.sending import Proxy, opened, provide_credentials, send_once, target_for

GRPC, HTTP = "grpc", "http/protobuf"


@pytest.mark.parametrize(
    ("endpoint", "protocol", "name"),
    [
        ("http://host:4317", GRPC, "http://host:4317"),
        ("https://host:4317/ignored", GRPC, "https://host:4317"),
        ("http://host:4318", HTTP, "http://host:4318/v1/traces"),
        (" HTTPS://Host/otlp/ \r\n", HTTP, "https://host/otlp/v1/traces"),
        ("https://host/v1/traces", HTTP, "https://host/v1/traces"),
        ("https://host/v1/logs/", HTTP, "https://host/v1/traces"),
        ("localhost:4317", GRPC, "http://localhost:4317"),
        ("localhost.example:4317", GRPC, "https://localhost.example:4317"),
        ("[::1]:4318", HTTP, "http://[::1]:4318/v1/traces"),
        ("https://bücher.example", HTTP, "https://xn--bcher-kva.example/v1/traces"),
        ("unix:///run/otel.sock", GRPC, "unix:/run/otel.sock"),
    ],
)
def test_the_endpoint_decides_protocol_and_url(endpoint, protocol, name):
    target = target_for(Destination(endpoint))
    assert (target.protocol, target.name) == (protocol, name)


@pytest.mark.parametrize(
    ("variables", "protocol", "name"),
    [
        ({}, GRPC, "http://localhost:4317"),
        ({"ENDPOINT": "", "PROTOCOL": " ", "INSECURE": ""}, GRPC, "http://localhost:4317"),
        ({"PROTOCOL": " HTTP/Protobuf\r"}, HTTP, "http://localhost:4318/v1/traces"),
        ({"ENDPOINT": "http://host:9"}, GRPC, "http://host:9"),
        ({"ENDPOINT": "host:9"}, GRPC, "https://host:9"),
        ({"ENDPOINT": "host:9", "INSECURE": "True "}, GRPC, "http://host:9"),
        ({"ENDPOINT": "https://host:9", "INSECURE": "true"}, GRPC, "https://host:9"),
        ({"ENDPOINT": "http://host/a/", "PROTOCOL": HTTP}, HTTP, "http://host/a/v1/traces"),
        ({"ENDPOINT": "http://a", "TRACES_ENDPOINT": "http://b/c", "PROTOCOL": HTTP}, HTTP, "http://b/c"),
        (
            {"PROTOCOL": HTTP, "TRACES_PROTOCOL": GRPC, "LOGS_ENDPOINT": "http://b"},
            GRPC,
            "http://localhost:4317",
        ),
    ],
)
def test_variables_decide_when_there_is_no_destination(env, variables, protocol, name):
    env(**variables)
    target = target_for(None)
    assert (target.protocol, target.name) == (protocol, name)


@pytest.mark.parametrize("signal", Signal)
def test_each_signal_reaches_its_own_service(backend, signal):
    with opened(resolve(backend.destination(), signal)) as sender:
        assert sender.send(b"", ()).outcome is Outcome.DELIVERED
    service = ("trace.v1.Trace", "logs.v1.Logs", "metrics.v1.Metrics")[signal]
    paths = {GRPC: f"/opentelemetry.proto.collector.{service}Service/Export", HTTP: f"/v1/{signal.label}"}
    assert backend.requests[0].path == paths[backend.protocol]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"endpoint": " "}, "endpoint is empty"),
        ({"endpoint": 4317}, "endpoint must be text"),
        ({"endpoint": "ftp://u:hunter2@host"}, "must start with http"),
        ({"endpoint": "http://u:hunter2@host:port"}, "invalid host or port"),
        ({"endpoint": "http://two words"}, "invalid host or port"),
        ({"protocol": "http/json"}, "grpc or http/protobuf"),
        ({"compression": "zstd"}, "gzip, deflate or none"),
        ({"headers": "key=hunter2"}, "mapping or a function"),
        ({"headers": {"key": "hunter2\r\nx: y"}}, "header key holds a line break"),
        ({"headers": {"key: hunter2": ""}}, "header name"),
        ({"headers": {"key": None}}, "header key must be text"),
        ({"timeout_millis": 0}, "positive"),
        ({"timeout_millis": float("nan")}, "positive"),
        ({"proxy": "ftp://u:hunter2@host"}, "proxy must start"),
        ({"endpoint": "https://host", "certificate_file": "absent.pem"}, "certificate_file: cannot read"),
        ({"endpoint": "https://host", "client_key_file": "-----BEGIN hunter2"}, "PEM text"),
        ({"endpoint": "https://host", "client_key_file": __file__}, "needs a client certificate"),
        ({"endpoint": "http://host", "certificate_file": __file__}, "needs an https:// endpoint"),
    ],
)
def test_a_bad_argument_is_named_without_its_secret(arguments, cause):
    with pytest.raises(ValueError, match=cause) as caught:
        target_for(Destination(**arguments))
    assert "hunter2" not in str(caught.value)


def test_names_and_reprs_hold_no_secret():
    destination = Destination(
        f"https://u:hunter2@host/{'hunter2' * 5}?key=hunter2", headers={"key": "hunter2"}
    )
    target = target_for(destination)
    assert "hunter2" not in f"{destination!r} {target!r} {target.name}"


def test_headers_from_variables_are_decoded_and_bad_entries_skipped(backend, env, logged):
    env(ENDPOINT=backend.url, PROTOCOL=backend.protocol, HEADERS="general=1")
    env(TRACES_HEADERS=" Key = a%20b%3D ,hunter2,, auth=Basic x%41==,split=a%0D%0Ab\r\n")
    send_once(target_for(None))
    headers = backend.requests[0].headers
    assert (headers["key"], headers["auth"]) == ("a b=", "Basic x%41==")
    assert not headers.keys() & {"general", "split"}
    assert "entry 2 of OTEL_EXPORTER_OTLP_TRACES_HEADERS" in logged()
    assert "hunter2" not in logged()


def test_an_explicit_endpoint_takes_credentials_from_variables_only_when_told_to(backend, env):
    env(HEADERS="key=theirs,other=theirs")
    send_once(backend.destination())
    send_once(backend.destination(inherit_environment=True, headers={"Other": "mine"}))
    assert [(r.headers.get("key"), r.headers.get("other")) for r in backend.requests] == [
        (None, None),
        ("theirs", "mine"),
    ]


def test_a_login_in_the_url_becomes_basic_authentication(backend):
    send_once(Destination(backend.url.replace("//", "//me:p%40ss@"), protocol=backend.protocol))
    assert backend.requests[0].headers["authorization"] == "Basic bWU6cEBzcw=="


@pytest.mark.parametrize(
    ("variable", "millis", "cap", "seconds"),
    [
        ("", None, None, 10),
        (" 2.5 ", None, 30, 2.5),
        ("5", 100, 30, 0.1),
        ("5", None, 1, 1),
        ("0", None, 30, 30),
    ],
)
def test_the_smallest_timeout_wins(env, variable, millis, cap, seconds):
    env(TIMEOUT=variable)
    assert resolve(Destination(timeout_millis=millis), Signal.LOGS, timeout=cap).timeout == seconds


@pytest.mark.parametrize(
    ("variables", "seconds", "warning"),
    [
        ({"TIMEOUT": "10000"}, 10000, "read as seconds in Python; did you mean 10?"),
        ({"TIMEOUT": "3", "TRACES_TIMEOUT": "5s"}, 3, "ignoring OTEL_EXPORTER_OTLP_TRACES_TIMEOUT=5s"),
        ({"COMPRESSION": "zip"}, 10, "ignoring OTEL_EXPORTER_OTLP_COMPRESSION=zip"),
    ],
)
def test_a_doubtful_variable_earns_a_warning(env, logged, variables, seconds, warning):
    env(**variables)
    assert target_for(None).timeout == seconds
    assert warning in logged()


def test_a_provided_session_keeps_its_own_proxy(env, tmp_path, monkeypatch):
    provide_credentials(tmp_path, monkeypatch, session := requests.Session())
    env("OTEL_PYTHON_EXPORTER_OTLP_", HTTP_CREDENTIAL_PROVIDER="mine")
    with Backend() as backend, Proxy() as proxy:
        session.proxies["http"] = proxy.url
        send_once(target_for(backend.destination(inherit_environment=True)))
    assert (backend.names, len(proxy.heads)) == (["span"], 1)


def test_a_credential_provider_supplies_the_session(env, tmp_path, monkeypatch):
    session = requests.Session()
    session.auth = ("me", "p@ss")
    provide_credentials(tmp_path, monkeypatch, session)
    env("OTEL_PYTHON_EXPORTER_OTLP_", HTTP_CREDENTIAL_PROVIDER="mine", GRPC_CREDENTIAL_PROVIDER="mine")
    with Backend() as backend:
        target = target_for(backend.destination(inherit_environment=True))
        send_once(target)
        send_once(backend.destination())
    assert [r.headers.get("authorization") for r in backend.requests] == ["Basic bWU6cEBzcw==", None]
    assert target.identity() is None
    with pytest.raises(ValueError, match="gave a Session, not a grpc"):
        target_for(None)
    env("OTEL_PYTHON_EXPORTER_OTLP_", GRPC_TRACES_CREDENTIAL_PROVIDER="absent")
    with pytest.raises(ValueError, match="no credential provider called 'absent'"):
        target_for(None)


def test_identity_differs_exactly_when_the_tenant_could():
    def identity(endpoint="https://host", **options):
        return target_for(Destination(endpoint, **options)).identity()

    assert identity() == identity("https://HOST:443/", compression="gzip", headers={"User-Agent": "x"})
    assert identity(headers={"a": "1", "B": "2"}) == identity(headers={"b": "2", "A": "1"})
    others = [
        "http://host",
        "https://host:1",
        "https://host/a",
        "https://host?a",
        "https://u:p@host",
        "https://b",
    ]
    headers = [{"a": "bc"}, {"ab": "c"}, {"a": "b"}]
    distinct = [identity(), *map(identity, others), *(identity(headers=h) for h in headers)]
    assert len(set(distinct) - {None}) == len(distinct)
    assert identity(headers=dict) is None


def test_identity_keeps_its_format_so_that_spools_outlive_upgrades():
    target = target_for(Destination("https://host", headers={"key": "k"}))
    assert target.identity() == b"13:http/protobuf5:https8:host:44310:/v1/traces0:0:3:key1:k"


def test_libraries_are_imported_by_resolve_and_never_by_a_send(backend):
    script = f"""
import sys
from batchproc.otlp.destination import Destination, Signal, resolve
assert not {{"grpc", "urllib3", "requests", "google.protobuf"}} & set(sys.modules)
targets = [
    resolve(Destination(url, protocol={backend.protocol!r}, compression="gzip"), Signal.TRACES)
    for url in ("http://localhost:{backend.port}", "https://localhost:{backend.port}")
]
before = set(sys.modules)
print([target.open().send(b"", ()).outcome.name for target in targets])
assert set(sys.modules) == before, set(sys.modules) - before
assert ("grpc" in before) == {backend.protocol == "grpc"}
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.stdout.strip(), result.stderr) == ("['DELIVERED', 'UNREACHABLE']", "")
