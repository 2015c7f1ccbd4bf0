"""`batchproc run`: `install`, and then `opentelemetry-instrument`."""

import os
import re
import shutil
import signal
import sys
from importlib import import_module
from itertools import takewhile

from batchproc.sdk.zero_code import INNER_SELECTOR, NAME, SELECTOR, say
from batchproc.settings.rules import VARIABLE

USAGE = """usage: batchproc run [OPTION ... --] COMMAND [ARGUMENT ...]

Run a Python program with automatic instrumentation and batchproc's processors.
The options are those of opentelemetry-instrument, such as --service_name NAME.

example: batchproc run -- gunicorn app:app"""


def main(argv: list[str]) -> int:
    """Replace this process with the command. *argv* is what follows `run`. It returns only if that fails."""
    if argv[:1] in (["-h"], ["--help"]):
        print(USAGE)
        return 0
    options = list(takewhile(lambda word: word != "--", argv)) if argv and argv[0].startswith("-") else None
    command = argv if options is None else argv[len(options) + 1 :]
    if not command:
        print(USAGE, file=sys.stderr)
        return 2
    try:
        instrument = import_module("opentelemetry.instrumentation.auto_instrumentation")
    except ImportError as error:
        say(f'run needs an extra ({error}): pip install "batchproc[run]"')
        return 1
    if shutil.which(command[0]) is None:
        say(f"{command[0]!r} is not found, or is not executable")
        return 127
    if flag := _isolating_flag(command):
        say(f"NOT in use: with {flag}, Python skips automatic instrumentation")

    if rules := os.environ.get(VARIABLE, "").strip():  # the program's children may start in other folders
        os.environ[VARIABLE] = os.path.abspath(os.path.expanduser(rules))
    chosen = os.environ.get(SELECTOR, NAME)
    os.environ[INNER_SELECTOR] = os.environ.get(INNER_SELECTOR, "") if chosen == NAME else chosen
    os.environ[SELECTOR] = NAME
    # Python ignores these two, and the command would inherit that.
    for name in ("SIGPIPE", "SIGXFSZ"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_DFL)
    sys.argv = ["batchproc run", *(options or ()), "--", *command]
    try:
        instrument.run()
    except OSError as error:
        say(f"cannot run {command[0]!r}: {error.strerror}")
    return 126


def _isolating_flag(command: list[str]) -> str | None:
    if not os.path.basename(command[0]).startswith("python"):
        return None
    flags = takewhile(lambda word: word.startswith("-"), command[1:])
    return next((flag for flag in flags if re.match(r"-[bBdiOPqRsuvx]*[EIS]", flag)), None)
