"""Children deliver their own spans, and never their parent's."""

import pytest

from tests.sdk.exit_hooks.cases import KILLED, assert_arrived, on_linux

# Only Linux shows when gRPC's core has stopped. Elsewhere a fork waits a fixed time, which load can outlast.
each_setup = pytest.mark.parametrize(
    ("protocol", "spool"),
    [("http/protobuf", "off"), ("http/protobuf", "on"), pytest.param("grpc", "on", marks=on_linux)],
)
each_method = pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])

WAIT = """
    def wait(pid):
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
"""
WORK = """
    import multiprocessing
    app = Traced()
    def work(prefix):
        app.end(10, prefix)
"""


@each_setup
@pytest.mark.parametrize(("ending", "status"), [("sys.exit()", 0), ("terminate()", KILLED)])
def test_parent_and_child_each_deliver_their_own_once(run, backend, ending, status):
    child = run(
        WAIT,
        f"""
        app = Traced()
        app.end(10, "a")
        app.processor.force_flush()
        app.end(10, "b")
        if not (pid := os.fork()):
            app.end(10, "c")
            {ending}
        wait(pid)
        app.end(10, "d")
    """,
    )
    assert child.finish() == (0, f"{status}\n", "")
    assert_arrived(backend, 10, "abcd")
    peers = {name[0]: request.peer for request in backend.requests for name in request.names}
    assert peers["c"] not in (peers["a"], peers["d"])


@each_setup
def test_a_child_that_closes_what_it_inherited_still_delivers(run, backend):
    child = run(
        WAIT,
        """
        app = Traced()
        app.end(10, "a")
        app.processor.force_flush()
        if not (pid := os.fork()):
            os.closerange(3, 256)
            files = [open(f"file-{number}", "w") for number in range(20)]
            app.end(10, "b")
            app.processor.shutdown()
            for file in files:
                file.close()
                assert os.path.getsize(file.name) == 0
            sys.exit()
        wait(pid)
        app.end(10, "c")
    """,
    )
    assert child.finish() == (0, "0\n", "")
    assert_arrived(backend, 10, "abc")


@on_linux
def test_a_child_has_no_thread_and_dies_at_once_until_it_ends_a_span(run, backend):
    child = run(
        WAIT,
        """
        app = Traced()
        app.end(10)
        if not (pid := os.fork()):
            print(our_threads(), app.processor.stats().received)
            sys.exit()
        wait(pid)
        for _ in range(20):
            if not (pid := os.fork()):
                time.sleep(3600)
            os.kill(pid, signal.SIGTERM)
            wait(pid)
    """,
    )
    assert child.finish() == (0, "[] 0\n0\n" + f"{KILLED}\n" * 20, "")
    assert_arrived(backend, 10)


@pytest.mark.parametrize("fork", ["os.fork", "ctypes.PyDLL(None).fork"])
def test_a_child_forked_by_another_thread_or_from_c_drains(run, backend, fork):
    child = run(
        WAIT,
        f"""
        import ctypes
        def main():
            app = Traced()
            if not (pid := {fork}()):
                app.end(10)
                terminate()
                time.sleep(3600)
            wait(pid)
        if {fork == "os.fork"}:
            (thread := threading.Thread(target=main)).start()
            thread.join()
        else:
            main()
    """,
    )
    assert child.finish() == (0, f"{KILLED}\n", "")
    assert_arrived(backend, 10)


@each_setup
def test_children_forked_while_the_parent_is_busy_exporting_all_deliver(run, backend):
    child = run(
        WORK,
        """
        def churn():
            while running:
                other = Traced(provider=TracerProvider(shutdown_on_exit=False))
                other.end(1, "parent")
                other.processor.shutdown()
        running = True
        (thread := threading.Thread(target=churn)).start()
        for number in range(20):
            process = multiprocessing.get_context("fork").Process(target=work, args=(number,))
            process.start()
            process.join()
        running = False
        thread.join()
    """,
    )
    assert child.finish() == (0, "", "")
    assert sorted(name for name in backend.names if name != "parent-0") == sorted(
        f"{number}-{n}" for number in range(20) for n in range(10)
    )


@each_method
def test_a_multiprocessing_child_delivers_even_from_its_last_thread(run, backend, method):
    child = run(
        WORK,
        f"""
        def late():
            threading.Thread(target=lambda: (threading.main_thread().join(), work("b"))).start()
        if __name__ == "__main__":
            work("c")
            context = multiprocessing.get_context("{method}")
            processes = [context.Process(target=work, args="a"), context.Process(target=late)]
            [process.start() for process in processes]
            [process.join() for process in processes]
            print([process.exitcode for process in processes])
    """,
    )
    assert child.finish() == (0, "[0, 0]\n", "")
    assert_arrived(backend, 10, "abc")


@each_method
@pytest.mark.parametrize(
    "pool",
    [
        "context.Pool(2)",
        "context.Pool(2, maxtasksperchild=2)",
        "concurrent.futures.ProcessPoolExecutor(2, context)",
    ],
)
def test_every_span_arrives_from_a_pool(run, backend, method, pool):
    child = run(
        WORK,
        f"""
        import concurrent.futures
        if __name__ == "__main__":
            context = multiprocessing.get_context("{method}")
            with {pool} as pool:
                list(pool.map(work, "abcdef"))
    """,
    )
    assert child.finish() == (0, "", "")
    assert_arrived(backend, 10, "abcdef")


@each_setup
def test_terminating_a_pool_may_race_its_workers_exit(run, backend):
    child = run(
        WORK,
        """
        for number in range(15):
            with multiprocessing.get_context("fork").Pool(3) as pool:
                pool.map(work, [f"{number}{letter}" for letter in "abc"])
                if number % 2:
                    pool.close()
                    time.sleep(number / 2000)
    """,
    )
    assert child.finish() == (0, "", "")
    assert_arrived(backend, 10, [f"{number}{letter}" for number in range(15) for letter in "abc"])


def test_a_childs_own_call_of_os_exit_is_still_immediate(run, backend):
    child = run(
        WORK,
        """
        process = multiprocessing.get_context("fork").Process(target=lambda: (work("a"), os._exit(4)))
        process.start()
        process.join()
        print(process.exitcode)
    """,
    )
    assert child.finish() == (0, "4\n", "")
    assert not backend.requests


def test_billiards_processes_and_pools_deliver(run, backend):
    child = run(
        WORK,
        """
        import billiard
        process = billiard.Process(target=work, args="a")
        process.start()
        process.join()
        pool = billiard.Pool(2)
        for result in [pool.apply_async(work, letter) for letter in "bcd"]:
            result.get()
        pool.terminate()
        pool.join()
    """,
    )
    assert child.finish()[0] == 0
    assert_arrived(backend, 10, "abcd")
