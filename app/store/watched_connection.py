"""A PostgreSQL connection that works behind a pooler, and detects a frozen server.

A frozen server's kernel still acknowledges every packet, and its own timeouts are frozen with it.
A fixed deadline would also end a long migration or erasure, so a second connection probes the
backend of a statement that gets no response.

A pooler may give each transaction another backend, which other clients share. So behind one, all
statements run in transactions, settings are local to those, and no statement is prepared.
"""

import select
from collections.abc import Generator, Sequence
from time import monotonic
from typing import Any

import psycopg
from psycopg import sql

from pgcn.store.startup_options import parse_options

_PROBE_INTERVAL_SECONDS = 2.0
# For statements that take no time unless the server is frozen or a pooler has no free backend.
_RESPONSE_TIMEOUT_SECONDS = 4.0
# A probe gets no response from a full pool, nor from a frozen server behind a pooler.
_UNVERIFIED_TIMEOUT_SECONDS = 60.0

_BEGIN = "BEGIN ISOLATION LEVEL READ COMMITTED"
_GET_BACKEND_PID = "SELECT pg_backend_pid()"
_HAS_NOT_READ_THE_REQUEST = """
    SELECT 1 FROM pg_stat_activity
    WHERE pid = %s AND starts_with(state, 'idle') AND state_change < now() - %s * interval '1 s'
"""


class ResponseTimeout(psycopg.OperationalError):
    def __init__(self) -> None:
        super().__init__("PostgreSQL does not answer, or its pooler has no free connection")


class WatchedConnection(psycopg.Connection[Any]):
    is_pooled = False
    has_unverified_timeout = True  # until the next checkout
    _backend_pid: int | None = None  # While it is None, the response timeout applies.
    _parameters: dict[str, Any]
    _setup_sql: str

    @classmethod
    def open(cls, parameters: dict[str, Any], session_setup: Sequence[str]) -> WatchedConnection:
        """Connect, detect a pooler, and configure the session if there is none.

        Args:
            parameters: For `psycopg.connect`.
            session_setup: `SET` statements. They override the settings in `parameters["options"]`.
        """
        parameters = parameters | {"autocommit": True}
        settings, remaining_options = parse_options(parameters.pop("options", ""))
        if remaining_options:
            parameters["options"] = remaining_options
        connection = cls.connect(**parameters)
        connection._parameters = parameters
        try:
            connection._configure(settings, session_setup)
        except BaseException:
            connection.close()
            raise
        return connection

    def has_input(self) -> bool:
        """Whether the socket is readable. If the connection is idle, the server has closed it."""
        incoming = select.poll()
        incoming.register(self.fileno(), select.POLLIN)
        return bool(incoming.poll(0))

    def check_out(self) -> None:
        """Behind a pooler, reserve a backend and configure it until the commit or rollback."""
        self.has_unverified_timeout = True
        if self.is_pooled:
            self._backend_pid = None
            self._backend_pid = self.fetch_value(f"{_BEGIN}; {self._setup_sql}; {_GET_BACKEND_PID}")

    def prefix_begin(self, statements: str) -> str:
        """Return `statements`, after a BEGIN unless `check_out` has opened the transaction."""
        return statements if self.is_pooled else f"{_BEGIN}; {statements}"

    def fetch_value(self, statements: str) -> Any:
        """Run `statements` in one round trip, and return the first value of the last result.

        The simple query protocol leaves no snapshot open that would hold back vacuum.
        """
        [(value,)] = self.execute(statements, prepare=False).set_result(-1).fetchall()
        return value

    def wait[Result](
        self, gen: Generator[Any, Any, Result], *arguments: Any, **options: Any
    ) -> Result:
        return super().wait(self._watch_exchange(gen), *arguments, **options)

    def _configure(self, settings: dict[str, str], session_setup: Sequence[str]) -> None:
        backend_pid = self.fetch_value(_GET_BACKEND_PID)
        # A pooler makes up the process id that it reports at startup.
        self.is_pooled = backend_pid != self.info.backend_pid
        set_config = sql.SQL("SELECT set_config({}, {}, {})")
        statements = [
            set_config.format(name, value, self.is_pooled).as_string(self)
            for name, value in settings.items()
        ]
        command = "SET LOCAL" if self.is_pooled else "SET"
        statements += [statement.replace("SET", command, 1) for statement in session_setup]
        self._setup_sql = "; ".join(statements)
        if self.is_pooled:
            self.prepare_threshold = None
        else:
            self.execute(self._setup_sql)
            self._backend_pid = backend_pid

    def _watch_exchange[Result](
        self, exchange: Generator[Any, Any, Result]
    ) -> Generator[Any, Any, Result]:
        try:
            awaited_events = next(exchange)
            alive_at = checked_at = monotonic()
            while True:
                if ready_events := (yield awaited_events):
                    alive_at = checked_at = monotonic()
                elif self._backend_pid is None:
                    self._abort_if(monotonic() - alive_at > _RESPONSE_TIMEOUT_SECONDS)
                elif monotonic() - checked_at > _PROBE_INTERVAL_SECONDS:
                    is_frozen = self._probe_backend()
                    checked_at = monotonic()
                    if is_frozen is not None:
                        self._abort_if(is_frozen)
                        alive_at = checked_at
                    elif self.has_unverified_timeout:
                        self._abort_if(checked_at - alive_at > _UNVERIFIED_TIMEOUT_SECONDS)
                awaited_events = exchange.send(ready_events)
        except StopIteration as end:
            result: Result = end.value
            return result

    def _abort_if(self, is_unresponsive: bool) -> None:
        # The response may have arrived during the probe.
        if is_unresponsive and not self.has_input():
            self.pgconn.finish()
            raise ResponseTimeout

    def _probe_backend(self) -> bool | None:
        """Return whether this connection's backend is frozen, or None if that is unknown."""
        same_server = {name: getattr(self.info, name) for name in ("host", "hostaddr", "port")}
        try:
            with self.connect(**self._parameters | same_server) as probe:
                arguments = [self._backend_pid, _PROBE_INTERVAL_SECONDS]
                return probe.execute(_HAS_NOT_READ_THE_REQUEST, arguments).fetchone() is not None
        except psycopg.OperationalError as error:
            if self.is_pooled:
                return None
            # A refusal, as for too many connections, shows that the server runs.
            return isinstance(error, psycopg.errors.ConnectionTimeout | ResponseTimeout)
