"""Lance tables, read by pylance."""

from collections.abc import Sequence

from stoker.arguments import integer
from stoker.sources.lance.source import Lance
from stoker.sources.lance.table import Table
from stoker.sources.opened import Chain, Opened


def open_lance(paths: Sequence[str], columns: Sequence[str] | None, *, version: int | str | None = None) -> Opened:
    """Open each table at a version, which is a number or a tag, or else at its latest."""
    version = version if isinstance(version, str | None) else integer("version", version, 1)
    return Chain([Lance(Table(path, version), columns) for path in paths], paths)
