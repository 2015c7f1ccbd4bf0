"""Decides, once per scope, whether records are encoded at once or after the other processors have run."""

import sys
from collections.abc import Callable
from enum import IntEnum
from types import FrameType
from typing import Any

from batchproc._native import Codec, Intake, ResourceScope
from batchproc.host import diagnostics
from batchproc.internals.chains import Chains, deferred_of
from batchproc.pipeline.inlet import Inlet
from batchproc.sdk.encoders import StockEncoder
from batchproc.stores.contract import Priority


class Timing(IntEnum):
    """When a record is read. The values are shared with the C extension."""

    UNKNOWN = 0
    NOW = 1
    HOLD = 2
    """When its batch seals."""
    LATER = 3
    """When its chain returns."""
    IGNORE = 4


class IntakeResolver:
    """Answers what the native `Intake` asks rarely. Its fields are caches, each replaced whole."""

    def __init__(
        self,
        processor: Any,
        inlet: Inlet,
        codec: Codec,
        chains: Chains,
        stock: StockEncoder | None,
        priority: Callable[[Any], str] | None,
    ) -> None:
        self._processor = processor
        self._inlet = inlet
        self._codec = codec
        self._chains = chains
        self._stock = stock
        self._priority_function = priority
        self._log = diagnostics.Throttle()
        self._resource: tuple[object, bytes] | None = None
        self.path = "native"
        self.wait_for_room = inlet.wait_for_room
        prioritize, encode = self._priority if priority else None, stock.encode if stock else None
        self.intake = Intake(inlet.ring, codec, self, deferred_of, prioritize, processor._snapshot, encode)

    def forget(self) -> None:
        """Done every second or so, to see changes made to a resource in place, and to free old scopes."""
        self._resource = None
        self.intake.forget()

    def timing(self, scope: object, record: object, in_on_end: int) -> tuple[object, ...]:
        timing, chain = Timing.UNKNOWN, None
        if in_on_end and not self._processor._wants_scope(scope):
            timing = Timing.IGNORE
        elif in_on_end:
            timing, chain = self._choose_timing(sys._getframe().f_back, record)
        links = getattr(chain, self._chains.links, None)
        return timing, chain if links is not None else None, self._chains.links, links

    def resource_scope(self, resource: object, scope: object, record: object) -> ResourceScope:
        if self._stock:
            return self._inlet.resource_scope(*self._stock.resource_scope(record))
        latest = self._resource
        if latest is None or latest[0] is not resource:
            self._resource = latest = resource, self._codec.resource(resource)
        return self._inlet.resource_scope(latest[1], self._codec.scope(scope))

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
        self._inlet.note_loss(
            "" if error in (None, OverflowError) else f"it raised {error and error.__name__}"
        )

    def _priority(self, record: object) -> int:
        assert self._priority_function
        try:
            if (name := self._priority_function(record)) is not None:
                return Priority[name.upper()]
        except Exception as error:
            self._log.warn(
                "priority",
                'the priority function must return "high", "normal", "low" or None '
                f"({type(error).__name__}); using the default priority",
            )
        return self._codec.priority(record)
