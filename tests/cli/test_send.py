import gzip
import json
import re
import signal

import pytest

from batchproc.cli.inputs import zstd
from batchproc.otlp.to_json import to_json
from batchproc.signals import Signal
from tests.cli.running import HOSTILE, assert_plain, finish, numbered, on_terminal, run, start, to
from tests.support.backend import Reply
from tests.support.daemon import Daemon, request_of


def line(*names, kind=Signal.TRACES):
    return to_json(kind, request_of(names, kind)).encode()


def pretty(*names, indent=2):
    return json.dumps(json.loads(line(*names)), indent=indent).encode()


def framed(*messages):
    return b"".join(len(message).to_bytes(4, "big") + message for message in messages)


FORMS = {
    "lines": line("a") + b"\n" + line("b") + b"\n",
    "lines from Windows": b"\xef\xbb\xbf" + line("a") + b"\r\n\r\n  " + line("b"),
    "a blank line first": b"\n" + line("a", "b"),
    "an empty request": b"{}\n" + line("a", "b"),
    "no line break between": line("a") + line("b"),
    "pretty": pretty("a", "b"),
    "pretty, end to end": pretty("a") + pretty("b", indent=0),
    "pretty and lines": pretty("a") + b"\n" + line("b"),
    "protobuf": request_of("ab"),
    "protobuf, end to end": request_of("a") + request_of("b"),
    "protobuf with lengths": framed(request_of("a"), request_of("b")),
    "compressed protobuf with lengths": framed(*(zstd.compress(request_of(x)) for x in "ab")),
    "compressed JSON with lengths": framed(*(zstd.compress(line(x)) for x in "ab")),
    "zstd": zstd.compress(line("a") + b"\n") + zstd.compress(line("b") + b"\n"),
    "gzip": gzip.compress(framed(request_of("ab"))),
}


def test_every_form_gives_the_same_records(backend, tmp_path):
    for name, data in FORMS.items():
        (tmp_path / name).write_bytes(data)
    result = finish(start("send", *(tmp_path / name for name in FORMS), *to(backend), "--workers", 1))
    assert (result.code, result.out, result.err) == (0, f"{2 * len(FORMS)} spans delivered\n", "")
    assert backend.names == ["a", "b"] * len(FORMS)


def test_protobuf_that_starts_like_json_is_still_protobuf(backend):
    data = next(x for n in range(1, 123) if (x := request_of(["n" * n])).startswith(b"\n{"))
    assert run("send", *to(backend), stdin=data).code == 0
    assert len(backend.spans) == 1


@pytest.mark.parametrize("form", ["json", "protobuf"])
def test_each_signal_goes_to_its_own_service(each_backend, form):
    requests = [
        line(kind.label, kind=kind) if form == "json" else request_of([kind.label], kind) for kind in Signal
    ]
    data = b"\n".join(requests) if form == "json" else framed(*requests)
    result = run("send", "-", *to(each_backend), "--json", stdin=data)
    assert result.code == 0, result.err
    assert {request.signal.label: request.names for request in each_backend.requests} == {
        kind.label: [kind.label] for kind in Signal
    }
    assert [tally["delivered"] for tally in result.json["signals"].values()] == [1, 1, 1]


def test_protobuf_that_fits_two_signals_is_not_guessed_at(backend):
    data = b"\n\x04\x12\x02\x12\x00"  # one record with no fields
    result = run("send", *to(backend), stdin=data)
    assert (result.code, backend.requests) == (1, [])
    assert "say which with --signal" in result.err
    assert run("send", *to(backend), "--signal", "LOGS", stdin=data).code == 0
    assert len(backend.logs) == 1


def test_bad_lines_are_named_and_the_rest_is_sent(backend):
    lines = [
        line("a"),
        b"a line of some log",
        line("torn")[:40],
        line("b"),
        line("id").replace(b'"74', b'"zz'),
        b'{"resourceSpans":[',
        line("c"),
        b"\xff\xfe{}",
        line("torn")[:-9] + line("d"),
    ]
    result = run("send", *to(backend), "--json", stdin=b"\n".join(lines))
    assert (result.code, backend.names) == (1, list("abcd"))
    places = [fault["place"].partition(",")[0] for fault in result.json["faults"]]
    assert places == [f"line {number}" for number in (2, 3, 5, 6, 8, 9)]
    assert "standard input, line 5: resourceSpans[0].scopeSpans[0].spans[0].traceId" in result.err


