"""What the tests wait for at nginx, and what they require of the backends."""

from collections import Counter

from tests.backends.senders import lost

REFUSALS = 4


def wait_for_refusals(sender, nginx, status):
    """Wait until nginx has answered each signal with *status* several times. Nothing may be given up."""
    for kind in nginx.backends:
        stats = sender.wait_for_stats(
            lambda stats, kind=kind: lost(stats) or nginx.statuses(kind).count(status) >= REFUSALS, kind
        )
        assert not lost(stats), f"{kind.label} were given up: {stats['last_error']}"


def assert_stored_once(sender, nginx):
    """Every record that was sent reaches its backend, and none twice.

    No fault in these tests loses the answer to a stored request, so nothing excuses a duplicate.
    """
    for kind, backend in nginx.backends.items():
        stats = sender.settle(kind)
        stored, sent = Counter(backend.stored()), Counter(range(sender.sent))
        outcome = {"missing": (sent - stored).total(), "duplicates": (stored - sent).total()}
        assert outcome == {"missing": 0, "duplicates": 0}, f"{kind.label}: {outcome}, {stats}"
        assert not lost(stats), f"{kind.label}: {stats}"
        # Prometheus stores no duplicates. There, a repeated or overtaken collection shows as a 400.
        assert 400 not in nginx.statuses(kind)
