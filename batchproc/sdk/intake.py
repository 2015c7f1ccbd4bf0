"""Decides, once per scope, whether records are encoded at once or after the other processors have run."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from types import FrameType
from typing import Any

from batchproc._native import Codec, Intake, is_interrupt
from batchproc.host import diagnostics
from batchproc.internals.chains import Chains, deferred_of
from batchproc.pipeline.inlet import Inlet
from batchproc.sdk.encoders import StockEncoder
from batchproc.sdk.open_spans import Tracker
from batchproc.sdk.sources import Source, Sources
from batchproc.stores.contract import Priority


class Timing(IntEnum):
    """When a record is read. The values are shared with the C extension."""

    UNKNOWN = 0
    NOW = 1
    HOLD = 2  # when its batch seals
    LATER = 3  # when its chain returns
    IGNORE = 4


@dataclass(eq=False, repr=False)
class IntakeResolver:
    """Answers what the native `Intake` asks rarely. Its fields are caches, each replaced whole."""

    _processor: Any
    _inlet: Inlet
    _sources: Sources
    tracker: Tracker
    _codec: Codec
    _chains: Chains
    _stock: StockEncoder | None
    _priority_function: Callable[[Any], str] | None

    def __post_init__(self) -> None:
        self._log = diagnostics.Throttle()
        self._resource: tuple[object, bytes] | None = None
        self.path = "native"
        self.wait_for_room = self._inlet.wait_for_room
        prioritize = self._priority if self._priority_function else None
        copy, encode = self._processor._copy_record, self._stock.encode if self._stock else None
        ring, tracker = self._inlet.ring, self.tracker
        self.intake = tracker.intake = Intake(
            ring, self._codec, self, tracker, deferred_of, prioritize, copy, encode
        )

    def forget(self) -> None:
        """Clear the caches, to see changes made to a resource in place, and to free old scopes."""
        self._resource = None
        self.intake.forget()

    def timing(self, scope: object, record: object, in_on_end: int) -> tuple[object, ...]:
        timing, chain = Timing.UNKNOWN, None
        if caller := self._processor._handle.feeder():  # so a drain must stop that pipeline first
            caller.downstream.add_processor(self._processor._handle)
        if in_on_end and not self._processor._wants_scope(scope):
            timing = Timing.IGNORE
        elif in_on_end:
            timing, chain = self._choose_timing(sys._getframe().f_back, record)
        links = getattr(chain, self._chains.links, None)
        return timing, chain if links is not None else None, self._chains.links, links

    def source(self, resource: object, scope: object, record: object) -> Source:
        if self._stock:
            return self._sources.of(*self._stock.resource_scope(record))
        latest = self._resource
        if latest is None or latest[0] is not resource:
            self._resource = latest = resource, self._codec.resource(resource)
        return self._sources.of(latest[1], self._codec.scope(scope))

    def _choose_timing(self, caller: FrameType | None, record: object) -> tuple[Timing, object]:
        if self._inlet.closed:
            return Timing.LATER, None
        chain, direct = self._chains.calling(caller, record)
        if direct and self._chains.ends_with_us(chain, self._processor):
            self.path = "native"
            return Timing.NOW, chain
        if (chain is not None and self._chains.wrap(chain)) or deferred_of(record):
            self.path = "native-after-chain"
            return Timing.LATER, chain
        self.path = "native-deferred"
        return Timing.HOLD, None

    def note_loss(self, error: type[BaseException] | None) -> None:
        """Only the *error*'s type is kept, since its message may quote the record."""
        self._inlet.note_loss(f"it raised {error.__name__}" if error and error is not OverflowError else "")

    def _priority(self, record: object) -> int:
        assert self._priority_function
        try:
            if (name := self._priority_function(record)) is not None:
                return Priority[name.upper()]
        except Exception as error:
            if is_interrupt(error):
                raise
            self._log.warn(
                "priority",
                'the priority function must return "high", "normal", "low" or None '
                f"({type(error).__name__}); using the default priority",
            )
        return self._codec.priority(record)
