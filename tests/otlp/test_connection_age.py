"""A busy connection is replaced at its maximum age, and so follows a name to its new address."""

import _socket
import dataclasses
import socket
import socketserver
import struct
import threading

import pytest

from batchproc.otlp import target as target_module
from batchproc.otlp.destination import Destination
from batchproc.otlp.sender import Outcome
from tests.support.backend import Backend
from tests.support.sending import opened, payload, target_for

NAME = "backend.test"


class Resolver(socketserver.UDPServer):
    """A DNS server on loopback, for gRPC's core, that gives `address` for every A query."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), None)
        self.address = "127.0.0.1"

    def finish_request(self, request, client):
        query, sock = request
        question = query[12 : query.index(b"\0", 12) + 5]
        is_a = question.endswith(b"\0\1\0\1")
        answer = struct.pack("!HHHIH", 0xC00C, 1, 1, 0, 4) + socket.inet_aton(self.address)
        sock.sendto(query[:2] + struct.pack("!5H", 0x8180, 1, is_a, 0, 0) + question + answer * is_a, client)


@pytest.fixture
def resolver(monkeypatch):
    """It also stands in for `getaddrinfo`, which HTTP uses."""
    real = _socket.getaddrinfo

    def getaddrinfo(host, *rest):
        return real(server.address if host == NAME.encode() else host, *rest[:-1], socket.AI_NUMERICHOST)

    with Resolver() as server:
        monkeypatch.setattr(_socket, "getaddrinfo", getaddrinfo)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def target_by_name(backend, resolver):
    target = target_for(Destination(f"http://{NAME}:{backend.port}", protocol=backend.protocol, proxy=""))
    if backend.protocol != "grpc":
        return target
    address = f"dns://127.0.0.1:{resolver.server_address[1]}/{NAME}:{backend.port}"
    options = {"grpc.enable_http_proxy": 0}
    return dataclasses.replace(
        target, transport=dataclasses.replace(target.transport, address=address, options=options)
    )


def test_a_busy_connection_follows_its_name_to_a_new_address(backend, resolver, monkeypatch):
    moved = Backend(backend.protocol)
    moved.host, moved.port = "127.0.0.2", backend.port
    with moved, opened(target_by_name(backend, resolver)) as sender:
        assert sender.send(payload("first"), ()).outcome is Outcome.DELIVERED
        resolver.address = moved.host
        assert sender.send(payload("young"), ()).outcome is Outcome.DELIVERED
        monkeypatch.setattr(target_module, "MAX_CONNECTION_SECONDS", 0)
        assert sender.send(payload("old"), ()).outcome is Outcome.DELIVERED
    assert (backend.names, moved.names) == (["first", "young"], ["old"])
