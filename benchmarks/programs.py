"""Instrumented code as users write it. Each function takes a tracer, and each span's attributes."""

import asyncio

from opentelemetry.trace import SpanKind, StatusCode

NAME = "GET /api/orders/{id}"
TASKS = 64
_EVENT = {"cache.key": "order", "cache.hit": False}


def typical(tracer, each):
    for attributes in each:
        with tracer.start_as_current_span(NAME, kind=SpanKind.SERVER, attributes=attributes) as span:
            span.set_attribute("order.items", 3)


def with_events(tracer, each):
    for attributes in each:
        with tracer.start_as_current_span(NAME, kind=SpanKind.SERVER, attributes=attributes) as span:
            span.add_event("cache lookup", _EVENT)
            span.add_event("cache store", _EVENT)
            span.set_status(StatusCode.OK)


def under_asyncio(tracer, each):
    """A task is a request. Its spans nest in one that stays open while the other tasks run."""

    async def request(share):
        with tracer.start_as_current_span(NAME, kind=SpanKind.SERVER, attributes=share[0]):
            await asyncio.sleep(0)
            typical(tracer, share[1:])

    async def serve():
        await asyncio.gather(*(request(each[index::TASKS]) for index in range(TASKS)))

    asyncio.run(serve())


def reading_back(tracer, each):
    """Reading the attributes takes a span off the fast path."""
    for attributes in each:
        with tracer.start_as_current_span(NAME, kind=SpanKind.SERVER, attributes=attributes) as span:
            span.set_attribute("order.items", len(span.attributes))


def in_ddtrace(tracer, each):
    """`typical`, in ddtrace's own API."""
    for attributes in each:
        with tracer.trace("request", resource=NAME) as span:
            span.set_tags(attributes)
            span.set_tag("order.items", 3)
