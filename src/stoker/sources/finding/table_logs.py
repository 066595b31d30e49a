"""Refusing the Parquet files of a table whose log says which rows are live."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress

from stoker.errors import DataError
from stoker.storage.files import is_folder, names_in
from stoker.storage.paths import Found, child, parent


def refuse_logged_tables(found: Sequence[Found]) -> None:
    """Raise if a folder or a pattern reaches into a Delta, Iceberg or Hudi table. Files that are named are trusted."""
    for folder in dict.fromkeys(folder for one in found if one.kind != "file" for folder in _possible_tables(one)):
        with suppress(PermissionError):
            if kind := _kind_of_table(folder):
                raise DataError(
                    f"{folder} is {kind} table, whose Parquet files also hold deleted and outdated rows; read it with "
                    "that format's own library and give the result to from_arrays, or export it as plain Parquet"
                )


def _possible_tables(found: Found) -> Iterator[str]:
    """Yield the folders that were searched, and those above a partition or a table's `data`."""
    for folder in {os.path.dirname(file): parent(file) for file in found.files}.values():
        yield folder
        while len(folder) > len(found.root) or "=" in (name := os.path.basename(folder)) or name == "data":
            if folder == (folder := parent(folder)):
                break
            yield folder


def _kind_of_table(folder: str) -> str | None:
    names = names_in(folder)
    if "_delta_log" in names:
        return "a Delta"
    if ".hoodie" in names:
        return "a Hudi"
    if "metadata" in names and is_folder(metadata := child(folder, "metadata")):
        snapshots = (name.endswith((".metadata.json", ".metadata.json.gz")) for name in names_in(metadata))
        return "an Iceberg" if any(snapshots) else None
    return None
