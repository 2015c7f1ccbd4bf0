"""Random programs of spans. `random_programs` describes the command line."""

import asyncio
import copy
import os
import sys
import weakref
from contextlib import ExitStack
from types import MappingProxyType
from unittest import mock

from opentelemetry import context, trace
from opentelemetry.attributes import BoundedAttributes
from opentelemetry.sdk import trace as sdk
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import sampling
from opentelemetry.trace import Status, StatusCode

import batchproc
from tests.sdk.accelerator.random_programs import Program, note, prepare, run

PUBLIC = """name kind parent context attributes events links status start_time end_time dropped_attributes
    dropped_events resource instrumentation_scope""".split()
PRIVATE = "_attributes _events _links _status _name _kind _context _parent _end_time _limits _nothing".split()
PATCHABLE = [
    *((sdk.Span, name) for name in "end set_attribute add_event set_status record_exception start".split()),
    *((sdk.Tracer, name) for name in ("start_span", "start_as_current_span")),
    *((context, name) for name in ("attach", "detach")),
    (sdk.ReadableSpan, "__init__"),
    (sdk.RandomIdGenerator, "generate_span_id"),
    (sampling.ParentBased, "should_sample"),
    (BoundedAttributes, "__setitem__"),
    (trace, "use_span"),
    (sdk.EventBase, "__init__"),
]


class Watching(sdk.SpanProcessor):
    def on_start(self, span, parent_context=None):
        note("on_start", isinstance(span, sdk.Span), span.name, parent_context is None)
        span.set_attribute("started", True)

    def on_end(self, span):
        note("on_end", span)


class OwnSampler(sampling.TraceIdRatioBased):
    def should_sample(self, *args, **kwargs):
        return sampling.SamplingResult(sampling.Decision.RECORD_AND_SAMPLE, {"by": "us"})


