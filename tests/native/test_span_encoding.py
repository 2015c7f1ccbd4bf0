"""The native span encoder, with the stock one as its oracle."""

import functools
import math
import subprocess
import sys
from unittest import mock

import pytest
from hypothesis import given
from opentelemetry.attributes import BoundedAttributes
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.proto.trace.v1 import trace_pb2
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import Event, ReadableSpan
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import Link, SpanContext, Status, StatusCode, TraceFlags, TraceState

from batchproc import BatchSpanProcessor
from batchproc.internals import layout
from batchproc.signals import Signal
from tests.support import strategies
from tests.support.strategies import examples

pytestmark = pytest.mark.native

codec = layout.codec(Signal.TRACES)
CONTEXT = SpanContext(1, 2, False, TraceFlags(TraceFlags.SAMPLED))


def make_span(name="span", context=CONTEXT, cls=ReadableSpan, **fields):
    return cls(name, context, **{"resource": Resource.get_empty(), **fields})


def decoded(span):
    return trace_pb2.Span.FromString(codec.encode(span))


def expected(span):
    """The stock encoder's message, with the trace flags and link trace state that it omits."""
    message = encode_spans([span]).resource_spans[0].scope_spans[0].spans[0]
    message.flags |= span.get_span_context().trace_flags
    for encoded, link in zip(message.links, span.links, strict=True):
        encoded.flags |= link.context.trace_flags
        encoded.trace_state = link.context.trace_state.to_header()
    return message


@examples(150)
@given(strategies.traced_spans())
def test_a_tracers_span_decodes_as_the_stock_one_does(span):
    assert decoded(span) == expected(span)


@examples(200)
@given(strategies.hand_built_spans)
def test_a_hand_built_span_decodes_as_the_stock_one_does(span):
    assert decoded(span) == expected(span)


def stock_request(span):
    request = encode_spans([span])
    request.resource_spans[0].scope_spans[0].spans[0].CopyFrom(expected(span))
    return request


def contents(requests):
    """Each span with its resource and scope, however they were grouped and ordered."""
    return sorted(
        (str(source.resource), source.schema_url, str(group.scope), group.schema_url, str(span))
        for request in requests
        for source in request.resource_spans
        for group in source.scope_spans
        for span in group.spans
    )


def test_a_backend_gets_what_the_stock_encoder_would_send(each_backend):
    processor = BatchSpanProcessor(each_backend.exporter())

    @examples(40)
    @given(strategies.span_batches())
    def check(spans):
        earlier = len(each_backend.requests)
        for span in spans:
            processor.on_end(span)
        assert processor.force_flush()
        sent = contents(request.message for request in each_backend.requests[earlier:])
        assert sent == contents(stock_request(span) for span in spans if span.context.trace_flags.sampled)

    try:
        check()
        assert processor.stats().path != "exporter"
    finally:
        processor.shutdown()


def test_a_span_that_cannot_be_repaired_costs_only_itself(backend):
    processor = BatchSpanProcessor(backend.destination())
    for span in (make_span("before"), make_span(start_time=-1), make_span("after")):
        processor.on_end(span)
    processor.shutdown()
    assert backend.names == ["before", "after"]
    assert sum(processor.stats().dropped.values()) == 1


@pytest.mark.parametrize("character", "aé注😀")
def test_every_length_of_text_gets_the_right_prefixes(character):
    for length in [*range(150), *range(4000, 4100, 7), *range(16360, 16390), 70_000, 2**21]:
        for text in (character * length, "a" * length + character):
            span = make_span(text, attributes={"key": text, "in": [text]}, events=[Event("", {text: 1})])
            assert decoded(span) == expected(span)


def test_many_attributes_keep_their_order():
    span = make_span(attributes={f"key{number}": number for number in range(1000)})
    assert decoded(span) == expected(span)


def test_nan_and_negative_zero_survive():
    nan, zero = decoded(make_span(attributes={"nan": math.nan, "zero": -0.0})).attributes
    assert math.isnan(nan.value.double_value)
    assert math.copysign(1, zero.value.double_value) == -1


def test_encoding_leaves_no_utf8_copy_on_a_string():
    text = "é" * 1000
    size = sys.getsizeof(text)
    codec.encode(make_span(text, attributes={text: text}))
    assert sys.getsizeof(text) == size


def test_a_lone_surrogate_is_replaced_in_every_string():
    def encodings(text):
        attributes = {text: text, "nested": {text: [text]}}
        state = TraceState()
        state._dict[text] = text
        context = SpanContext(1, 2, False, trace_state=state)
        span = make_span(
            text,
            context,
            attributes=attributes,
            events=[Event(text, attributes, 1)],
            links=[Link(context, attributes)],
            status=Status(StatusCode.ERROR, text),
        )
        scope = InstrumentationScope(text, text, text, {text: text})
        return decoded(span), codec.resource(Resource({text: text}, text)), codec.scope(scope)

    assert encodings("a\ud83eb") == encodings("a\ufffdb")
    assert encodings("😀\udc00" * 20) == encodings("😀\ufffd" * 20)


@pytest.mark.parametrize("number", [2**63, 2**64, -(2**63) - 1, 10**600, -(10**1200) + 1], ids=range(5))
def test_an_integer_past_64_bits_becomes_decimal_text(number):
    assert decoded(make_span(attributes={"n": number})).attributes[0].value.string_value == str(number)


