"""A socket that notices when the application has closed its descriptor, as daemonising libraries do."""

import _socket
import contextlib
import errno

from batchproc import _native


class Socket(_socket.socket):
    """Call `verify` before each use. It is built on `_socket`, which gevent and eventlet never patch."""

    __slots__ = ("_identity",)

    def __init__(self, family: int) -> None:
        self._identity = None
        super().__init__(family, _socket.SOCK_STREAM)
        self._identity = _native.descriptor_identity(self.fileno())

    def verify(self) -> None:
        """Raises OSError, and gives the number up, if it no longer refers to this socket."""
        if self._identity is None or _native.descriptor_identity(self.fileno()) != self._identity:
            self.detach()
            raise OSError(errno.EBADF, "the application closed our socket")

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.verify()
            super().close()

    __del__ = close