class Spans(Program):
    WEIGHTS = dict.fromkeys(["step_start", "step_enter", "step_set_attribute"], 12)
    WEIGHTS |= dict.fromkeys(["step_exit", "step_end"], 14)
    WEIGHTS |= dict.fromkeys(["step_set_attributes", "step_add_event", "step_set_status", "step_state"], 5)
    WEIGHTS |= dict.fromkeys(["step_update_name", "step_decorate", "step_record_exception", "step_with"], 2)

    def __init__(self, seed):
        super().__init__(seed)
        limits = sdk.SpanLimits(*self.pick([(), (), (), (3, 2, 1), (0, 0, 0), (5, 5, 5, 5, 5, 5, 4, 4)]))
        self.provider = sdk.TracerProvider(self.sampler(), Resource({}), False, span_limits=limits)
        for processor in self.pick([[Watching(), ours], [ours, Watching()], []]) if self.odd() else [ours]:
            self.provider.add_span_processor(processor)
        self.real = self.tracer = self.provider.get_tracer("random")
        if seed % 3 == 0:  # as one that was fetched before the provider was set
            self.tracer = trace.ProxyTracer("random")
            self.tracer._real_tracer = self.real
        self.spans, self.entered, self.patches = [self.tracer.start_span("first")], [], ExitStack()

    def sampler(self):
        half, off = sampling.TraceIdRatioBased(0.5), sampling.ALWAYS_OFF
        usual = [sampling.DEFAULT_ON] * 6 + [half, sampling.ParentBased(half, off, half, half, half), off]
        odd = [
            OwnSampler(1),
            sampling.StaticSampler(sampling.Decision.RECORD_ONLY),
            sampling.TraceIdRatioBased(1),
        ]
        return self.pick(odd if self.odd() else usual)

    @property
    def span(self):
        return self.pick(self.spans) if self.odd() else self.spans[-1]

    def span_context(self):
        ids = self.pick([0, 1, 2**127 + 5, 2**63]), self.pick([0, 7, 7, 7])
        state = self.pick([None, trace.TraceState([("k", "v")])])
        return trace.SpanContext(*ids, self.pick([True, False]), trace.TraceFlags(self.pick(range(8))), state)

    def arguments(self):
        parents = [trace.NonRecordingSpan(self.span_context()), self.span, "not a span"]
        usual = {
            "context": self.pick([None, context.Context(), trace.set_span_in_context(self.pick(parents))]),
            "kind": self.pick(list(trace.SpanKind)),
            "attributes": self.attributes(),
            "links": self.pick([None, (), []]),
            "start_time": self.pick([None, 5]),
            "record_exception": self.pick([True, False]),
            "set_status_on_exception": self.pick([True, False]),
        }
        odd = {
            "attributes": MappingProxyType(self.attributes()),
            "links": [trace.Link(self.span_context(), self.attributes())],
            "start_time": 5.0,
            "context": 3,
            "_type": "kind.of.span",
            "unknown": 1,
        }
        given = {name: value for name, value in usual.items() if self.random.random() < 0.4}
        return given | dict([self.pick(list(odd.items()))] if self.odd() else [])

    def step_start(self):
        self.spans.append(self.tracer.start_span(self.pick(["x", "é", ""]), **self.arguments()))
        return repr(self.spans[-1])

    def step_enter(self):
        ends = {"end_on_exit": self.pick([False, 1])} if self.odd() else {}
        manager = self.tracer.start_as_current_span("current", **self.arguments(), **ends)
        self.spans.append(manager.__enter__())
        self.entered.append(manager)
        return repr(trace.get_current_span())

    def step_exit(self):
        manager = self.entered.pop()
        try:
            if self.random.random() < 0.25:
                raise self.pick([ValueError("bad"), KeyboardInterrupt(), StopIteration()])
        except BaseException:
            return manager.__exit__(*sys.exc_info()), repr(trace.get_current_span())
        finally:
            self.spans.insert(0, self.spans.pop())
        return manager.__exit__(None, None, None), repr(trace.get_current_span())

    def step_abandon(self):
        self.entered.pop()
        return repr(trace.get_current_span())

    def step_decorate(self):
        decorator, fails = self.tracer.start_as_current_span("decorated", **self.arguments()), self.odd()

        def plain():
            note(repr(trace.get_current_span()))
            return 1 / (not fails)

        async def coroutine():
            return plain()

        once, later = decorator(plain), decorator(coroutine)
        return once(), once(), asyncio.run(later())

    def step_with(self):
        with self.pick([lambda span: span, trace.use_span])(self.span) as span:
            note(repr(trace.get_current_span()))
            return 1 / (not self.odd()), span.is_recording()

    def step_set_attribute(self):
        return self.span.set_attribute(self.key(), value=self.value())

    def step_set_attributes(self):
        return self.span.set_attributes(self.pick([None, [1]]) if self.odd() else self.attributes())

    def step_add_event(self):
        rest = [self.pick([None, self.attributes()]), self.pick([None, 7, 7.0 if self.odd() else 0])]
        return self.span.add_event("event", *rest[: self.pick(range(3))])

    def step_add_link(self):
        return self.span.add_link(self.span_context(), self.attributes())

    def step_set_status(self):
        code = self.pick(list(StatusCode))
        why = self.pick([None, "", "why", 3] if self.odd() or code is StatusCode.ERROR else [None])
        return self.span.set_status(
            *self.pick([[code], [code, why], [Status(code, why)], [Status(code), why]])
        )

    def step_update_name(self):
        return self.span.update_name(None if self.odd() else "renamed")

    def step_record_exception(self):
        return self.span.record_exception(OSError("gone"), self.attributes())

    def step_state(self):
        span = self.span
        return span.is_recording(), span.get_span_context(), getattr(span, "kind", None)

    def step_end(self):
        self.span.end(*self.pick([[], [], [9]]))
        self.spans.insert(0, self.spans.pop())

    def step_read(self):
        return getattr(self.span, self.pick(PUBLIC + PRIVATE))

    def step_read_whole(self):
        span = self.span
        ways = [
            lambda one: sorted(vars(one).items()),
            copy.copy,
            copy.deepcopy,
            sdk.Span.to_json,
            lambda one: weakref.ref(one)() is one,
        ]
        return self.pick(ways)(span)

    def step_write(self):
        written = {
            "_name": "private",
            "_kind": trace.SpanKind.PRODUCER,
            "_status": Status(StatusCode.OK),
            "_attributes": BoundedAttributes(2, {"own": 1}, immutable=False),
            "_context": trace.SpanContext(3, self.random.getrandbits(60), False, trace.TraceFlags(1)),
            "_end_time": None,
            "_resource": Resource({"other": 1}),
            "ad_hoc": 1,
            "end": lambda *_: note("an instance's own end"),
        }
        setattr(self.span, *self.pick(list(written.items())))

    def step_write_inside(self):
        attributes = self.span._attributes
        attributes._immutable = False
        attributes["thawed"] = 1

    def step_call_unbound(self):
        return sdk.Span.set_attribute(self.span, "unbound", 1)

    def step_change_tracer(self):
        changes = {
            "sampler": self.sampler(),
            "resource": Resource({"new": 1}),
            "_span_limits": sdk.SpanLimits(1),
        }
        setattr(self.real, *self.pick(list(changes.items())))

    def step_add_processor(self):
        self.provider.add_span_processor(Watching())

    def step_patch(self):
        """Open spans are left out of it, since some of their calls are made late or never."""
        owner, name = self.pick(PATCHABLE)
        original = getattr(owner, name)

        def patched(*args, **kwargs):
            note("patched", name)
            return original(*args, **kwargs)

        self.close_spans()
        self.patches.enter_context(mock.patch.object(owner, name, patched))
        self.spans = [self.tracer.start_span("first")]

    def step_unpatch(self):
        self.patches.close()

    def close_spans(self):
        while self.entered:
            self.entered.pop().__exit__(None, None, None)

    def close(self):
        self.close_spans()
        self.patches.close()
        for span in self.spans:
            if span.is_recording():
                span.end()
        return self.spans


if __name__ == "__main__":
    prepare()
    ours = batchproc.BatchSpanProcessor(batchproc.Destination(os.environ["URL"]), spool="off")
    run(Spans, steps=40)
    assert ours.force_flush()
    print(ours.stats().accelerated)
