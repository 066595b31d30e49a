"""One dictionary for a column, so that a string is translated once however many row groups hold it."""

import threading
from importlib import import_module
from typing import Any

import numpy as np

from stoker.columns.coded import Coded, Dictionary
from stoker.columns.schema import Column
from stoker.sources.arrow.convert import ArrowArray, codes_of, dictionary_of, is_text, pa, to_coded

# Looking values up costs as much as there are known ones, so a much smaller dictionary is translated by itself.
_MOST_RATIO, _FEW = 8, 256
_MOST_PARTS, _MOST_BYTES = 64, 16 << 20


class KnownStrings:
    """The distinct strings that a column has been seen to hold. Thread-safe."""

    def __init__(self) -> None:
        self._known: tuple[ArrowArray, list[Dictionary]] | None = None
        self._lock = threading.Lock()

    def coded(self, array: ArrowArray) -> Column:
        """Do what `to_coded` does, with a dictionary that borrows the translations of the known strings."""
        column: Any = None
        if isinstance(array, pa.DictionaryArray) and is_text(array.type.value_type):
            values = array.dictionary
            if len(values) > _FEW and not values.null_count and (found := self._found(values)) is not None:
                column = Coded(codes_of(array), [Dictionary.of_coded(found)])
        return to_coded(array) if column is None else column

    def _found(self, values: ArrowArray) -> Coded | None:
        """Return some strings as codes among the known ones, which they join if need be."""
        index_in = import_module("pyarrow.compute").index_in
        with self._lock:
            known, parts = self._known = self._known or (values, [dictionary_of(values)])
        if known.type != values.type or len(known) > _MOST_RATIO * len(values):
            return None
        if (places := index_in(values, value_set=known)).null_count:
            if len(parts) >= _MOST_PARTS or known.nbytes >= _MOST_BYTES:
                return None
            new = values.filter(places.is_null())
            # If two threads add at once, each goes on with its own, and the later one's is kept.
            known, parts = self._known = pa.concat_arrays([known, new]), [*parts, dictionary_of(new)]
            places = index_in(values, value_set=known)
        return Coded(np.frombuffer(places.buffers()[1], np.int32, len(places)), parts)
