"""An application with senders on native threads. Arguments: scenario, how to send, protocol, URL, roots."""

import atexit
import os
import signal
import subprocess
import sys
import time

scenario, kind, protocol, url, roots = sys.argv[1:]


def patch():
    from gevent import monkey

    monkey.patch_all()


if scenario == "gevent-first":
    patch()

from batchproc.host.threads import Latch, spawn  # noqa: E402
from batchproc.otlp.destination import Destination, resolve  # noqa: E402
from batchproc.sdk.stock_exporters import target_of  # noqa: E402
from batchproc.signals import Signal  # noqa: E402

if roots:
    os.environ["OTEL_EXPORTER_OTLP_CERTIFICATE"] = roots
if kind == "destination":
    target = resolve(
        Destination(url, protocol=protocol, compression="gzip", inherit_environment=True), Signal.TRACES
    )
elif protocol == "grpc":
    from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter

    options = {"channel_options": (("grpc.keepalive_time_ms", 60_000),)} if kind == "custom" else {}
    target = target_of(exporter := OTLPSpanExporter(url, **options), Signal.TRACES)
else:
    import requests
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter

    session = requests.Session() if kind == "custom" else None
    target = target_of(exporter := OTLPSpanExporter(f"{url}/v1/traces", session=session), Signal.TRACES)

if scenario == "gevent-later":
    patch()

outcomes = set()
senders = []


def start_worker(label, stop):
    """It sends once, and then until *stop* is set."""

    def work():
        senders.append(sender := target.open())
        while True:
            answer = sender.send(b"", (("from", label),))
            outcomes.add(f"{answer.outcome.name} {answer.detail}".strip())
            sent.set()
            if stop.is_set:
                return sender.close()

    sent = Latch()
    return sent, spawn("worker", work)


def send_once(label):
    (stop := Latch()).set()
    start_worker(label, stop)[1].wait(time.monotonic() + 60)


def fork_while_sending():
    stop = Latch()
    workers = [start_worker("parent", stop) for _ in range(4)]
    for sent, _ in workers:
        sent.wait(time.monotonic() + 60)
    for _ in range(5):
        if (child := os.fork()) == 0:
            if scenario == "fork-and-close":
                os.closerange(3, 1024)
            time.sleep(0.02)  # any thread that grpcio restarts here gets the time to trip
            outcomes.clear()
            send_once("child")
            os._exit(outcomes != {"DELIVERED"})
        assert os.waitpid(child, 0)[1] == 0
        subprocess.run(["true"], preexec_fn=os.getpid, check=True)
    stop.set()
    for _, ended in workers:
        ended.wait(time.monotonic() + 60)


def send_beside_a_greenlet():
    """The backend answers only after this greenlet, woken by the test, has had its turn."""
    import gevent.socket

    (stop := Latch()).set()
    _, ended = start_worker("worker", stop)
    gevent.socket.wait_read(0)
    print("the hub runs", flush=True)
    ended.wait(time.monotonic() + 60)


def fork_during_a_stuck_send():
    (stop := Latch()).set()
    _, ended = start_worker("worker", stop)
    input()
    if os.fork() == 0:
        os._exit(0)
    ended.wait(time.monotonic() + 60)


def fork_and_be_signalled():
    """The signal comes while the fork waits for a call that the backend holds."""

    def handle(*_):
        if gate.is_open:  # it came too soon
            return signal.setitimer(signal.ITIMER_REAL, 0.001)
        if scenario == "signal-raises":
            raise KeyboardInterrupt
        if scenario == "signal-forks" and os.fork() == 0:
            os._exit(0)
        return send_once("handler")

    from batchproc.otlp.forks import gate

    (stop := Latch()).set()
    _, ended = start_worker("worker", stop)
    input()
    signal.signal(signal.SIGALRM, handle)
    os.register_at_fork(after_in_parent=lambda: time.sleep(0))
    signal.setitimer(signal.ITIMER_REAL, 0.01)
    try:
        if os.fork() == 0:
            os._exit(0)
        time.sleep(0)  # from Python 3.13, a deferred exception comes only when the GIL is next taken
        print("forked", flush=True)
    except KeyboardInterrupt:
        print("interrupted", flush=True)
    ended.wait(time.monotonic() + 60)


def fork_until_delivered():
    (stop := Latch()).set()
    _, ended = start_worker("worker", stop)
    while not ended.wait(time.monotonic() + 0.02):
        subprocess.run(["true"], preexec_fn=os.getpid, check=True)


atexit.register(lambda: print(*sorted(outcomes)))
if scenario == "exit":
    atexit.register(send_once, "exit")
elif scenario == "interrupt":
    fork_during_a_stuck_send()
elif scenario.startswith("signal"):
    fork_and_be_signalled()
elif scenario == "constant-forks":
    fork_until_delivered()
elif scenario == "abandon":
    start_worker("worker", Latch())
    input()
elif scenario.startswith("fork"):
    fork_while_sending()
else:
    send_beside_a_greenlet()
