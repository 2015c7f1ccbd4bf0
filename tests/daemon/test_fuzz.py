"""Mangled input never crashes, hangs or leaks in the HTTP server and the decoder."""

import contextlib
import gzip
import random
import socket
from itertools import pairwise

import pytest

from batchproc.daemon.decoding import Body, decode
from batchproc.daemon.errors import RequestError
from batchproc.otlp.to_json import to_json
from batchproc.signals import Signal
from tests.daemon.raw import RawClient, head
from tests.support.daemon import request_of

BODY = request_of(["a", "b"], padding=50)
ZIPPED, JSON = gzip.compress(BODY, mtime=0), to_json(Signal.TRACES, BODY).encode()
CHUNKED = head(0).replace(b"Content-Length: 0", b"Transfer-Encoding: chunked")
REQUESTS = [
    head(len(BODY)) + BODY,
    head(len(ZIPPED), "Content-Encoding: gzip", "Expect: 100-continue") + ZIPPED,
    head(len(JSON)).replace(b"x-protobuf", b"json") + JSON,
    head(len(BODY), "Connection: upgrade", "Upgrade: h2c") + BODY,
    head(len(BODY), "Connection: close", "X-Tenant: a") + BODY,
    CHUNKED + b"5;x=y\r\n%b\r\n%x\r\n%b\r\n0\r\nTrailer: 1\r\n\r\n" % (BODY[:5], len(BODY) - 5, BODY[5:]),
    head("0" * 50 + "3  ") + b"abc",
    b"CONNECT a:1 HTTP/1.1\r\nUpgrade: a\r\n\r\nHEAD /v1/logs HTTP/1.0\r\n\r\n",
]


def mangled(data, chance):
    data = bytearray(data)
    for _ in range(chance.randrange(4)):
        start = chance.randrange(len(data))
        new = chance.choice([chance.randbytes(1), b"", b"\r\n", b"9" * 20, data[max(start - 30, 0) : start]])
        data[start : start + chance.choice([0, 1, 1, 8])] = new
    return bytes(data)


def test_the_server_ends_every_mangled_conversation_and_serves_on(serve, backend):
    flags = ("--to", backend.url, "--forward-header", "x-tenant", "--max-reading-bytes", "1MiB")
    daemon, chance = serve(*flags, "--sync", "interval"), random.Random(1)
    for _ in range(600):
        data = mangled(b"".join(chance.choices(REQUESTS, k=chance.randint(1, 3))), chance)
        cuts = [0, *sorted(chance.choices(range(len(data)), k=2)), len(data)]
        with RawClient(daemon) as client:
            with contextlib.suppress(OSError):
                client.send(*(data[start:end] for start, end in pairwise(cuts)))
                client.socket.shutdown(socket.SHUT_WR)
            with contextlib.suppress(ConnectionError):
                while client.socket.recv(1 << 16):
                    pass
    # Past the reading budget, so it is taken only if nothing else is still charged.
    assert daemon.post(request_of(["large"], padding=2 << 20)).status == 200
    assert daemon.stop() == 0
    assert "Traceback" not in "".join(daemon.log)
    assert len(backend.names) > 200


@pytest.mark.parametrize("size", [0, 1, (1 << 20) - 1, 1 << 20, 3 << 20])
@pytest.mark.parametrize("compressible", [True, False])
def test_joined_gzip_of_any_size_decodes_up_to_exactly_the_limit(size, compressible):
    filler = bytes(size) if compressible else random.Random(2).randbytes(size)
    length = bytes([size & 0x7F | 0x80, size >> 7 & 0x7F | 0x80, size >> 14 & 0x7F | 0x80, size >> 21])
    parts = [b"\x7a" + length + filler, BODY, b"\x7a" + length + filler]  # an unknown field, twice
    whole = b"".join(parts)
    body = Body(Signal.TRACES, b"".join(gzip.compress(part, 1) for part in parts), 31, False)
    assert decode(body, len(whole), 0).payload == whole
    with pytest.raises(RequestError, match="over the limit"):
        decode(body, len(whole) - 1, 0)


def test_mangled_gzip_is_refused_or_gives_the_original():
    chance, refused = random.Random(3), 0
    for _ in range(5000):
        try:
            assert decode(Body(Signal.TRACES, mangled(ZIPPED, chance), 31, False), 1 << 20, 0).payload == BODY
        except RequestError:
            refused += 1
    assert 2000 < refused < 5000
