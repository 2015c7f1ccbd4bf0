"""The private names that our threads need from OpenTelemetry's context, `threading`, gevent and eventlet."""

import contextlib
import sys
import threading
from typing import Any

from opentelemetry.context import _SUPPRESS_INSTRUMENTATION_KEY, attach, set_value


def suppress_instrumentation() -> Any:
    """Keep this thread's requests from being traced. Returns the token for `detach`."""
    return attach(set_value(_SUPPRESS_INSTRUMENTATION_KEY, True))


def forget_this_thread() -> None:
    """Logging registers a dummy for a thread that C started, which Python 3.12 and older never remove."""
    if sys.version_info < (3, 13):
        threading._active.pop(threading.get_ident(), None)  # type: ignore[attr-defined]


def is_exiting() -> bool:
    return bool(getattr(threading, "_SHUTTING_DOWN", False))


def green_library() -> Any:
    """The gevent or eventlet module, if it has patched `threading`. Both have `spawn` and `sleep`."""
    with contextlib.suppress(AttributeError):  # another thread is still importing it
        if (monkey := sys.modules.get("gevent.monkey")) and monkey.is_module_patched("threading"):
            return sys.modules["gevent"]
        if (patcher := sys.modules.get("eventlet.patcher")) and patcher.is_monkey_patched("thread"):
            return sys.modules["eventlet"]
    return None


def current_hub() -> tuple[Any, Any]:
    """The library whose hub this thread has, and the hub's greenlet. Asking creates no hub."""
    hubs = {}
    with contextlib.suppress(KeyError, AttributeError):
        hubs[sys.modules["gevent"]] = sys.modules["gevent._hub_local"].get_hub_if_exists()
    with contextlib.suppress(KeyError, AttributeError):
        hubs[sys.modules["eventlet"]] = sys.modules["eventlet.hubs"]._threadlocal.hub.greenlet
    found = [pair for pair in hubs.items() if pair[1] is not None]
    return max(found, key=lambda pair: pair[0] is green_library(), default=(None, None))