@pytest.mark.parametrize("form", ["json", "protobuf"])
def test_a_bad_record_is_named_and_the_rest_of_its_request_is_repaired_and_sent(backend, form):
    names = "bad", "caf?", "good"
    if form == "json":
        data = line(*names).replace(b'"74', b'"zz', 1)
    else:
        data = request_of(names).replace(b"\x12\x08s", b"\x0a\x08s", 1)  # a trace id of 8 bytes
    result = run("send", *to(backend), "--json", stdin=data.replace(b"caf?", b"caf\xe9"))
    assert (result.code, backend.names) == (1, ["caf\ufffd", "good"])
    (fault,) = result.json["faults"]
    assert re.search(r"spans\[0\].trace_?[iI]d: .*1 span rejected", fault["cause"])


@pytest.mark.parametrize("kind", Signal)
def test_protobuf_that_needs_repair_is_still_taken_for_its_own_signal(backend, kind):
    result = run("send", *to(backend), stdin=request_of(["caf?"], kind).replace(b"caf?", b"caf\xe9"))
    assert (result.code, backend.names, backend.requests[0].signal) == (0, ["caf\ufffd"], kind)


def test_a_mistake_in_a_pretty_request_is_named_by_its_line_in_the_file(backend):
    data = b"\n".join([pretty("a"), pretty("bad").replace(b'"bad"', b"bad"), pretty("cut")[:70], pretty("b")])
    number = next(n for n, text in enumerate(data.splitlines(), 1) if b"bad" in text)
    result = run("send", *to(backend), stdin=data)
    assert (result.code, backend.names) == (1, ["a", "b"])
    assert f"line {number}, column" in result.err


@pytest.mark.parametrize(
    ("data", "cause", "sent"),
    [
        (framed(request_of("a"), request_of("b"))[:-3], "request 2: the file ends in the middle", ["a"]),
        (request_of("a") + request_of("b")[:-3], "the file ends in the middle", ["a"]),
        (gzip.compress(line("a") + b"\n")[:-4], "cannot read all of it", ["a"]),
        (line("a").decode().encode("utf-16"), "UTF-16", []),
        (b"[" + line("a") + b"]", "JSON array", []),
        (framed(request_of("a")) + b"\xff" * 8, "request 2: the request is larger than 64 MiB", ["a"]),
        (framed(zstd.compress(line("a"))[:-3], line("b")), "request 1: cannot decompress it", ["b"]),
        (framed(b"\xff\xff", request_of("b")), "not valid as traces, logs or metrics", ["b"]),
        (request_of("a") + b"junk", "no resource starts here", ["a"]),
        (b"PK\x03\x04", "neither OTLP JSON nor protobuf", []),
    ],
    ids=["framed", "protobuf", "gzip", "UTF-16", "array", "length", "zstd", "invalid", "junk", "zip"],
)
def test_a_file_that_cannot_be_read_to_its_end_says_why(backend, data, cause, sent):
    result = run("send", *to(backend), stdin=data)
    assert (result.code, backend.names) == (1, sent)
    assert cause in result.err


def test_a_line_past_the_size_limit_costs_no_other(backend):
    result = run("send", *to(backend), stdin=b'{"x":"' + b"x" * (64 << 20) + b'"}\n' + line("a"))
    assert (result.code, backend.names) == (1, ["a"])
    assert "line 1: the request is larger than 64 MiB" in result.err


def test_lines_are_sent_while_the_pipe_is_still_open_and_an_interrupt_reports_them(backend):
    process = start("send", *to(backend))
    process.stdin.write(line("a") + b"\n")
    process.stdin.flush()
    backend.wait_for(1)
    process.send_signal(signal.SIGINT)
    process.wait(30)
    result = finish(process)
    assert result.code == 130
    assert "nothing after standard input, line 1 was read" in result.err


