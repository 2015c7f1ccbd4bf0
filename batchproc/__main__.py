"""The `batchproc` command."""

import io
import signal
import sys
from importlib import import_module
from importlib.util import find_spec

_EXTRA = ("typer", "rich", "httptools", "msgspec", "prometheus_client")


def main() -> None:
    if sys.argv[1:2] == ["run"]:  # it needs no extra, and the arguments are another program's
        sys.exit(import_module("batchproc.cli.run").main(sys.argv[2:]))
    if sys.platform != "win32" and sys.argv[1:2] == ["serve"]:
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # until there is something to reload
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    if missing := [name for name in _EXTRA if find_spec(name) is None]:
        sys.exit(import_module("batchproc.cli.without_extra").main(sys.argv[1:], missing[0]))
    from batchproc.cli.main import app

    app(prog_name="batchproc")


if __name__ == "__main__":
    main()
