"""Image or audio files, a row each, with a folder for each class or a table of metadata."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from hashlib import blake2b
from itertools import groupby, takewhile

import numpy as np

from stoker.arguments import one_of
from stoker.columns import batch
from stoker.columns.arrays import Array, Indices, offsets_of
from stoker.columns.schema import OBJECT_BYTES, OBJECTS, Batch, Column, Field
from stoker.errors import DataError
from stoker.messages import counted, size_text, warn
from stoker.sources.column_source import ColumnSource
from stoker.sources.image_classes import find_classes
from stoker.sources.image_metadata import NAMES, Metadata, nearest_tables, read_metadata
from stoker.sources.media import IMAGE_FILES, Media
from stoker.sources.protocol import Place
from stoker.storage import files
from stoker.storage.files import Extent, File, expecting
from stoker.storage.paths import parent
from stoker.storage.remote.urls import is_url
from stoker.support.lazy import cached_property

_SAMPLED = 16


class Images(ColumnSource):
    """A source that keeps only the files' names and metadata. Consecutive rows that share a folder are a run."""

    def __init__(self, media: Media, paths: Sequence[str], runs: Sequence[tuple[str, int]], with_paths: bool) -> None:
        self._media, self.format = media, media.format.name
        self._folders = [str(folder) for folder, _ in runs]
        self._is_remote = any(map(is_url, self._folders))
        self._run_starts = offsets_of(np.array([count for _, count in runs], np.int64))
        names = [os.fsencode(path.rpartition("/")[2]) for path in paths]
        self._names, self._name_starts = b"".join(names), offsets_of(np.fromiter(map(len, names), np.int64))
        self.schema = {media.column: OBJECTS, **({"path": OBJECTS} if with_paths else {})}
        self.classes: tuple[str, ...] = ()
        self._labels: Array = np.zeros(0, np.int64)
        # What a state knows the labels by. It does not change when classes without images here come or go.
        self._stable_labels = self._labels
        self._metadata = Metadata([], {}, {})
        # The version of the metadata as it was read, if there is any.
        self._versions: list[str] = []

    def describe(self, metadata: Metadata) -> None:
        """Add the columns of the metadata."""
        self._metadata, self._versions = metadata, [files.version(file.path for file in metadata.files)]
        self.schema |= metadata.schema

    def label(self, classes: Sequence[str], owners: Sequence[str | None], chosen: bool) -> None:
        """Add the labels, from the class of each run. `chosen` says that the user gave the classes."""
        self.classes, self._labels = tuple(classes), _codes(classes, owners)
        self._stable_labels = self._labels if chosen else _codes(sorted(set(filter(None, owners))), owners)
        self.schema["label"] = Field(np.dtype(np.int64))

    def __len__(self) -> int:
        return int(self._run_starts[-1])

    @property
    def file_starts(self) -> Indices:
        return np.arange(len(self) + 1)

    @property
    def file_paths(self) -> Sequence[str]:
        return list(self._all_paths())

    def class_codes(self) -> Mapping[str, Mapping[str, int]]:
        codes = {name: code for code, name in enumerate(self.classes)}
        return {} if "label" in self._metadata.columns else {"label": codes}

    def __str__(self) -> str:
        return f"{counted(len(self), self._media.noun)} in {self._root}"

    def locate_row(self, row: int) -> str:
        return f"row {row} ({self._paths(np.array([row]))[0]})"

    def read_columns(self, rows: Indices, columns: Sequence[str], place: Place) -> Batch:
        with expecting(self.byte_ranges(rows, columns) if self._is_remote else ()):
            return {name: self._column(name, rows) for name in columns}

    def byte_ranges(self, rows: Indices, columns: Sequence[str]) -> Iterator[Extent]:
        for path in self._paths(rows) if self._media.column in columns else ():
            with suppress(FileNotFoundError):
                if (file := File.at(path)).size <= self._media.most_bytes:
                    yield Extent.between(file, 0, file.size)

    def _column(self, name: str, rows: Indices) -> Column:
        if name in self._metadata.columns:
            return batch.take(self._metadata.columns[name], rows)
        if name == "label":
            labels = self._labels[self._runs(rows)]
            return np.ma.MaskedArray(labels, labels < 0) if (labels < 0).any() else labels
        paths = self._paths(rows)
        return paths if name == "path" else [_contents(self._media, path) for path in paths]

    def _runs(self, rows: Indices) -> Indices:
        return self._run_starts.searchsorted(rows, "right") - 1

    def _paths(self, rows: Indices) -> list[str]:
        starts, stops = self._name_starts[rows].tolist(), self._name_starts[rows + 1].tolist()
        return [
            f"{self._folders[run]}/{os.fsdecode(self._names[start:stop])}"
            for run, start, stop in zip(self._runs(rows).tolist(), starts, stops, strict=True)
        ]

    def _all_paths(self) -> Iterator[str]:
        for start in range(0, len(self), 4096):
            yield from self._paths(np.arange(start, min(start + 4096, len(self))))

    @cached_property
    def _root(self) -> str:
        first, last = (extreme(folder.split("/") for folder in self._folders) for extreme in (min, max))
        return "/".join(step for step, _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, last, strict=False)))

    def _sample(self) -> list[File]:
        return list(map(File.at, self._paths(np.arange(0, len(self), -(-len(self) // _SAMPLED)))))

    @cached_property
    def _image_bytes(self) -> int:
        sample = self._sample()
        return sum(file.size for file in sample) // len(sample)

    def estimate_row_bytes(self, columns: Sequence[str]) -> int:
        described = sum(file.size for file in self._metadata.files) if self._metadata.columns.keys() & columns else 0
        contents = self._image_bytes if self._media.column in columns else 0
        return OBJECT_BYTES * len(columns) + described // len(self) + contents

    @cached_property
    def fingerprint(self) -> str:
        """Return a digest of names, labels and metadata. It leaves out images, so one can be mended before a resume."""
        summary = blake2b(self._names, digest_size=8)
        summary.update(ascii([folder[len(self._root) :] for folder in self._folders]).encode())
        for numbers in (self._name_starts, self._run_starts, self._stable_labels):
            summary.update(numbers.astype("<i8").tobytes())
        if self._metadata.files:
            summary.update(files.fingerprint(self._metadata.files).encode())
        return summary.hexdigest()

    def content_version(self, columns: Sequence[str]) -> str:
        renumbered = () if np.array_equal(self._labels, self._stable_labels) else self.classes
        return ascii((self.format, files.version(self._all_paths()), self.fingerprint, *renumbered, *self._versions))


def _codes(classes: Sequence[str], owners: Sequence[str | None]) -> Indices:
    codes: dict[str | None, int] = {name: code for code, name in enumerate(classes)}
    return np.array([codes.get(owner, -1) for owner in owners], np.int64)


def _contents(media: Media, path: str) -> bytes:
    file = File.at(path)
    if file.size > media.most_bytes:
        raise DataError(
            f"{path} has {size_text(file.size)}, over the limit of {size_text(media.most_bytes)} for an {media.noun}"
        )
    return file.read(0, file.size)


def open_images(
    paths: Sequence[str],
    columns: Sequence[str] | None,
    folders: Sequence[str],
    *,
    classes: Iterable[str] | None = None,
    metadata: bool | None = None,
) -> Images:
    return open_media(IMAGE_FILES, paths, columns, folders, classes, metadata)


def open_media(
    media: Media,
    paths: Sequence[str],
    columns: Sequence[str] | None,
    folders: Sequence[str],
    classes: Iterable[str] | None,
    metadata: bool | None,
) -> Images:
    """Without `metadata`, the tables are looked for if `columns` names one that only they can give."""
    one_of("metadata", metadata, (True, False, None))
    groups = (list(group) for _, group in groupby(paths, lambda path: path.rpartition("/")[0]))
    runs = [(parent(group[0]), len(group)) for group in groups]
    source = Images(media, paths, runs, "path" in (columns or ()))
    asked = not {media.column, "label", "path"}.issuperset(columns or ()) if metadata is None else metadata
    if tables := nearest_tables(paths) if asked else []:
        source.describe(read_metadata(media, tables, paths, folders, columns))
        if "label" in source.schema and classes is not None:
            raise ValueError(
                f"{tables[0]} has a column 'label', and classes= makes one from folders; leave out classes= and use "
                "encode, or pass metadata=False"
            )
        # Beside metadata a folder such as `images` is no class, so folders count only if they are asked for.
        if "label" in source.schema or (classes is None and "label" not in (columns or ())):
            return source
    elif metadata:
        raise ValueError(f"there is no {' or '.join(NAMES)} in or above {runs[0][0]}; add one, or leave out metadata=")
    names, owners = find_classes(media, [folder for folder, _ in runs], folders, classes)
    if not names:
        return source
    source.label(names, owners, chosen=classes is not None)
    loose = [run for run, owner in zip(runs, owners, strict=True) if owner is None]
    if loose and (columns is None or "label" in columns):
        warn(
            f"{loose[0][0]} has {counted(sum(count for _, count in loose), media.noun)} outside the classes' folders, "
            f'whose label is null; move them, use fill_null, or pass columns=["{media.column}"]'
        )
    return source
