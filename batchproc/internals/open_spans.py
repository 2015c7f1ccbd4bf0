"""Ending someone else's span, when the process is about to die."""

import sys
import threading
from typing import Any

from opentelemetry.trace import Status, StatusCode

LOCK_SECONDS = 0.02


def _attributes_of(span: Any) -> Any:
    """A scrubber may have put a plain dictionary in the place of the bounded one."""
    return getattr(span._attributes, "_dict", span._attributes)


def is_masked_by_its_owner(span: Any) -> bool:
    """MLflow masks in a wrapper's own `end`, which ending the SDK's span would bypass."""
    return "mlflow.traceRequestId" in _attributes_of(span)


def break_locks(span: Any) -> None:
    """The signal may have stopped the main thread while it held one, and that thread will not run again."""
    for owner in (span, span._attributes, span._events, span._links):
        if (lock := getattr(owner, "_lock", None)) is not None:
            if lock.acquire(timeout=LOCK_SECONDS):
                lock.release()
            else:
                owner._lock = threading.RLock()


def mark_as_failed(span: Any, attribute: str, cause: str) -> None:
    """The SDK's own methods would refuse to pass the limit on attributes, or to replace a status."""
    _attributes_of(span)[attribute] = True
    span._status = Status(StatusCode.ERROR, "; ".join(filter(None, (span._status.description, cause))))


def silence_the_sdk() -> None:
    """Other threads go on using the spans that we end, and the SDK would warn of each call."""
    sys.modules["opentelemetry.sdk.trace"].logger.disabled = True
