"""What the connections to SQLite and PostgreSQL share."""

from collections.abc import Callable, Generator
from typing import Any

from stoker.arguments import need
from stoker.sources.sql.database import at_least_one, pa
from stoker.sources.sql.pool import Connection, Handle, Refused


def manager() -> Any:
    return need("adbc_driver_manager", "sql", "adbc-driver-manager")


class AdbcConnection(Connection):
    """`hide` takes the secrets out of a message."""

    def __init__(self, database: Callable[[], Handle], hide: Callable[[str], str] = str) -> None:
        super().__init__()
        self._hide, self._manager = hide, manager()
        try:
            self._database: Handle | None = database()
            self._connection = self._manager.AdbcConnection(self._database.value)
        except self._manager.Error as error:
            problem = self._words(error)
        else:
            return
        self._database = None
        raise Refused(problem)

    def options(self, rows: int) -> dict[str, str]:
        return {}

    def stream(self, sql: str, rows: int) -> Generator[Any, None, None]:
        try:
            with self._manager.AdbcStatement(self._connection) as statement:
                statement.set_options(**self.options(rows))
                statement.set_sql_query(sql)
                with pa.RecordBatchReader.from_stream(statement.execute_query()[0]) as reader:
                    yield from at_least_one(reader)
        except (self._manager.Error, pa.ArrowException, OSError) as error:
            problem = self._words(error)
        else:
            return
        raise Refused(problem)

    def _words(self, error: Exception) -> str:
        """Return the error's text without the query, which the drivers append, and which may be megabytes long."""
        words = self._hide(str(error)).partition("\nQuery was:")[0].partition("\nquery:")[0].partition("\nLINE ")[0]
        return " ".join(words.split())[:500]

    def close(self) -> None:
        self._connection.close()
        self._database = None
