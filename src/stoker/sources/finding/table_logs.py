"""Refusing the Parquet files of a table whose log says which rows are live."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress

from stoker.errors import DataError
from stoker.storage.files import is_folder, names_in
from stoker.storage.paths import Found, child, parent

_ADVICE = "read it with that format's own library and give the result to from_arrays, or export it as plain Parquet"
_DELTA_ADVICE = "open the table's folder itself, with no pattern and no format=, and choose rows with where"


def refuse_logged_tables(found: Sequence[Found]) -> None:
    """Raise if a folder or a pattern reaches into a Delta, Iceberg or Hudi table. Files that are named are trusted."""
    searched = (folder for one in found if one.kind != "file" for folder in _possible_tables(one))
    # A Delta table's own folder is found as one file, and gets here with format="parquet".
    named = (one.files[0] for one in found[:1] if one.kind == "file" and is_folder(one.files[0]))
    for folder in dict.fromkeys([*searched, *named]):
        with suppress(PermissionError):
            if kind := _kind_of_table(folder):
                advice = _DELTA_ADVICE if kind == "a Delta" else _ADVICE
                raise DataError(
                    f"{folder} is {kind} table, whose Parquet files also hold deleted and outdated rows; {advice}"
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
