"""Flags, variables and the TOML file, and the mistakes that stop a start."""

import re
import socket
import subprocess
from pathlib import Path

import pytest

from batchproc.settings.daemon import DECLARED, FLEET, load
from batchproc.settings.files import SettingsError
from batchproc.settings.options import flag
from tests.cli.running import run
from tests.support.backend import Backend
from tests.support.daemon import COMMAND, request_of

FREE_PORTS = ("--grpc", "0", "--http", "0", "--admin", "0")


def mistake(*flags):
    result = subprocess.run(
        [*COMMAND, "serve", *FREE_PORTS, *flags], capture_output=True, text=True, timeout=60
    )
    assert result.returncode == 2, result.stderr
    (line,) = result.stderr.splitlines()
    return line


def test_by_default_it_is_durable_and_on_loopback():
    settings = load({})
    assert {one.host for one in (settings.grpc, settings.http, settings.admin)} == {"localhost"}
    assert (settings.store, settings.sync, settings.options.max_spool_bytes) == (None, "always", 1 << 30)


def test_a_flag_beats_a_variable_which_beats_the_file(tmp_path, monkeypatch):
    file = tmp_path / "saved on windows.toml"
    file.write_bytes(
        b'\xef\xbb\xbfworkers = 1\r\n\r\nMax-Attempts = 1\r\nmax_batch_bytes = "1 mib"\r\nhttp = 80\r\n'
    )
    monkeypatch.setenv("BATCHPROC_CONFIG", str(file))
    monkeypatch.setenv("BATCHPROC_WORKERS", "2")
    monkeypatch.setenv("BATCHPROC_MAX_ATTEMPTS", " 2 ")
    monkeypatch.setenv("BATCHPROC_SYNC", "")
    settings = load({"workers": "3", "compression": " NONE"})
    options = settings.options
    assert (options.workers, options.max_attempts, options.max_batch_bytes) == (3, 2, 1 << 20)
    assert (settings.compression, settings.sync, str(settings.http)) == ("none", "always", "localhost:80")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("worker = 2", "did you mean workers"),
        ("workers = 0", r"workers in .*\.toml must be a positive integer, not 0"),
        ("workers = ", "not valid TOML"),
        ('grpc = ":4317"', "must be HOST:PORT"),
        ('token = "${env:NO_SUCH_VARIABLE}"', "NO_SUCH_VARIABLE, which is not set"),
        ('[[to]]\nprotocol = "grpc"', "needs an endpoint"),
        ('[[to]]\nendpoint = "a:1"\nprotocol = "udp"', "protocol in a .* must be grpc or http/protobuf"),
    ],
)
def test_a_mistake_in_the_file_is_named(tmp_path, text, message):
    (tmp_path / "a.toml").write_text(text)
    with pytest.raises(SettingsError, match=message):
        load({"config": str(tmp_path / "a.toml")})


def test_secrets_are_masked_when_shown_and_left_out_of_errors():
    flags = {"to": ["https://me:hush@host/?key=hush"], "header": ["Key: hush"], "token": "hush"}
    settings = load(flags | {"store": "redis://:hush@host/0"})
    assert "hush" not in f"{settings.shown()}{settings!r}"
    with pytest.raises(SettingsError) as error:
        load({"header": ["Bearer hush"]})
    assert str(error.value) == "--header must be NAME=VALUE"
    with pytest.raises(SettingsError) as error:
        load({"client_key_file": "-----BEGIN PRIVATE KEY-----\nhush"})
    assert str(error.value) == "--client-key-file must be a file's path, not the PEM text itself"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--sync never", "--sync must be always or interval, not 'never'"),
        ("--to backend", "give a URL"),
        ("--to /no/such/folder/out.jsonl", "cannot write there"),
        ("--to localhost:1 --to localhost:1", "repeats a destination"),
        ("--to localhost:1 --to localhost:2 --header key=a", "several destinations"),
        ("--to localhost:1 --header x-org=a --forward-header x-org", "both set and forwarded"),
        ("--forward-header Authorization", "looks like a credential"),
        ("--forward-header uptrace-dsn", "looks like a credential"),
        ("--tls-key-file key.pem", "needs --tls-certificate-file"),
        ("--tls-certificate-file /dev/null", "do not load"),
        ("--token-file /dev/null", "is empty"),
    ],
)
def test_check_finds_the_mistakes_that_would_stop_a_start(flags, message):
    result = run("check", *flags.split())
    assert (result.code, result.out, result.err.count("\n")) == (2, "", 1)
    assert message in result.err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--forward-header Authorization", "looks like a credential"),
        ("--store /dev/null/store", "cannot use the folder"),
        ("--grpc off --http off", "nothing can be received"),
        ("--http 127.0.0.1:1 --to http://localhost:1", "this daemon's own --http"),
        ("--grpc 0.0.0.0:1 --to 127.0.0.2:1", "this daemon's own --grpc"),
    ],
)
def test_a_mistake_stops_the_start_with_one_line(flags, message):
    assert message in mistake(*flags.split())


@pytest.mark.parametrize("server", ["--grpc", "--http", "--admin"])
def test_a_taken_port_is_a_clear_error(server):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        address = f"localhost:{taken.getsockname()[1]}"
        assert f"cannot listen on {address} ({server}): address already in use" in mistake(server, address)


def test_each_table_has_its_own_destination_settings(serve, backend, tmp_path):
    with Backend("grpc") as other:
        (tmp_path / "a.toml").write_text(f"""
            [[to]]
            endpoint = "{backend.url}"
            header = {{ x-key = "${{env:FIRST_KEY}}" }}
            [[to]]
            endpoint = "{other.url}"
            protocol = "grpc"
        """)
        daemon = serve("--config", tmp_path / "a.toml", env={"FIRST_KEY": "one"})
        assert daemon.post(request_of(["a"])).status == 200
        assert daemon.stop() == 0
        assert [one.requests[0].headers.get("x-key") for one in (backend, other)] == ["one", None]


def test_the_applications_exporter_variables_do_not_steer_the_daemon(serve, backend):
    values = {
        "ENDPOINT": "http://localhost:1",
        "PROTOCOL": "grpc",
        "HEADERS": "x-app=1",
        "COMPRESSION": "none",
    }
    daemon = serve(
        "--to", backend.url, env={f"OTEL_EXPORTER_OTLP_{key}": text for key, text in values.items()}
    )
    assert daemon.post(request_of(["a"])).status == 200
    assert daemon.stop() == 0
    (request,) = backend.requests
    assert (request.headers.get("x-app"), request.headers["content-encoding"]) == (None, "gzip")


def test_a_misspelt_variable_earns_a_warning(serve):
    daemon = serve(env={"BATCHPROC_HEADERS": "key=hush", "BATCHPROC_SERVICE_HOST": "a"})
    assert daemon.wait_for_log("ignoring BATCHPROC_HEADERS; did you mean BATCHPROC_HEADER?")
    assert "SERVICE_HOST" not in "".join(daemon.log)


def test_the_manual_lists_every_flag_and_its_file_loads(tmp_path, monkeypatch):
    manual = (Path(__file__).parents[2] / "docs" / "daemon.md").read_text()
    listed = set(re.findall(r"--[a-z-]+", manual))
    assert listed >= {flag(name) for name, about in DECLARED.items() if about.group != FLEET}
    (tmp_path / "a.toml").write_text(manual.split("```toml")[1].split("```")[0])
    monkeypatch.setenv("API_KEY", "k")
    assert load({"config": str(tmp_path / "a.toml")}).to[0]["header"] == (("x-api-key", "k"),)
