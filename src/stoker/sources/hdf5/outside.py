"""Arrays whose values lie in other files: virtual datasets, and external storage."""

import operator
import os
from collections.abc import Iterator
from contextlib import closing
from typing import Any, NamedTuple

from stoker.errors import DataError
from stoker.sources.block_source import Range
from stoker.sources.hdf5.access import file_at, file_name, files_at, open_file
from stoker.sources.hdf5.filters import Filter
from stoker.sources.hdf5.layout import Layout
from stoker.sources.hdf5.library import FAILURES, encoded, h5py
from stoker.storage.descriptors import lacks_descriptors
from stoker.storage.files import File

_DEEPEST = 16
# A block that cannot be aligned with its sources' chunks spans this many, so that few are decoded twice.
_UNALIGNED_CHUNKS = 8
# An open virtual dataset keeps open every source that it has read, so it is closed after about this many.
_MOST_OPEN = 8


class Span(NamedTuple):
    """Rows of a virtual dataset that need a file."""

    start: int
    stop: int
    file: File


class Outside(NamedTuple):
    files: tuple[File, ...] = ()
    # The folder that the names of external storage are relative to.
    folder: str | None = None
    # For a virtual dataset: its sources' filters, and the rows that are decoded together.
    filters: tuple[Filter, ...] = ()
    unit: int = 1
    spans: tuple[Span, ...] = ()
    # The most rows that a block may have, if more would need too many files at once.
    most_rows: int | None = None
    # Whether `files` has every file that the values come from.
    complete: bool = True

    def sittings(self, ranges: list[Range], first: int) -> Iterator[list[Range]]:
        """Yield the ranges, in groups to read at one opening, once their files are checked.

        Row `first` is its row 0.
        """
        begin = 0
        needed: set[File] = set()
        for at, asked in enumerate(ranges if self.spans else ()):
            if len(needed) >= _MOST_OPEN:
                yield ranges[begin:at]
                begin, needed = at, set()
            low, high = asked.start - first, asked.stop - first
            for file in {file for start, stop, file in self.spans if start < high and low < stop} - needed:
                file.check()
                open_file(file.path).close()
                needed.add(file)
        yield ranges[begin:]


def outside_of(dataset: Any, label: str, depth: int = 0) -> Outside:
    options = dataset.get_create_plist()
    if options.get_layout() == h5py.h5d.VIRTUAL:
        return _virtual(dataset, options, label, depth)
    names = [os.fsdecode(options.get_external(number)[0]) for number in range(options.get_external_count())]
    if not names:
        return Outside()
    for folder in (*_prefixes("HDF5_EXTFILE_PREFIX", dataset), os.path.dirname(file_name(dataset)), os.getcwd()):
        if os.path.exists(os.path.join(folder, names[0])):
            paths = dict.fromkeys(os.path.join(folder, name) for name in names)
            return Outside(tuple(files_at(filter(os.path.exists, paths))), folder)
    raise DataError(f"{label} keeps its values in {names[0]}, which is missing; put that beside the HDF5 file")


def _virtual(dataset: Any, options: Any, label: str, depth: int) -> Outside:
    """HDF5 reads a source that it cannot open as fill values, and says nothing, so each is opened here."""
    if depth == _DEEPEST:
        raise DataError(f"{label} is a virtual dataset that leads back to itself; write it again")
    sources: dict[tuple[str, str], list[int]] = {}
    for number in range(options.get_virtual_count()):
        names = options.get_virtual_filename(number), options.get_virtual_dsetname(number)
        sources.setdefault(names, []).append(number)
    spans: list[Span] = []
    filters: dict[Filter, None] = {}
    shifts, complete = [], True
    for (name, array), numbers in sources.items():
        layout, inner = _source(dataset, name, array, label, depth)
        complete = complete and inner.complete and "%b" not in name
        filters |= dict.fromkeys(layout.filters + inner.filters)
        rows = layout.chunks[0] if layout.chunks and layout.filters else inner.unit
        for number in numbers:
            start, stop = _rows(options.get_virtual_vspace(number))
            spans += [Span(start, stop, file) for file in inner.files]
            if rows > 1 and len(layout.shape) == len(dataset.shape):
                shifts.append((rows, start - _rows(options.get_virtual_srcspace(number))[0]))
    unit = max((rows for rows, _ in shifts), default=1)
    if any(unit % rows or shift % rows for rows, shift in shifts):
        unit *= _UNALIGNED_CHUNKS
    starts = sorted(span.start for span in spans)
    most_rows = min(filter(None, map(operator.sub, starts[_MOST_OPEN:], starts)), default=None)
    files = tuple(dict.fromkeys(span.file for span in spans))
    return Outside(files, None, tuple(filters), unit, tuple(spans), most_rows, complete)


def _source(dataset: Any, name: str, array: str, label: str, depth: int) -> tuple[Layout, Outside]:
    """Return a virtual dataset's source, with its own file among those outside."""
    # A name with %b stands for as many files as there are, so only the first must exist.
    name, array = ("%".join(part.replace("%b", "0") for part in text.split("%%")) for text in (name, array))
    path = None if name == "." else _find(name, dataset, label)
    try:
        root = h5py.h5i.get_file_id(dataset) if path is None else open_file(path)
        with closing(root), closing(h5py.h5d.open(root, encoded(array))) as source:
            layout, inner = Layout.of(source), outside_of(source, label, depth + 1)
    except FAILURES as error:
        if str(error).startswith(label) or lacks_descriptors(error):
            raise
        raise DataError(f"{label} takes rows from {array!r} in {name}, which cannot be read: {error}") from None
    # HDF5 reports missing external storage itself.
    inner = inner if layout.virtual else Outside(complete=not inner.files)
    return layout, inner if path is None else inner._replace(files=(file_at(path), *inner.files))


def _rows(space: Any) -> tuple[int, int]:
    """Return the rows that a selection lies within. It may be endless."""
    if space.get_select_type() != h5py.h5s.SEL_HYPERSLABS:
        return 0, h5py.h5s.UNLIMITED
    if space.is_regular_hyperslab():
        start, stride, count, block = (axes[0] for axes in space.get_regular_hyperslab())
        return start, start + stride * (count - 1) + block
    first, last = space.get_select_bounds()
    return first[0], last[0] + 1


def _find(name: str, dataset: Any, label: str) -> str:
    """Look where HDF5 will."""
    relative = os.path.basename(name) if os.path.isabs(name) else name
    own = file_name(dataset)
    folders = [*_prefixes("HDF5_VDS_PREFIX", dataset), os.path.dirname(own), "", os.path.dirname(os.path.realpath(own))]
    for path in [name] * os.path.isabs(name) + [os.path.join(folder, relative) for folder in folders]:
        if os.path.exists(path):
            return os.path.abspath(path)
    raise DataError(f"{label} takes rows from {name}, which is missing; put that beside the HDF5 file")


def _prefixes(variable: str, dataset: Any) -> list[str]:
    origin = os.path.dirname(file_name(dataset))
    return [folder.replace("${ORIGIN}", origin) for folder in os.environ.get(variable, "").split(":") if folder]
