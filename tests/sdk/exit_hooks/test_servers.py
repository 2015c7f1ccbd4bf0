"""Real servers and task queues, stopped as a platform stops them."""

import http.client
import select
import socket

import pytest

from tests.sdk.exit_hooks.cases import KILLED, assert_arrived, each_setup
from tests.support.app import eventually
from tests.support.celery_workers import FILESYSTEM_BROKER
from tests.support.interrupted import attributes_of, outcomes
from tests.support.processes import TIMEOUT

ASGI = """
    from traced import *
    {}
    async def application(scope, receive, send):
        global app
        if scope["type"] == "lifespan":
            await receive()
            {}
            await send({{"type": "lifespan.startup.complete"}})
            await receive()
            app.end(10, "z")
            return await send({{"type": "lifespan.shutdown.complete"}})
        app.end(10, scope["path"][1:])
        await send({{"type": "http.response.start", "status": 200}})
        await send({{"type": "http.response.body"}})
"""
WSGI = """
    from traced import *
    app = Traced()
    def application(environ, start_response):
        path = environ["PATH_INFO"][1:]
        app.processor.force_flush() if path == "flush" else app.end(10, path)
        start_response("200 OK", [])
        return []
"""


@pytest.fixture
def listener():
    """The server inherits it, so requests simply wait until the server is up."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server


def ask(listener, path):
    connection = http.client.HTTPConnection(*listener.getsockname(), timeout=TIMEOUT)
    connection.request("GET", f"/{path}", headers={"Connection": "close"})
    return connection


def get(listener, paths):
    for path in paths:
        with ask(listener, path).getresponse() as response:
            assert response.status == 200


def gunicorn(children, listener, *options, source=WSGI):
    children.write("web.py", source)
    arguments = ["--bind", f"fd://{listener.fileno()}", *options, "web:application"]
    home = str(children.folder)  # for its control socket
    return children.python(
        "-m", "gunicorn", *arguments, pass_fds=[listener.fileno()], HOME=home, XDG_RUNTIME_DIR=home
    )


@each_setup
@pytest.mark.parametrize(
    "places", [("app = Traced()", "pass"), ("", "app = Traced()")], ids=["at-import", "at-startup"]
)
def test_uvicorn_delivers_and_dies_by_the_signal(children, backend, listener, places):
    children.write("web.py", ASGI.format(*places))
    fd = listener.fileno()
    server = children.python("-m", "uvicorn", "--fd", fd, "web:application", pass_fds=[fd])
    get(listener, "abc")
    server.terminate()
    status, _, errors = server.finish()
    assert status == KILLED and "batchproc" not in errors
    assert_arrived(backend, 10, "abcz")


def test_uvicorn_delivers_when_the_processor_came_before_the_server(run, backend, listener):
    fd = listener.fileno()
    server = run(
        ASGI.format("app = Traced()", "pass"),
        f"import uvicorn; uvicorn.run(application, fd={fd})",
        pass_fds=[fd],
    )
    get(listener, "abc")
    server.terminate()
    assert server.finish()[0] == KILLED
    assert_arrived(backend, 10, "abcz")


@each_setup
@pytest.mark.parametrize(
    "options",
    ["", "--preload", "--max-requests 2", "--threads 2", "-k gevent", "-k gevent --preload"],
)
def test_gunicorn_delivers_from_every_worker(children, backend, listener, options):
    server = gunicorn(children, listener, *options.split())
    get(listener, "abcde")
    server.terminate()
    status, _, errors = server.finish()
    assert status == 0 and "batchproc:" not in errors and "Traceback" not in errors
    assert_arrived(backend, 10, "abcde")


HANGING = """
    import ctypes, os, signal
    from traced import *
    app = Traced()
    def application(environ, start_response):
        with app.tracer.start_as_current_span(environ["PATH_INFO"], attributes={"pid": os.getpid()}):
            if environ["PATH_INFO"] == "/hang":  # as C code does that never returns to Python
                app.end(1, "before")
                signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGABRT])
                print("hung"), ctypes.PyDLL(None).sleep(100)
        start_response("200 OK", [])
        return []
