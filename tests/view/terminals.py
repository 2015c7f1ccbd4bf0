"""`batchproc` with a terminal as its standard output."""

import contextlib
import fcntl
import os
import re
import struct
import subprocess
import termios
import threading

from tests.support.daemon import COMMAND, Daemon

STYLE = re.compile(r"\x1b\[\d+m")
_OVERRIDES = ("COLUMNS", "LINES", "NO_COLOR", "FORCE_COLOR", "TTY_COMPATIBLE", "PYTHONIOENCODING")


class Terminal:
    """Use it as a context manager. `shown` is all that was written to it."""

    def __init__(self, columns=100):
        self._ours, self._theirs = os.openpty()
        self.resize(columns)
        self._data, self._changed = b"", threading.Condition()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        """Once the processes have ended, this waits for the last of their output."""
        os.close(self._theirs)
        self._reader.join(60)
        os.close(self._ours)

    def resize(self, columns):
        fcntl.ioctl(self._ours, termios.TIOCSWINSZ, struct.pack("4H", 40, columns, 0, 0))

    def pause(self):
        """As Ctrl-S does."""
        termios.tcflow(self._theirs, termios.TCOOFF)

    def command(self, **variables):
        """Runs `batchproc` with its output here, and with only these *variables* to describe the terminal."""
        unset = [f"-u{name}" for name in _OVERRIDES]
        given = [f"{name}={value}" for name, value in ({"TERM": "xterm"} | variables).items()]
        redirect = 'exec "$@" </dev/null >"$0"'
        return ["sh", "-c", redirect, os.ttyname(self._theirs), "env", *unset, *given, *COMMAND]

    def run(self, *arguments, **variables):
        return subprocess.run([*self.command(**variables), *map(str, arguments)], timeout=60).returncode

    def serve(self, folder, *flags, through=()):
        """*through* is a command that runs the rest of its arguments, with its output here."""
        return Daemon(folder, *flags, command=[*self.command()[: -len(COMMAND)], *through, *COMMAND])

    @property
    def shown(self):
        return self._data.decode(errors="replace").replace("\r\n", "\n")

    @property
    def text(self):
        return STYLE.sub("", self.shown)

    def wait_for(self, text):
        with self._changed:
            assert self._changed.wait_for(lambda: text in self.text, 30), self.text

    def _read(self):
        with contextlib.suppress(OSError):  # how Linux says that the other side has closed
            while more := os.read(self._ours, 1 << 16):
                with self._changed:
                    self._data += more
                    self._changed.notify_all()
