"""The manual's shell commands do what it says. Those of docs/recipes.md are in applications/."""

import json
import re
import socket
import urllib.request

import pytest
import trustme

import tests.daemon.test_rules  # noqa: F401 - it has the test of the command in rules.md
from batchproc.otlp.to_json import to_json
from batchproc.signals import Signal
from tests.cli.running import fill, numbered, stored
from tests.fleet.servers import Kafka, Postgres, Redis
from tests.support.backend import Backend, Reply, Tls, refusing
from tests.support.daemon import Daemon, request_of
from tests.support.manual import PAGES, Shell, blocks, runs, script, untested
from tests.support.sending import write_roots

APPLICATION = """
from opentelemetry import trace

def app(environ, start_response):
    trace.get_tracer("shop").start_span("request").end()
    start_response("200 OK", [])
    return []

if __name__ == "__main__":
    app({}, lambda *_: None)
"""
SERVE = script("daemon.md", "serve --to")
SERVE_WITH_A_FILE = script("daemon.md", "serve --config")
LIST_THE_FLEET = script("fleet.md", "^export", "spool list")


class Served(Daemon):
    """Started by the manual's command. Variables move it from the default ports."""

    def follow(self, shell, example):
        self._arguments, self.env = shell.arguments(example), shell.environment
        self.start()

    def arguments(self):
        return self._arguments


@pytest.fixture
def backend(tmp_path, monkeypatch):
    authority = trustme.CA()
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", write_roots(tmp_path, authority))
    with Backend(tls=Tls(authority)) as server:
        yield server


@pytest.fixture
def daemon(tmp_path, monkeypatch):
    """Not yet started."""
    monkeypatch.chdir(tmp_path)
    served = Served(tmp_path)
    yield served
    served.__exit__()


@pytest.fixture
def shell(tmp_path, backend, daemon, isolated):
    places = {
        "otlp.example:4318": f"127.0.0.1:{backend.port}",
        "/var/lib/batchproc": tmp_path / "store",
        "/var/log": tmp_path,
        "/home/me/.local/state": isolated,
    }
    variables = {f"BATCHPROC_{name.upper()}": daemon.address(name) for name in daemon.ports}
    variables |= {"OTEL_EXPORTER_OTLP_ENDPOINT": backend.url, "OTEL_EXPORTER_OTLP_PROTOCOL": backend.protocol}
    with Shell(tmp_path, places, API_KEY="key", **variables) as opened:
        opened.save("daemon.md", "toml")
        opened.write("app.py", APPLICATION)
        yield opened


def line_of(name, kind=Signal.TRACES):
    return to_json(kind, request_of([name], kind)) + "\n"


def name_the_queue(shell, spool):
    (queue_dir,) = spool.glob("v1/traces-*")
    shell.places["traces-14dcdf60"] = queue_dir.name[:15]


def assert_looks_as_shown(shell, example, printed):
    """Alike but for the numbers, their units and the widths of columns."""

    def form(text):
        masked = re.sub(r"\b\d+(,\d{3})*(\.\d+)?( (B|KiB|MiB|ms|s|min|h)\b)?", "N", text)
        return [line.split() for line in masked.strip().splitlines()]

    prompt = f"$ {example}\n"
    (shown,) = [text for text in blocks("commands.md", "console") if text.startswith(prompt)]
    assert form(printed) == form(shell.adapt(shown.removeprefix(prompt)))


def assert_relays(daemon, backend):
    assert daemon.post(request_of(["relayed"])).status == 200
    backend.wait_for(1)
    assert (daemon.stop(), backend.names) == (0, ["relayed"])


@pytest.mark.parametrize("page", sorted(PAGES.keys() - {"recipes.md"}))
def test_every_command_has_a_test(page):
    assert untested(page) == []


@runs("getting-started.md", "serve")
def test_the_first_receiver_prints_the_first_programs(shell, daemon, example):
    daemon.follow(shell, example)
    shell.environment |= {
        "OTEL_EXPORTER_OTLP_ENDPOINT": daemon.url("grpc"),
        "OTEL_EXPORTER_OTLP_PROTOCOL": "",
    }
    programs = [shell.script(code) for code in blocks("getting-started.md", "python")[:3]]
    assert [program.finish() for program in programs] == [(0, "", "")] * 3
    printed = [key for line in daemon.wait_for_printed(3) for key in json.loads(line)]
    assert sorted(printed) == ["resourceLogs", "resourceMetrics", "resourceSpans"]


