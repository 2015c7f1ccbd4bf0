"""What the daemon and the Collector share as child processes: reserved ports, a log, a start and a stop."""

import os
import signal
import socket
import subprocess
import threading
from pathlib import Path


def reserve_port(sharing=socket.SO_REUSEADDR):
    """A socket that is bound but never listens. It refuses connections, and no other test is given its port.

    On Linux, a server that sets the option *sharing* can listen there.
    """
    reservation = socket.socket()
    reservation.bind(("127.0.0.1", 0))
    reservation.setsockopt(socket.SOL_SOCKET, sharing, 1)
    return reservation


class Service:
    """Use it as a context manager. It has the same ports and folder at each `start`.

    `log` holds the lines of its standard error, and `printed` those of its standard output.
    A subclass gives `ready_line` and `arguments()`.
    """

    def __init__(self, folder, servers, env=None):
        self.folder = Path(folder)
        self.env = env or {}
        self.process = None
        self.log, self.printed = [], []
        self._changed = threading.Condition()
        self._reservations = {name: reserve_port() for name in servers}
        self.ports = {name: one.getsockname()[1] for name, one in self._reservations.items()}

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop(signal.SIGKILL)
        for reservation in self._reservations.values():
            reservation.close()

    def address(self, server):
        """*server* is "grpc", "http", "http/protobuf" or the daemon's "admin"."""
        return f"127.0.0.1:{self.ports[server.partition('/')[0]]}"

    def url(self, server):
        return f"http://{self.address(server)}"

    def start(self, timeout=60):
        """Return once it accepts data."""
        self.folder.mkdir(parents=True, exist_ok=True)
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        self.process = subprocess.Popen(self.arguments(), env=os.environ | self.env, text=True, **pipes)
        self.log, self.printed, self._open = [], [], 2
        streams = ((self.process.stderr, self.log), (self.process.stdout, self.printed))
        self._readers = [threading.Thread(target=self._read, args=pair, daemon=True) for pair in streams]
        for reader in self._readers:
            reader.start()
        try:
            self.wait_for_log(self.ready_line, timeout)
        except AssertionError:
            self.stop(signal.SIGKILL)
            raise

    def stop(self, how=signal.SIGTERM, timeout=60):
        """Send the signal, and return the exit code. Connections are refused until `start`."""
        if self.process is not None:
            self.process.send_signal(how)
            return self.wait(timeout)

    def wait(self, timeout=60):
        code = self.process.wait(timeout)
        for reader in self._readers:
            reader.join()
        self.process = None
        return code

    def wait_for_log(self, text, timeout=30):
        """The first line of the log that holds *text*."""
        return self._wait_for(lambda: next((line for line in self.log if text in line), None), timeout)

    def wait_for_printed(self, count, timeout=30):
        return self._wait_for(lambda: len(self.printed) >= count and self.printed, timeout)

    def _wait_for(self, find, timeout):
        with self._changed:
            self._changed.wait_for(lambda: find() or not self._open, timeout)
        found = find()
        assert found, f"The {type(self).__name__}'s log is:\n" + "".join(self.log)
        return found

    def _read(self, stream, lines):
        with stream:
            for line in stream:
                with self._changed:
                    lines.append(line)
                    self._changed.notify_all()
        with self._changed:
            self._open -= 1
            self._changed.notify_all()
