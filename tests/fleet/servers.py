"""Real Redis, PostgreSQL and Kafka servers as child processes on loopback."""

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

from tests.support.app import eventually
from tests.support.service import reserve_port

PASSWORD = "hunter2-s3cret"
KAFKA_JARS = Path(__file__).parents[2] / "build" / "kafka"


class _Server:
    """Use it as a context manager. It has the same port and data at each start."""

    user = None

    def __init__(self):
        # Not under pytest's folder, which another user may not enter.
        self.folder = Path(tempfile.mkdtemp(prefix="batchproc-fleet-"))
        if self.user:
            shutil.chown(self.folder, self.user)
        self.process = None
        self._cleanup = contextlib.ExitStack()
        self._cleanup.callback(shutil.rmtree, self.folder)
        self.port = self._reserve_port()

    def _reserve_port(self):
        return self._cleanup.enter_context(reserve_port()).getsockname()[1]

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.crash()
        self._cleanup.close()

    def start(self):
        log = self.folder / "log"
        with log.open("wb") as output:
            self.process = subprocess.Popen(
                self._command(), cwd=self.folder, stdout=output, stderr=output, user=self.user
            )
        eventually(lambda: self.ready_line in log.read_text().lower() or self.process.poll() is not None, 90)
        assert self.process.poll() is None, log.read_text()

    def certify(self, authority):
        """Write a certificate for 127.0.0.1 to server.pem, and its issuer's to ca.pem."""
        authority.cert_pem.write_to_path(self.folder / "ca.pem")
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
            path := self.folder / "server.pem"
        )
        path.chmod(0o600)
        if self.user:
            shutil.chown(path, self.user)

    def crash(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def pids(self):
        """Its own, and its children's."""
        pid = self.process.pid
        return [pid, *map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split())]

    @contextlib.contextmanager
    def frozen(self):
        """Its connections stay open, and nothing answers."""
        self.process.send_signal(signal.SIGSTOP)
        pids = self.pids()
        self._signal(pids, signal.SIGSTOP)
        try:
            yield
        finally:
            self._signal(reversed(pids), signal.SIGCONT)

    def _signal(self, pids, number):
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)


class Redis(_Server):
    """By default a slow disk makes it put off writing its log, so a test that kills it needs `UNBUFFERED`."""

    UNBUFFERED = ("--appendfsync", "no")
    ready_line = "ready to accept connections"

    def __init__(self, *settings):
        super().__init__()
        self._settings = settings
        self.url = f"redis://:{PASSWORD}@127.0.0.1:{self.port}/0"

    def _command(self):
        program = shutil.which("redis-server") or shutil.which("valkey-server")
        assert program, "install redis-server"
        usual = f"--bind 127.0.0.1 --port {self.port} --requirepass {PASSWORD} --appendonly yes"
        return [program, *usual.split(), "--save", "", *self._settings]

    def require_tls(self, authority):
        self.certify(authority)
        tls = f"--port 0 --tls-port {self.port} --tls-auth-clients no"
        self._settings += (*tls.split(), "--tls-cert-file", "server.pem", "--tls-key-file", "server.pem")
        self.url = self.url.replace("redis:", "rediss:") + f"?ssl_ca_certs={self.folder}/ca.pem"

    def client(self):
        import redis

        return redis.Redis.from_url(self.url)


class Postgres(_Server):
    ready_line = "ready to accept connections"
    user = "postgres" if hasattr(os, "geteuid") and os.geteuid() == 0 else None  # it refuses root

    def __init__(self, *settings):
        super().__init__()
        self._settings = settings
        self.url = f"postgresql://fleet:{PASSWORD}@127.0.0.1:{self.port}/postgres"
        initdb = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
        assert initdb, "install postgresql"
        self._programs = Path(initdb).resolve().parent
        (self.folder / "password").write_text(PASSWORD)
        options = "-D data -U fleet --pwfile password -A scram-sha-256 -E UTF8 --no-locale --no-sync"
        subprocess.run(
            [initdb, *options.split()], cwd=self.folder, user=self.user, check=True, capture_output=True
        )

    def _command(self):
        usual = f"-D data -h 127.0.0.1 -p {self.port} --unix_socket_directories="
        return [self._programs / "postgres", *usual.split(), *self._settings]

    def crash(self):
        """No checkpoint, so the next start is a crash recovery. Unlike SIGKILL, it leaves no child behind."""
        if self.process:
            self.process.send_signal(signal.SIGQUIT)
            self.process.wait()

    def require_tls(self, authority):
        self.certify(authority)
        self._settings += ("--ssl=on", "--ssl_cert_file=../server.pem", "--ssl_key_file=../server.pem")
        self.url += f"?sslmode=verify-full&sslrootcert={self.folder}/ca.pem"

    def client(self):
        import psycopg

        return psycopg.connect(self.url, autocommit=True)


class Kafka(_Server):
    ready_line = "kafka server started"

    def __init__(self):
        super().__init__()
        assert KAFKA_JARS.exists(), "run `make kafka` first"
        self.address, controller = f"127.0.0.1:{self.port}", f"127.0.0.1:{self._reserve_port()}"
        settings = {
            "process.roles": "broker,controller",
            "node.id": 1,
            "controller.quorum.voters": f"1@{controller}",
            "controller.listener.names": "CONTROLLER",
            "listeners": f"PLAINTEXT://{self.address},CONTROLLER://{controller}",
            "advertised.listeners": f"PLAINTEXT://{self.address}",
            "log.dirs": self.folder / "data",
            "log.cleaner.enable": "false",
            "num.partitions": 4,
            "offsets.topic.num.partitions": 1,
            "offsets.topic.replication.factor": 1,
            "group.initial.rebalance.delay.ms": 0,
            "group.min.session.timeout.ms": 1000,
        }
        (self.folder / "settings").write_text("".join(f"{key}={value}\n" for key, value in settings.items()))
        command = self._java("kafka.tools.StorageTool", "format", "-t", "A" * 21 + "g", "-c", "settings")
        subprocess.run(command, cwd=self.folder, check=True, capture_output=True)

    def _java(self, *arguments):
        quick = "-Xmx512m -XX:TieredStopAtLevel=1 -XX:+UseSerialGC -Djava.net.preferIPv4Stack=true"
        return ["java", *quick.split(), "-cp", f"{KAFKA_JARS}/*", *arguments]

    def _command(self):
        return self._java("kafka.Kafka", "settings")


def dead_letters_of(store):
    """Each one's batch and reason in a shared store's queue, oldest first."""
    metas = sorted(store.server.metas(store.queue), key=lambda meta: meta["id"])
    return [
        (store.server.read(store.queue, meta["id"]), meta["reason"]) for meta in metas if meta.get("reason")
    ]
