"""TensorFlow's record files. Detecting any file's format imports this package, so it imports little."""

from collections.abc import Mapping, Sequence
from typing import Any

from stoker.sources.opened import Opened
from stoker.sources.tfrecord.detection import is_tfrecord
from stoker.storage.paths import PathLike

__all__ = ["is_tfrecord", "open_tfrecord"]


def open_tfrecord(
    paths: Sequence[str],
    columns: Sequence[str] | None,
    *,
    schema: Mapping[str, Any] | None = None,
    raw: bool = False,
    index: PathLike | None = None,
    max_record_size: int | str = "256MiB",
) -> Opened:
    from stoker.sources.tfrecord.opening import open_records

    return open_records(paths, columns, schema, raw, index, max_record_size)
