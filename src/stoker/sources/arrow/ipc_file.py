"""One file in Arrow's file or stream format."""

import struct
from collections import deque
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from stoker.columns.arrays import Array, Indices
from stoker.columns.schema import Batch
from stoker.errors import DataError
from stoker.sources.arrow.choice import Choice
from stoker.sources.arrow.convert import ArrowArray, check_offsets, pa
from stoker.sources.arrow.cursors import Decoder, Demand, Piece
from stoker.sources.arrow.messages import (
    BATCH,
    DICTIONARY,
    MAGIC,
    Message,
    file_messages,
    leaves_of,
    message_at,
    outermost,
    stream_messages,
)
from stoker.sources.arrow.streamed import DAMAGE, damaged
from stoker.sources.arrow.table_file import TableFile
from stoker.storage.files import Extent, File, expecting

_END_MARKS = (b"\xff\xff\xff\xff\0\0\0\0", b"\0\0\0\0")
_SCANNED_ROWS = 1 << 14
# What parsing a damaged header raises.
_BAD_HEADER = (*DAMAGE, struct.error, ValueError, IndexError, OverflowError)


class IpcFile(TableFile):
    """Holds no mapping itself. With `finished`, a stream must have its end mark."""

    def __init__(self, path: str, finished: bool, partition: Mapping[str, str | None]) -> None:
        self.file, self.partition = File.opened(path), partition
        head = self.file.read(0, 12)
        self._is_stream, self._finished = not head.startswith(MAGIC), finished
        if head.startswith(b"FEA1"):
            raise DataError(f"{path} is in Feather's first version; save it again with pyarrow.feather")
        if len(head) < 12:
            raise DataError(f"{path} is cut short at {len(head)} bytes; copy or write it again")
        # Whether its batches can be used where they lie. A dictionary that grows is copied each time it does.
        self.in_place = not self.file.remote
        self._unmapped: Any = None
        if self.file.remote:
            from stoker.sources.arrow.fetched import Unmapped

            self._unmapped = Unmapped(self.file, self._is_stream)
        self.counts = np.zeros(0, np.int64)

    def survey(self, choice: Choice, even_if_empty: bool) -> bool:
        """Read the headers. Return False if it has no rows, and so no say in the schema."""
        if self._unmapped is None:
            data = self._mapped()
            return self._survey(data, memoryview(data).cast("B"), choice, even_if_empty)
        with self._parsing():
            headers = self._unmapped.headers()
        with expecting(headers):
            return self._survey(self._unmapped.opened(), self._unmapped, choice, even_if_empty)

    def _survey(self, data: Any, view: Any, choice: Choice, even_if_empty: bool) -> bool:
        with self._parsing():
            messages = stream_messages if self._is_stream else file_messages
            has_rows = any(one.kind == BATCH and one.rows for one in messages(self.file.path, view))
            schema = (pa.ipc.open_stream if self._is_stream else pa.ipc.open_file)(data).schema
        self.layout = {}
        if has_rows or even_if_empty:
            self.join(choice, schema, self.partition)
        with self._parsing():
            self._index(view, messages(self.file.path, view), schema)
        return has_rows

    @contextmanager
    def _parsing(self) -> Iterator[None]:
        try:
            yield
        except DataError:
            raise
        except _BAD_HEADER as error:
            raise DataError(
                f"{self.file.path} is damaged, or is not an Arrow file ({str(error).strip():.200}); "
                "copy or write it again, or pass the right format="
            ) from error

    def _index(self, view: Any, messages: Iterator[Message], schema: Any) -> None:
        uneven = {name: spot for name, spot in self.layout.items() if not spot.dense}
        leaves, wanted = leaves_of(schema.types), sorted({leaf for spot in uneven.values() for leaf in spot.leaves})
        batches, contents, end = [], [], 0
        self._schema_stop, self._dictionaries = 0, list[tuple[int, int, int, bool]]()
        for message in messages:
            end = message.stop
            if message.kind == BATCH:
                batches.append((message.start, message.stop, message.rows, len(self._dictionaries)))
                contents.append(message.contents(view, leaves, wanted) if wanted else ())
                self.in_place &= not message.compressed
            elif message.kind == DICTIONARY:
                self._dictionaries.append((message.start, message.stop, *message.dictionary))
                self.in_place &= not (self._is_stream and message.dictionary[1])
            elif message.start:
                raise ValueError(f"the message at byte {message.start:,} is neither a batch nor a dictionary")
            else:
                self._schema_stop = message.stop
        if self._is_stream:
            self._check_end(bytes(view[end : end + 9]))
        self._batches = np.array(batches, np.int64).reshape(-1, 4)
        self.counts = self._batches[:, 2]
        found = np.array(contents, np.int64).reshape(len(batches), len(wanted), 2)
        places = {leaf: place for place, leaf in enumerate(wanted)}
        self.contents = {
            name: found[:, [places[leaf] for leaf in spot.leaves]].sum(1).T for name, spot in uneven.items()
        }
        self._lists = {
            name: outermost(spot.field.type, leaves[spot.leaves[0]])
            for name, spot in uneven.items()
            if len(spot.names) == 1 and (pa.types.is_list(spot.field.type) or pa.types.is_large_list(spot.field.type))
        }

    def _check_end(self, rest: bytes) -> None:
        path = self.file.path
        if not rest and self._finished:
            raise DataError(
                f"{path} is cut short after a batch, or its writer left out the end mark; copy or save it again, or "
                "pass end_mark=False if it is whole"
            )
        if rest and rest not in _END_MARKS:
            raise DataError(f"{path} has bytes after the end of its stream; give each stream a file of its own")

    def _mapped(self) -> Any:
        """The mapping lasts as long as any part of it is in use, and needs no descriptor."""
        self.file.check()
        with pa.memory_map(self.file.path) as stream:
            return stream.read_buffer()

    def arrays(self, columns: Sequence[str]) -> dict[str, list[ArrowArray]]:
        """Return every batch of some stored columns, for a file that is `in_place`."""
        # Asked for some columns only, pyarrow would copy them out of the mapping.
        data, options = self._mapped(), pa.ipc.IpcReadOptions(use_threads=False)
        arrays: dict[str, list[ArrowArray]] = {name: [] for name in columns}
        with self._parsing():
            if self._is_stream:
                batches = pa.ipc.open_stream(data, options=options)
            else:
                reader = pa.ipc.open_file(data, options=options)
                batches = map(reader.get_batch, range(len(self.counts)))
            for batch, count in zip(batches, self.counts.tolist(), strict=True):
                for name, array in self._chosen(batch, count, columns).items():
                    arrays[name].append(array)
        return arrays

    def scan(self, columns: Sequence[str]) -> Generator[Mapping[str, ArrowArray] | None, None, None]:
        """Batches that lie in place are not copied, so that to measure lists touches only their offsets."""
        if not self.in_place:
            yield from super().scan(columns)
            return
        for arrays in zip(*self.arrays(columns).values(), strict=True):
            try:
                for array in arrays:
                    check_offsets(array)
            except DAMAGE:
                yield None
            else:
                for start in range(0, len(arrays[0]), _SCANNED_ROWS):
                    yield {name: array.slice(start, _SCANNED_ROWS) for name, array in zip(columns, arrays, strict=True)}

    def _spans(self, block: int) -> list[tuple[int, int]]:
        """Return the messages that a batch needs, and then its own."""
        start, stop, _, dictionaries = self._batches[block].tolist()
        return [
            *[(0, self._schema_stop)] * self._is_stream,
            *_in_force(self._dictionaries[:dictionaries]),
            (start, stop),
        ]

    def extent(self, block: int, columns: Sequence[str]) -> Extent:
        starts, stops = np.array(self._spans(block)[self._is_stream :], np.int64).T
        return Extent(self.file, starts, stops - starts)

    def fill(self, block: int, outs: Mapping[str, Array]) -> Batch:
        return {}

    def stored_lengths(self, block: int, name: str) -> Indices | None:
        """Decompress only the offsets. If they are damaged, decoding the batch will say so."""
        if name not in self._lists:
            return None
        data = self._unmapped or memoryview(self._mapped()).cast("B")
        width = 8 if pa.types.is_large_list(self.layout[name].field.type) else 4
        with suppress(*_BAD_HEADER):
            if message := message_at(self.file.path, data, int(self._batches[block, 0])):
                return message.list_lengths(data, self._lists[name], width)
        return None

    def decode_stored(self, block: int, columns: Sequence[str], demand: Demand) -> Decoder:
        count = int(self.counts[block])
        if not columns:
            yield Piece(0, count, {}, demand.size)
            return
        if self._unmapped is None:
            data = self._mapped()
        else:
            data = self._unmapped if self._is_stream else self._unmapped.holding(self._spans(block))
        try:
            arrays = self._batch(data, block, columns)
        except DAMAGE as error:
            name = next((name for name in columns if self._fails(data, block, name)), columns[0])
            first = int(self.counts[:block].sum())
            raise damaged(self.file.path, name, first, first + count, error) from error
        yield Piece(0, count, arrays, demand.size)

    def _fails(self, data: Any, block: int, name: str) -> bool:
        try:
            self._batch(data, block, [name])
        except DAMAGE:
            return True
        return False

    def _batch(self, data: Any, block: int, columns: Sequence[str]) -> dict[str, ArrowArray]:
        count = int(self.counts[block])
        positions = sorted({self.layout[name].position for name in columns})
        options = pa.ipc.IpcReadOptions(use_threads=False, included_fields=positions)
        if self._is_stream:
            stream = _Spliced([pa.py_buffer(data[low:high]) for low, high in self._spans(block)])
            batch = pa.ipc.open_stream(stream, options=options).read_next_batch()
        else:
            batch = pa.ipc.open_file(data, options=options).get_batch(block)
        arrays = self._chosen(batch, count, columns)
        for array in arrays.values():
            check_offsets(array)
        return arrays

    def _chosen(self, batch: Any, count: int, columns: Sequence[str]) -> dict[str, ArrowArray]:
        """pyarrow trusts the sizes in a batch unless it is told to check them."""
        spots = {name: self.layout[name] for name in columns}
        outer = list(dict.fromkeys(spot.names[0] for spot in spots.values()))
        batch = batch.select(outer)
        batch.validate()
        if batch.num_rows != count:
            raise pa.ArrowInvalid(f"a batch of {count} rows gives {batch.num_rows}")
        arrays = dict(zip(outer, batch.columns, strict=True))
        return {name: spot.within(arrays[spot.names[0]]) for name, spot in spots.items()}


def _in_force(dictionaries: Sequence[tuple[int, int, int, bool]]) -> list[tuple[int, int]]:
    """Return the last replacement of each dictionary, and what has been added to it since."""
    parts: dict[int, list[tuple[int, int]]] = {}
    for start, stop, number, adds in dictionaries:
        if not adds:
            parts[number] = []
        parts.setdefault(number, []).append((start, stop))
    # A stream must begin with one message for each dictionary.
    return [spans[0] for spans in parts.values()] + [span for spans in parts.values() for span in spans[1:]]


class _Spliced:
    """Whole messages as a stream that pyarrow reads with no copy."""

    closed = False

    def __init__(self, messages: Sequence[Any]) -> None:
        self._messages = deque(messages)

    def read_buffer(self, count: int) -> Any:
        if not self._messages or not count:
            return pa.py_buffer(b"")
        message = self._messages.popleft()
        if count < len(message):
            self._messages.appendleft(message[count:])
        return message[:count]

    def read(self, count: int) -> bytes:
        return bytes(self.read_buffer(count))

    def close(self) -> None:
        self._messages.clear()
