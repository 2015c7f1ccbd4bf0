"""Transport faults as an application meets them."""

import time
from email.utils import formatdate

import pytest
import requests
import trustme

from batchproc import Destination
from tests.support.app import eventually
from tests.support.backend import PROTOCOLS, Backend, Reply, Tls
from tests.support.sending import Proxy, write_identity, write_roots


@pytest.fixture
def start(app):
    return lambda exporter: app(exporter, spool="off", schedule_delay_millis=10)


@pytest.mark.parametrize("through", ["destination", "exporter"])
def test_the_backlog_arrives_after_the_collector_restarts(start, backend, through):
    application = start(getattr(backend, through)())
    application.end("before")
    assert application.flush()
    backend.stop()
    application.end("during")
    eventually(lambda: application.stats().retried)
    backend.start()
    application.end("after")
    backend.wait_for(3)
    assert sorted(backend.names) == ["after", "before", "during"]


@pytest.mark.parametrize(
    ("protocol", "make_reply"),
    [
        ("grpc", lambda: Reply.throttled(1)),
        ("http/protobuf", lambda: Reply.throttled(1)),
        ("http/protobuf", lambda: Reply(http=503, headers={"Retry-After": formatdate(time.time() + 2.1)})),
    ],
    ids=["retry-info", "seconds", "date"],
)
def test_a_requested_delay_holds_for_every_worker_and_loses_nothing(start, protocol, make_reply):
    with Backend(protocol) as backend:
        backend.reply = lambda request: make_reply() if request is backend.requests[0] else None
        application = start(backend.destination())
        application.end("throttled")
        eventually(lambda: application.stats().retried)
        application.end("later")
        backend.wait_for(2)
    first, *others = backend.requests
    assert min(request.time for request in others) >= first.time + 1
    assert sorted(backend.names) == ["later", "throttled"]


def test_a_partial_rejection_is_counted_reported_and_not_resent(app, backend, logged):
    backend.reply = lambda _: Reply.partial(1, "span too old")
    application = app(backend.destination(), spool="off")
    application.burst(3)
    assert not application.flush()
    backend.reply = lambda _: Reply(body=b"\n\x00")
    application.end()
    assert application.flush()
    application.shutdown()
    stats = application.stats()
    assert (stats.exported, sum(stats.dropped.values()), len(backend.spans)) == (3, 1, 4)
    assert "span too old" in logged()


def test_a_short_lived_token_is_refreshed_without_a_failure(start, backend):
    tokens = iter(["first", "first", "second"])
    application = start(backend.destination(headers=lambda: {"token": next(tokens)}))
    for valid in ("first", "second"):
        backend.reply = lambda request, valid=valid: (
            None if request.headers["token"] == valid else Reply.unauthorized()
        )
        application.end(valid)
        assert application.flush()
    assert (backend.names, len(backend.requests), application.stats().retried) == (["first", "second"], 3, 0)


def test_a_supplied_session_signs_every_request(start):
    session = requests.Session()
    with Backend() as backend:
        application = start(backend.exporter(session=session))
        for token in ("first", "second"):
            session.headers["token"] = token
            application.end()
            assert application.flush()
    assert [request.headers["token"] for request in backend.requests] == ["first", "second"]
    assert application.stats().path == "native"


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_rotated_certificates_are_picked_up_while_running(start, protocol, tmp_path):
    ca, old, new = trustme.CA(), trustme.CA(), trustme.CA()
    with Backend(protocol, tls=Tls(ca, old)) as backend:
        files = write_identity(tmp_path, old)
        application = start(backend.destination(certificate_file=write_roots(tmp_path, ca), **files))
        application.end("old")
        assert application.flush()
        backend.stop()
        backend.tls = Tls(ca, new)
        backend.start()
        application.end("new")
        eventually(lambda: application.stats().retried)
        write_identity(tmp_path, new)
        backend.wait_for(2)
    assert backend.names == ["old", "new"]


def test_one_processor_uses_a_proxy_while_another_does_not(start, backend):
    with Proxy() as proxy:
        for name, url in (("proxied", proxy.url), ("direct", None)):
            application = start(Destination(backend.url, protocol=backend.protocol, proxy=url))
            application.end(name)
            assert application.flush()
    assert (backend.names, len(proxy.heads)) == (["proxied", "direct"], 1)
