"""An Arrow file in an object store, of which only some messages are ever at hand."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from stoker.sources.arrow.convert import pa
from stoker.sources.arrow.messages import file_footer
from stoker.storage.files import Extent, File, expecting
from stoker.storage.remote.streams import RangeStream


class Unmapped:
    """Is sliced as a mapping of the file would be."""

    def __init__(self, file: File, is_stream: bool) -> None:
        self._file, self._is_stream, self._footer = file, is_stream, b""

    def __len__(self) -> int:
        return self._file.size

    def __getitem__(self, span: slice) -> bytes:
        if self._footer and span.start >= (base := len(self) - len(self._footer)):
            return self._footer[span.start - base : span.stop and span.stop - base]
        return self._file.read(span.start, (len(self) if span.stop is None else span.stop) - span.start)

    def headers(self) -> list[Extent]:
        """Return those that a footer lists. In a stream, each tells where the next is."""
        if self._is_stream:
            return []
        start, *lists = file_footer(self._file.path, self)
        self._footer, blocks = self[start:], np.concatenate(lists)
        return [Extent(self._file, blocks["offset"].astype(np.int64), blocks["header"].astype(np.int64))]

    def opened(self) -> Any:
        """Return what pyarrow can read the schema from."""
        return pa.PythonFile(RangeStream(self._file), "r") if self._is_stream else self.holding(())

    def holding(self, spans: Sequence[tuple[int, int]]) -> Any:
        """Return a file with its footer and these messages. pyarrow may read it from threads of its own."""
        parts = {len(self) - len(self._footer): self._footer}
        with expecting(Extent.between(self._file, *span) for span in spans):
            parts |= {start: self[start:stop] for start, stop in spans}
        return pa.PythonFile(_Parts(self._file, parts), "r")


class _Parts(RangeStream):
    def __init__(self, file: File, parts: dict[int, bytes]) -> None:
        super().__init__(file)
        self._parts = parts

    def _bytes(self, start: int, stop: int) -> bytes | memoryview:
        for at, part in self._parts.items():
            if at <= start and stop <= at + len(part):
                return memoryview(part)[start - at : stop - at]
        return super()._bytes(start, stop)
