"""When the application closes our socket and reuses its number, we leave that descriptor alone."""

import sys

import pytest

from tests.host.comparing import run

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it lists descriptors through /proc")

PROGRAM = """
import gc, socket, stat
provider, tracer = traced(batch_processor(http_exporter(), spool="off"))
tracer.start_span("before").end()
provider.force_flush()

def is_socket(number):
    return os.path.exists(path := f"/proc/self/fd/{{number}}") and stat.S_ISSOCK(os.stat(path).st_mode)
[number] = [number for number in range(3, 100) if is_socket(number)]
mine, peer = socket.socketpair()
os.dup2(mine.fileno(), number)
peer.send(b"unread")
peer.setblocking(False)

def check():
    gc.collect()
    os.write(number, b"only this")
    print(os.read(number, 100), peer.recv(100), flush=True)
{action}
check()
"""
ACTIONS = {
    "send": "tracer.start_span('after').end(); assert provider.force_flush()",
    "shutdown": "provider.shutdown()",
    "fork": "if os.fork(): os.wait(); os._exit(0)",
}


@pytest.mark.parametrize("action", ACTIONS)
def test_the_application_s_socket_is_not_read_written_or_closed(action):
    ours = run(PROGRAM.format(action=ACTIONS[action]))
    assert (ours.code, ours.out) == (0, "b'unread' b'only this'\n"), ours.err
    assert ours.names == (["before", "after"] if action == "send" else ["before"])
