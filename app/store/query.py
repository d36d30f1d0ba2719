"""Hand-written SQL that runs on both databases."""

from collections.abc import Sequence
from typing import Any

import orjson
from sqlalchemy import Connection, CursorResult, text

from pgcn.store.dialects import DIALECTS


def format_literals(names: Sequence[str]) -> str:
    """Format `names` as a list for SQL's IN. They must be constants, never user input."""
    return f"({', '.join(map(repr, names))})"


class Query:
    """SQL with a dialect's fragments in {braces}. Values are passed only as bound parameters."""

    def __init__(self, template: str) -> None:
        self._statements = {
            name: text(template.format_map(dialect.fragments)) for name, dialect in DIALECTS.items()
        }
        self._driver_sql: dict[str, str] = {}

    def execute(self, connection: Connection, **parameters: object) -> CursorResult[Any]:
        """Execute the statement with named `parameters`."""
        return connection.execute(self._statements[connection.dialect.name], parameters)

    def execute_with_list(
        self, connection: Connection, given: Sequence[Any], **extra_parameters: object
    ) -> CursorResult[Any]:
        """Execute with `given`, a list of any length, bound as the JSON parameter `:given`."""
        return self.execute(connection, given=orjson.dumps(given).decode(), **extra_parameters)

    def fetch_rows(
        self, connection: Connection, given: Sequence[Any], **extra_parameters: object
    ) -> list[tuple[Any, ...]]:
        """Like `execute_with_list`, without SQLAlchemy, which costs more than a small query."""
        name = connection.dialect.name
        if name not in self._driver_sql:
            self._driver_sql[name] = str(self._statements[name].compile(connection))
        parameters = {"given": orjson.dumps(given).decode(), **extra_parameters}
        driver: Any = connection.connection.driver_connection
        rows: list[tuple[Any, ...]] = driver.execute(self._driver_sql[name], parameters).fetchall()
        return rows

    def fetch_json(
        self, connection: Connection, given: Sequence[Any], **extra_parameters: object
    ) -> list[Any]:
        """Like `fetch_rows`, for a query that aggregates its rows into one JSON array.

        Fetching row by row would reacquire the GIL for each, while a request or a writer waits.
        """
        [(json_text,)] = self.fetch_rows(connection, given, **extra_parameters)
        rows: list[Any] = orjson.loads(json_text or "[]")
        return rows