@runs("daemon.md", "serve$")
def test_a_daemon_with_no_destination_prints(shell, daemon, example):
    daemon.follow(shell, example)
    daemon.post(request_of(["printed"]))
    assert daemon.wait_for_printed(1) == [line_of("printed")]


def test_a_daemon_relays(shell, daemon, backend):
    daemon.follow(shell, SERVE)
    assert_relays(daemon, backend)


def test_the_settings_file_feeds_both_its_destinations(shell, daemon, backend, tmp_path):
    daemon.follow(shell, SERVE_WITH_A_FILE)
    assert_relays(daemon, backend)
    assert backend.requests[0].headers["x-api-key"] == "key"
    assert (tmp_path / "otlp.jsonl").read_text() == line_of("relayed")


def test_the_systemd_unit_s_command_relays(shell, daemon, backend, tmp_path):
    shell.places |= {"/opt/batchproc/bin/": "", "%S": tmp_path}
    (unit,) = blocks("daemon.md", "ini")
    daemon.follow(shell, *re.findall(r"^ExecStart=(.*)", unit, re.M))
    assert_relays(daemon, backend)


def test_the_sidecar_s_command_passes_its_probes_and_relays(shell, daemon, backend, tmp_path):
    shell.places |= {"/data": tmp_path, "0.0.0.0:13133": daemon.address("admin")}
    (pod,) = blocks("daemon.md", "yaml")
    (program,) = re.findall(r"command: \[(.*)\]", pod)
    daemon.follow(shell, " ".join(program.split(", ") + re.findall(r"- (--.*)", pod)))
    assert [daemon.get(path).status for path in re.findall(r"path: (/\w+)", pod)] == [200, 200]
    assert_relays(daemon, backend)


@runs("commands.md", "status$")
def test_status_shows_a_failing_backend(shell, daemon, backend, example):
    backend.reply = lambda _: Reply.unavailable(retry_after=600)
    daemon.follow(shell, SERVE)
    for name in "ab":
        daemon.post(request_of([name]))
    daemon.wait_for_stats(lambda stats: stats["retried"] and not stats["in_flight"])
    assert_looks_as_shown(shell, example, shell.run(example, status=1))


@pytest.mark.parametrize(
    "example",
    [
        script("commands.md", "check --config"),
        *(script(p, "--app") for p in ("commands.md", "getting-started.md")),
    ],
)
def test_check_tries_each_signal_and_sends_no_telemetry(shell, backend, example):
    assert f"OK {backend.url} (traces, logs, metrics)" in shell.run(example)
    assert sorted((one.signal, one.body) for one in backend.requests) == [(kind, b"") for kind in Signal]


@runs("commands.md", "send traces")
def test_send_delivers_files(shell, backend, example):
    shell.write("traces.jsonl", line_of("one") + line_of("two"))
    shell.write("logs.json", json.dumps(json.loads(line_of("line", Signal.LOGS)), indent=2))
    shell.run(example)
    assert sorted(backend.names) == ["line", "one", "two"]


@runs("commands.md", "^tail")
def test_send_delivers_a_file_as_it_grows(shell, example):
    with Backend("grpc") as backend:
        shell.places["localhost:4317"] = f"localhost:{backend.port} --protocol grpc"  # as that port implies
        file = shell.write("out.jsonl", line_of("first"))
        shell.begin(example)
        backend.wait_for(1)
        with file.open("a") as growing:
            growing.write(line_of("second"))
        backend.wait_for(2)
    assert backend.names == ["first", "second"]


@pytest.fixture
def waiting_and_dead(app, backend, default_spool):
    backend.reply = refusing("span-1", "span-2", reply=Reply.bad_request("invalid span"))
    refused = app(backend.destination(), service="shop")
    refused.burst(3)
    refused.shutdown()
    backend.reply = None
    fill(default_spool, backend.destination(), "abc")


@runs("commands.md", "spool list")
def test_list_shows_what_waits_and_what_was_refused(shell, waiting_and_dead, default_spool, example):
    name_the_queue(shell, default_spool)
    assert_looks_as_shown(shell, example, shell.run(example))


@runs("commands.md", "purge")
def test_purge_deletes_only_the_dead_letters(shell, waiting_and_dead, example):
    shell.run(example)
    assert stored() == {"waiting": 3}


@runs("commands.md", "replay$")
def test_replay_sends_an_application_s_spool(shell, backend, waiting_and_dead, example):
    shell.run(example)
    assert (sorted(backend.names), stored()) == (["a", "b", "c", "span-0", "span-1", "span-2"], {})


