"""Long strings as their bytes, on their way from a source into a window. Users never see them.

Python objects would hold the GIL while the window loads, and take up to four times the memory.
"""

from itertools import pairwise
from typing import Any

from stoker.columns.ragged import Ragged


class Texts:
    """Each row of `encoded` is the UTF-8 of a string, or unless `are_strings` a value of `bytes`. None is null."""

    def __init__(self, encoded: Ragged, are_strings: bool) -> None:
        self.encoded, self.are_strings = encoded, are_strings

    def __len__(self) -> int:
        return len(self.encoded)

    @property
    def nbytes(self) -> int:
        return self.encoded.nbytes

    def tolist(self) -> list[Any]:
        data, spans = self.encoded.values.data, pairwise(self.encoded.offsets.tolist())
        if self.are_strings:
            return [str(data[low:high], "utf-8") for low, high in spans]
        return [bytes(data[low:high]) for low, high in spans]
