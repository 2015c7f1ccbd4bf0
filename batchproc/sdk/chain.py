"""Where a processor stands in its provider's chain, and how it lets the rest of the chain go first.

People scrub secrets in a processor that comes after the batch processor. So unless nothing but batchproc
follows, we wrap the chain's own method, and queue each record when the whole chain has returned. A record
that entered the chain before it was wrapped is queued when the chain's frame is freed.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import partial
from types import CodeType, FrameType
from typing import Any, NamedTuple

from batchproc._native import Front, Passage, find_passage, run_passage

MAX_FRAMES = 40
_SDK = "opentelemetry.sdk."
_EXECUTOR = "concurrent.futures.thread"
FREE_THREADED = "free-threading" in sys.version


class Call(NamedTuple):
    """What the stack says of the way that a record came."""

    chain: Any = None
    """The outermost one."""
    frame: FrameType | None = None
    """Its call."""
    entry: FrameType | None = None
    """The SDK's call that entered it."""
    straight: bool = False
    """The chain called us itself, and the record goes nowhere else afterwards."""


class Chains(NamedTuple):
    """How one signal's records reach its processors in the SDK."""

    serial: type
    """The chain that calls its processors one after another."""
    concurrent: type
    method: str
    links: str
    """The chain's field that holds its processors."""
    entry: str
    """The SDK's method that calls the chain: `end`, or `emit`."""
    field: str
    """Where that method's object keeps the chain."""

    def ends_with_us(self, chain: object, processor: object) -> bool:
        """Whether *processor* is in the chain, and nothing but plain batchproc runs from there on."""
        found = False
        for link in getattr(chain, self.links, ()) if type(chain) is self.serial else (chain,):
            found = found or link is processor
            name = getattr(getattr(link, self.method, None), "__name__", "")
            if found and not (isinstance(link, Front) and name == f"_{self.method}"):
                return False
        return found

    def calling(self, frame: FrameType | None, record: Any) -> Call:
        """*frame* is the one that called the processor."""
        serial, call, inner = self._code(self.serial), Call(), None
        for depth, caller in enumerate(_callers(frame)):
            module = caller.f_globals.get("__name__", "")
            if caller.f_code is serial:
                straight = depth == 0 and id(record) not in _by_record
                call = Call(caller.f_locals.get("self"), caller, None, straight)
            elif caller.f_code.co_name == self.entry and module.startswith(_SDK):
                owner = caller.f_locals.get("self")
                root = getattr(owner, self.field, call.chain)
                # A route is remembered by scope, and a borrowed scope may also travel down another chain.
                own = getattr(owner, "_instrumentation_scope", None) is record.instrumentation_scope
                return Call(root, inner, caller, own and (depth == 0 or (depth == 1 and root is call.chain)))
            elif module == _EXECUTOR:
                if waiting := self._waiting_for(record):
                    return self.calling(waiting, record)._replace(straight=False)
                return Call() if inner is call.frame else call
            inner = caller
        return call

    def _waiting_for(self, record: object) -> FrameType | None:
        """The call of a concurrent chain that has this record, on whichever thread."""
        if not FREE_THREADED:  # or another thread's frames are not safe to read
            code = self._code(self.concurrent)
            for top in sys._current_frames().values():
                for frame in _callers(top):
                    if frame.f_code is code and _record_in(frame) is record:
                        return frame
        return None

    def running(self) -> tuple[Passage | None, bool]:
        """The passage that this thread is in, and whether the processor that has the record is the last."""
        if not _by_record:
            return None, False
        passage, last = None, True
        for frame in _callers(sys._getframe(1)):
            if frame.f_code is self._code(self.serial):
                names = dict(frame.f_locals)
                final = getattr(names["self"], self.links, [object()])[-1]
                last = last and any(value is final for value in names.values())
                passage = _by_record.get(id(_record_in(frame)))
                if passage and passage.chain is names["self"]:
                    return passage, last
        return passage or _current.get(), False

    def _code(self, chain: type) -> CodeType | None:
        return getattr(getattr(chain, self.method), "__code__", None)

    def wrap(self, chain: object) -> None:
        """From its next call on, the chain queues our records as it returns."""
        with contextlib.suppress(AttributeError, TypeError):
            method = getattr(chain, self.method)
            if not isinstance(getattr(method, "__self__", None), _Wrapper):
                setattr(chain, self.method, _Wrapper(chain, method).run)

    def wrap_every_concurrent(self) -> None:
        """For when neither `on_start` nor another thread's stack can lead us to a concurrent chain."""
        method = getattr(self.concurrent, self.method)

        def wrapped(chain: object, *args: object, **kwargs: object) -> object:
            return _Wrapper(chain, partial(method, chain)).run(*args, **kwargs)

        setattr(self.concurrent, self.method, wrapped)


def _callers(frame: FrameType | None) -> Iterator[FrameType]:
    for _ in range(MAX_FRAMES):
        if frame is None:
            return
        if frame.f_code is not _Wrapper.run.__code__:
            yield frame
        frame = frame.f_back


def _record_in(frame: FrameType) -> object:
    return frame.f_locals.get(frame.f_code.co_varnames[1])


# A concurrent chain calls us on another thread, and a wrapping processor may pass us a copy.
_by_record: dict[int, Passage] = {}
_current: ContextVar[Passage | None] = ContextVar("batchproc_passage", default=None)
_followed: dict[Passage, FrameType] = {}

passage_of = partial(find_passage, _by_record, _current)


class _Wrapper:
    def __init__(self, chain: object, method: Callable[..., object]) -> None:
        self._chain = chain
        self._method = method

    def run(self, *args: object, **kwargs: object) -> object:
        if _followed:
            end_returned()
        return run_passage(_by_record, _current, self._chain, self._method, args, kwargs)


class _Tripwire:
    """It lives among a frame's variables, and so is freed when the call returns."""

    def __init__(self, passage: Passage) -> None:
        self.passage = passage

    def __del__(self) -> None:
        _followed.pop(self.passage, None)
        self.passage.end()


def follow(call: Call, record: object) -> None:
    """Give *record* a passage, if its chain was not wrapped when it entered."""
    frame = call.frame
    if frame is None or (frame.f_back and frame.f_back.f_code is _Wrapper.run.__code__):
        return
    passage = Passage(_by_record, call.chain, record)
    known = _by_record.setdefault(id(record), passage)
    if known is passage or known.chain is not call.chain:  # an inner chain may have been wrapped already
        _by_record[id(record)] = passage
        frame.f_locals[f"_batchproc_{id(passage)}"] = _Tripwire(passage)
        if call.entry:
            _followed[passage] = call.entry


def end_returned() -> None:
    """End the followed passages whose frames have returned, but are kept alive by a traceback."""
    for passage, entry in _followed.copy().items():
        try:
            entry.clear()
        except RuntimeError:  # it is still running
            continue
        _followed.pop(passage, None)
        passage.end()
