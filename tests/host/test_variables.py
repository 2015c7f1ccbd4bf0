"""No variable stops an application, and one that stock accepts works."""

import pytest
import trustme

import batchproc
from batchproc.settings.daemon import DECLARED
from tests.host.comparing import run
from tests.support import logs
from tests.support.backend import Backend, Tls


@pytest.fixture
def otlp(monkeypatch):
    for name in ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):
        monkeypatch.delenv(name, raising=False)

    def set_variables(**settings):
        for name, value in settings.items():
            monkeypatch.setenv(f"OTEL_EXPORTER_OTLP_{name}", str(value))

    return set_variables


def delivers(one):
    one.end()
    return one.flush()


@pytest.mark.parametrize("protocol", ["http/json", '"http/protobuf"'])
@pytest.mark.parametrize("quote", ["", '"', "'"])
def test_json_and_quoted_values_reach_the_endpoint(app, backend, otlp, protocol, quote):
    otlp(PROTOCOL=protocol, ENDPOINT=quote + backend.url + quote, HEADERS=f"{quote}key=k{quote}")
    assert delivers(app(None))
    assert backend.requests[0].headers["key"] == "k"


def test_an_unknown_protocol_is_decided_by_the_port(app, backend, otlp):
    otlp(PROTOCOL="thrift", ENDPOINT=backend.url)
    assert delivers(app(None))


def test_an_address_that_only_grpcio_understands_works(app, otlp):
    with Backend("grpc") as backend:
        otlp(ENDPOINT=f"ipv4:127.0.0.1:{backend.port}", INSECURE="true")
        assert delivers(app(None))


@pytest.mark.parametrize("endpoint", ["http://127.0.0.1:99999", "http://[", '""'])
def test_an_unusable_endpoint_falls_back_to_no_other(app, backend, otlp, endpoint):
    otlp(PROTOCOL=backend.protocol, ENDPOINT=backend.url, TRACES_ENDPOINT=endpoint, TIMEOUT=0.1)
    for given in (None, batchproc.Destination(compression="gzip")):
        one = app(given)
        assert not delivers(one)
        assert one.stats().dropped == {"export_failed": 1}
    assert not backend.requests


def test_a_certificate_file_may_appear_later(app, otlp, tmp_path):
    with Backend(tls=Tls(authority := trustme.CA())) as backend:
        otlp(PROTOCOL=backend.protocol, ENDPOINT=backend.url, CERTIFICATE=tmp_path / "ca.pem")
        otlp(CLIENT_KEY=tmp_path / "unused.pem")
        one = app(None)
        authority.cert_pem.write_to_path(tmp_path / "ca.pem")
        assert delivers(one)


@pytest.mark.parametrize(
    "variables",
    [
        {"OTEL_EXPORTER_OTLP_CERTIFICATE": "/absent.pem"},
        {"OTEL_EXPORTER_OTLP_CLIENT_KEY": "-----BEGIN hunter2"},
        {"OTEL_PYTHON_EXPORTER_OTLP_HTTP_CREDENTIAL_PROVIDER": "absent"},
        {"https_proxy": "ftp://me:hunter2@127.0.0.1:1"},
    ],
    ids=["certificate", "pasted-key", "provider", "proxy"],
)
def test_every_signal_starts_and_the_warning_names_the_variable(variables):
    program = f"""
    import batchproc
    os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"] = URL.replace("http:", "https:")
    batchproc.BatchSpanProcessor()
    batchproc.MetricExporter()
    if {logs.SUPPORTED}:
        batchproc.BatchLogRecordProcessor()
    """
    ours = run(program, env=variables | {"OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf"})
    assert (ours.code, next(iter(variables)) in ours.err, "hunter2" in ours.err) == (0, True, False), ours.err


def test_a_misspelt_name_earns_one_warning_and_the_daemon_s_names_none():
    names = [
        "MAX_QUEUE_SIZ",
        "NONSENSE",
        "TO",
        "MAX_REQUEST_BYTES",
        "SERVICE_HOST",
        "PORT_4317_TCP",
        "WORKERS",
    ]
    program = "batch_processor(http_exporter()), batch_processor(http_exporter())"
    assert run(program, env={f"BATCHPROC_{name}": "1" for name in names}).err.splitlines() == [
        "batchproc: ignoring BATCHPROC_MAX_QUEUE_SIZ; did you mean BATCHPROC_MAX_QUEUE_SIZE?",
        "batchproc: ignoring BATCHPROC_NONSENSE; batchproc has no such setting",
    ]


def test_the_library_knows_every_name_of_the_daemon():
    names = [*DECLARED, "distro"]
    ours = run("batch_processor(http_exporter())", env={f"BATCHPROC_{name.upper()}": " " for name in names})
    assert (ours.code, ours.err) == (0, "")


def test_metrics_take_no_priority(backend):
    with pytest.raises(TypeError, match="priority"):
        batchproc.MetricExporter(backend.destination(), priority=lambda _: "high")