"""


@pytest.mark.parametrize("spool", ["on"])
def test_a_sibling_sends_the_request_that_gunicorn_s_timeout_killed(children, backend, listener):
    server = gunicorn(children, listener, "--workers", "2", "--timeout", "3", source=HANGING)
    hung = ask(listener, "hang")
    server.expect("hung")
    get(listener, "a")
    eventually(lambda: "!/hang" in outcomes(backend), 60)
    hung.close(), server.terminate()
    assert "WORKER TIMEOUT" in server.finish()[2]
    assert [name for name in outcomes(backend) if "before" not in name] == ["!/hang", "/a"]
    root, child = (next(span for span in backend.spans if part in span.name) for part in ("hang", "before"))
    assert child.parent_span_id == root.span_id and str(attributes_of(root)["pid"]) in root.status.message


@each_setup
@pytest.mark.parametrize("options", [[], ["--preload"]], ids=["patched-first", "patched-later"])
def test_under_gevent_neither_an_export_nor_a_flush_stalls_a_request(children, backend, listener, options):
    backend.hold()
    server = gunicorn(children, listener, "-k", "gevent", *options)
    get(listener, "a")
    flushing = ask(listener, "flush")
    backend.wait_for_requests(1)
    get(listener, "bc")
    assert len(backend.requests) == 1 and not select.select([flushing.sock], [], [], 0)[0]
    backend.release()
    with flushing.getresponse() as response:
        assert response.status == 200
    server.terminate()
    assert server.finish()[0] == 0
    assert_arrived(backend, 10, "abc")


@pytest.mark.parametrize("first", [True, False], ids=["patched-first", "patched-later"])
def test_under_gevent_subprocesses_work_and_no_greenlet_runs_during_the_drain(children, backend, first):
    steps = [
        "from gevent import monkey; monkey.patch_all()",
        "from traced import *; app = Traced(max_export_batch_size=2)",
    ]
    child = children.script(
        *(steps if first else steps[::-1]),
        """
        import gevent, subprocess
        def work(prefix):
            app.end(5, prefix)
            subprocess.run(["true"], check=True)
        for prefix in "abc":  # in turn, since the SDK's own fork hook runs waiting greenlets in the child
            gevent.spawn(work, prefix).get()
        app.end(5, "d")
        gevent.spawn(print, "a greenlet ran")
        terminate()
    """,
        PYTHONWARNINGS="ignore",
    )
    assert child.finish() == (KILLED, "", "")
    assert_arrived(backend, 5, "abcd")


@pytest.mark.parametrize(
    ("protocol", "spool", "setup"),
    [("http/protobuf", "off", "start()"), ("grpc", "on", "signals.worker_process_init.connect(start)")],
)
def test_celery_delivers_from_recycled_children_and_at_shutdown(children, backend, setup):
    children.write("celeryconfig.py", FILESYSTEM_BROKER)
    children.write(
        "tasks.py",
        """
        from celery import Celery, signals
        from traced import *
        celery = Celery(config_source="celeryconfig")
        def start(**_):
            global app
            app = Traced()
        @celery.task
        def work(prefix):
            app.end(10, prefix)
            os.write(1, b"done\\n")
        @signals.worker_init.connect
        def send(**_):
            os.mkdir("queue")
            for prefix in "abcde":
                work.delay(prefix)
    """,
        setup,
    )
    options = "-q -A tasks:celery worker -c 1 --max-tasks-per-child 2 --without-mingle --without-gossip"
    worker = children.python("-m", "celery", *options.split(), C_FORCE_ROOT="1")
    for _ in range(5):
        worker.expect("done")
    worker.terminate()
    assert worker.finish()[0] == 0
    assert_arrived(backend, 10, "abcde")
