"""Delta Lake tables. deltalake reads the log, and Stoker reads the Parquet files that the log says are live."""

from collections.abc import Sequence

from stoker.arguments import integer
from stoker.sources.delta.log import read_snapshot
from stoker.sources.delta.source import open_snapshot
from stoker.sources.opened import Chain, Opened


def open_delta(paths: Sequence[str], columns: Sequence[str] | None, *, version: int | None = None) -> Opened:
    version = None if version is None else integer("version", version, 0)
    return Chain([open_snapshot(read_snapshot(path, version), columns) for path in paths], paths)
