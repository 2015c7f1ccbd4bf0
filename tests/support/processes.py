"""Child processes: scripts and real programs, which end with the test whatever becomes of them."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

from tests.support.platforms import WINDOWS

TIMEOUT = 60


class Child(subprocess.Popen):
    """It leads a process group of its own. Its stderr goes to a file, so that it can never block on it."""

    def __init__(self, command, errors: Path, **options):
        self._errors = errors
        with errors.open("w") as file:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": file}
            super().__init__(command, text=True, start_new_session=True, **pipes, **options)

    @property
    def log(self):
        return self._errors.read_text()

    def expect(self, line):
        found = self.stdout.readline()
        assert found == f"{line}\n", f"it printed {found!r}, and on stderr: {self.log}"

    def tell(self, line=""):
        print(line, file=self.stdin, flush=True)

    def finish(self):
        """Wait for the end. Returns the status, the rest of stdout, and stderr."""
        self.wait(TIMEOUT)
        self.kill_group()
        return self.returncode, self.stdout.read(), self.log

    def kill_group(self):
        if WINDOWS:
            return self.kill()
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)


class Children(contextlib.ExitStack):
    """Starts them in *folder*, with *environment* added to ours."""

    def __init__(self, folder: Path, **environment):
        super().__init__()
        self.folder = folder
        self.environment = {"PYTHONUNBUFFERED": "1", **environment}
        self._count = 0

    def write(self, name, *parts):
        path = self.folder / name
        path.write_text("\n".join(textwrap.dedent(part) for part in parts))
        return path

    def start(self, command, pass_fds=(), **environment):
        self._count += 1
        child = Child(
            command,
            self.folder / f"stderr-{self._count}",
            cwd=self.folder,
            env={**os.environ, **self.environment, **environment},
            pass_fds=pass_fds,
        )
        self.enter_context(child)
        self.callback(lambda: child.returncode is None and child.kill_group())
        return child

    def python(self, *arguments, under=(), pass_fds=(), **environment):
        """*under* is a command that runs the interpreter."""
        return self.start([*under, sys.executable, *map(str, arguments)], pass_fds, **environment)

    def script(self, *parts, **options):
        return self.python(self.write(f"script_{self._count}.py", *parts), **options)
