"""Tools for testing a sender by itself: payloads, scripted peers and a proxy."""

import contextlib
import select
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from urllib.parse import urlsplit

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from batchproc.otlp.destination import resolve
from batchproc.signals import Signal
from tests.support.servers import Listener

SETTINGS = b"\0\0\0\4\0\0\0\0\0"
"""The frame with which an HTTP/2 server begins."""


def payload(*names):
    spans = [{"name": name} for name in names or ["span"]]
    return ExportTraceServiceRequest(resource_spans=[{"scope_spans": [{"spans": spans}]}]).SerializeToString()


def target_for(destination):
    return resolve(destination, Signal.TRACES)


def opened(target):
    """A sender for a target or a destination, as a context manager."""
    return contextlib.closing((target if hasattr(target, "open") else target_for(target)).open())


def send_once(target, *names, tenant=()):
    with opened(target) as sender:
        return sender.send(payload(*names), tenant)


def cancel_while_held(backend, target):
    """The answers to a send that is cancelled in flight, and to the one after it."""
    backend.hold()
    with opened(target) as sender, ThreadPoolExecutor(1) as pool:
        sending = pool.submit(sender.send, payload(), ())
        backend.wait_for_requests(1)
        sender.cancel()
        return sending.result(30), sender.send(payload(), ())


def read_head(connection):
    head = b""
    while not head.endswith(b"\r\n\r\n") and (byte := connection.recv(1)):
        head += byte
    return head


def answering(*pieces):
    """A server that reads the head of an HTTP request, writes *pieces* and stops writing."""

    def serve(connection, _):
        read_head(connection)
        for piece in pieces:
            connection.sendall(piece)
        connection.shutdown(socket.SHUT_WR)
        while connection.recv(65536):
            pass

    return Listener(serve)


class Proxy(Listener):
    """A forward proxy that reaches only loopback. `heads` has the start of each connection."""

    def __init__(self, refusal=None, context=None):
        self.heads = []
        self.relayed = 0
        self._refusal = refusal
        self._context = context
        super().__init__(self._relay)
        self.url = f"{'https' if context else 'http'}://127.0.0.1:{self.port}"

    def _relay(self, client, _):
        if self._context:
            client = self._context.wrap_socket(client, server_side=True)
        with client:
            if not (head := read_head(client)):
                return
            self.heads.append(head.decode())
            if self._refusal:
                return client.sendall(self._refusal)
            method, place, _ = head.decode().split(" ", 2)
            port = urlsplit(f"//{place}" if method == "CONNECT" else place).port
            with socket.create_connection(("127.0.0.1", port)) as upstream:
                if method == "CONNECT":
                    client.sendall(b"HTTP/1.1 200 Connected\r\n\r\n")
                else:
                    upstream.sendall(head)
                other = {client: upstream, upstream: client}
                while True:
                    for source in select.select(other, [], [])[0]:
                        if not (data := source.recv(65536)):
                            return
                        self.relayed += len(data)
                        other[source].sendall(data)


def write_identity(folder, ca):
    """Issue a client certificate into *folder*, and return the options that name its files."""
    leaf = ca.issue_cert("client.test")
    leaf.cert_chain_pems[0].write_to_path(certificate := str(folder / "client.pem"))
    leaf.private_key_pem.write_to_path(key := str(folder / "client.key"))
    return {"client_certificate_file": certificate, "client_key_file": key}


def write_roots(folder, ca):
    ca.cert_pem.write_to_path(path := str(folder / "roots.pem"))
    return path


def provide_credentials(folder, monkeypatch, value):
    """Install a credential provider called "mine" that returns *value*."""
    monkeypatch.setitem(sys.modules, "my_provider", SimpleNamespace(provide=lambda: value))
    (info := folder / "my_provider-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: my_provider\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[opentelemetry_otlp_credential_provider]\nmine = my_provider:provide\n"
    )
    monkeypatch.syspath_prepend(folder)
