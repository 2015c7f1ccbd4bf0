"""Rules in the daemon and the commands."""

import pytest

from batchproc.otlp.requests import parse
from batchproc.otlp.to_json import to_json
from batchproc.signals import Signal
from tests.cli.running import HOSTILE, assert_plain, finish, run, start, to
from tests.support.backend import Reply
from tests.support.daemon import Daemon, request_of
from tests.support.interrupted import stored_bytes
from tests.support.manual import Shell, runs
from tests.support.rules import CARD, needs_re2, write_example

pytestmark = needs_re2


def mixed(kind=Signal.TRACES):
    request = parse(kind, request_of([f"pay {CARD}", "probe"], kind))
    if kind is Signal.TRACES:
        pay, probe = request.resource_spans[0].scope_spans[0].spans
        pay.attributes.add(key="password", value={"string_value": HOSTILE})
        probe.attributes.add(key="url.path", value={"string_value": "/healthz"})
    return request.SerializeToString()


@pytest.mark.parametrize("flag", ["--rules", "--config"])
def test_they_hold_for_each_receiver_and_for_dead_letters_and_are_counted(tmp_path, backend, flag):
    backend.reply = lambda request: Reply.bad_request() if request.signal is Signal.LOGS else None
    with Daemon(tmp_path, *to(backend), flag, write_example(tmp_path, 100), "--max-attempts=1") as daemon:
        assert daemon.post(mixed()).status == 200 and daemon.export(mixed()).code().name == "OK"
        as_json = {"Content-Type": "application/json"}
        assert daemon.post(to_json(Signal.TRACES, mixed()), headers=as_json).status == 200
        assert daemon.post(mixed(Signal.LOGS), Signal.LOGS).status == 200
        daemon.wait_for_stats(lambda stats: stats["dead_lettered"] == 2, Signal.LOGS)
        daemon.wait_for_stats(lambda stats: stats["exported"] == stats["received"] == 3)
        assert (
            b'batchproc_filtered_total{rule="health checks",signal="traces"} 3' in daemon.get("/metrics").body
        )
        assert (
            "traces filtered out 3: health checks" in run("status", "--admin", daemon.address("admin")).words
        )
        stored = stored_bytes(tmp_path / "store")
        assert daemon.stop() == 0
    assert backend.names == ["pay ***"] * 3 and b"pay ***" in stored and CARD.encode() not in stored


def test_a_request_that_is_dropped_whole_is_acknowledged(tmp_path, backend):
    with Daemon(tmp_path, *to(backend), "--rules", write_example(tmp_path, 0)) as daemon:
        assert daemon.post(mixed()).status == 200 and daemon.stop() == 0
    assert backend.requests == []


def test_a_mistake_stops_the_daemon_before_it_touches_its_store(tmp_path):
    (path := tmp_path / "config.toml").write_text("[[rules]]\naction = 'mask'\npattern = '('")
    result = finish(start("serve", "--config", path, "--store", tmp_path / "store"))
    assert result.code == 2 and "rule 1: pattern is not valid for RE2 (missing" in result.words
    assert not (tmp_path / "store").exists()


def test_send_applies_them(tmp_path, backend):
    result = run("send", *to(backend), "--rules", write_example(tmp_path, 100), stdin=mixed())
    assert (result.code, backend.names) == (
        0,
        ["pay ***"],
    ) and "1 record filtered out: health checks" in result.out


@runs("rules.md", "check")
def test_check_shows_what_they_change(tmp_path, example):
    write_example(tmp_path, 100)
    (tmp_path / "sample.jsonl").write_text(to_json(Signal.TRACES, mixed()))
    with Shell(tmp_path, {"rules.toml": "rules.toml"}) as shell:
        lines = [line.strip() for line in shell.run(example).splitlines()]
    assert f'rule 3: name "pay {CARD}" -> "pay ***"' in lines and "health checks: dropped" in lines
    assert {"rule 2: attributes.password removed", "rule 4 (truncate): had no effect"} < {*lines}
    assert 'rule 5: resource.attributes.deployment.environment.name = "staging"' in lines
    assert lines[-1] == "1 of 2 records would be sent"


def test_check_prints_a_record_s_text_as_text(tmp_path):
    (tmp_path / "sample.pb").write_bytes(request_of([HOSTILE + CARD]))
    arguments = "check", "--rules", write_example(tmp_path, 100), "--try", tmp_path / "sample.pb"
    assert_plain(run(*arguments))
    assert run(*arguments, "--json").json["rules"]["rule 3"] == {"changed": 1, "dropped": 0}


def test_every_source_of_rules_counts(tmp_path, backend):
    for name in ("flag", "again", "variable", "file"):
        (tmp_path / name).write_text(f"[[rules]]\naction = 'mask'\npattern = '{name}'")
    flags = "--rules", tmp_path / "flag", "--rules", tmp_path / "again", "--config", tmp_path / "file"
    sources = {"BATCHPROC_RULES": str(tmp_path / "variable")}
    run("send", *to(backend), *flags, stdin=request_of(["flag again variable file"]), env=sources)
    assert backend.names == ["*** *** *** ***"]


def test_a_request_that_they_make_too_large_is_refused_for_good(tmp_path, backend):
    (path := tmp_path / "rules.toml").write_text(f"[[rules]]\naction = 'set'\nattributes.a = '{'x' * 1000}'")
    with Daemon(tmp_path, *to(backend), "--rules", path, "--max-request-bytes", "1MiB") as daemon:
        assert daemon.post(request_of(["span"] * 2000)).status == 413
        assert daemon.post(request_of(["span"] * 900)).status == 200
