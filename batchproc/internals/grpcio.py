"""What we need from grpcio beyond its public interface."""

import contextlib
import re
from collections.abc import Mapping
from typing import Any

import grpc
from grpc._channel import Channel, _UnaryUnaryMultiCallable
from grpc._cython.cygrpc import SendMessageOperation  # type: ignore[import-not-found]

COMPRESSIONS = {"none": 0, "deflate": 1, "gzip": 2}
CORE_THREAD = re.compile(rb"\((lifeguard|event_engine|grpc_\w+|(?:default|resolver)-exec\w*)\) (\w)")
"""Matches the name and state of one of the core's threads, in its /proc stat file."""
_NEWEST = (1, 86)  # the last grpcio that `_Precompressed` is known to fit
_ALREADY_COMPRESSED = -(1 << 31)  # the core's GRPC_WRITE_INTERNAL_COMPRESS, as a C int
ALLOWS_PRECOMPRESSED = tuple(map(int, grpc.__version__.split(".")[:2])) <= _NEWEST


def open_channel(address: str, credentials: Any, options: Mapping[str, Any], compression: str) -> Any:
    """Instrumentation replaces `grpc.insecure_channel` and `grpc.secure_channel`, and wraps their result."""
    algorithm = grpc.Compression(COMPRESSIONS[compression])
    return Channel(address, list(options.items()), credentials and credentials._credentials, algorithm)


class _Precompressed(_UnaryUnaryMultiCallable):
    """A method whose requests we have compressed. grpcio's own zlib costs more than all our other work."""

    __slots__ = ()

    def _prepare(self, request: bytes, *args: Any) -> Any:
        state, operations, *rest = super()._prepare(request, *args)
        ours = SendMessageOperation(request, _ALREADY_COMPRESSED)
        return state, tuple(ours if type(one) is type(ours) else one for one in operations or ()), *rest


def expect_precompressed(method: Any) -> None:
    method.__class__ = _Precompressed


def is_ready(channel: Any) -> bool:
    # The public way to ask starts a Python thread, which an exit handler cannot do.
    with contextlib.suppress(ValueError):  # it is closed
        state: int = channel._channel.check_connectivity_state(False)
        return bool(state == grpc.ChannelConnectivity.READY.value[0])
    return False
