"""OTLP over gRPC, on grpcio's server with raw bytes."""

import asyncio
from functools import partial
from typing import Any
from urllib.parse import unquote

import grpc

from batchproc.daemon.admission import QUICK_PROTOBUF, Admission, AdmissionResult, busy
from batchproc.daemon.decoding import WINDOW_BITS, Body
from batchproc.daemon.errors import Reason, RequestError, partial_success
from batchproc.daemon.http import HANDSHAKE_SECONDS, SWEEP_SECONDS
from batchproc.daemon.listening import Certificates, Pems, address_of, listen
from batchproc.host import clock
from batchproc.otlp.requests import request_type
from batchproc.settings.daemon import Settings
from batchproc.settings.files import SettingsError
from batchproc.signals import Signal

MAX_STREAMS = 64
WINDOW_BYTES = 256 << 10  # the flow-control window: what a call may send before it gets a read slot
TURN_SECONDS = 2.0  # how long a call may keep a read slot while others wait for one
CONNECTION_SECONDS = 15.0
"""grpcio cannot close a chosen connection to admit a new one, so each gets a GOAWAY at this age. Its calls
finish, and its client connects again for the next. grpcio's idle limit would not do: that GOAWAY carries
an error, which clients print.
"""

# grpcio does not report a message's compression. No protobuf request starts with these bytes, so they do.
_MAGIC = {b"\x1f\x8b": WINDOW_BITS[b"gzip"]} | {
    bytes([0x78, level]): WINDOW_BITS[b"deflate"] for level in (0x01, 0x5E, 0x9C, 0xDA)
}


