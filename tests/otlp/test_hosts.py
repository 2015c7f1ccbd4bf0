"""Senders inside processes that fork, exit or run gevent."""

import contextlib
import subprocess
import sys
import threading
import time
from importlib.metadata import version
from pathlib import Path

import pytest
import trustme

from tests.support.backend import PROTOCOLS, Backend, Tls
from tests.support.sending import write_roots

SDK = int(version("opentelemetry-sdk").split(".")[1])
OPAQUE = SDK < 37


@pytest.fixture(params=PROTOCOLS)
def protocol(request):
    return request.param


@pytest.fixture(params=["destination", "stock", "custom"])
def kind(request):
    return request.param


@pytest.fixture
def host(protocol, kind, tmp_path):
    """Gives a function that starts the program, and the TLS backend that it sends to."""
    if (protocol, kind) == ("grpc", "custom") and SDK < 35:
        pytest.skip("this exporter takes no channel options")
    ca = trustme.CA()
    with Backend(protocol, tls=Tls(ca)) as backend, contextlib.ExitStack() as stack:

        def start(scenario):
            program = Path(__file__).with_name("host_program.py")
            arguments = [
                scenario,
                kind,
                protocol,
                f"https://localhost:{backend.port}",
                write_roots(tmp_path, ca),
            ]
            pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
            command = [sys.executable, "-W", "ignore", program, *arguments]
            process = stack.enter_context(subprocess.Popen(command, text=True, **pipes))
            stack.callback(process.kill)
            return process

        yield start, backend


def test_a_send_works_from_an_exit_handler(host):
    start, _ = host
    assert start("exit").communicate(timeout=60) == ("DELIVERED\n", "")


@pytest.mark.parametrize("scenario", ["fork", "fork-and-close"])
def test_children_forked_in_mid_call_deliver_quietly_and_leave_the_parent_alone(
    host, scenario, kind, protocol
):
    if OPAQUE and protocol == "grpc" and kind != "destination":
        pytest.skip("this exporter can only be reached through its own channel, with grpcio's limits")
    start, backend = host
    assert start(scenario).communicate(timeout=60) == ("DELIVERED\n", "")
    children = [request.peer for request in backend.requests if request.headers["from"] == "child"]
    parent = {request.peer for request in backend.requests if request.headers["from"] == "parent"}
    assert len(children) == 5
    assert parent.isdisjoint(children)
    assert len(parent) <= 4 or protocol == "grpc"  # which reconnects if the machine stalls it


@pytest.mark.parametrize("scenario", ["gevent-first", "gevent-later"])
def test_a_send_under_gevent_works_and_does_not_stall_the_hub(host, scenario, kind, protocol):
    if (scenario, kind, protocol) == ("gevent-later", "custom", "http/protobuf"):
        pytest.skip("requests itself cannot do TLS when gevent patches after its import")
    start, backend = host
    backend.hold()
    process = start(scenario)
    backend.wait_for_requests(1)
    process.stdin.write("\n")
    process.stdin.flush()
    assert process.stdout.readline() == "the hub runs\n"
    backend.release()
    assert process.communicate(timeout=60) == ("DELIVERED\n", "")


@pytest.mark.parametrize(("protocol", "kind"), [("grpc", "destination")])
def test_a_call_that_a_fork_interrupts_is_made_again_at_once(host):
    start, backend = host
    backend.hold()
    process = start("interrupt")
    backend.wait_for_requests(1)
    print(file=process.stdin, flush=True)
    backend.wait_for_requests(2)
    backend.release()
    assert process.communicate(timeout=60) == ("DELIVERED\n", "")


@pytest.mark.parametrize(("protocol", "kind"), [("grpc", "destination")])
@pytest.mark.parametrize("action", ["raises", "sends", "forks"])
def test_a_signal_handler_works_as_usual_while_a_fork_waits(host, action):
    start, backend = host
    forked = threading.Event()

    def reply(request):
        if request.headers["from"] == "worker":
            forked.wait(60)

    backend.reply = reply
    process = start(f"signal-{action}")
    backend.wait_for_requests(1)
    print(file=process.stdin, flush=True)
    outcome = process.stdout.readline()
    forked.set()
    assert outcome == ("interrupted\n" if action == "raises" else "forked\n")
    assert process.communicate(timeout=60) == ("DELIVERED\n", "")
    assert action == "raises" or "handler" in [request.headers["from"] for request in backend.requests]


@pytest.mark.parametrize(("protocol", "kind"), [("grpc", "destination")])
def test_constant_forking_does_not_starve_a_slow_call(host):
    start, backend = host
    backend.reply = lambda _: time.sleep(0.2)
    assert start("constant-forks").communicate(timeout=60) == ("DELIVERED\n", "")


@pytest.mark.parametrize("kind", ["destination"])
def test_exit_with_a_call_in_flight_is_quiet(host):
    start, backend = host
    backend.hold()
    process = start("abandon")
    backend.wait_for_requests(1)
    assert (process.communicate("\n", timeout=60), process.returncode) == (("\n", ""), 0)
