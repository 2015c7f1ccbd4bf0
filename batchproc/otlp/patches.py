"""Detects patches on the libraries that the stock HTTP exporter sends through.

Our own client uses none of them, so it would bypass a mock, a vcrpy cassette or pytest-socket's block.
A patch is known by the package that defines it, since it may have been in place before our import.
"""

import sys
from collections.abc import Iterable
from operator import attrgetter
from types import FunctionType, MethodDescriptorType

PatchPoints = tuple[tuple[str, "attrgetter[object]"], ...]
"""Modules, each with a getter for one function or class that a patch could replace."""

# The libraries themselves, their gevent and eventlet versions, and tracers, whose wrappers only observe.
_LIBRARIES = {"requests", "urllib3", "http", "socket", "_socket", "gevent", "eventlet"}
_TRACERS = {"opentelemetry", "sentry_sdk", "ddtrace", "newrelic", "elasticapm", "aws_xray_sdk"}
_TRANSPARENT = _LIBRARIES | _TRACERS


def _points(module: str, names: Iterable[str]) -> PatchPoints:
    return tuple((module, attrgetter(name)) for name in names)


CONNECTING = (
    _points("socket", ["socket", "socket.connect", "getaddrinfo"])
    + _points("urllib3.util.connection", ["create_connection"])
    + _points("urllib3.connection", ["HTTPConnection.connect", "HTTPSConnection.connect"])
)
"""A patch of these has no effect on a connection that is already open."""

_POOL_MANAGER = _points("urllib3", ["PoolManager.request", "PoolManager.urlopen"])
"""Only the stock exporter's own `export` passes through these."""


def sending(session_method: str | None) -> PatchPoints:
    """What each request passes through, from that method of a `requests.Session`, or else from urllib3."""
    points = (
        _points("socket", ["socket.sendall"])
        + _points("urllib3.connection", [f"HTTPConnection.{x}" for x in ("request", "send", "getresponse")])
        + _points("urllib3", ["HTTPConnectionPool.urlopen", "HTTPConnectionPool.ConnectionCls"])
        + _points("urllib3", ["HTTPSConnectionPool.urlopen", "HTTPSConnectionPool.ConnectionCls"])
    )
    if session_method:
        methods = {session_method, "request", "send", "get_adapter"}
        points += _points("requests.sessions", [f"Session.{name}" for name in methods])
        points += _points("requests.adapters", ["HTTPAdapter.send"])
    return points


def is_pool_patched(pool: object) -> bool:
    """*pool* is a stock exporter's `PoolManager`, or None."""
    return pool is not None and (any_patched(_POOL_MANAGER) or bool({"request", "urlopen"} & {*vars(pool)}))


def any_patched(points: PatchPoints) -> bool:
    for module, get in points:
        try:
            found = get(sys.modules[module])
        except (KeyError, AttributeError):  # it has not been imported, so nobody has patched it
            continue
        while found is not None:
            if _module_of(found).partition(".")[0] not in _TRANSPARENT:
                return True
            found = getattr(found, "__wrapped__", None)
    return False


def _module_of(found: object) -> str:
    # A wrapper can copy a function's `__module__`, but not its globals.
    if type(found) is FunctionType:
        return str(found.__globals__.get("__name__"))
    if type(found) is MethodDescriptorType:
        return found.__objclass__.__module__
    if type(wrapper := getattr(found, "_self_wrapper", None)) is FunctionType:  # wrapt's proxy
        return _module_of(wrapper)
    return (found if isinstance(found, type) else type(found)).__module__
