"""Keeps log lines that exporting causes from being exported, which would cause more without end."""

import gc
import logging
import sys
from collections.abc import Iterator
from types import FrameType

from batchproc import _native
from batchproc.host import diagnostics, green

# Where our threads send, call an exporter, and write our own lines.
_SOURCES = ("batchproc.otlp.", "batchproc.sdk.exporters", diagnostics.__name__, green.__name__)


def install() -> None:
    if _native.note_collection not in gc.callbacks:
        gc.callbacks.append(_native.note_collection)
    keep_our_lines_visible()


def keep_our_lines_visible() -> None:
    diagnostics.logger.addFilter(_keep_visible)


def _stack() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def is_recursive() -> bool:
    """Whether the line being logged comes from our own work. A finalizer's line is the application's."""
    if _native.on_own_thread() and not _native.collecting():
        for frame in _stack():
            module = str(frame.f_globals.get("__name__"))
            if module.startswith(_SOURCES):
                return True
            if frame.f_code.co_name == "__del__" or (module, frame.f_code.co_name) == ("weakref", "__call__"):
                break
    return False


def guard_handlers(*, blocks: bool) -> None:
    """Filter the logging handler that is calling us, in the two cases where `on_emit` would be too late.

    A producer that *blocks* holds the handler's lock, and would wait for a worker that needs it to log.
    And behind a queue, such a line comes on the listener's thread, so it must be marked as it is queued.
    """
    queues, handler = sys.modules.get("logging.handlers"), None
    for frame in _stack():
        if frame.f_code is logging.Handler.handle.__code__ and handler is None:
            handler = frame.f_locals["self"]
            if blocks:
                handler.addFilter(_is_not_recursive)
        elif queues and handler and frame.f_code is queues.QueueListener.handle.__code__:
            handler.addFilter(_is_not_recursive)
            for feeder in logging.root.handlers:
                if isinstance(feeder, queues.QueueHandler):
                    feeder.addFilter(_mark_recursive)


def _mark_recursive(record: logging.LogRecord) -> bool:
    if is_recursive():
        record._batchproc_recursive = True
    return True


def _is_not_recursive(record: logging.LogRecord) -> bool:
    return not (is_recursive() or hasattr(record, "_batchproc_recursive"))


def _keep_visible(record: logging.LogRecord) -> bool:
    """We do not export our own lines, so if every handler is OpenTelemetry's they go to stderr."""
    logger = diagnostics.logger
    handlers = logger.handlers + (logging.root.handlers if logger.propagate else [])
    bridged = handlers and all(type(one).__module__.startswith("opentelemetry.") for one in handlers)
    if bridged and logging.lastResort and record.levelno >= logging.lastResort.level:
        logging.lastResort.handle(record)
    return True
