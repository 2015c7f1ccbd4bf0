"""SIGTERM drains, and is otherwise what it would be without us."""

import shutil
import signal
import subprocess

import pytest

from tests.sdk.exit_hooks.cases import BRIEF, KILLED, assert_arrived, each_setup, on_linux
from tests.support.backend import PROTOCOLS
from tests.support.interrupted import outcomes

# Locking a plain mutex twice blocks for ever, and no signal interrupts it.
STUCK_IN_C = """
    import ctypes
    library, mutex = ctypes.{}(None), ctypes.create_string_buffer(128)
    library.pthread_mutex_lock(mutex)
    stick = lambda: library.pthread_mutex_lock(mutex)
"""


def terminate(child):
    child.expect("ready")
    child.terminate()


@pytest.mark.parametrize("spool", ["off", "on"])
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_ended_spans_arrive_and_the_process_dies_by_the_signal(run, backend, default_spool):
    child = run("""
        app = Traced()
        atexit.register(print, "an exit handler ran")
        app.end(100)
        with app.tracer.start_as_current_span("still open"):
            terminate()
            print("the application went on")
    """)
    assert child.finish() == (KILLED, "", "")
    assert outcomes(backend) == sorted(["!still open", *(f"span-{n}" for n in range(100))])
    assert not [path for path in default_spool.rglob("*") if path.is_file() and b"span-" in path.read_bytes()]


@pytest.mark.parametrize("before", ["pass", "app.end(); app.processor.force_flush()"])
def test_with_nothing_pending_it_does_not_wait(run, before):
    child = run(
        """
        class SlowToClose(Stuck):
            def export(self, spans): pass
        app = Traced(SlowToClose())
    """,
        before,
        "idle()",
    )
    terminate(child)
    assert child.finish() == (KILLED, "", "")


def test_a_hung_backend_delays_death_only_by_the_drain_and_the_loss_is_reported_once(run, backend):
    backend.hold()
    child = run("Traced().end(100); idle()", OTEL_EXPORTER_OTLP_TIMEOUT="300", **BRIEF)
    terminate(child)
    status, _, errors = child.finish()
    assert status == KILLED
    assert errors.count("\n") == 1 and "dropped 100 spans" in errors and "abandoned" in errors


@pytest.mark.parametrize("spool", ["on"])
def test_what_the_drain_cannot_deliver_is_sent_by_the_next_process(run, backend):
    backend.stop()
    named = {"OTEL_SERVICE_NAME": "shop"}
    status, _, errors = run("Traced().end(10, 'old'); terminate()", **BRIEF, **named).finish()
    assert status == KILLED and "kept 10 undelivered spans" in errors
    backend.start()
    run("app = Traced(); app.end(10, 'new'); app.processor.force_flush(); idle()", **named)
    backend.wait_for(20)
    assert_arrived(backend, 10, ["old", "new"])


def test_processors_drain_side_by_side(run, backend):
    child = run("stuck, healthy = Traced(Stuck()), Traced(); stuck.end(); healthy.end(5); idle()")
    terminate(child)
    backend.wait_for(5)
    assert child.poll() is None


def test_stuck_exporters_share_one_deadline(run):
    child = run("for _ in range(40): Traced(Stuck()).end(3)", "terminate()", **BRIEF)
    status, _, errors = child.finish()
    assert status == KILLED and "dropped 3 spans" in errors


def test_a_repeated_signal_does_not_cut_the_drain_short(run, backend):
    backend.hold()
    child = run("Traced().end(10); idle()")
    terminate(child)
    backend.wait_for_requests(1)
    for _ in range(200):
        child.terminate()
    backend.release()
    assert child.finish() == (KILLED, "", "")
    assert_arrived(backend, 10)


@on_linux
def test_a_main_thread_stuck_in_c_without_the_gil_still_drains(run, backend):
    child = run(
        STUCK_IN_C.format("CDLL"),
        """
        Traced().end(10)
        sys.setswitchinterval(1000)  # so the other thread runs only once this one is stuck
        go = threading.Event()
        threading.Thread(target=lambda: go.wait() and terminate()).start()
        go.set()
        stick()
    """,
    )
    assert child.finish() == (KILLED, "", "")
    assert_arrived(backend, 10)


