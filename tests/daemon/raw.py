"""HTTP a byte at a time, for what a client library would not send; and a daemon with a patch."""

import http.client
import socket
import sys


def hooked(code):
    """The command, with *code* run first in its process."""
    return sys.executable, "-c", f"{code}\nfrom batchproc.__main__ import main; main()"


def head(length, *headers, path="/v1/traces"):
    lines = [
        f"POST {path} HTTP/1.1",
        "Host: a",
        "Content-Type: application/x-protobuf",
        f"Content-Length: {length}",
    ]
    return "\r\n".join([*lines, *headers, "", ""]).encode()


class RawClient:
    def __init__(self, daemon):
        self.socket = socket.create_connection(("127.0.0.1", daemon.ports["http"]), timeout=30)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._file = self.socket.makefile("rb")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._file.close()
        self.socket.close()

    def send(self, *pieces):
        for piece in pieces:
            self.socket.sendall(piece)

    def status(self):
        """The status of the next response, whose headers are then in `headers`."""
        status = int(self._file.readline().split()[1])
        self.headers = http.client.parse_headers(self._file)
        self._file.read(int(self.headers.get("Content-Length", 0)))
        return status

    def is_closed(self):
        try:
            return self._file.read(1) == b""
        except ConnectionResetError:
            return True
