"""PostgreSQL as a shared store's server. postgres.sql does the work."""

import contextlib
import re
from collections.abc import Iterable, Iterator, Sequence
from importlib.resources import files
from queue import Empty, LifoQueue
from typing import Any

import psycopg
from psycopg import sql
from psycopg.conninfo import conninfo_to_dict

from batchproc.host.threads import Latch, spawn
from batchproc.stores import shared_server as shared
from batchproc.stores.contract import StoreError
from batchproc.stores.shared_server import CALL_SECONDS, Location, Purpose, Reply, Server, StoreUnavailable

CONNECTIONS = 6  # and one more that listens, and at times one that vacuums
VACUUM_BYTES = 128 << 20
"""Autovacuum looks once a minute, and by then a busy fleet has left gigabytes of deleted rows."""

# libpq gives no SQLSTATE for a failed connect. A message in another language counts as an outage.
_MISTAKE = re.compile(
    r"authentication failed|no password supplied|does not exist|pg_hba\.conf|permission denied for"
    r"|not permitted to log in|certificate|does not support SSL|invalid (\S+ )?(value|port)|invalid integer"
)


class _Connection(psycopg.Connection[Any]):
    def wait(self, gen: Any, *args: Any, timeout: float | None = None, **more: Any) -> Any:
        """The server's statement_timeout is of no use when the server itself hangs."""
        if timeout is not None:
            return super().wait(gen, *args, timeout=timeout, **more)  # type: ignore[misc]
        try:
            return super().wait(gen, *args, timeout=CALL_SECONDS, **more)  # type: ignore[misc]
        except psycopg.OperationalError:
            if self.pgconn.transaction_status != psycopg.pq.TransactionStatus.ACTIVE:
                raise
            self.close()
            raise psycopg.OperationalError(f"no answer within {CALL_SECONDS} s") from None


@contextlib.contextmanager
def _unless_disconnected(connection: _Connection) -> Iterator[None]:
    """Suppress the error of a connection that the other end has closed, so that the caller can open another.

    That is no outage: idle_session_timeout does it to idle connections, and so do poolers and proxies.
    """
    try:
        yield
    except psycopg.Error:
        if not connection.broken:
            raise
        connection.close()


