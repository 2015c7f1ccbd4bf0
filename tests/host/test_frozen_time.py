"""A test that freezes or moves time stops none of our timers, retries or deadlines."""

import itertools

import pytest

from tests.host.comparing import compare, run
from tests.support.backend import Reply

FREEZES = {
    "freezegun": "freezegun.freeze_time('2001-01-01')",
    "time_machine": "time_machine.travel(4e9, tick=False)",
}


@pytest.fixture(params=FREEZES)
def freeze(request):
    pytest.importorskip(request.param)
    return f"import {request.param}\nfreeze = {FREEZES[request.param]}\n"


def test_spans_from_before_during_and_after_a_freeze_arrive(freeze):
    ours = compare(
        freeze
        + """
with freeze:
    provider, tracer = traced(batch_processor(http_exporter()))
    tracer.start_span("during").end()
    print(provider.force_flush())
tracer.start_span("after").end()
"""
    )
    assert ours.names == ["during", "after"]


def test_a_retry_and_a_flush_s_timeout_go_on_during_a_freeze(freeze):
    replies = itertools.chain([Reply.unavailable(1)], itertools.repeat(None))
    program = """
provider, tracer = traced(processor := batch_processor(http_exporter()))
with freeze:
    tracer.start_span("retried").end()
    print(processor.force_flush(100), processor.force_flush(30_000))
"""
    ours = run(freeze + program, reply=lambda _: next(replies))
    assert (ours.code, ours.out, ours.names) == (0, "False True\n", ["retried"])
