"""Image files, a row each, with a folder for each class."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from hashlib import blake2b
from itertools import groupby, takewhile

import numpy as np

from stoker.arguments import repeats
from stoker.columns.arrays import Array, Indices, offsets_of
from stoker.columns.schema import OBJECT_BYTES, OBJECTS, Batch, Column, Field
from stoker.errors import DataError
from stoker.lazy import cached_property
from stoker.messages import counted, listing, size_text, warn
from stoker.sources.protocol import Builtin, Place
from stoker.storage import files
from stoker.storage.files import Extent, File, expecting

MOST_BYTES = 256 << 20
_SAMPLED = 16
_SPLITS = {"train", "training", "val", "valid", "validation", "dev", "eval", "test", "testing"}


class Images(Builtin):
    """Holds only the files' names. Each stretch of rows that share a folder is a run."""

    format = "images"

    def __init__(self, paths: Sequence[str], runs: Sequence[tuple[str, int]], with_paths: bool) -> None:
        self._folders = [folder for folder, _ in runs]
        self._run_starts = offsets_of(np.array([count for _, count in runs], np.int64))
        names = [os.fsencode(path.rpartition("/")[2]) for path in paths]
        self._names, self._name_starts = b"".join(names), offsets_of(np.fromiter(map(len, names), np.int64))
        self.schema = {"image": OBJECTS, **({"path": OBJECTS} if with_paths else {})}
        self.classes: tuple[str, ...] = ()
        self._labels: Array = np.zeros(0, np.int64)

    def label(self, classes: Sequence[str], owners: Sequence[str | None]) -> None:
        """Adds the labels, from the class of each run."""
        codes: dict[str | None, int] = {name: code for code, name in enumerate(classes)}
        self.classes, self._labels = tuple(classes), np.array([codes.get(owner, -1) for owner in owners], np.int64)
        self.schema["label"] = Field(np.dtype(np.int64))

    def __len__(self) -> int:
        return int(self._run_starts[-1])

    def __str__(self) -> str:
        return f"{counted(len(self), 'image')} in {self._root}"

    def locate(self, row: int) -> str:
        return f"row {row} ({self._paths(np.array([row]))[0]})"

    def fetch(self, rows: Indices, columns: Sequence[str], place: Place) -> Batch:
        with expecting(self.extents(rows, columns) if self.homes else ()):
            return {name: self._column(name, rows) for name in columns}

    def extents(self, rows: Indices, columns: Sequence[str]) -> Iterator[Extent]:
        for path in self._paths(rows) if "image" in columns else ():
            with suppress(FileNotFoundError):
                if (file := File.at(path)).size <= MOST_BYTES:
                    yield Extent.between(file, 0, file.size)

    def _column(self, name: str, rows: Indices) -> Column:
        if name == "label":
            labels = self._labels[self._runs(rows)]
            return np.ma.MaskedArray(labels, labels < 0) if (labels < 0).any() else labels
        return self._paths(rows) if name == "path" else list(map(_contents, self._paths(rows)))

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

    def row_bytes(self, columns: Sequence[str]) -> int:
        return OBJECT_BYTES * len(columns) + (self._image_bytes if "image" in columns else 0)

    @cached_property
    def fingerprint(self) -> str:
        """Of names and labels. Contents count only in `version`, so a damaged file can be mended and a run resumed."""
        summary = blake2b(self._names, digest_size=8)
        summary.update(ascii([folder[len(self._root) :] for folder in self._folders]).encode())
        for numbers in (self._name_starts, self._run_starts, self._labels):
            summary.update(numbers.astype("<i8").tobytes())
        return summary.hexdigest()

    def version(self, columns: Sequence[str]) -> str:
        return ascii((self.format, files.version(self._all_paths()), self.fingerprint))


def _contents(path: str) -> bytes:
    file = File.at(path)
    if file.size > MOST_BYTES:
        raise DataError(f"{path} has {size_text(file.size)}, over the limit of {size_text(MOST_BYTES)} for an image")
    return file.read(0, file.size)


def open_images(
    paths: Sequence[str], columns: Sequence[str] | None, folders: Sequence[str], *, classes: Iterable[str] | None = None
) -> Images:
    runs = [(folder, sum(1 for _ in group)) for folder, group in groupby(path.rpartition("/")[0] for path in paths)]
    source = Images(paths, runs, "path" in (columns or ()))
    named, parents = {folder.rstrip("/") for folder in folders}, [folder for folder, _ in runs]
    below = [_below(parent, named) for parent in parents]
    owners: Sequence[str | None]
    if classes is not None:
        names = _checked(classes)
        known = set(names)
        owners = [_among(known, parent, steps) for parent, steps in zip(parents, below, strict=True)]
    else:
        owners = [steps[0] if steps else None for steps in below] if any(below) else _where_they_differ(parents)
        names = sorted({owner for owner in owners if owner is not None})
    if not names:
        return source
    source.label(names, owners)
    if columns is None or "label" in columns:
        if loose := [run for run, owner in zip(runs, owners, strict=True) if owner is None]:
            warn(
                f"{loose[0][0]} has {counted(sum(count for _, count in loose), 'image')} outside the classes' folders, "
                'whose label is null; move them, use fill_null, or pass columns=["image"]'
            )
        if classes is None and {name.lower() for name in names} <= _SPLITS:
            warn(
                f"the classes would be {listing(map(repr, names))}, which look like splits; open one of those "
                "folders, or name the classes with classes=[...]"
            )
    return source


def _checked(classes: Iterable[str]) -> list[str]:
    if isinstance(classes, str | set | frozenset | Mapping) or not isinstance(classes, Iterable):
        raise TypeError(f"classes must be a list of folder names in the order of their labels, not {classes!r:.200}")
    names = list(classes)
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"classes must be folder names, which are strings, not {listing(map(repr, names))}")
    if twice := repeats(names):
        raise ValueError(f"classes has {twice[0]!r} twice; name each class once")
    return list(map(str, names))


def _below(parent: str, named: set[str]) -> list[str] | None:
    """The steps down to a folder from the nearest that the user named, if there is one."""
    steps = parent.split("/")
    return next((steps[at:] for at in range(len(steps), 0, -1) if "/".join(steps[:at]) in named), None)


def _among(classes: set[str], parent: str, below: list[str] | None) -> str | None:
    """The class of a folder. The one that the user named counts last, and images straight in it may have none."""
    steps = parent.split("/")
    candidates = steps[::-1] if below is None else [*below, steps[-len(below) - 1]]
    owner = next((step for step in candidates if step in classes), None)
    if owner is None and below != []:
        raise ValueError(
            f"{parent} holds images, and {candidates[0]!r} is not among the classes "
            f"{listing(map(repr, sorted(classes)))}; add it, or open only the folders of those classes"
        )
    return owner


def _where_they_differ(parents: Sequence[str]) -> Sequence[str | None]:
    """For files or flat folders that were named or matched. If the folders differ in just one step, it is the class."""
    steps = [parent.split("/") for parent in parents]
    levels = [level for level in zip(*steps, strict=False) if len(set(level)) > 1]
    return levels[0] if len(levels) == 1 and len(set(map(len, steps))) == 1 else [None] * len(parents)
