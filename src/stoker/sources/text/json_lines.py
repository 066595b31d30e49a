"""The rows of a JSON file in any layout, as JSON Lines."""

import json
import tempfile
from collections.abc import Callable, Iterable, Iterator
from itertools import count, islice, repeat
from typing import IO, Any
from zlib import crc32

from stoker.errors import DataError
from stoker.sources.text.json_layout import Layout, are_numbers, lists_error
from stoker.sources.text.json_reader import Reader
from stoker.storage.home import private_folders

LABELS = "index"
_PIECE_BYTES, _SLAB_ROWS = 1 << 20, 256


def as_lines(open_reader: Callable[[], Reader], layout: Layout) -> Iterator[bytes]:
    """Yield the lines in pieces. `open_reader` starts at the top of the file each time."""
    lines, size = [], 0
    for line in _rows(open_reader, layout):
        lines.append(line)
        if (size := size + len(line)) >= _PIECE_BYTES:
            yield "\n".join([*lines, ""]).encode()
            lines, size = [], 0
    yield "\n".join([*lines, ""]).encode()


def _rows(open_reader: Callable[[], Reader], layout: Layout) -> Iterator[str]:
    reader, form = open_reader(), layout.form
    if form not in ("values", "list") and reader.peek() != "{":
        option = "orient=" if layout.field is None else "field="
        raise DataError(f"{reader.path} is not a JSON object, which {option} needs; leave out {option}")
    match form:
        case "values":
            while reader.peek():
                if not reader.take(","):
                    yield reader.line()
        case "list":
            yield from (reader.line() for _ in reader.items())
        case "field" | "only field":
            yield from (reader.line() for _ in _items_under(reader, str(layout.field), alone=form == "only field"))
        case "columns":
            yield from _by_columns(reader, layout.labelled)
        case "index":
            yield from _by_index(reader, layout.labelled)
        case "split":
            yield from _split(reader, open_reader, layout.labelled)
        case "table":
            yield from _table(reader, _member(open_reader(), "schema"), layout.labelled)
    if reader.peek():
        raise DataError(
            f"{reader.path} goes on after the end of its JSON {'list' if form == 'list' else 'object'}; remove the "
            "rest, or save it as an object a line"
        )


def _items_under(reader: Reader, field: str, alone: bool = False) -> Iterator[None]:
    found = False
    for key in reader.members():
        if key == field and reader.peek() == "[":
            found = True
            yield from reader.items()
        elif alone:
            raise lists_error(reader.path, [field])
        else:
            reader.skip()
    if not found:
        raise DataError(f"{reader.path} has no list under the key {field!r}; check field= or orient=")


def _member(reader: Reader, name: str) -> Any:
    for key in reader.members():
        if key == name:
            return reader.value()
        reader.skip()
    raise DataError(f"{reader.path} has no key {name!r}; check orient=")


def _label(key: str) -> str:
    """Return a row's label as a JSON value. As a key it had to be a string."""
    return key if are_numbers([key]) else json.dumps(key)


def _by_index(reader: Reader, labelled: bool) -> Iterator[str]:
    for key in reader.members():
        line = reader.line() if reader.peek() == "{" else f'{{"data":{reader.line()}}}'
        yield json.dumps({LABELS: json.loads(_label(key))} | json.loads(line)) if labelled else line


def _split(reader: Reader, open_reader: Callable[[], Reader], labelled: bool) -> Iterator[str]:
    columns = _member(open_reader(), "columns")
    names = [name if isinstance(name, str) else json.dumps(name) for name in columns] if type(columns) is list else []
    if len(set(names)) < len(names):
        raise DataError(f"{reader.path} has two columns of one name; rename one")
    index = open_reader()
    labels = ({LABELS: index.value()} for _ in _items_under(index, "index")) if labelled else repeat({})
    for number, _ in enumerate(_items_under(reader, "data"), 1):
        if not isinstance(row := reader.value(), list) or len(row) != len(names):
            raise DataError(f"item {number:,} of {reader.path} is not a list of a value for each column; mend it")
        yield json.dumps(next(labels, {}) | dict(zip(names, row, strict=True)))


def _table(reader: Reader, schema: Any, labelled: bool) -> Iterator[str]:
    """pandas calls its index "index" if it has no name, and one that has a name is a column like any other."""
    unnamed = not labelled and isinstance(schema, dict) and schema.get("primaryKey") == [LABELS]
    for _ in _items_under(reader, "data"):
        if unnamed and reader.peek() == "{":
            yield json.dumps({key: value for key, value in reader.value().items() if key != LABELS})
        else:
            yield reader.line()


def _by_columns(reader: Reader, labelled: bool) -> Iterator[str]:
    """The columns wait on disk in slabs of some rows, and then one slab of each is read at a time."""
    with tempfile.TemporaryFile(dir=next(iter(private_folders("unpacked")))) as spool:
        slabs: dict[str, list[int]] = {}
        labels: list[int] = []
        first: tuple[str, int] | None = None
        for name in reader.members():
            slabs[name], checksum, cells = [], 0, _cells(reader, name)
            while slab := list(islice(cells, _SLAB_ROWS)):
                keys, values = zip(*slab, strict=True)
                slabs[name].append(_spooled(spool, values))
                checksum = crc32(ascii(keys).encode(), checksum)
                if labelled and first is None:
                    labels.append(_spooled(spool, map(_label, keys)))
            first = first or (name, checksum)
            if checksum != first[1]:
                raise DataError(
                    f"the columns {first[0]!r} and {name!r} of {reader.path} do not have the same rows in the same "
                    'order; mend it, or pass orient="index" if these are rows'
                )
        slabs = {LABELS: labels} | slabs if labelled else slabs
        pattern = "{" + ",".join(json.dumps(name).replace("%", "%%") + ":%s" for name in slabs) + "}"
        for places in zip(*slabs.values(), strict=True):
            yield from (pattern % row for row in zip(*(_unspooled(spool, place) for place in places), strict=True))


def _cells(reader: Reader, name: str) -> Iterator[tuple[str, str]]:
    """Yield the label and the value of each row of a column, which is an object or a list."""
    if reader.peek() == "{":
        return ((key, reader.line()) for key in reader.members())
    if reader.peek() == "[":
        return ((str(number), reader.line()) for number, _ in zip(count(), reader.items()))
    raise DataError(f"{name!r} in {reader.path} is one value and not a column; check orient=")


def _spooled(spool: IO[bytes], values: Iterable[str]) -> int:
    """Write a slab as one line, and return where it begins. No value has a CR in it."""
    place = spool.tell()
    spool.write("\r".join(values).encode() + b"\n")
    return place


def _unspooled(spool: IO[bytes], place: int) -> list[str]:
    spool.seek(place)
    return spool.readline()[:-1].decode().split("\r")
