"""What an operator can tell from the status, the metrics and the log."""

import json
import re
from datetime import datetime, timezone
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from batchproc.signals import Signal
from tests.cli.running import finish, run, start, to
from tests.daemon.test_routing import LIMITS, fill
from tests.support.app import eventually
from tests.support.backend import Reply
from tests.support.daemon import Daemon, request_of

ALERTS = Path(__file__).parents[2] / "deploy" / "alerts.yml"


def samples(daemon):
    families = text_string_to_metric_families(daemon.get("/metrics").body.decode())
    return [sample for family in families for sample in family.samples]


def value(daemon, name, **labels):
    wanted = [one for one in samples(daemon) if one.name == f"batchproc_{name}"]
    (sample,) = [one for one in wanted if labels.items() <= one.labels.items()]
    return sample.value


def status(daemon):
    return run("status", "--admin", daemon.address("admin"), "--interval-millis", 50)


def test_every_series_that_the_alerts_read_is_there_from_the_start(tmp_path, backend):
    with Daemon(tmp_path, *to(backend)) as daemon:
        assert set(re.findall(r"batchproc_\w+", ALERTS.read_text())) <= {one.name for one in samples(daemon)}
        assert value(daemon, "dropped_total", signal="logs", error_type="expired") == 0
        assert value(daemon, "requests_total", outcome="store_full") == 0


@pytest.mark.parametrize("store", LIMITS)
def test_a_filling_store_shows_everywhere_and_so_does_its_recovery(tmp_path, backend, store):
    def fullness():
        used, most = (value(daemon, f"store_{x}_bytes", signal="logs") for x in ("used", "capacity"))
        return used / most

    backend.stop()
    with Daemon(tmp_path, *to(backend), *LIMITS[store], store=store) as daemon:
        assert fullness() == 0
        fill(daemon, Signal.LOGS)
        eventually(lambda: fill(daemon, Signal.LOGS) == 0 and 0.8 < fullness() < 1.3)
        eventually(lambda: value(daemon, "destination_failing", signal="logs") == 1)
        result = status(daemon)
        assert result.code == 1 and "requests are being refused: store_full" in result.words
        backend.start()
        assert "INFO" in daemon.wait_for_log("takes log records again")
        daemon.wait_for_log("recovered at")
        assert value(daemon, "destination_failing", signal="logs") == 0


@pytest.mark.parametrize("store", LIMITS)
def test_stored_dead_letters_are_counted_for_as_long_as_they_are_kept(tmp_path, backend, store):
    backend.reply = lambda _: Reply.bad_request()
    with Daemon(tmp_path, *to(backend), "--max-attempts=1", store=store) as daemon:
        daemon.post(request_of("abc"))
        eventually(lambda: value(daemon, "store_dead_letters", signal="traces") == 3)
        daemon.stop()
        daemon.start()
        assert value(daemon, "store_dead_letters", signal="traces") == (0 if store else 3)


@pytest.mark.parametrize("way", ["post", "export"])
def test_refusing_every_request_is_failing_and_the_log_names_the_client(tmp_path, backend, way):
    with Daemon(tmp_path, *to(backend), "--token=right") as daemon:
        daemon.call("http", "GET", "/", headers={"Authorization": "Bearer right"})
        assert status(daemon).code == 0
        getattr(daemon, way)(request_of("a"), headers={"user-agent": "shop/1\x9b"} if way == "post" else {})
        result = status(daemon)
        assert result.code == 1 and result.words.startswith("failing")
        agent = "shop/1\ufffd" if way == "post" else "grpc-python"
        assert f"refused a request from 127.0.0.1 ({agent}" in daemon.wait_for_log("bearer token")
        daemon.post(request_of("a"), headers={"Authorization": "Bearer right"})
        assert status(daemon).code == 0


def test_every_line_has_its_time_and_level_as_text_or_json(tmp_path):
    env = {"BATCHPROC_WORKER": "1", "TZ": "Asia/Tokyo"}
    with Daemon(tmp_path, env=env) as daemon:
        daemon.stop()
        lines = [line.split(" ", 3) for line in daemon.log]
        daemon.flags, daemon.ready_line = ["--log-format", "JSON"], "ready"
        daemon.start()
        daemon.stop()
        records = [json.loads(line) for line in daemon.log]
    assert sorted(line[1] for line in lines) == ["INFO", "INFO", "INFO", "WARNING"]
    assert sorted(record["level"] for record in records) == ["info", "info", "info", "warning"]
    assert records[-1]["message"] == "stopped, and nothing was lost"
    for text in [line[0] for line in lines] + [record["time"] for record in records]:
        age = datetime.now(timezone.utc) - datetime.strptime(text, "%Y-%m-%dT%H:%M:%S.%f%z")
        assert 0 <= age.total_seconds() < 600


def test_check_refuses_the_store_folders_that_serve_does_and_leaves_none_behind(tmp_path, backend):
    (tmp_path / "file").touch()
    for folder in (tmp_path / "file" / "store", "/proc/store"):
        checked, served = (
            finish(start(verb, *to(backend), "--store", folder)) for verb in ("check", "serve")
        )
        assert (checked.code, served.code) == (2, 2)
        assert "cannot use the folder" in checked.words and "cannot use the folder" in served.words
    assert run("check", *to(backend), "--store", tmp_path / "new" / "store").code == 0
    assert not (tmp_path / "new").exists()


def test_check_passes_a_backend_that_refuses_only_a_request_with_no_resource(backend):
    backend.reply = lambda request: None if request.body else Reply.bad_request()
    assert run("check", *to(backend)).code == 0
