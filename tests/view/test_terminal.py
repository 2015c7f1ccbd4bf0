"""`batchproc serve` and `batchproc view` on a terminal."""

import json
import os
import re
import signal
import subprocess
import sys

import pytest

from tests.support.daemon import COMMAND, Daemon
from tests.view.samples import log, logs, metrics, outline, span, spans
from tests.view.terminals import STYLE, Terminal

NEVER = "--schedule-delay-millis", 600_000


def post(daemon, kind, body):
    assert (
        daemon.call("http", "POST", f"/v1/{kind}", body, {"Content-Type": "application/json"}).status == 200
    )


def test_the_daemon_draws_as_it_goes_and_follows_the_terminals_size(tmp_path):
    with Terminal(120) as terminal, terminal.serve(tmp_path, "--grpc=off") as daemon:
        post(daemon, "traces", spans(span("child", 2, 1)))
        post(daemon, "logs", logs(log("hello", 2)))
        post(daemon, "metrics", metrics({"name": "orders", "sum": {"dataPoints": [{"asInt": 3}]}}))
        terminal.wait_for("orders  3")
        terminal.resize(90)
        post(daemon, "traces", spans(span("root")))
        terminal.wait_for("hello")
        assert daemon.stop() == 0
    lines = terminal.text.splitlines()
    assert outline(lines)[-3:] == ["root", "└─ child", "      INFO hello"]
    assert max(map(len, lines)) == 90
    assert STYLE.search(terminal.shown)


def test_a_backlog_of_json_lines_and_all_that_is_held_are_drawn_by_the_stop(tmp_path):
    with Daemon(tmp_path, "--grpc=off", *NEVER) as piped:
        post(piped, "traces", spans(span("stored", 2, 1)))
    with Terminal() as terminal, terminal.serve(tmp_path, "--grpc=off", *NEVER) as daemon:
        daemon.wait_for_stats(lambda stats: stats["exported"])
        post(daemon, "logs", logs(log("last", 3)))
        post(daemon, "traces", spans(span("held", 3, 1)))
        assert daemon.stop() == 0
    assert outline(terminal.text.splitlines())[1:] == ["├─ stored", "└─ held", "      INFO last"]


@pytest.mark.parametrize("has_more", [False, True], ids=["held", "being drawn"])
def test_a_paused_terminal_does_not_keep_the_daemon_from_stopping(tmp_path, has_more):
    flags = "--grpc=off", "--schedule-delay-millis", 1, "--drain-millis", 100
    with Terminal() as terminal, terminal.serve(tmp_path, *flags) as daemon:
        terminal.pause()
        post(daemon, "traces", spans(span("held", 2, 1)))
        daemon.wait_for_stats(lambda stats: stats["exported"])
        if has_more:
            post(daemon, "logs", logs(log("due at once")))
        assert daemon.stop(timeout=20) == 1
        assert "stopped before all was drawn" in "".join(daemon.log)


def test_a_paused_log_holds_up_neither_clients_nor_the_stop(tmp_path, backend):
    daemon = Daemon(tmp_path, "--grpc=off", "--to", backend.url, "--protocol", backend.protocol)
    with Terminal() as terminal:
        through = terminal.command()[: -len(COMMAND)]
        arguments = [*through, "sh", "-c", 'exec "$@" 2>&1', "sh", *daemon.arguments()]
        with subprocess.Popen(arguments, env=os.environ | daemon.env) as process:
            try:
                terminal.wait_for("ready")
                terminal.pause()
                process.send_signal(signal.SIGHUP)
                assert daemon.post(b"\xff").status == 400
                post(daemon, "traces", spans(span("sent")))
                process.terminate()
                assert (process.wait(30), backend.names) == (0, ["sent"])
            finally:
                process.kill()


def test_a_terminal_that_another_program_made_non_blocking_gets_each_line_once(tmp_path):
    unblock = "import os, sys; os.set_blocking(1, False); os.execv(sys.argv[1], sys.argv[1:])"
    through = sys.executable, "-c", unblock
    with Terminal(200) as terminal, terminal.serve(tmp_path, "--grpc=off", through=through) as daemon:
        post(daemon, "traces", spans(*(span(f"s{n}x", n, 1) for n in range(2, 1002))))
        assert daemon.stop() == 0
    assert re.findall(r"s(\d+)x", terminal.text) == [str(n) for n in range(2, 1002)]


def test_standard_output_by_name_is_json_lines_even_on_a_terminal(tmp_path):
    with Terminal() as terminal, terminal.serve(tmp_path, "--grpc=off", "--to", "-") as daemon:
        post(daemon, "traces", spans(span("a")))
        assert daemon.stop() == 0
    assert list(json.loads(terminal.shown)) == ["resourceSpans"]


@pytest.mark.parametrize(
    ("variables", "colored", "row"),
    [
        ({}, True, "└─ 注文"),
        ({"NO_COLOR": 1}, False, "└─ 注文"),
        ({"TERM": "dumb"}, False, "`- 注文"),
        ({"PYTHONIOENCODING": "ascii"}, True, r"`- \u6ce8\u6587"),
    ],
)
def test_it_uses_only_what_the_terminal_can_show(tmp_path, variables, colored, row):
    (tmp_path / "a").write_bytes(spans(span("root", end=0.5), span("注文", 2, 1, end=0.5)))
    with Terminal() as terminal:
        assert terminal.run("view", tmp_path / "a", **variables) == 0
    assert ("\x1b" in terminal.shown) == colored
    assert terminal.text.splitlines()[-1].startswith(row)
    assert ("500 us ====" if row.startswith("`") else "500 µs ━━━━") in terminal.text
