"""Running `batchproc` as people do, and filling spools for it."""

import itertools
import json
import os
import select
import signal
import subprocess
import sys
import time
from dataclasses import dataclass

from typer.testing import CliRunner

from batchproc.cli.main import app
from batchproc.otlp.destination import resolve
from batchproc.otlp.payloads import Encoded
from batchproc.signals import Signal
from batchproc.stores.contract import Batch, Priority
from batchproc.stores.disk import DiskStore
from batchproc.stores.spool.quota import Quota
from batchproc.stores.spool.workspace import Workspace
from tests.support.daemon import COMMAND, request_of
from tests.support.store_contract import Witness

HOSTILE = "[bold red]x[/] \x1b]0;title\x07 \x9b31m"

_clock = itertools.count(time.time_ns())


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def words(self):
        """All that was printed, however it was laid out."""
        return " ".join(f"{self.out} {self.err}".split())


def start(*arguments, env=None, **options):
    # A background job ignores interrupts, and its children would too.
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([*COMMAND, *map(str, arguments)], env=os.environ | (env or {}), **pipes | options)


def finish(process, stdin=b""):
    try:
        out, err = process.communicate(stdin, timeout=60)
    finally:
        process.kill()
    assert b"Traceback" not in (err or b""), err.decode()
    return Result(process.returncode, (out or b"").decode(), (err or b"").decode())


def run(*arguments, stdin=b"", env=None):
    """In this process, which saves a start of Python. `finish(start(...))` uses a new one."""
    result = CliRunner().invoke(app, list(map(str, arguments)), stdin, env, catch_exceptions=False)
    return Result(result.exit_code, result.stdout, result.stderr)


def on_terminal(*arguments, typed=b""):
    """Standard input and error are a terminal, and standard output is a pipe."""
    ours, theirs = os.openpty()
    process = start(*arguments, stdin=theirs, stderr=theirs, env={"TERM": "xterm"})
    os.close(theirs)
    with open(ours, "r+b", buffering=0) as terminal:
        terminal.write(typed)
        shown = b""
        try:
            while select.select([terminal], [], [], 60)[0] and (more := terminal.read(65536)):
                shown += more
        except OSError:  # how Linux says that the other side has closed
            pass
    result = finish(process, None)
    return Result(result.code, result.out, shown.decode())


def to(backend):
    return "--to", backend.url, "--protocol", backend.protocol


def assert_plain(result):
    assert "[bold red]x[/]" in result.words
    assert not set("\x1b\x07\x9b") & set(result.out + result.err)


def numbered(prefix, count):
    return [f"{prefix}-{number}" for number in range(count)]


def fill(folder, destination, *batches, signal=Signal.TRACES, service="shop", tenant=(), padding=0):
    """Leave a file for each list of names, as an application does that ends during an outage."""
    target = resolve(destination, signal)
    identity = json.dumps(service).encode() + target.identity()
    about = {"endpoint": target.name, "service": service}
    (workspace := Workspace(Quota(str(folder), 1 << 30, 1e9), signal, identity, about)).open()
    store = DiskStore(workspace, 1 << 30)
    store.open(Witness(), lambda: None)
    for names in batches:
        payload = Encoded.of(signal, request_of(names, signal, padding=padding))
        store.put(Batch(payload, Priority.NORMAL, next(_clock), tenant=tenant))
    assert store.write_out_before(sys.maxsize)
    store.close()


def stored(*arguments):
    """Records by state."""
    counts = {}
    for row in run("spool", "list", "--json", *arguments).json["queues"]:
        counts[row["state"]] = counts.get(row["state"], 0) + row["records"]
    return counts


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
