"""What the span and log processors share."""

import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from batchproc import _native
from batchproc.otlp.signals import Signal
from batchproc.pipeline.ledger import Stats
from batchproc.pipeline.options import read_options
from batchproc.pipeline.pipeline import Pipeline
from batchproc.sdk import adoption, chain, encoders, patches
from batchproc.sdk.delivery import Delivery, deadline_after
from batchproc.sdk.diversion import DivertingDelivery
from batchproc.sdk.guide import Guide

if TYPE_CHECKING:
    from batchproc.sdk.self_metrics import Watch


def watch(delivery: Delivery, meter_provider: Any) -> "Watch | None":
    """Report a front's own metrics, if the SDK's switch for those is on."""
    if os.environ.get("OTEL_PYTHON_SDK_INTERNAL_METRICS_ENABLED", "").strip().lower() != "true":
        return None
    from batchproc.sdk.self_metrics import Watch

    return Watch(delivery, meter_provider)


def open_pipeline(delivery: Delivery, watch: "Watch | None", resource: Any) -> Pipeline:
    """This process's pipeline. The *resource* of its first record names the service in the spool."""
    try:
        service = str(resource.attributes.get("service.name", ""))
    except Exception:  # the record will be counted
        service = ""
    pipeline = delivery.open(service)
    pipeline.pool.on_attempt = watch.attempt if watch else None
    return pipeline


class _ChainedDelivery(DivertingDelivery):
    """Whoever flushes or stops it, a record whose chain has returned is included."""

    def begin_flush(self, *args: Any, **kwargs: Any) -> Callable[..., bool]:
        chain.end_returned()
        return super().begin_flush(*args, **kwargs)

    def begin_shutdown(self, *args: Any, **kwargs: Any) -> Callable[..., object]:
        chain.end_returned()
        return super().begin_shutdown(*args, **kwargs)


class Processor(_native.Front):
    _signal: ClassVar[Signal]
    _chains: ClassVar[chain.Chains]
    _snapshot: Callable[[Any], object] | None = None
    """Makes what an exporter that takes objects is given, if that is not the record itself."""

    def __init__(
        self,
        exporter: Any,
        meter_provider: Any,
        given: Mapping[str, object],
        stock_prefix: str,
        **defaults: object,
    ) -> None:
        options = read_options(given, stock_prefix, **defaults)
        self._delivery = _ChainedDelivery(self._signal, exporter, options)
        self._codec, stock = encoders.choose(self._signal, self._snapshot, encodes=self._delivery.encodes)
        self._stock_encoder = encoders.StockEncoder(self._signal, self._snapshot) if stock else None
        self._guides: dict[tuple[int, Delivery], Guide] = {}
        self._patch: str | None = None
        if self._delivery.adopted is not None:
            self._check_patches()
        self._watch = watch(self._delivery, meter_provider)

    def _meet(self, scope: object) -> bool:
        """Called for a scope's first record, and again every second or so. False ignores the scope."""
        return True

    def _check_patches(self) -> bool:
        """Called from C when the adopted exporter has changed. True if records must go through `export`."""
        state = patches.snapshot(*adoption.parts_of(self._delivery.adopted))
        state += encoders.snapshot(self._signal)
        if change := self._delivery.find_patch() or self._find_encoder_patch():
            self._patch = change
        self._set_patched(bool(change), state)
        return bool(change)

    def _find_encoder_patch(self) -> str | None:
        bypassed = not self._stock_encoder and encoders.is_patched(self._signal)
        return "the stock encoder is patched" if bypassed else None

    def _open_intake(self, record: object, patched: int) -> _native.Intake | None:
        """Called from C until this process has had a record that is to be exported.

        Records that end while the adopted exporter is *patched* have an intake of their own.
        """
        try:
            if not self._codec.wanted(record):
                return None
            resource = self._codec.source(record)[0]
        except Exception:  # the intake will count it
            resource = None
        delivery = self._delivery.current(self._patch if patched else None)
        pipeline = open_pipeline(delivery, self._watch, resource)
        ours = Guide(self, pipeline, self._delivery.options.priority)
        guide = self._guides.setdefault((_native.fork_generation(), delivery), ours)
        guide.attach()
        return guide.intake

    def force_flush(self, timeout_millis: float | None = 30_000) -> bool:
        """Wait until what this process had queued before the call is delivered, and flush the exporter.

        True only if it all was, and nothing has been lost since the previous flush. It returns False when
        the time is up, or when the stock exporter would have stopped retrying; the data then stays queued.
        """
        if passage := self._take_current():
            passage.then(self.force_flush, timeout_millis)
        return not self._delivery.closed and self._delivery.begin_flush(deadline_after(timeout_millis))()

    def shutdown(self, timeout_millis: float | None = 30_000, **_: object) -> None:
        """Refuse new records, deliver the rest, stop every thread and shut the exporter down.

        What is undelivered when the time is up, or when the stock exporter would have stopped retrying,
        stays in the spool, or else is reported as abandoned. It never raises, and may be called again.
        """
        self._take_current()
        finish = self._delivery.shutdown(timeout_millis)
        for guide in self._current_guides():
            guide.forget()
        finish()

    def _current_guides(self) -> list[Guide]:
        """This process's."""
        return [guide for key, guide in self._guides.copy().items() if key[0] == _native.fork_generation()]

    def _take_current(self) -> _native.Passage | None:
        """A later processor that flushes means to include the record that it was called for.

        If yet another is still to see that record, it stays in its passage, which is returned.
        """
        commits = [guide.intake.commit for guide in self._current_guides()]
        passage, last = self._chains.running()
        if not (commits and passage):
            return None
        # A passage of their own queues all of them, even if a signal handler interrupts one.
        stays, early = None, _native.Passage({}, None, None)
        for queue, record in passage.take():
            ours = queue in commits
            (early if ours and last else passage).then(queue, record)
            stays = passage if ours and not last else stays
        early.end()
        return stays

    def stats(self) -> Stats:
        """Where this process's records have gone. It takes no lock and never waits."""
        guide = self._guides.get((_native.fork_generation(), self._delivery))
        path = encoders.STOCK_PATH if self._stock_encoder else guide.path if guide else "native"
        return self._delivery.stats(path if self._delivery.encodes else "exporter")
