"""A reader that reads many samples at once."""

from collections.abc import Sequence
from typing import Any

from stoker.dataset import build
from stoker.views.plugins.reader import FormatReader


class TFRecordReader(FormatReader):
    """A sample is a dict of an Example's features. `options` are those of the tfrecord format, such as `schema`."""

    extensions = tuple(f".{name}{packing}" for name in ("tfrecord", "tfrecords", "tfrec") for packing in ("", ".gz"))

    def __init__(self, dataset_type: Any = "train", thread_index: int = -1, epoch: int = 0, **options: Any) -> None:
        super().__init__(dataset_type, thread_index, epoch)
        self.options = options

    def count(self, filename: str) -> int:
        with build.open(filename, format="tfrecord", raw=True, **self._framing()) as records:
            return len(records)

    def _framing(self) -> dict[str, Any]:
        return {name: value for name, value in self.options.items() if name not in ("schema", "raw")}

    def open(self, filename: str) -> Any:
        """Return a `stoker.Dataset` of the file."""
        return build.open(filename, format="tfrecord", **self.options)

    def get_sample(self, filename: str, sample_index: int) -> Any:
        return self.open_file_map[filename][sample_index]

    def get_samples(self, filename: str, sample_indices: Sequence[int]) -> Sequence[Any]:
        rows: list[Any] = self.open_file_map[filename].__getitems__(sample_indices)
        return rows
