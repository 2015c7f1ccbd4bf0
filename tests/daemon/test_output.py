"""What the daemon sends, prints and reports."""

import json

from prometheus_client.parser import text_string_to_metric_families

from batchproc.otlp.from_json import from_json
from batchproc.otlp.requests import MAX_NESTING, request_type
from batchproc.signals import Signal
from tests.support.backend import Reply
from tests.support.daemon import request_of


def test_small_requests_merge_into_one(serve, each_backend):
    flags = (
        "--to",
        each_backend.url,
        "--protocol",
        each_backend.protocol,
        "--schedule-delay-millis",
        600_000,
    )
    daemon = serve(*flags, store="memory")
    for n in range(20):
        assert daemon.post(request_of([str(n)])).status == 200
    assert daemon.stop() == 0
    assert [request.names for request in each_backend.requests] == [[str(n) for n in range(20)]]


def test_with_no_destination_it_prints_json_lines_and_nothing_else(serve):
    daemon = serve()
    sent = {(kind, request_of(["größe\n\x1b[2J"], kind)) for kind in Signal}
    for kind, body in sent:
        assert daemon.post(body, kind).status == 200
    daemon.wait_for_printed(3)
    assert daemon.stop() == 0
    assert sorted(from_json(line)[:2] for line in daemon.printed) == sorted(sent)
    assert all(line[:-1].isprintable() for line in daemon.printed)


def test_a_file_is_appended_to_after_a_torn_line_and_may_be_rotated(serve, tmp_path):
    file = tmp_path / "out.jsonl"
    file.write_text('{"torn')
    daemon = serve("--to", file, "--schedule-delay-millis", 0)
    assert daemon.post(request_of(["first"])).status == 200
    daemon.wait_for_stats(lambda stats: stats["exported"] == 1)
    torn, first = file.rename(tmp_path / "old.jsonl").read_text().splitlines()
    assert daemon.post(request_of(["second"])).status == 200
    assert daemon.stop() == 0
    assert torn == '{"torn'
    assert [from_json(line)[1] for line in (first, file.read_text())] == [
        request_of(["first"]),
        request_of(["second"]),
    ]


def test_the_admin_port_reports_the_ledger_the_backlog_and_the_requests(serve, backend):
    backend.reply = lambda request: Reply.unavailable() if request.signal is Signal.LOGS else Reply.partial(1)
    daemon = serve("--to", backend.url, "--schedule-delay-millis", 0)
    assert daemon.post(request_of(["a", "b", "c"])).status == 200
    assert daemon.post(request_of(["d"], Signal.LOGS), Signal.LOGS).status == 200
    assert daemon.post(b"bad").status == 400
    daemon.wait_for_stats(lambda stats: stats["exported"])
    daemon.wait_for_stats(lambda stats: stats["retried"] > 1 and stats["backlog_bytes"], Signal.LOGS)
    status = json.loads(daemon.get("/status").body)
    assert status["requests"] == {
        "received": 3,
        "refused": 1,
        "refused_by_reason": {"invalid": 1},
        "last_refused_as": None,
    }
    assert status["pipelines"][1]["destination"] == f"{backend.url}/v1/logs"
    assert "HTTP 503" in status["pipelines"][1]["stats"]["last_error"]

    families = text_string_to_metric_families(daemon.get("/metrics").body.decode())
    samples = [sample for family in families for sample in family.samples]

    def value(name, **labels):
        (found,) = (one.value for one in samples if one.name == name and labels.items() <= one.labels.items())
        return found

    assert value("batchproc_received_total", signal="traces") == 3
    assert value("batchproc_dropped_total", signal="traces", error_type="rejected") == 1
    assert value("batchproc_pending", signal="logs") == 1
    assert value("batchproc_backlog_size_bytes", signal="logs") > 0
    assert value("batchproc_backlog_age_seconds", signal="traces") == 0
    assert value("otel_sdk_exporter_operation_duration_seconds_count", error_type="503") >= 1
    assert value("batchproc_requests_total", outcome="accepted") == 2
    assert daemon.get("/v1/traces").status == 404
    assert daemon.stop() == 1


def test_the_deepest_valid_request_can_be_printed_beside_its_neighbour(serve):
    message = request_type(Signal.LOGS)()
    value = message.resource_logs.add().scope_logs.add().log_records.add().body
    for _ in range((MAX_NESTING - 6) // 2):
        value = value.array_value.values.add()
    value.array_value.SetInParent()
    bodies = [request_of(["a"], Signal.LOGS), message.SerializeToString()]
    daemon = serve("--schedule-delay-millis", 600_000, store="memory")
    assert [daemon.post(body, Signal.LOGS).status for body in bodies] == [200, 200]
    assert daemon.stop() == 0
    assert b"".join(from_json(line)[1] for line in daemon.printed) == b"".join(bodies)


def test_two_accounts_at_one_backend_have_their_own_series(serve, backend, tmp_path):
    tables = (f'[[to]]\nendpoint = "{backend.url}"\nheader = "key={key}"\n' for key in "ab")
    (tmp_path / "a.toml").write_text("".join(tables))
    lines = serve("--config", tmp_path / "a.toml").get("/metrics").body.decode().splitlines()
    series = [line.rpartition(" ")[0] for line in lines if not line.startswith("#")]
    assert len(series) == len(set(series))
