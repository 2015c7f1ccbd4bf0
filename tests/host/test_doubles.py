"""Mocks, cassettes, blocked sockets and fake filesystems affect us as they do the stock processor."""

import itertools
from unittest import mock

import pytest

from tests.host.comparing import compare, run
from tests.support.app import eventually
from tests.support.backend import Reply
from tests.support.spools import leave_backlog

START = "provider, tracer = traced(batch_processor(http_exporter()))\n"
HELPERS = """
from unittest import mock
def send(name):
    tracer.start_span(name).end()
    provider.force_flush()
"""


@pytest.mark.parametrize(
    ("built", "options"),
    [("inside", "ignore_localhost=True"), ("outside", ""), ("inside", "record_mode='none'")],
)
def test_a_cassette_records_ignores_or_refuses_our_requests(built, options, tmp_path):
    pytest.importorskip("vcr")
    program = f"""
import vcr
{START if built == "outside" else ""}
with vcr.use_cassette({str(tmp_path)!r} + f"/{{OURS}}.yaml", {options}) as cassette:
    {START if built == "inside" else ""}
    send("during")
    print(len(cassette))
send("after")
"""
    refuses = "none" in options
    ours = compare(HELPERS + program, withheld=["during"] if refuses else [])
    assert ours.names == (["after"] if refuses else ["during", "after"])


def test_responses_answers_in_the_backend_s_place():
    pytest.importorskip("responses")
    program = """
import responses
send("before")
with responses.RequestsMock(assert_all_requests_are_fired=False) as fake:
    fake.post(URL + "/v1/traces")
    send("during")
    print([b"during" in call.request.body for call in fake.calls])
send("after")
"""
    compare(HELPERS + START + program)


def test_what_responses_refuses_is_not_sent_once_the_mock_has_ended():
    pytest.importorskip("responses")
    program = """
import responses
with responses.RequestsMock():
    send("during")
send("after")
"""
    ours = compare(HELPERS + START + program, env={"OTEL_EXPORTER_OTLP_TIMEOUT": "1"})
    assert ours.names == ["after"]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("requests.Session.request", "return_value=mock.Mock(status_code=200, ok=True)"),
        ("requests.Session.post", "return_value=mock.MagicMock(status_code=200, ok=True)"),
        ("urllib3.HTTPConnectionPool.urlopen", "side_effect=AssertionError, autospec=True"),
    ],
)
def test_a_mock_gets_the_calls_that_stock_would_make(name, options):
    program = f"""
with mock.patch({name!r}, {options}) as fake:
    send("during")
send("after")
print(fake.call_count)
"""
    stock, ours = (run(HELPERS + START + program, ours=which) for which in (False, True))
    assert (ours.code, ours.out, ours.names) == (0, stock.out, stock.names), ours.err


@pytest.mark.parametrize(
    ("block", "exporter"),
    [
        ("socket_allow_hosts(['127.0.0.2'])", "http_exporter()"),
        ("disable_socket()", "Destination(URL) if OURS else http_exporter()"),
    ],
)
def test_pytest_socket_s_block_is_honoured_and_reported(block, exporter):
    pytest.importorskip("pytest_socket")
    program = f"""
import pytest_socket
from batchproc import Destination
provider, tracer = traced(batch_processor({exporter}))
pytest_socket.{block}
send("blocked")
pytest_socket.pytest_runtest_teardown()
send("after")
"""
    ours = compare(HELPERS + program, withheld=["blocked"])
    assert "dropped 1 span" in ours.err and "BlockedError" in ours.err


def test_a_block_does_not_cost_another_process_s_backlog(app, backend):
    names = leave_backlog(app, backend, 3)
    with mock.patch("socket.socket.connect", side_effect=RuntimeError("blocked")) as connect:
        blocked = app(backend.destination())
        blocked.end("blocked")
        eventually(lambda: connect.called)
        blocked.shutdown()
    assert (blocked.stats().dropped, blocked.stats().handed_over) == ({"rejected": 1}, 3)
    app(backend.destination()).end("later")
    eventually(lambda: set(backend.names) >= set(names))


@pytest.mark.parametrize("built", ["inside", "outside"])
def test_a_fake_filesystem_neither_stops_delivery_nor_gets_our_files(built):
    pytest.importorskip("pyfakefs")
    add = "provider.add_span_processor(batch_processor(http_exporter()))"
    program = f"""
from pyfakefs.fake_filesystem_unittest import Patcher
import batchproc, opentelemetry.exporter.otlp.proto.http.trace_exporter, opentelemetry.sdk.trace.export
provider = opentelemetry.sdk.trace.TracerProvider()  # an older SDK needs the real files for this
tracer = provider.get_tracer("host")
{add if built == "outside" else ""}
with Patcher():
    before = set(os.listdir("/")), os.path.exists(os.environ["XDG_STATE_HOME"])
    {add if built == "inside" else ""}
    send("during")
    print(before == (set(os.listdir("/")), os.path.exists(os.environ["XDG_STATE_HOME"])))
send("after")
"""
    ours = compare(HELPERS + program)
    assert ours.names == ["during", "after"]
    assert ("pyfakefs has replaced" in ours.err) == (built == "inside")


def test_a_backlog_on_disk_is_delivered_under_a_fake_filesystem():
    pytest.importorskip("pyfakefs")
    program = f"""
import glob
from pyfakefs.fake_filesystem_unittest import Patcher
{START}
tracer.start_span("stored").end()
while not provider.force_flush(50):
    if glob.glob(os.environ["XDG_STATE_HOME"] + "/**/*.batch", recursive=True):
        with Patcher():
            provider.force_flush()
"""
    replies = itertools.chain([Reply.unavailable(2)], itertools.repeat(None))
    ours = run(program, reply=lambda _: next(replies))
    assert (ours.code, ours.names) == (0, ["stored"]) and "spool" not in ours.err, ours.err
