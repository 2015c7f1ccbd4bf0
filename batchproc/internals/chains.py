"""A provider's chain of processors, and how we let the rest of it run before we read a record.

People scrub secrets in a processor that comes after the batch processor. So unless only batchproc follows, we
wrap the chain's own method, and commit each record when the whole chain has returned. A record that entered a
chain before it was wrapped is held until its batch seals, which is when the stock processor would read it.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import cache, partial, wraps
from types import BuiltinMethodType, CodeType, FrameType
from typing import Any, NamedTuple

from batchproc._native import DeferredCommit, ProcessorBase, find_deferred, run_deferred
from batchproc.internals.exporters import parts_with
from batchproc.internals.layout import logs_package
from batchproc.internals.stock_processors import stand_in_of
from batchproc.signals import Signal

MAX_FRAMES = 40
_SDK = "opentelemetry.sdk."
_EXECUTOR = "concurrent.futures.thread"

# A concurrent chain calls us on another thread, and a wrapping processor may pass us a copy of the record.
_by_record: dict[int, DeferredCommit] = {}
_current: ContextVar[DeferredCommit | None] = ContextVar("batchproc_deferred_commit", default=None)

deferred_of = partial(find_deferred, _by_record, _current)


class Chains(NamedTuple):
    """How one signal's records reach its processors in the SDK."""

    serial: type  # the chain that calls its processors one after another
    method: str
    add: str  # the chains' method that adds a processor
    links: str  # their field that holds the processors
    entry: str  # the SDK's method that calls the chain: `end`, or `emit`
    field: str  # where that method's object keeps the chain

    def ends_with_us(self, chain: object, processor: object) -> bool:
        """Whether *processor* is in the chain, and nothing but unmodified batchproc runs from there on."""
        found = False
        for link in getattr(chain, self.links, ()) if type(chain) is self.serial else (chain,):
            ours = self._processor_behind(link)
            if found and ours is None:
                return False
            found = found or (ours is not None and ours is processor)
        return found

    def _processor_behind(self, link: object) -> object:
        """Our processor, if a call of the link goes straight to it. A stock one's may, after `install`."""
        method = getattr(link, self.method, None)
        direct = type(method) is BuiltinMethodType and isinstance(method.__self__, ProcessorBase)
        return method.__self__ if direct and method else None

    def calling(self, frame: FrameType | None, record: Any) -> tuple[Any, bool]:
        """The outermost chain above the *frame* that called the processor, or None if there is none.

        The flag says that this chain called us itself, and that the record goes nowhere else afterwards.
        """
        chain, direct, called_by_caller = None, False, False
        for depth, caller in enumerate(_callers(frame)):
            module = caller.f_globals.get("__name__", "")
            is_entry = caller.f_code.co_name == self.entry and module.startswith(_SDK)
            if is_entry and caller.f_code is not self._code:
                owner = caller.f_locals.get("self")
                root = getattr(owner, self.field, chain)
                # The answer is remembered by scope, and a borrowed scope may also travel down another chain.
                own = getattr(owner, "_instrumentation_scope", None) is record.instrumentation_scope
                return root, own and (depth == 0 or (depth == 1 and root is chain))
            if module == _EXECUTOR:  # a chain that an executor calls is inside a concurrent one
                return (None, False) if called_by_caller else (chain, direct)
            if called_by_caller := caller.f_code is self._code:
                chain, direct = caller.f_locals.get("self"), depth == 0 and id(record) not in _by_record
        return chain, direct

    def running(self) -> tuple[DeferredCommit | None, bool]:
        """The deferred commit that this thread is in, and whether the running processor is the last."""
        if not _by_record:
            return None, False
        deferred, last = None, True
        for frame in _callers(sys._getframe(1)):
            if frame.f_code is self._code:
                names = dict(frame.f_locals)
                final = getattr(names["self"], self.links, [object()])[-1]
                last = last and any(value is final for value in names.values())
                deferred = _by_record.get(id(names.get(frame.f_code.co_varnames[1])))
                if deferred and deferred.chain is names["self"]:
                    return deferred, last
        return deferred or _current.get(), False

    @property
    def _code(self) -> CodeType | None:
        return getattr(getattr(self.serial, self.method), "__code__", None)

    def wrap(self, chain: object) -> bool:
        """From its next call on, the chain commits our records as it returns. False if it cannot."""
        with contextlib.suppress(AttributeError, TypeError):
            method = getattr(chain, self.method)
            if not isinstance(getattr(method, "__self__", None), _Wrapper):
                setattr(chain, self.method, _Wrapper(chain, method, []).run)
            return True
        return False

    def _wrap_if_needed(self, chain: object) -> None:
        """Any processor but the SDK's own may hide one of ours."""
        if (links := getattr(chain, self.links, None)) is None:  # this SDK keeps them elsewhere
            self.wrap(chain)
            return
        first = next(filter(None, map(self._processor_behind, links)), None)
        if self.ends_with_us(chain, first):
            wrapper = getattr(vars(chain).get(self.method), "__self__", None)
            if isinstance(wrapper, _Wrapper) and getattr(wrapper.method, "__self__", None) is chain:
                delattr(chain, self.method)
        elif first or any(hasattr(x, self.links) or not type(x).__module__.startswith(_SDK) for x in links):
            self.wrap(chain)

    def watch_additions(self, cls: type) -> None:
        """Have each chain of the class wrapped as a processor is added, and so before its first record."""
        if (original := getattr(cls, self.add, None)) is None:
            return

        @wraps(original)
        def add(chain: object, *args: object, **kwargs: object) -> object:
            result = original(chain, *args, **kwargs)
            self._wrap_if_needed(chain)
            if self.method == "on_end":
                with contextlib.suppress(Exception):
                    _track_for_hidden(chain, *args, *kwargs.values())
            return result

        setattr(cls, self.add, add)