class PostgresServer(Server):
    errors = (psycopg.Error,)

    def __init__(self, location: Location) -> None:
        super().__init__(location)
        try:
            given = conninfo_to_dict(location.url)
        except psycopg.Error:  # its text may quote the URL
            raise StoreError(
                "a PostgreSQL URL is postgresql://[USER[:PASSWORD]@]HOST[:PORT]/DATABASE, "
                "percent-encoded, with libpq's parameters"
            ) from None
        self._parameters: Any = {
            "connect_timeout": CALL_SECONDS,
            "keepalives_idle": shared.KEEPALIVE_SECONDS,
            "application_name": "batchproc",
            **given,
        }
        self._parameters["client_encoding"] = "utf8"  # or a SQL_ASCII database would answer in bytes
        self._schema = sql.Identifier(location.prefix)
        perform = sql.SQL("SELECT * FROM {}.perform(%s::jsonb, %b::bytea[])")
        self._perform = perform.format(self._schema).as_bytes()
        self._listen = sql.SQL("LISTEN {}").format(self._schema)
        self._listener: _Connection | None = None
        self._unvacuumed = 0
        self._vacuumed: Latch | None = None
        self._idle: LifoQueue[_Connection | None] = LifoQueue()
        """None stands for a connection that may yet be opened."""
        for _ in range(CONNECTIONS):
            self._idle.put(None)

    def _open(self) -> _Connection:
        connection = _Connection.connect(autocommit=True, **self._parameters)
        connection.execute(
            f"SET statement_timeout = '{CALL_SECONDS}s'; SET default_transaction_isolation = 'read committed'"
        )
        return connection

    def _connect(self, purpose: Purpose) -> str:
        self._listener = connection = self._open()
        if purpose != "operate" and connection.execute("SHOW transaction_read_only").fetchone() == ("on",):
            raise StoreUnavailable("it is a standby, or otherwise read-only; give the address of the primary")
        if purpose == "serve" and self._version(connection) is None:
            self._create(connection)
        self._check_version(self._version(connection), purpose)
        if purpose == "serve":
            connection.execute(self._listen)
        if connection.execute("SHOW fsync").fetchone() == ("on",):
            return "acknowledged data is committed to the disk of the PostgreSQL host"
        return "fsync is off, so if the PostgreSQL host fails it can lose acknowledged data"

    def _version(self, connection: _Connection) -> str | None:
        with contextlib.suppress(psycopg.errors.UndefinedTable):
            query = sql.SQL("SELECT max(version)::text FROM {}.format").format(self._schema)
            version: str = connection.execute(query).fetchall()[0][0]
            return version
        return None

    def _create(self, connection: _Connection) -> None:
        """One message is one transaction, so a daemon that stalls here holds no lock that others wait for."""
        script = sql.SQL("""
            SELECT pg_advisory_xact_lock(hashtext('batchproc'));
            DO $$ BEGIN  -- IF NOT EXISTS would need the right to create one even so
                IF NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = {name})
                THEN CREATE SCHEMA {schema}; END IF;
            END $$;
            SET LOCAL search_path = {schema}, pg_temp;
            {definitions};
            INSERT INTO format VALUES ({version})
        """).format(
            name=self.location.prefix,
            schema=self._schema,
            definitions=sql.SQL(files(__package__).joinpath("postgres.sql").read_text("utf-8")),
            version=shared.VERSION,
        )
        try:
            connection.execute(script)
        except psycopg.errors.DuplicateTable:
            if self._version(connection) is None:  # or else another daemon came first
                raise

    def _exchange(self, queue: str, request: str, payloads: Sequence[bytes]) -> tuple[Reply, bytes]:
        try:
            connection = self._idle.get(timeout=CALL_SECONDS)
        except Empty:
            raise StoreError(f"no connection came free in {CALL_SECONDS} s") from None
        try:
            if self.failure:  # it failed while we waited
                raise StoreError("it is not answering")
            row = None
            if connection and not connection.closed:
                with _unless_disconnected(connection):
                    row = self._perform_on(connection, request, payloads)
            if row is None:
                connection = self._open()
                row = self._perform_on(connection, request, payloads)
        finally:
            self._idle.put(connection)
        reply, payload = row
        if payload:
            self._count_leased(len(payload))
        return reply, payload or b""

    def _perform_on(self, connection: _Connection, request: str, payloads: Sequence[bytes]) -> Any:
        cursor = connection.execute(self._perform, (request, list(payloads)), binary=True, prepare=True)
        return cursor.fetchall()[0]

    def _count_leased(self, size: int) -> None:
        """What is leased is soon deleted."""
        with self._mutex, contextlib.suppress(RuntimeError):  # no thread can be had
            self._unvacuumed += size
            if self._unvacuumed >= VACUUM_BYTES and (self._vacuumed is None or self._vacuumed.is_set):
                self._unvacuumed, self._vacuumed = 0, spawn("batchproc-vacuum", self._vacuum)

    def _vacuum(self) -> None:
        """A vacuum may take long. The server's lock keeps two apart, and autovacuum backs it up."""
        with contextlib.suppress(psycopg.Error), psycopg.connect(autocommit=True, **self._parameters) as own:
            own.execute(sql.SQL("VACUUM (SKIP_LOCKED) {}.batches").format(self._schema))

    def _notifications(self, seconds: float) -> Iterable[str]:
        assert self._listener
        with _unless_disconnected(self._listener):
            return [notice.payload for notice in self._listener.notifies(timeout=seconds, stop_after=1)]
        self._listener = self._open()
        self._listener.execute(self._listen)
        return []  # the next poll finds what was announced in between

    def _is_full(self, error: Exception) -> bool:
        return isinstance(error, psycopg.errors.DiskFull)

    def _is_mistake(self, error: Exception) -> bool:
        return isinstance(error, psycopg.ProgrammingError) or bool(_MISTAKE.search(str(error)))

    def disconnect(self) -> None:
        with self._idle.mutex:
            for connection in filter(None, (self._listener, *self._idle.queue)):
                connection.close()


SERVER = PostgresServer