class _ReadSlots:
    """Bounds the bytes being read. grpcio tells a message's size only once it has it all, so each counts as
    the largest. The newest call goes first, so that a queue of stalled ones does not hold it up.
    The event loop's thread owns all the state.
    """

    def __init__(self, most_bytes: int, largest: int, timeout: float) -> None:
        self._free = max(most_bytes // largest, 1)
        self._most_waiting = max(most_bytes // WINDOW_BYTES, MAX_STREAMS)
        self._timeout = timeout
        self._loop = asyncio.get_running_loop()  # cached: a system call before Python 3.12
        self._reading: dict[asyncio.Task[Any], float] = {}
        self._waiting: dict[asyncio.Future[bool], float] = {}
        self._sweep: asyncio.TimerHandle | None = None

    async def read(self, context: Any) -> bytes:
        """A large message waits for the decoder, so its call keeps the slot until the call ends."""
        loop, task = self._loop, asyncio.current_task(self._loop)
        assert task is not None
        self._sweep = self._sweep or loop.call_later(SWEEP_SECONDS, self._expire)
        if self._free:
            self._free -= 1
        else:
            await self._wait(loop.create_future())
        self._reading[task], data = clock.monotonic(), None
        try:
            if not isinstance(data := await context.read(), bytes):
                raise RequestError(Reason.INVALID, "the call has no message, or one over the size limit")
            return data
        except asyncio.CancelledError:
            if task in self._reading:  # the client cancelled it, not `_expire`
                raise
            raise RequestError(Reason.TOO_SLOW, "the request took too long to arrive") from None
        finally:
            self._reading.pop(task, None)
            if isinstance(data, bytes) and len(data) > QUICK_PROTOBUF:
                task.add_done_callback(lambda _: self._release_slot())
            else:
                self._release_slot()

    async def _wait(self, turn: asyncio.Future[bool]) -> None:
        if len(self._waiting) >= self._most_waiting:  # each may have buffered WINDOW_BYTES
            if not (oldest := next(iter(self._waiting))).done():
                oldest.set_result(False)
            del self._waiting[oldest]
        self._waiting[turn] = clock.monotonic()
        try:
            if not await turn:
                raise busy()
        except asyncio.CancelledError:
            if not turn.cancelled() and turn.result():
                self._release_slot()
            raise
        finally:
            self._waiting.pop(turn, None)

    def _release_slot(self) -> None:
        while self._waiting:
            if not (turn := self._waiting.popitem()[0]).done():
                turn.set_result(True)
                return
        self._free += 1

    def _expire(self) -> None:
        now = clock.monotonic()
        wanted = len(self._waiting)
        for task, since in list(self._reading.items()):
            if now - since > (min(TURN_SECONDS, self._timeout) if wanted > 0 else self._timeout):
                del self._reading[task]
                task.cancel()
                wanted -= 1
        for turn, since in self._waiting.items():
            if now - since > min(2 * TURN_SECONDS, self._timeout) and not turn.done():
                turn.set_result(False)
        active = self._reading or self._waiting
        self._sweep = self._loop.call_later(SWEEP_SECONDS, self._expire) if active else None


class GrpcReceiver:
    def __init__(self, settings: Settings, admission: Admission, certificates: Certificates | None) -> None:
        self._settings = settings
        self._admission = admission
        self._certificates = certificates
        self._loop = asyncio.get_running_loop()
        timeout = settings.read_timeout_millis / 1000
        self._slots = _ReadSlots(settings.max_reading_bytes, admission.max_bytes, timeout)
        options = {
            "so_reuseport": 0,  # or two daemons would silently share the port
            "per_message_decompression": 0,  # ours stops at the limit, and is faster
            "max_receive_message_length": admission.max_bytes,
            "max_allowed_incoming_connections": settings.max_connections,
            "max_concurrent_streams": MAX_STREAMS,
            "http2.bdp_probe": 0,
            "http2.lookahead_bytes": WINDOW_BYTES,
            "http2.max_frame_size": WINDOW_BYTES,
            "server_handshake_timeout_ms": min(HANDSHAKE_SECONDS, timeout) * 1000,
            "max_connection_age_ms": CONNECTION_SECONDS * 1000,
            "keepalive_permit_without_calls": 1,
            "http2.min_ping_interval_without_data_ms": 5000,
            "enable_channelz": 0,
        }
        self._server = grpc.aio.server(
            handlers=[self._service(signal) for signal in Signal],
            options=[(f"grpc.{name}", min(int(value), 2**31 - 1)) for name, value in options.items()],
        )

    async def start(self) -> str:
        # grpcio names no cause when it cannot bind, and succeeds if any one of a host's addresses binds.
        sockets = listen(self._settings, "grpc")
        addresses = [address_of(sock) for sock in sockets]
        for sock in sockets:
            sock.close()
        credentials = self._certificates and _credentials(self._certificates)
        try:
            for address in map(str, addresses):
                if credentials:
                    self._server.add_secure_port(address, credentials)
                else:
                    self._server.add_insecure_port(address)
        except RuntimeError:
            raise SettingsError(f"cannot listen on {address} ({self._settings.source('grpc')})") from None
        await self._server.start()
        return f"gRPC on {addresses[0]}"

    async def stop(self, deadline: float) -> None:
        await self._server.stop(max(deadline - clock.monotonic(), 0.0))

    def _service(self, signal: Signal) -> grpc.GenericRpcHandler:
        (service,) = request_type(signal).DESCRIPTOR.file.services_by_name.values()
        # On the wire a unary call is a stream of one message. As a stream, it is read only when we ask.
        export: Any = grpc.stream_unary_rpc_method_handler(partial(self._export, signal))
        return grpc.method_handlers_generic_handler(service.full_name, {"Export": export})

    async def _export(self, signal: Signal, _: object, context: Any) -> bytes:
        admission, authenticator = self._admission, self._admission.authenticator
        answer: asyncio.Future[AdmissionResult] = self._loop.create_future()

        def done(result: AdmissionResult) -> None:
            admission.count(result, partial(_client, context))
            if not answer.done():
                answer.set_result(result)

        try:
            tenant = authenticator.admit(_headers(context)) if authenticator.reads_headers else ()
            admission.check_signal(signal)
            data = await self._slots.read(context)
            admission.receive(Body(signal, data, _MAGIC.get(data[:2], 0), False), tenant, done)
            del data
        except RequestError as error:
            done(error.bare())
        result = await answer
        if not isinstance(result, RequestError):
            return partial_success(result).SerializeToString() if result else b""
        context.set_code(grpc.StatusCode[result.grpc])
        context.set_details(result.message)
        context.set_trailing_metadata((("grpc-status-details-bin", result.status().SerializeToString()),))
        return b""


def _client(context: Any) -> str:
    host = unquote(context.peer()).partition(":")[2].rpartition(":")[0].strip("[]")  # from ipv4:HOST:PORT
    agent = _headers(context).get(b"user-agent", b"").decode()
    return f"{host} ({agent})" if agent else host


def _headers(context: Any) -> dict[bytes, bytes]:
    headers: dict[bytes, bytes] = {}
    for key, text in context.invocation_metadata():
        if isinstance(text, str):
            name, value = key.encode(), text.encode()
            headers[name] = headers[name] + b"," + value if name in headers else value
    return headers


def _credentials(certificates: Certificates) -> grpc.ServerCredentials:
    given = certificates.pems

    def configuration(pems: Pems) -> Any:
        return grpc.ssl_server_certificate_configuration([(pems.key, pems.certificate)], pems.authorities)

    def changed() -> Any:
        nonlocal given
        before, given = given, certificates.refresh()
        return None if given is before else configuration(given)

    return grpc.dynamic_ssl_server_credentials(configuration(given), changed, given.authorities is not None)
