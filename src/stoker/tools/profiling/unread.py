"""Columns that only name images or audio, so that a run over them opens none of those files."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from stoker.columns.probing import probe
from stoker.dataset.dataset import Dataset, view_of
from stoker.sources.format_table import AUDIO, IMAGES
from stoker.tools.profiling.settings import functions_of, has_reader

_DECODERS = {"images": "images.Decode({!r}, size=224)", "audio": "audio.Decode({!r}, rate=16_000)"}


def some_rows(dataset: Dataset) -> Mapping[str, Sequence[Any]]:
    """Return the first and the last few values of the columns that hold text, bytes or other objects."""
    if not (names := [name for name, field in dataset.schema.items() if field.dtype.kind in "OTU"]):
        return {}
    objects = dataset.select(names)
    rows: Any = probe(len(objects), objects.__getitem__) if view_of(objects).numbering.has_length else objects.head()
    return rows or {}


def unread_files(dataset: Dataset, encoded: Mapping[str, str]) -> dict[str, str]:
    """Return the columns of paths whose files are not in the rows, each with its kind. `encoded` are those of bytes."""
    rows, held = some_rows(dataset), set(encoded.values())
    # An array that is stored in a table is not the file that is named beside it, but one that code has made may be.
    if functions_of(dataset) or has_reader(dataset):
        arrays = [(len(field.shape), field.dtype) for field in dataset.schema.values()]
        made = (
            np.asarray(one) for values in rows.values() for one in values[:1] if hasattr(one, "__array_interface__")
        )
        arrays += [(one.ndim, one.dtype) for one in made]
        held |= {"images" for axes, _ in arrays if axes > 1}
        held |= {"audio" for axes, dtype in arrays if axes and (dtype.kind == "f" or dtype == np.int16)}
    return {name: kind for name, values in rows.items() if (kind := _kind_named(values)) and kind not in held}


def advice_for(unread: Mapping[str, str]) -> str:
    """Say which files were left out, and how to time them."""
    files = " and ".join(f"the {kind} that {name!r} names" for name, kind in unread.items())
    steps = "".join(
        f".load({name!r}, root=...).map(stoker.{_DECODERS[kind].format(name)})" for name, kind in unread.items()
    )
    return (
        f"Only paths were timed: {files} {'was' if [*unread.values()] == ['audio'] else 'were'} not read or decoded. "
        f"To time those files, give --dataset a function that returns stoker.open(...){steps}."
    )


def _kind_named(values: Sequence[Any]) -> str | None:
    """Return the kind of file that most of the paths among some values name."""
    paths = [path.partition("?")[0] if "://" in path else path for value in values for path in _texts(value) if path]
    for kind in (IMAGES, AUDIO):
        if 2 * sum(path.strip().lower().endswith(kind.extensions) for path in paths) > len(paths):
            return kind.name
    return None


def _texts(value: Any) -> list[str]:
    if isinstance(value, Mapping):  # as Hugging Face stores a file
        return [] if value.get("bytes") else _texts(value.get("path"))
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim and value.dtype.kind in "OTU"):
        return [one for one in value[:8] if isinstance(one, str)]
    return [value] if isinstance(value, str) else []
