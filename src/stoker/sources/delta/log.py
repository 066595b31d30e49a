"""What a Delta table's log says of one version: its columns, its live files, and their deleted rows."""

import errno
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import blake2b
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

import numpy as np

from stoker.arguments import need
from stoker.columns.arrays import Array
from stoker.columns.schema import Field
from stoker.errors import DataError
from stoker.sources.arrow.convert import ArrowArray, pa, to_column
from stoker.sources.table_stores import access_to, require_table_folder
from stoker.storage.paths import child, natural
from stoker.storage.remote.urls import is_url, located

_READER_VERSION = 3
# The features that change nothing in how rows are read, or whose effect Stoker applies.
_READER_FEATURES = {
    "columnMapping",
    "deletionVectors",
    "timestampNtz",
    "v2Checkpoint",
    "vacuumProtocolCheck",
    "variantType",
    "variantType-preview",
}


class LiveFile(NamedTuple):
    path: str
    # As the log spells it, which is the same wherever the table is kept.
    name: str
    size: int
    # An array of one value for each partition column.
    partition: dict[str, ArrowArray]
    # A bit for each row, which is set if the row is deleted. Rows beyond the last bit are live.
    deleted: Array | None


class Snapshot(NamedTuple):
    path: str
    version: int
    schema: Any
    # How columns are found in the files: by "id", by physical "name", or with "none" by their own names.
    mapping: str
    # The columns that hold variants, whose binary encoding Stoker does not decode.
    variants: list[str]
    # In the order in which they were written.
    files: list[LiveFile]

    @property
    def fingerprint(self) -> str:
        """Return a digest of the rows. A table never changes a file, so the log alone tells them."""
        files = [(file.name, file.size) for file in self.files]
        return blake2b(ascii((self.version, files)).encode(), digest_size=8).hexdigest()


def read_snapshot(path: str, version: int | None) -> Snapshot:
    """Return a version of a table, or the latest."""
    require_table_folder(path, "Delta")
    deltalake, options = need("deltalake", "delta", "deltalake"), access_to(path).options
    if "google_bearer_token" in (options or ()):
        raise ValueError(f"deltalake cannot read {path} with a bearer token; give a service_account in storage_options")
    with _explained(path, version):
        table = deltalake.DeltaTable(path, version, options)
        _require_supported(path, table.protocol())
        fields = json.loads(table.schema().to_json())["fields"]
        return Snapshot(
            path,
            table.version(),
            pa.schema(table.schema().to_arrow()),
            table.metadata().configuration.get("delta.columnMapping.mode", "none"),
            [field["name"] for field in fields if _has_variant(field["type"])],
            _live_files(path, table),
        )


@contextmanager
def _explained(path: str, version: int | None) -> Iterator[None]:
    try:
        yield
    except (DataError, MemoryError):
        raise
    except Exception as error:
        which = "the latest version" if version is None else f"version {version}"
        cause = re.sub(r"\s*(\x1b\[\d+m.\x1b\[0m)\s*", ": ", str(error).strip())  # It is laid out for a terminal.
        problem = f"deltalake cannot read {which} of the Delta table {path} ({cause:.400})"
        if isinstance(error, OSError) and is_url(path):
            raise ConnectionError(errno.EIO, f"{problem}; check the store and storage_options", str(path)) from error
        raise DataError(
            f"{problem}; choose another with version=, or write the table again without any feature that is named here"
        ) from error
    except BaseException as error:
        if "Forked process" not in str(error):  # a panic of Rust, which is no Exception
            raise
        raise RuntimeError(
            f"{path} cannot be opened in a process that was forked after deltalake was used; open it before the "
            'fork, or start the process with "spawn"'
        ) from None


def _require_supported(path: str, protocol: Any) -> None:
    needs = [f"the feature {name}" for name in protocol.reader_features or () if name not in _READER_FEATURES]
    if protocol.min_reader_version > _READER_VERSION:
        needs.append(f"reader version {protocol.min_reader_version}")
    if needs:
        raise DataError(
            f"the Delta table {path} needs {' and '.join(needs)}, which Stoker does not support; "
            "choose an earlier version=, or write the table again without that"
        )


def _has_variant(type: Any) -> bool:
    if isinstance(type, str):
        return type == "variant"
    inner = [type[key] for key in ("elementType", "keyType", "valueType") if key in type]
    return any(map(_has_variant, [*inner, *(field["type"] for field in type.get("fields", ()))]))


def _live_files(path: str, table: Any) -> list[LiveFile]:
    files, deleted = [], _deleted_rows(table)
    for actions in pa.RecordBatchReader.from_stream(table.get_add_actions()):
        partitions = {}
        if "partition" in actions.schema.names:
            partitions = dict(zip(actions["partition"].type.names, actions["partition"].flatten(), strict=True))
        described = (actions[name].to_pylist() for name in ("path", "size_bytes", "modification_time"))
        for at, (name, size, written) in enumerate(zip(*described, strict=True)):
            address = name if urlsplit(name).scheme else f"{table.table_uri.rstrip('/')}/{name}"
            partition = {column: values.slice(at, 1) for column, values in partitions.items()}
            file = LiveFile(_located(path, name), name, size, partition, deleted.pop(unquote(address), None))
            files.append((written, natural(name), file))
    if deleted:
        raise DataError(f"{path} has a deletion vector for {min(deleted)}, which is none of its files; write it again")
    return [file for *_, file in sorted(files, key=lambda entry: entry[:2])]


def _deleted_rows(table: Any) -> dict[str, Array]:
    """Return the bits of each file that has a deletion vector, by its address."""
    found: dict[str, Array] = {}
    if "deletionVectors" in (table.protocol().reader_features or ()):
        for vectors in pa.RecordBatchReader.from_stream(table.deletion_vectors()):
            for address, kept in zip(vectors["filepath"].to_pylist(), vectors["selection_vector"], strict=True):
                found[unquote(address)] = np.packbits(~np.asarray(to_column(kept.values, Field(np.dtype(bool)))))
    return found


def _located(table: str, name: str) -> str:
    """Return the path of a file. The log has a URI, which is absolute if the table is a shallow clone."""
    parts = urlsplit(name)
    if not parts.scheme:
        return child(table, unquote(name))
    if parts.scheme == "file" and not is_url(table):
        return os.path.abspath(unquote(parts.path))
    if is_url(table) and parts.scheme.startswith(table[:2]):  # Hadoop writes s3a://
        return located(f"{table[:2]}://{parts.netloc}{unquote(parts.path)}")
    raise DataError(f"{table} keeps a file in another kind of store, at {parts.scheme}://; make a deep clone of it")
