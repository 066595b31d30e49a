"""The columns that Hive's folders give to the rows of text files."""

from collections.abc import Collection, Sequence

from stoker.columns.schema import Batch, Schema
from stoker.errors import DataError
from stoker.sources.arrow.convert import field_for
from stoker.sources.arrow.partitions import partition_type, partition_values, repeated
from stoker.sources.text.index import Index
from stoker.sources.text.parsers import column_of


class Folders:
    """A column that the files store comes before a folder of its name."""

    def __init__(self, indexes: Sequence[Index], stored: Collection[str], wanted: bool) -> None:
        paths = [index.plain.file.path for index in indexes]
        found = partition_values(paths) if wanted else [{} for _ in paths]
        keys = dict.fromkeys(key for values in found for key in values if key not in stored)
        self._values = [keys | values for values in found]
        self._types = {key: partition_type(key, self._values) for key in keys}
        self.schema: Schema = {key: field_for(type) for key, type in self._types.items()}
        for index, values in zip(indexes, found, strict=True):
            own = {name.lower() for name in index.kinds} if values and len(index.counts) else None
            for key, value in values.items():
                if key in stored and own is not None and value is not None and key.lower() not in own:
                    raise DataError(
                        f"{index.plain.file.path} has the column {key!r} only as a folder, and other files store it; "
                        "write them alike, or pass partitions=False to leave it null there"
                    )

    def columns(self, file: int, count: int, names: Sequence[str], coded: Collection[str]) -> Batch:
        """Return these columns for so many rows of one file."""
        arrays = {name: repeated(self._values[file][name], self._types[name], count) for name in names}
        return {name: column_of(array, self.schema[name], name in coded) for name, array in arrays.items()}
