"""Work that may block, as on a store's server, and that must delay neither the event loop nor an exit."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from batchproc.host.threads import spawn

T = TypeVar("T")


def in_background(work: Callable[[], T]) -> "asyncio.Future[T]":
    """As `asyncio.to_thread`, whose threads an exit would wait for."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    spawn("batchproc-task", run)
    return asyncio.wrap_future(future)
