"""A normal exit drains, even where the SDK never reaches our shutdown."""

import signal

import pytest

from tests.sdk.exit_hooks.cases import BRIEF, KILLED, assert_arrived, each_setup
from tests.support.platforms import WINDOWS

INTERRUPTED = 0xC000013A if WINDOWS else -signal.SIGINT  # STATUS_CONTROL_C_EXIT
UNMANAGED = "app = Traced(provider=TracerProvider(shutdown_on_exit=False))"


@each_setup
@pytest.mark.parametrize("setup", ["app = Traced()", UNMANAGED], ids=["sdk-shutdown", "no-shutdown"])
def test_an_exit_delivers_quietly_and_keeps_its_status(run, backend, setup):
    assert run(setup, "app.end(100); sys.exit(7)").finish() == (7, "", "")
    assert_arrived(backend, 100)


@pytest.mark.parametrize(
    ("ending", "status"),
    [("1 / 0", 1), ("raise KeyboardInterrupt", INTERRUPTED), ("del app; import gc; gc.collect()", 0)],
)
def test_it_drains_however_the_script_ends(run, backend, ending, status):
    assert run(UNMANAGED, "app.end(5)", ending).finish()[0] == status
    assert_arrived(backend, 5)


def test_a_concurrent_chain_drains_although_its_executor_is_dead(run, backend):
    child = run("""
        from opentelemetry.sdk.trace import ConcurrentMultiSpanProcessor
        Traced(provider=TracerProvider(active_span_processor=ConcurrentMultiSpanProcessor())).end(100)
    """)
    status, _, errors = child.finish()
    assert status == 0 and "batchproc:" not in errors
    assert_arrived(backend, 100)


def test_spans_from_other_exit_handlers_and_late_threads_arrive(children, backend):
    child = children.script(
        """
        import atexit, threading
        atexit.register(lambda: app.end(5, "a"))
        from traced import *
    """,
        UNMANAGED,
        """
        atexit.register(app.end, 5, "b")
        threading.Thread(target=lambda: (threading.main_thread().join(), app.end(5, "c"))).start()
    """,
    )
    assert child.finish() == (0, "", "")
    assert_arrived(backend, 5, "abc")


@each_setup
def test_a_processor_made_in_an_exit_handler_drains(run, backend):
    assert run(
        "p = TracerProvider(shutdown_on_exit=False); atexit.register(lambda: Traced(provider=p).end(5))"
    ).finish() == (0, "", "")
    assert_arrived(backend, 5)


def test_the_sdks_own_shutdown_is_not_shortened(children):
    child = children.script("""
        import time
        from opentelemetry.sdk.trace import TracerProvider
        provider = TracerProvider()
        from traced import *
        class Slow:
            def export(self, spans):
                time.sleep(1)
                print(len(spans))
        Traced(Slow(), provider=provider, drain_millis=50).end(5)
    """)
    assert child.finish() == (0, "5\n", "")


@pytest.mark.parametrize("exporter", ["None", "Stuck()", "Spinning()"])
def test_a_stuck_worker_neither_holds_up_nor_disturbs_the_exit(run, backend, exporter):
    backend.hold()
    child = run(
        f"""
        class Spinning:
            def export(self, spans):
                while True:
                    time.sleep(0)
        Traced({exporter}, provider=TracerProvider(shutdown_on_exit=False)).end(5)
    """,
        OTEL_EXPORTER_OTLP_TIMEOUT="300",
        **BRIEF,
    )
    status, _, errors = child.finish()
    assert status == 0
    assert errors.count("\n") == 1 and "dropped 5 spans" in errors


def test_a_shutdown_that_timed_out_is_not_waited_for_again(run):
    child = run("""
        app = Traced(Stuck(), provider=TracerProvider(shutdown_on_exit=False))
        app.end(5)
        app.processor.shutdown(100)
    """)
    assert child.finish()[0] == 0


def test_daemon_threads_that_go_on_ending_spans_do_not_crash_the_exit(run, backend):
    child = run(
        UNMANAGED,
        """
        app.end(5)
        def work():
            while True:
                app.end(1, "daemon")
        for _ in range(2):
            threading.Thread(target=work, daemon=True).start()
    """,
    )
    status, _, errors = child.finish()
    assert status == 0 and all("already_shutdown" in line for line in errors.splitlines())
    assert "span-4" in backend.names


@pytest.mark.signals
def test_a_signal_during_the_exit_drain_still_delivers_and_kills(run, backend):
    backend.hold()
    child = run(UNMANAGED, "app.end(5)")
    backend.wait_for_requests(1)
    child.terminate()
    backend.release()
    assert child.finish() == (KILLED, "", "")
    assert_arrived(backend, 5)


def test_a_drain_of_zero_leaves_the_exit_alone(run, backend):
    assert run(UNMANAGED, "app.end(5)", BATCHPROC_DRAIN_MILLIS="0").finish() == (0, "", "")
    assert not backend.requests


def test_guarding_imports_no_process_package(run):
    child = run("Traced().end(); print({'multiprocessing', 'billiard', 'gevent', 'grpc'} & set(sys.modules))")
    assert child.finish() == (0, "set()\n", "")
