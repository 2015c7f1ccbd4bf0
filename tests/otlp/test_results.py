"""What each reply from a backend means for the batch."""

import gzip
import time
from email.utils import formatdate

import pytest
from google.rpc.error_details_pb2 import RetryInfo

from batchproc.otlp.destination import Destination
from batchproc.otlp.sender import Outcome
from tests.support.backend import Backend, Reply
from tests.support.sending import answering, send_once

DELIVERED, UNREACHABLE, RETRY, THROTTLED, TIMED_OUT, DENIED, TOO_LARGE, REFUSED = Outcome


def answer_to(reply, protocol="http/protobuf", **options):
    with Backend(protocol, reply=lambda _: reply) as backend:
        answer = send_once(backend.destination(**options))
    assert len(backend.requests) == 1
    return answer


def answer_to_bytes(*pieces):
    with answering(*pieces) as server:
        return send_once(Destination(f"http://127.0.0.1:{server.port}"))


@pytest.mark.parametrize(
    ("reply", "outcome", "retry_after", "rejected", "detail"),
    [
        (Reply(), DELIVERED, None, 0, ""),
        (Reply(body=b"\n\x00"), DELIVERED, None, 0, ""),
        (Reply.partial(2, "too old"), DELIVERED, None, 2, "too old"),
        (Reply.partial(0, "deprecated"), DELIVERED, None, 0, "deprecated"),
        (Reply.unavailable(), RETRY, None, 0, "try later"),
        (Reply.unavailable(0), RETRY, 0, 0, "try later"),
        (Reply.throttled(1.5), THROTTLED, 1.5, 0, "slow down"),
        (Reply.too_large(), TOO_LARGE, None, 0, "too large"),
        (Reply.unauthorized(), DENIED, None, 0, "bad credentials"),
        (Reply.bad_request("Rate exceeded"), THROTTLED, None, 0, "Rate exceeded"),
        (Reply.bad_request("naïve 100%"), REFUSED, None, 0, "naïve 100%"),
        (Reply(body=b"\xff\xff\xff"), DENIED, None, 0, "not OTLP"),
        (Reply.partial(1, "x" * (5 << 20)), DENIED, None, 0, "larger than 4 MiB"),
        (Reply(body=bytes(20 << 20)), DENIED, None, 0, "larger than 4 MiB"),
    ],
    ids=lambda value: "" if isinstance(value, Reply) else None,
)
def test_both_protocols_are_judged_alike(backend, reply, outcome, retry_after, rejected, detail):
    backend.reply = lambda _: reply
    answer = send_once(backend.destination())
    assert (answer.outcome, answer.retry_after, answer.rejected) == (outcome, retry_after, rejected)
    assert detail in answer.detail if detail else not answer.detail
    assert len(backend.requests) == 1


@pytest.mark.parametrize(
    ("outcome", "statuses"),
    [
        (DELIVERED, [200, 202, 204]),
        (RETRY, [502, 503, 504]),
        (THROTTLED, [429]),
        (DENIED, [260, 301, 302, 307, 308, 401, 402, 403, 404, 405, 408, 500, 501, 522]),
        (REFUSED, [400, 409, 422]),
    ],
)
def test_http_statuses_are_classified(outcome, statuses):
    answers = [answer_to(Reply(http=status)) for status in statuses]
    assert [(a.outcome, a.code) for a in answers] == [(outcome, str(status)) for status in statuses]


@pytest.mark.parametrize(
    ("outcome", "codes"),
    [
        (RETRY, ["CANCELLED", "ABORTED", "OUT_OF_RANGE", "UNAVAILABLE", "DATA_LOSS"]),
        (TIMED_OUT, ["DEADLINE_EXCEEDED"]),
        (THROTTLED, ["RESOURCE_EXHAUSTED"]),
        (DENIED, ["UNKNOWN", "NOT_FOUND", "PERMISSION_DENIED", "UNIMPLEMENTED", "INTERNAL"]),
        (REFUSED, ["INVALID_ARGUMENT", "FAILED_PRECONDITION"]),
    ],
)
def test_grpc_statuses_are_classified(outcome, codes):
    answers = [answer_to(Reply(grpc=code), "grpc") for code in codes]
    assert [(a.outcome, a.code) for a in answers] == [(outcome, code) for code in codes]