def test_requests_are_retried_and_split_and_metrics_keep_their_order(each_backend):
    each_backend.max_bytes = 2000
    each_backend.reply = lambda _: Reply.unavailable() if len(each_backend.requests) % 9 == 0 else None
    names = numbered("m", 600)
    data = b"\n".join(line(*names[at : at + 50], kind=Signal.METRICS) for at in range(0, 600, 50))
    assert run("send", *to(each_backend), stdin=data).code == 0
    assert each_backend.names == names


@pytest.mark.parametrize(
    ("reply", "summary"),
    [
        (Reply.bad_request(HOSTILE), "0 spans delivered, 2 refused"),
        (Reply.partial(1, HOSTILE), "1 span delivered, 1 rejected"),
    ],
)
def test_a_refusal_is_counted_and_its_reason_stays_text(backend, reply, summary):
    backend.reply = lambda _: reply
    result = run("send", *to(backend), "--patience-millis", 300, stdin=line("a", "b"))
    assert result.code == 1
    assert summary in result.out
    assert_plain(result)


def test_it_gives_up_on_a_destination_that_stays_down(backend, isolated):
    backend.stop()
    result = run("send", *to(backend), "--patience-millis", 200, stdin=line("a"))
    assert result.code == 3
    assert "0 spans delivered, 1 not sent" in result.out
    assert "Connection refused" in result.err
    assert list(isolated.iterdir()) == []


def test_mistakes_on_the_command_line_send_nothing(backend, tmp_path):
    good = tmp_path / "good.jsonl"
    good.write_bytes(line("a"))
    for arguments, cause in [
        ((good, tmp_path / "absent", *to(backend)), "No such file"),
        ((good,), "say where to send"),
        ((good, "--to", good), "is also the destination"),
    ]:
        result = run("send", *arguments)
        assert (result.code, backend.requests) == (2, [])
        assert cause in result.err


def test_an_applications_headers_go_only_to_its_own_endpoint(backend):
    env = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": backend.url,
        "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf",
        "OTEL_EXPORTER_OTLP_HEADERS": "key=secret",
    }
    run("send", stdin=line("a"), env=env)
    run("send", *to(backend), stdin=line("b"), env=env)
    assert [request.headers.get("key") for request in backend.requests] == ["secret", None]


def test_lines_written_to_a_file_keep_their_order(tmp_path):
    lines = [line(*numbered(at, 1 if at % 2 else 500)) + b"\n" for at in range(40)]
    out = tmp_path / "out.jsonl"
    assert run("send", "--to", out, "--max-export-batch-size", 500, stdin=b"".join(lines)).code == 0
    assert re.findall(rb'"name":"(.*?)"', out.read_bytes()) == re.findall(rb'"name":"(.*?)"', b"".join(lines))


def test_it_reads_what_the_daemon_writes(backend, tmp_path):
    with Daemon(tmp_path, "--to", tmp_path / "out.jsonl") as daemon:
        for kind in Signal:
            daemon.post(request_of([kind.label], kind), kind)
        assert daemon.stop() == 0
    assert run("send", tmp_path / "out.jsonl", *to(backend)).code == 0
    assert sorted(backend.names) == ["logs", "metrics", "traces"]


def test_the_progress_bar_is_on_the_terminal_and_never_in_the_output(backend, tmp_path):
    (tmp_path / "a").write_bytes(line("a"))
    result = on_terminal("send", tmp_path / "a", *to(backend), "--json")
    assert "Sending" in result.err
    assert result.json["signals"]["traces"]["delivered"] == 1


def test_a_file_is_not_appended_to_itself_whatever_its_name(tmp_path):
    file = tmp_path / "spans 10.00\N{NARROW NO-BREAK SPACE}AM.jsonl"
    file.write_bytes(line("a") + b"\n")
    result = run("send", file, "--to", file)
    assert (result.code, file.read_bytes()) == (2, line("a") + b"\n")
    assert "is also the destination" in result.err
