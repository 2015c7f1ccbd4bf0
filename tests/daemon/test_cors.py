"""Cross-origin requests, from a client that plays the browser's part and from a real one."""

import http.server
import json
import os
import shutil
import threading

import pytest

from batchproc.otlp.to_json import to_json
from batchproc.signals import Signal
from tests.cli.running import run, to
from tests.support.daemon import Daemon, request_of
from tests.support.processes import Children


def preflight(daemon, origin, names="content-type,authorization"):
    headers = {
        "Origin": origin,
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": names,
    }
    return daemon.call("http", "OPTIONS", "/v1/traces", headers=headers)


def test_only_the_listed_origins_are_allowed_and_errors_can_be_read(tmp_path, backend):
    origins = "--cors-origin", " HTTPS://App.example:443/ ", "--cors-origin", "http://*.test:*"
    with Daemon(tmp_path, *to(backend), *origins, "--token", "t") as daemon:
        for origin in ("https://app.example", "http://a.b.test:8080"):
            allowed = preflight(daemon, origin)
            assert (allowed.status, allowed.headers["Access-Control-Allow-Origin"]) == (200, origin)
            assert allowed.headers["Access-Control-Allow-Headers"] == "content-type,authorization"
            denied = daemon.post(request_of(["span"]), headers={"Origin": origin})
            assert (denied.status, denied.headers["Access-Control-Allow-Origin"]) == (401, origin)
        for origin in (
            "https://app.example.evil",
            "https://appxexample",
            "http://a.test",
            "null",
            "http://x/.test:1",
        ):
            refused = preflight(daemon, origin)
            assert refused.status == 405 and "Access-Control-Allow-Origin" not in refused.headers
        assert (
            "Access-Control-Allow-Headers" not in preflight(daemon, "https://app.example", "a\tb: c").headers
        )
        daemon.wait_for_log("a browser at https://app.example.evil may not send; see --cors-origin")


def test_an_origin_with_a_path_is_a_mistake():
    result = run("check", "--cors-origin", "https://app.example/shop")
    assert result.code == 2 and "must be an origin with no path" in result.words


PAGE = """<script>
const json = {"Content-Type": "application/json"};
const post = (url, body) => fetch(url, {method: "POST", headers: json, body})
    .then(r => r.status, () => "blocked");
const given = SETTINGS;
navigator.sendBeacon(given.open, new Blob([given.beacon], {type: "application/json"}));
const posts = [post(given.open, given.fetched), post(given.open, "{"), post(given.closed, given.fetched)];
Promise.all(posts).then(all => fetch("/results/" + all));
</script>"""


@pytest.mark.collector
def test_a_real_browser_sends_only_where_it_is_allowed(tmp_path, backend):
    results, arrived, settings = [], threading.Event(), {}

    class Site(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200), self.send_header("Content-Type", "text/html"), self.end_headers()
            self.wfile.write(PAGE.replace("SETTINGS", json.dumps(settings)).encode())
            if self.path.startswith("/results/"):
                results.append(self.path.removeprefix("/results/")), arrived.set()

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Site) as site, Children(tmp_path) as children:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        children.callback(site.shutdown)
        origin = f"http://127.0.0.1:{site.server_port}"
        for name, flags in (("open", ["--cors-origin", origin]), ("closed", [])):
            daemon = children.enter_context(Daemon(tmp_path / name, *to(backend), *flags))
            settings[name] = f"{daemon.url('http')}/v1/traces"
        settings |= {name: to_json(Signal.TRACES, request_of([name])) for name in ("fetched", "beacon")}
        flags = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
            --disable-component-update --disable-sync --no-proxy-server""".split()
        flags += [
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
            f"--user-data-dir={tmp_path}/profile",
        ]
        flags += ["--no-sandbox"] * (os.geteuid() == 0)
        children.start(
            [shutil.which("chromium") or "chrome", *flags, "--remote-debugging-port=0", origin],
            HOME=str(tmp_path),
        )
        assert arrived.wait(90) and results == ["200,400,blocked"]
        backend.wait_for(2)
    assert sorted(backend.names) == ["beacon", "fetched"]
