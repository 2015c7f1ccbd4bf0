"""The HTTP and gRPC servers behind `Backend`. Each passes its requests to a function that returns a reply."""

import contextlib
import socket
import ssl
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler
from typing import TYPE_CHECKING

import pytest
from google.rpc import error_details_pb2, status_pb2

from tests.support.platforms import WINDOWS

if TYPE_CHECKING:  # it needs cryptography, which does not load under Wine 8
    import trustme


@dataclass
class Tls:
    """Serve a certificate from *ca*; with *client_ca*, demand a client certificate from that one."""

    ca: "trustme.CA"
    client_ca: "trustme.CA | None" = None
    names: tuple = ("127.0.0.1", "localhost")


class Listener:
    """Runs `serve(connection, address)` on a thread for each loopback connection."""

    def __init__(self, serve, port=0, host="127.0.0.1"):
        self._serve = serve
        self._connections = set()
        self._socket = socket.create_server((host, port), reuse_port=port != 0 and not WINDOWS, backlog=128)
        self.port = self._socket.getsockname()[1]
        self.stopping = False
        self._acceptor = threading.Thread(target=self._accept, daemon=True)
        self._acceptor.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    def stop(self):
        self.stopping = True
        with contextlib.suppress(OSError):
            socket.create_connection(self._socket.getsockname(), 5).close()
        self._acceptor.join()
        self._socket.close()
        for connection in self._connections.copy():
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        while True:
            connection, address = self._socket.accept()
            if self.stopping:
                return connection.close()
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._connections.add(connection)
            threading.Thread(target=self._run, args=(connection, address), daemon=True).start()

    def _run(self, connection, address):
        # TLS takes over the socket object that it wraps, so `stop` keeps one of its own.
        with contextlib.suppress(OSError), connection, connection.dup() as duplicate:
            self._serve(duplicate, address)
        self._connections.discard(connection)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    wbufsize = -1

    def do_POST(self):
        headers = {name.lower(): value for name, value in self.headers.items()}
        length = int(headers["content-length"])
        body = self.rfile.read(length)
        reply = None
        if len(body) == length and not self.server.stopping:  # under Wine, a read outlasts `stop`
            if (encoding := headers.get("content-encoding")) == "zstd":
                from batchproc.cli.inputs import zstd

                body = zstd.decompress(body)
            elif encoding:
                body = zlib.decompress(body, {"gzip": 31, "deflate": 15}[encoding])
            reply = self.server.handle(self.path, headers, body, str(self.client_address))
        if reply is None:
            self.close_connection = True
            return
        if reply.http // 100 == 2 or reply.body is not None:
            body = reply.response()
        else:
            body = status_pb2.Status(message=reply.message).SerializeToString()
        fields = {"Content-Type": "application/x-protobuf", "Content-Length": len(body)}
        if reply.retry_after is not None:
            fields["Retry-After"] = f"{reply.retry_after:g}"
        self.send_response(reply.http)
        for name, value in (fields | reply.headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class HttpServer(Listener):
    def __init__(self, port, tls, handle, host="127.0.0.1"):
        self.handle = handle
        self._context = None
        if tls:
            self._context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            tls.ca.issue_cert(*tls.names).configure_cert(self._context)
            if tls.client_ca:
                tls.client_ca.configure_trust(self._context)
                self._context.verify_mode = ssl.CERT_REQUIRED
        super().__init__(self._speak, port, host)

    def _speak(self, connection, address):
        with (
            self._context.wrap_socket(connection, server_side=True) if self._context else connection as stream
        ):
            _Handler(stream, address, self)


class GrpcServer:
    def __init__(self, port, tls, handle, host="127.0.0.1"):
        self._grpc = grpc = pytest.importorskip("grpc", reason="grpcio has no free-threaded build")
        self._handle = handle
        self._pool = ThreadPoolExecutor(64)
        self._server = grpc.server(self._pool, [self], options=[("grpc.max_receive_message_length", -1)])
        address = f"{host}:{port}"
        if tls:
            leaf = tls.ca.issue_cert(*tls.names)
            pair = (leaf.private_key_pem.bytes(), leaf.cert_chain_pems[0].bytes())
            clients = tls.client_ca and tls.client_ca.cert_pem.bytes()
            self._server.add_secure_port(address, grpc.ssl_server_credentials([pair], clients, bool(clients)))
        else:
            self._server.add_insecure_port(address)
        self._server.start()

    def stop(self):
        self._server.stop(None).wait(10)
        self._pool.shutdown(wait=False)

    def service(self, call):
        return self._grpc.unary_unary_rpc_method_handler(lambda *args: self._export(call.method, *args))

    def _export(self, path, body, context):
        reply = self._handle(path, dict(context.invocation_metadata()), body, context.peer())
        if reply is None:
            context.abort(self._grpc.StatusCode.UNAVAILABLE, "stopped")
        code = self._grpc.StatusCode[reply.grpc]
        trailers = list(reply.headers.items())
        if reply.retry_after is not None:
            info = error_details_pb2.RetryInfo()
            info.retry_delay.FromNanoseconds(round(reply.retry_after * 1e9))
            status = status_pb2.Status(code=code.value[0], message=reply.message)
            status.details.add().Pack(info)
            trailers.append(("grpc-status-details-bin", status.SerializeToString()))
        context.set_trailing_metadata(trailers)
        if reply.grpc != "OK":
            context.abort(code, reply.message)
        return reply.response()