def test_a_variable_replaces_the_retryable_grpc_codes(env):
    env("OTEL_PYTHON_EXPORTER_OTLP_", GRPC_RETRYABLE_ERROR_CODES=" internal, UNKNOWN,")
    assert [answer_to(Reply(grpc=code), "grpc").outcome for code in ("INTERNAL", "ABORTED")] == [
        RETRY,
        DENIED,
    ]


def test_retry_info_is_also_read_where_the_stock_exporter_looks():
    trailers = {"google.rpc.retryinfo-bin": RetryInfo(retry_delay={"seconds": 7}).SerializeToString()}
    answer = answer_to(Reply(grpc="RESOURCE_EXHAUSTED", headers=trailers), "grpc")
    assert (answer.outcome, answer.retry_after) == (THROTTLED, 7)


def test_retry_after_may_be_a_date():
    due = int(time.time()) + 3600
    answer = answer_to(Reply(http=429, headers={"Retry-After": formatdate(due, usegmt=True)}))
    assert due - time.time() <= answer.retry_after <= 3600


@pytest.mark.parametrize(
    ("value", "seconds"),
    [("-5", 0), ("Sun Nov  6 08:49:37 1994", 0), ("soon", None), ("inf", None), ("nan", None)],
)
def test_an_odd_retry_after_is_harmless(value, seconds):
    assert answer_to(Reply(http=503, headers={"Retry-After": value})).retry_after == seconds


def test_a_redirect_names_its_target_without_the_query():
    answer = answer_to(
        Reply(http=302, headers={"Location": "https://u:hunter2@sso.test/login?token=hunter2"})
    )
    assert "redirected to https://sso.test/login;" in answer.detail


@pytest.mark.parametrize(
    ("kind", "body", "outcome", "rejected"),
    [
        ("text/html", b"", DENIED, 0),
        ("text/plain", b"\n<!doctype html>", DENIED, 0),
        ("text/plain", b"OK", DELIVERED, 0),
        ("application/json", b"{}", DELIVERED, 0),
        ("application/json", b'{"partialSuccess": {"rejectedSpans": "3"}}', DELIVERED, 3),
        ("application/x-protobuf", Reply.partial(1, "x" * 56).response(), DELIVERED, 1),  # starts with "\n<"
    ],
)
def test_a_200_counts_unless_it_is_plainly_not_otlp(kind, body, outcome, rejected):
    answer = answer_to(Reply(headers={"Content-Type": kind}, body=body))
    assert (answer.outcome, answer.rejected) == (outcome, rejected)


def test_a_compressed_answer_is_read_up_to_the_limit():
    def compressed(body):
        return answer_to(Reply(headers={"Content-Encoding": "gzip"}, body=gzip.compress(body)))

    assert compressed(Reply.partial(4).response()).rejected == 4
    assert compressed(bytes(16 << 20)).code == "ResponseTooLarge"


@pytest.mark.parametrize(
    ("wire", "outcome"),
    [
        (b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\n\n\x00\r\n0\r\n\r\n", DELIVERED),
        (b"HTTP/1.0 200 OK\r\n\r\n", DELIVERED),
        (b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 103 Hints\r\n\r\nHTTP/1.1 413 No\r\n\r\n", TOO_LARGE),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 20\r\n\r\n\n\x00", RETRY),
        (b"220 mail.test ready\r\n", RETRY),
        (b"", RETRY),
    ],
)
def test_unusual_http_is_understood_whole_or_in_pieces(wire, outcome):
    assert answer_to_bytes(wire).outcome is outcome
    assert answer_to_bytes(*(bytes([byte]) for byte in wire)).outcome is outcome


def test_details_hold_no_echoed_secret_and_no_control_character(backend):
    echo = "\x1b[2J\nsaw Bearer hunter2; hunter2; pa55w0rd; xy; tenant-9 " + "." * 240 + "hunter2" * 20
    backend.reply = lambda _: Reply.bad_request(echo)
    headers = {"a": "Bearer hunter2", "b": "Basic dXNlcjpwYTU1dzByZA==", "c": "xy"}
    detail = send_once(backend.destination(headers=lambda: headers), tenant=(("org", "tenant-9"),)).detail
    assert "saw ***; ***; ***; ***; ***" in detail
    assert detail.isprintable() and "hun" not in detail and len(detail) < 400