@on_linux
@pytest.mark.parametrize(
    "before",
    [
        "app.end()",
        "signal.signal(signal.SIGTERM, signal.signal(signal.SIGTERM, print)); app.end()",
        "old = signal.signal(signal.SIGTERM, app.end); app.end(); signal.signal(signal.SIGTERM, old)",
        "app.end(); import tracemalloc; tracemalloc.start()",
    ],
    ids=["plain", "restored-then-used", "used-then-restored", "tracemalloc"],
)
def test_a_main_thread_stuck_in_c_with_the_gil_is_killed_at_the_deadline(run, before):
    # One chain of C calls, so that no Python code runs between the word and the lock.
    child = run(
        STUCK_IN_C.format("PyDLL"),
        "app = Traced()",
        before,
        """
        from functools import partial
        from operator import methodcaller
        steps = [partial(library.write, 1, b"ready\\n", 6), partial(library.pthread_mutex_lock, mutex)]
        list(map(methodcaller("__call__"), steps))
    """,
        BATCHPROC_DRAIN_MILLIS="300",
    )
    terminate(child)
    assert child.finish()[0] == KILLED


@pytest.mark.parametrize("first", [True, False], ids=["earlier", "later"])
def test_the_applications_own_handler_is_left_alone(run, backend, first):
    steps = ["signal.signal(signal.SIGTERM, lambda *_: print('handled'))", "app = Traced(); app.end(5, 'a')"]
    child = run(
        *(steps if first else steps[::-1]),
        """
        terminate()
        time.sleep(0.5)  # past the drain's deadline, had its clock started
        print(app.processor.stats().pending)
        app.end(5, "b")
        sys.exit(3)
    """,
        BATCHPROC_DRAIN_MILLIS="100",
    )
    assert child.finish() == (3, "handled\n5\n", "")
    assert_arrived(backend, 5, "ab")


@pytest.mark.parametrize("restore", ["pass", "signal.signal(number, previous)"])
def test_chaining_from_a_later_handler_flushes_and_never_kills(run, backend, restore):
    child = run(f"""
        app = Traced()
        def handler(number, frame):
            {restore}
            previous(number, frame)
            print(app.processor.stats().exported)
        previous = signal.signal(signal.SIGTERM, handler)
        app.end(5, "a")
        terminate()
        app.end(5, "b")
    """)
    assert child.finish() == (0, "5\n", "")
    assert_arrived(backend, 5, "ab")


def test_an_ignored_signal_stays_ignored(run, backend):
    child = run("""
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        Traced().end(5)
        terminate()
        print(signal.getsignal(signal.SIGTERM).name)
    """)
    assert child.finish() == (0, "SIG_IGN\n", "")
    assert_arrived(backend, 5)


def test_a_handler_that_python_does_not_know_of_is_left_alone(run):
    child = run("""
        import faulthandler
        faulthandler.register(signal.SIGTERM, all_threads=False)
        Traced().end()
        terminate()
    """)
    status, _, errors = child.finish()
    assert status == 0 and "in terminate" in errors


def test_asyncios_handler_wins_and_ours_returns_when_the_loop_has_closed(run, backend):
    child = run("""
        import asyncio
        app = Traced()
        async def main():
            stop = asyncio.Event()
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
            terminate()
            await stop.wait()
            print("stopped")
        asyncio.run(main())
        app.end(5)
        terminate()
    """)
    assert child.finish() == (KILLED, "stopped\n", "")
    assert_arrived(backend, 5)


def test_a_handler_that_was_reset_returns_while_spans_flow(run, backend):
    child = run("""
        app = Traced()
        app.end(1, "early")
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        while signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
            app.end(50, "early")
            time.sleep(0.01)
        app.end()
        terminate()
    """)
    assert child.finish() == (KILLED, "", "")
    assert "span-0" in backend.names


def test_the_signal_may_arrive_at_any_line_of_a_shutdown(run, backend):
    child = run("""
        import itertools
        app = Traced()
        app.end(1, "parent")
        app.processor.force_flush()
        def trace(frame, event, _):
            if "batchproc" in frame.f_globals["__name__"]:
                if event == "line" and next(lines) == number:
                    terminate()
                return trace
        for number in itertools.count():
            if not (pid := os.fork()):
                app.end(1, number)
                lines = itertools.count()
                sys.settrace(trace)
                app.processor.shutdown()
                os._exit(0)
            if os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) != -signal.SIGTERM:
                sys.exit(print(number))
    """)
    status, last, errors = child.finish()
    assert (status, errors) == (0, "") and int(last) > 20
    assert_arrived(backend, 1, ["parent", *range(int(last) + 1)])


@pytest.mark.parametrize("main", ["thread.join(); idle()", "thread.join(); terminate(); idle()", "pass"])
def test_a_processor_made_off_the_main_thread_drains(run, backend, main):
    child = run(f"""
        provider = TracerProvider()
        def work():
            Traced(provider=provider).end(5)
            if {main == "pass"}:
                idle()
        thread = threading.Thread(target=work)
        thread.start()
        {main}
    """)
    if "terminate" not in main:
        terminate(child)
    assert child.finish() == (KILLED, "", "")
    assert_arrived(backend, 5)


