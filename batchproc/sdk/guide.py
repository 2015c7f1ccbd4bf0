"""The slow side of the native intake: whatever is decided once, or happens rarely."""

import sys
from collections.abc import Callable
from enum import IntEnum
from types import FrameType
from typing import TYPE_CHECKING, Any

from batchproc._native import Intake, Origin, Passage
from batchproc.host import diagnostics
from batchproc.pipeline.pipeline import Pipeline
from batchproc.sdk.chain import follow, passage_of
from batchproc.stores.contract import Lane

if TYPE_CHECKING:
    from batchproc.sdk.processor import Processor


class Route(IntEnum):
    """The values are shared with the C extension."""

    UNKNOWN = 0
    NOW = 1
    HOLD = 2
    LATER = 3
    IGNORE = 4


class Guide:
    def __init__(
        self, processor: "Processor", pipeline: Pipeline, priority: Callable[[Any], str] | None
    ) -> None:
        self._processor = processor
        self._pipeline = pipeline
        self._codec = processor._codec
        self._chains = processor._chains
        self._priority = priority
        self._log = diagnostics.Throttle()
        self._resource: tuple[object, bytes] | None = None
        self.path = "native"
        self.wait_for_room = pipeline.wait_for_room
        self._stock = stock = processor._stock_encoder
        self.intake = Intake(
            pipeline.ring,
            self._codec,
            self,
            passage_of,
            priority and self._lane,
            processor._snapshot,
            stock.encode if stock else None,
        )

    def attach(self) -> None:
        if self._pipeline.limits.encodes:
            self._pipeline.builder.encode_held = self.intake.encode_held
        self._pipeline.keeper.on_tidy.append(self.forget)

    def forget(self) -> None:
        """Done every second or so, to see changes made to a resource in place, and to free old scopes."""
        self._resource = None
        self.intake.forget()

    def describe(self, resource: object, scope: object, record: object, routing: int) -> tuple[object, ...]:
        origin = self._origin(resource, scope, record) if self._pipeline.limits.encodes else None
        route, chain = Route.UNKNOWN, None
        if routing:
            wanted = self._processor._meet(scope)
            route, chain = (
                self._choose_route(sys._getframe().f_back, record) if wanted else (Route.IGNORE, None)
            )
        links = getattr(chain, self._chains.links, None)
        return resource, scope, origin, route, chain if links is not None else None, self._chains.links, links

    def _origin(self, resource: object, scope: object, record: object) -> Origin:
        if self._stock:
            return self._pipeline.origin(*self._stock.origin(record))
        latest = self._resource
        if latest is None or latest[0] is not resource:
            self._resource = latest = resource, self._codec.resource(resource)
        return self._pipeline.origin(latest[1], self._codec.scope(scope))

    def _choose_route(self, caller: FrameType | None, record: object) -> tuple[Route, object]:
        if self._pipeline.pool.closing:
            return Route.LATER, None
        call = self._chains.calling(caller, record)
        if call.straight and self._chains.ends_with_us(call.chain, self._processor):
            self.path = "native"
            return Route.NOW, call.chain
        if call.chain is not None:
            self._chains.wrap(call.chain)
            follow(call, record)
        elif passage_of(record) is None:
            self.path = "native-deferred"
            return Route.HOLD, None
        self.path = "native-after-chain"
        return Route.LATER, call.chain

    def follow(self, record: object) -> Passage | None:
        follow(self._chains.calling(sys._getframe().f_back, record), record)
        passage = passage_of(record)
        self.path = "native-after-chain" if passage else "native-deferred"
        return passage

    def note_late(self) -> None:
        if self._pipeline.stopped.is_set:  # no thread of ours is left to report it
            self._pipeline.ledger.report()

    def note_loss(self, error: type[BaseException]) -> None:
        """Only the type is kept, since the message may quote the record."""
        self._pipeline.start()  # an idle pipeline may have no thread to report it
        if error is not OverflowError:
            self._pipeline.ledger.explain("unencodable", diagnostics.printable(f"it raised {error.__name__}"))

    def _lane(self, record: object) -> int:
        assert self._priority
        try:
            answer = self._priority(record)
            if answer is not None:
                return Lane[answer.upper()]
        except Exception as error:
            self._log.warn(
                "priority",
                'the priority function must return "high", "normal", "low" or None '
                f"({type(error).__name__}); using the default priority",
            )
        return self._codec.lane(record)