def test_a_float_timestamp_is_rounded():
    span = decoded(make_span(start_time=10.4, end_time=1.7e18, events=[Event("", timestamp=10.6)]))
    assert (span.start_time_unix_nano, span.end_time_unix_nano) == (10, 17 * 10**17)
    assert span.events[0].time_unix_nano == 11


def test_a_name_or_key_that_is_not_a_string_becomes_one():
    span = decoded(make_span(42, attributes={7: 1, b"caf\xc3\xa9\xff": 2}))
    assert [span.name, *(item.key for item in span.attributes)] == ["42", "7", "café\ufffd"]


def test_an_unknown_kind_is_sent_as_unspecified():
    assert decoded(make_span(kind=None)).kind == trace_pb2.Span.SPAN_KIND_UNSPECIFIED


@pytest.mark.parametrize("wrap", [lambda inner: [inner], lambda inner: {"k": inner}], ids=["arrays", "maps"])
def test_the_deepest_value_leaves_the_whole_request_parseable(wrap):
    value = functools.reduce(lambda inner, _: wrap(inner), range(500), "core")
    request = encode_spans([make_span()])
    span = decoded(make_span(events=[Event("", {"deep": value})]))
    request.resource_spans[0].scope_spans[0].spans[0].CopyFrom(span)
    assert "<too deep>" in str(type(request).FromString(request.SerializeToString()))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"start_time": -1}, "timestamp is out of range"),
        ({"end_time": 2**64}, "timestamp is out of range"),
        ({"end_time": math.inf}, "timestamp is not finite"),
        ({"start_time": "soon"}, "timestamp must be a number"),
        ({"context": SpanContext(2**128, 1, False)}, "trace id is out of range"),
        ({"parent": SpanContext(1, -1, False)}, "span id is out of range"),
        ({"context": None}, "trace_id"),
        ({"events": [None]}, "timestamp"),
        ({"attributes": ["a"]}, "items"),
    ],
)
def test_what_cannot_be_repaired_raises_an_error_that_names_the_cause(fields, cause):
    with pytest.raises((ValueError, TypeError, AttributeError), match=cause):
        codec.encode(make_span(**fields))


@pytest.mark.parametrize("length", [10, 5000, 100_000])
def test_the_size_limit_is_exact(length):
    span = make_span(attributes={"a": ["x" * length]})
    encoded = codec.encode(span)
    assert codec.encode(span, len(encoded)) == encoded
    with pytest.raises(OverflowError):
        codec.encode(span, len(encoded) - 1)


def test_only_the_size_limit_raises_overflow_error():
    class Overflowing(ReadableSpan):
        name = property(lambda _: math.exp(1000))

    with pytest.raises(ValueError, match="OverflowError"):
        codec.encode(make_span(cls=Overflowing))


@examples(50)
@given(strategies.hand_built_spans)
def test_sampled_spans_are_wanted_and_errors_go_first(span):
    assert codec.wanted(span) == span.context.trace_flags.sampled
    failed = span.status is not None and span.status.status_code is StatusCode.ERROR
    assert codec.priority(span) == (0 if failed else 1)


def test_a_span_without_a_context_is_not_wanted():
    assert not codec.wanted(make_span(context=None))


def test_a_subclass_is_read_through_its_own_properties():
    class Scrubbed(ReadableSpan):
        attributes = property(lambda _: {"password": "hidden"})

    assert b"hunter2" not in codec.encode(make_span(cls=Scrubbed, attributes={"password": "hunter2"}))


@pytest.mark.parametrize(
    ("cls", "name", "patch"),
    [
        (ReadableSpan, "name", property(lambda _: "patched")),
        (Event, "name", property(lambda _: "patched")),
        (Status, "description", property(lambda _: "patched")),
        (BoundedAttributes, "__getitem__", lambda *_: "patched"),
    ],
)
def test_a_patch_is_honoured_even_after_the_codec_was_made(cls, name, patch):
    span = make_span(attributes=BoundedAttributes(attributes={"a": "b"}), events=[Event("event")])
    for _ in range(2):
        assert b"patched" not in codec.encode(span)
    with mock.patch.object(cls, name, patch):
        assert b"patched" in codec.encode(span)
        assert decoded(span) == expected(span)


FUTURES = {
    "version": "version.__version__ = '1.999.0'",
    "field": "old = Span.__init__\n"
    "Span.__init__ = lambda span, *a, **k: old(span, *a, **k) or setattr(span, '_new', 1)",
    "wrapper": "old = Span.kind.fget\nSpan.kind = property(functools.wraps(old)(lambda span: old(span)))",
}


@pytest.mark.parametrize("change", FUTURES)
def test_only_a_new_field_makes_a_layout_unknown_and_it_is_still_encoded(change):
    script = f"""
import functools, sys
from opentelemetry.sdk import version
from opentelemetry.sdk.trace import ReadableSpan as Span, TracerProvider
{FUTURES[change]}
from batchproc.signals import Signal
from batchproc.internals import layout
span = Span("kept", TracerProvider().get_tracer("").start_span("").get_span_context())
print(layout.recognised(Signal.TRACES), b"kept" in layout.codec(Signal.TRACES).encode(span))
"""
    assert subprocess.check_output([sys.executable, "-W", "error", "-c", script]).split() == [
        b"False" if change == "field" else b"True",
        b"True",
    ]