def test_the_signal_may_arrive_inside_on_end(run, backend):
    child = run("""
        app = Traced(priority=lambda span: terminate() if span.name == "fatal-0" else None)
        app.end(5)
        app.end(1, "fatal")
    """)
    assert child.finish() == (KILLED, "", "")
    assert_arrived(backend, 5)


@pytest.mark.parametrize("call", ["force_flush", "shutdown"])
def test_the_signal_may_arrive_inside_a_flush_or_shutdown(run, backend, call):
    backend.hold()
    child = run(f"app = Traced(); app.end(5); app.processor.{call}(200_000); idle()", **BRIEF)
    backend.wait_for_requests(1)
    child.terminate()
    status, output, errors = child.finish()
    assert (status, output) == (KILLED, "") and "dropped 5 spans" in errors


def test_the_signal_may_arrive_inside_a_fork(run, backend):
    child = run("Traced().end(5); os.register_at_fork(before=terminate); os.fork(); idle()")
    assert child.finish() == (KILLED, "", "")
    assert_arrived(backend, 5)


@each_setup
def test_a_busy_application_loses_no_span_that_it_had_ended(run, backend):
    child = run("""
        app = Traced()
        for number in range(10**6):
            app.tracer.start_span(str(number)).end()
            os.write(1, b"." if number > 2000 else b"ready\\n" if number == 2000 else b"")
            if number % 1000 == 999:
                app.processor.force_flush()
    """)
    terminate(child)
    output = child.stdout.read()
    assert child.finish() == (KILLED, "", "")
    assert set(backend.names) >= {str(number) for number in range(2000 + len(output))}


def test_as_pid_1_it_flushes_and_lives_on(run, backend):
    unshare = ["unshare", "--user", "--map-root-user", "--pid", "--fork"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("no process namespace can be had here")
    child = run(
        """
        app = Traced()
        terminate()
        for prefix in "ab":
            app.end(5, prefix)
            terminate()
            input()
            signal.signal(signal.SIGTERM, signal.signal(signal.SIGTERM, print))
        app.end(5, "c")
        print(os.getpid())
    """,
        under=unshare,
    )
    for count in (5, 10):
        backend.wait_for(count)
        child.tell()
    assert child.finish() == (0, "1\n", "")
    assert_arrived(backend, 5, "abc")


@pytest.mark.parametrize(
    ("settings", "warning"),
    [
        ("drain_millis=200_000", "drain_millis=200000 is over 80% of grace_millis=500; using 400"),
        ("drain_millis=5000", "drain_millis=5000 is over 80% of grace_millis=500; using 400"),
        ("", None),
    ],
)
def test_the_drain_is_clamped_to_the_grace_with_a_warning_for_an_override(run, settings, warning):
    child = run(f"Traced(Stuck(), grace_millis=500, {settings}).end(); idle()", BATCHPROC_DRAIN_MILLIS="")
    terminate(child)
    status, _, errors = child.finish()
    assert status == KILLED
    assert [line for line in errors.splitlines() if "grace" in line] == [f"batchproc: {warning}"] * bool(
        warning
    )


def test_a_drain_of_zero_installs_nothing(run, backend):
    child = run("Traced(drain_millis=0).end(); print(signal.getsignal(signal.SIGTERM).name); terminate()")
    assert child.finish() == (KILLED, "SIG_DFL\n", "")
    assert not backend.requests


@on_linux
@pytest.mark.parametrize("how", ["last.shutdown()", "threading.Thread(target=last.shutdown).start()"])
def test_the_last_shutdown_puts_everything_back(run, backend, how):
    child = run(f"""
        first, second = Traced(), Traced()
        print(our_threads())
        first.end(2, "a"), second.end(2, "b")
        first.processor.shutdown()
        print(callable(signal.getsignal(signal.SIGTERM)))
        last = second.processor
        {how}
        while our_threads() or signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL:
            time.sleep(0.01)
        Traced().end(2, "c")
        terminate()
    """)
    assert child.finish() == (KILLED, "[]\nTrue\n", "")
    assert_arrived(backend, 2, "abc")


def test_other_fatal_signals_are_untouched(run):
    child = run("Traced().end(); idle()")
    child.expect("ready")
    child.send_signal(signal.SIGUSR1)
    assert child.finish() == (-signal.SIGUSR1, "", "")
