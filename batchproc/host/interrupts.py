"""Ignoring our own errors without ignoring a signal handler's, such as a timeout."""

import contextlib
from typing import Any

from batchproc._native import is_interrupt


class suppress(contextlib.suppress):
    """For code that runs on the application's threads."""

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> bool:
        return error is not None and not is_interrupt(error) and super().__exit__(kind, error, traceback)