@cache
def watched_chains(signal: Signal) -> Chains:
    if signal is Signal.TRACES:
        from opentelemetry.sdk import trace

        classes = trace.SynchronousMultiSpanProcessor, trace.ConcurrentMultiSpanProcessor
        fields = "_span_processors", "end", "_span_processor"
        chains = Chains(classes[0], "on_end", "add_span_processor", *fields)
    else:
        logs = getattr(package := logs_package("opentelemetry.sdk"), "_internal", package)
        classes = logs.SynchronousMultiLogRecordProcessor, logs.ConcurrentMultiLogRecordProcessor
        fields = "_log_record_processors", "emit", "_multi_log_record_processor"
        chains = Chains(classes[0], "on_emit", "add_log_record_processor", *fields)
    for cls in classes:
        chains.watch_additions(cls)
    return chains


def _track_for_hidden(chain: Any, link: Any) -> None:
    """Tell our processors within a subclass or wrapper of the starts and ends that it may keep from them."""
    parts = [getattr(stand_in_of(one), "ours", one) for one in (link, *parts_with("on_end", link))]
    if not (ours := [one for one in parts if issubclass(type(one), ProcessorBase)]):
        return
    if type(link.on_end) is not BuiltinMethodType:
        chain.on_end.__self__.hidden.extend(ours)  # such a chain has been wrapped
    original = chain.on_start

    def on_start(span: object, *args: object, **kwargs: object) -> None:
        original(span, *args, **kwargs)
        for processor in ours:
            processor._track_in_memory(span)

    if type(link.on_start) is not BuiltinMethodType:
        chain.on_start = on_start


def _callers(frame: FrameType | None) -> Iterator[FrameType]:
    for _ in range(MAX_FRAMES):
        if frame is None:
            return
        if frame.f_code is not _Wrapper.run.__code__:
            yield frame
        frame = frame.f_back


class _Wrapper(NamedTuple):
    chain: object
    method: Callable[..., object]
    hidden: list[ProcessorBase]  # span processors of ours from which the chain may withhold a span

    def run(self, *args: object, **kwargs: object) -> object:
        result = run_deferred(_by_record, _current, self.chain, self.method, args, kwargs)
        for processor in self.hidden:
            processor._untrack(*args, *kwargs.values())
        return result
