"""Whatever nginx refuses for a while, or for its size, reaches the backends exactly once."""

import contextlib

import pytest

from batchproc import Destination
from tests.backends.checks import assert_stored_once, wait_for_refusals
from tests.backends.nginx import KEY, KEY_HEADER
from tests.backends.senders import Library

pytestmark = [pytest.mark.backends, pytest.mark.timeout(300)]

NEW_KEY = "second-key"


def deliver_some(sender):
    """Open the connections, and leave no request in flight for the fault to cut off."""
    sender.send(100)
    sender.flush()


def build_backlog(sender):
    """Several batches of each signal."""
    for _ in range(8):
        sender.send(200)


def assert_recovers(sender, nginx):
    """Fresh data follows the backlog, and Prometheus would refuse the backlog if it were overtaken."""
    sender.send(100)
    assert_stored_once(sender, nginx)


@contextlib.contextmanager
def stopped(*services):
    for service in services:
        service.stop()
    yield
    for service in services:
        service.start()


def test_an_outage_of_the_backends(sender, nginx):
    deliver_some(sender)
    with stopped(*nginx.backends.values()):
        build_backlog(sender)
        wait_for_refusals(sender, nginx, 502)
    assert_recovers(sender, nginx)


def test_an_outage_of_nginx(sender, nginx):
    deliver_some(sender)
    with stopped(nginx):
        build_backlog(sender)
        for kind in nginx.backends:
            sender.wait_for_stats(lambda stats: stats["retried"], kind)
    assert_recovers(sender, nginx)


def test_a_spell_of_404(sender, nginx):
    deliver_some(sender)
    with nginx.without_routes():
        build_backlog(sender)
        wait_for_refusals(sender, nginx, 404)
    assert_recovers(sender, nginx)


def test_a_key_that_nginx_accepts_only_later(sender, nginx):
    """The sender starts with the refused key, so it has never seen this destination accept anything."""
    nginx.accept_only("earlier-key")
    build_backlog(sender)
    wait_for_refusals(sender, nginx, 401)
    nginx.accept_only(KEY)
    assert_recovers(sender, nginx)


def test_a_new_key_from_the_headers_function(nginx, protocol, closing):
    headers = {KEY_HEADER: KEY}
    destination = Destination(nginx.url(protocol), protocol=protocol, headers=headers.copy)
    library = Library(dict.fromkeys(nginx.backends, destination), closing)
    deliver_some(library)
    nginx.accept_only(NEW_KEY)
    build_backlog(library)
    wait_for_refusals(library, nginx, 401)
    headers[KEY_HEADER] = NEW_KEY
    assert_recovers(library, nginx)


def test_a_restart_of_the_daemon_with_a_new_key(daemon, nginx):
    deliver_some(daemon)
    nginx.accept_only(NEW_KEY)
    build_backlog(daemon)
    wait_for_refusals(daemon, nginx, 401)
    daemon.restart(NEW_KEY)
    assert_recovers(daemon, nginx)


def test_batches_over_client_max_body_size(sender, nginx):
    with stopped(nginx):
        nginx.max_body_size = "128k"
    sender.send(2000, padding=1500)

    assert_stored_once(sender, nginx)
    for kind in nginx.backends:
        assert 413 in nginx.statuses(kind)
