"""What C's `Activation` leaves to the SDK's own context manager."""

from collections.abc import Callable
from typing import Any, NamedTuple

from opentelemetry import context


class _Started:
    """Stands in for a tracer, or for a proxy of one, that has already started the span."""

    def __init__(self, span: object, start_as_current_span: Any) -> None:
        self._span = span
        self._start_as_current_span = start_as_current_span

    @property
    def _tracer(self) -> "_Started":
        return self

    def start_span(self, *_: object, **__: object) -> object:
        return self._span

    def start_as_current_span(self, *args: object, **kwargs: object) -> object:
        return self._start_as_current_span(self, *args, **kwargs)


class ActivationHelper(NamedTuple):
    plan: Callable[[Any], object]
    start_as_current_span: object  # the SDK's own

    def __call__(self, tracer: object) -> object:
        return self.plan(tracer)

    def detach(self, token: Any) -> None:
        context.detach(token)

    def fail(self, activation: Any, span: object, *error: object) -> object:
        """Have the SDK record an exception, and end the span."""
        stock = activation._stock(_Started(span, self.start_as_current_span))
        stock.__enter__()
        return stock.__exit__(*error)

    def decorate(self, activation: Any, function: object) -> object:
        """The SDK's wrapper, which makes a context manager for each call, but one of ours."""
        stock = activation._stock(None)
        stock._recreate_cm = activation._recreate_cm
        return stock(function)
