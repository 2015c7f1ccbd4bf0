"""Our rules beside the real Collector's processors, and our refusals beside its own."""

from random import Random

import pytest

from batchproc.otlp.requests import request_type
from batchproc.signals import Signal
from tests.cli.running import to
from tests.support.backend import Backend
from tests.support.collector import Collector
from tests.support.daemon import Daemon, request_of
from tests.support.interrupted import attributes_of
from tests.support.rules import CARD, add_equivalents, write_example

pytestmark = pytest.mark.collector

PROTOBUF = {"Content-Type": "application/x-protobuf"}


def varied_request():
    chance = Random(0)

    def pairs(**values):
        return [{"key": key, "value": {"string_value": value}} for key, value in values.items()]

    def span():
        values = {"url.path": chance.choice(["/healthz", "/pay", "/a/health"]), "db.Password": "hunter2"}
        values["note"] = chance.choice(["plain", f"{CARD} and {CARD}9", "x" * 5000 + CARD, "é" * 3000])
        ids = {"trace_id": chance.randbytes(16), "span_id": chance.randbytes(8)}
        state = chance.choice(["", "", "vendor=a", f"ot=rv:{chance.randbytes(7).hex()}"])
        return ids | {
            "name": chance.choice(["pay", f"pay {CARD}"]),
            "trace_state": state,
            "attributes": pairs(**values),
        }

    resources = [pairs(), pairs(**{"deployment.environment.name": "production"})]
    entries = [
        {"resource": {"attributes": one}, "scope_spans": [{"spans": [span() for _ in range(500)]}]}
        for one in resources
    ]
    return request_type(Signal.TRACES)(resource_spans=entries).SerializeToString()


def described(backend):
    return {
        span.span_id: (
            attributes_of(one.resource),
            span.name,
            sorted(span.trace_state.split(",")),
            attributes_of(span),
        )
        for request in backend.requests
        for one in request.message.resource_spans
        for scope in one.scope_spans
        for span in scope.spans
    }


@pytest.mark.parametrize("percent", [10, 33.3, 99.9])
def test_the_same_spans_come_out_as_from_equivalent_processors(tmp_path, backend, percent):
    with (
        Backend() as theirs,
        Daemon(tmp_path, *to(backend), "--rules", write_example(tmp_path, percent)) as daemon,
    ):
        with add_equivalents(
            Collector(tmp_path / "collector", theirs.url, "http/protobuf"), percent
        ) as collector:
            assert (
                Daemon.call(collector, "http", "POST", "/v1/traces", varied_request(), PROTOBUF).status == 200
            )
        assert daemon.post(varied_request()).status == 200 and daemon.stop() == 0
    assert described(backend) == described(theirs)
    assert len(theirs.spans) == pytest.approx(667 * percent / 100, rel=0.25)


def test_a_signal_with_no_destination_is_refused_as_the_collector_refuses_it(tmp_path, backend):
    collector, logs = (
        Collector(tmp_path / "collector", backend.url, "http/protobuf"),
        request_of(["a"], Signal.LOGS),
    )
    del collector.config["service"]["pipelines"]["logs"]
    with collector, Daemon(tmp_path, *to(backend), "--signals", "traces,metrics") as daemon:
        theirs, ours = (
            (
                Daemon.call(one, "http", "POST", "/v1/logs", logs, PROTOBUF).status,
                Daemon.export(one, logs, Signal.LOGS).code(),
            )
            for one in (collector, daemon)
        )
    assert ours == theirs