@runs("commands.md", "--redirect")
def test_replay_redirects_a_queue(shell, backend, default_spool, example):
    with Backend() as old:
        fill(default_spool, old.destination(), "abc")
    name_the_queue(shell, default_spool)
    shell.places["new.example:4318"] = f"127.0.0.1:{backend.port}"
    shell.run(example)
    assert (backend.names, stored()) == (["a", "b", "c"], {})


@runs("commands.md", "replay --config")
def test_replay_sends_a_running_daemon_s_dead_letters(shell, daemon, backend, example):
    backend.reply = refusing("refused")
    daemon.follow(shell, SERVE_WITH_A_FILE)
    daemon.post(request_of(["fine", "refused"]))
    daemon.wait_for_stats(lambda stats: stats["dead_lettered"])
    backend.reply = None
    shell.run(example)
    assert backend.names == ["fine", "refused"]


@runs("commands.md", "--state damaged")
def test_show_rescues_the_sound_part_of_a_damaged_file(shell, backend, default_spool, example):
    names = numbered("span", 200)
    fill(default_spool, backend.destination(), names, padding=1000)
    (file,) = default_spool.rglob("*.batch")
    file.write_bytes(file.read_bytes().replace(b"span-199", b"span-XXX"))
    name_the_queue(shell, default_spool)
    shell.run(example)
    assert names[:100] == backend.names[:100] and set(backend.names) < set(names)


def assert_traced_by_us(backend, spool):
    assert [span.name for span in backend.spans] == ["request"]
    assert spool.exists(), "the stock processor has no spool"


@runs("libraries.md", "gunicorn")
def test_run_instruments_a_server(shell, backend, default_spool, example):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        fd, port = listener.fileno(), listener.getsockname()[1]
        server = shell.begin(example, [fd], GUNICORN_CMD_ARGS=f"--bind=fd://{fd}")
        urllib.request.urlopen(f"http://127.0.0.1:{port}", timeout=60).close()
    server.terminate()
    assert server.finish()[0] == 0
    assert_traced_by_us(backend, default_spool)


@runs("libraries.md", "--service_name")
def test_run_takes_options(shell, backend, default_spool, example):
    shell.run(example, OTEL_EXPORTER_OTLP_PROTOCOL="grpc")
    assert_traced_by_us(backend, default_spool)
    (resource,) = [one.resource for one in backend.requests[0].message.resource_spans]
    assert ("service.name", "shop") in [(one.key, one.value.string_value) for one in resource.attributes]


@runs("libraries.md", "^python -c")
def test_two_variables_instrument_any_python_command(shell, backend, default_spool, example):
    shell.run("python app.py", PYTHONPATH=shell.run(example).strip(), OTEL_PYTHON_DISTRO="batchproc")
    assert_traced_by_us(backend, default_spool)


@runs("self-metrics.md", "^export", "run")
def test_the_switch_turns_our_metrics_on(shell, backend, example):
    shell.run(example)
    assert {"batchproc.received", "otel.sdk.processor.span.queue.size"} <= set(backend.names)


@pytest.mark.fleet
@pytest.mark.parametrize("kind", [Redis, Postgres])
@runs("fleet.md", "^export", "serve --to")
def test_a_shared_backlog_outlives_its_daemon(shell, daemon, backend, kind, example):
    with kind() as server:
        shell.places["redis://:PASSWORD@redis.example:6379/0"] = server.url
        backend.stop()
        daemon.follow(shell, example)
        assert daemon.post(request_of(["a", "b"])).status == 200
        assert daemon.stop() == 0
        assert re.search(r"waiting +2 spans", shell.run(LIST_THE_FLEET))
        backend.start()
        daemon.follow(shell, example)
        backend.wait_for(2)
        assert (daemon.stop(), backend.names) == (0, ["a", "b"])


@pytest.mark.fleet
@pytest.mark.timeout(300)
@runs("fleet.md", "--kafka")
def test_a_daemon_relays_from_kafka(shell, daemon, backend, example):
    from confluent_kafka import Producer

    with Kafka() as broker:
        shell.places["kafka.example:9092"] = broker.address
        producer = Producer({"bootstrap.servers": broker.address})
        producer.produce("otlp_spans", request_of(["consumed"]))
        assert producer.flush(60) == 0
        daemon.follow(shell, example)
        backend.wait_for(1, timeout=120)
        assert (daemon.stop(), backend.names) == (0, ["consumed"])
