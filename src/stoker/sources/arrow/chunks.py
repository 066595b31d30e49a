"""Any rows of a column that lies in memory as many Arrow arrays."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, cast

import numpy as np

from stoker.columns import batch
from stoker.columns.arrays import Allocate, Indices, offsets_of
from stoker.columns.coded import Coded, Dictionary
from stoker.columns.schema import OBJECT_BYTES, OBJECTS, Column, Field, is_ragged
from stoker.sources.arrow.convert import (
    ArrowArray,
    check_offsets,
    decoded,
    field_for,
    is_text,
    list_lengths,
    pa,
    take,
    to_coded,
    to_column,
)
from stoker.sources.arrow.gathers import Gather, TextGather, number_gather, text_gather
from stoker.sources.arrow.located import MOST_SHARED, Located, Picks

_MOST_JOINED_BYTES = 1 << 30


@dataclass
class Made:
    """Stands for an array that is not stored. `take` makes any of its rows."""

    count: int
    take: Callable[[Indices], ArrowArray]

    def __len__(self) -> int:
        return self.count


class Chunks:
    """Unless the arrays are `trusted`, what Arrow would follow blindly is checked first, and raises `ArrowInvalid`.

    `fit` is given the rows that are taken from arrays whose types differ, and converts them to the column's type.
    A `nested` column's size is estimated as that of objects, whatever its field is.
    """

    def __init__(
        self,
        arrays: Sequence[ArrowArray | Made],
        field: Field,
        trusted: bool = True,
        fit: Callable[[ArrowArray], ArrowArray] | None = None,
        nested: bool = False,
    ) -> None:
        self._arrays: list[Any] = [array for array in arrays if len(array)]
        self.field, self._trusted, self._fit, self.nested = field, trusted, fit, nested
        self._edges = offsets_of(np.array([len(array) for array in self._arrays], np.int64)).tobytes()
        self._by_array = _ByArray(self._arrays, trusted, fit)
        self._gather: Gather = partial(self._by_array.gather, partial(to_column, field=field))
        self._coded: Gather = partial(self._by_array.gather, to_coded) if field == OBJECTS else self._gather
        if fit is None and self._arrays and self._by_array.alike:
            self._use_addresses()

    def _use_addresses(self) -> None:
        """Choose the gathers that need no call for each array, where the layout has one."""
        type = self._arrays[0].type
        if not self.field.dtype.hasobject:
            self._gather = self._coded = number_gather(self._arrays, self.field) or self._gather
        elif isinstance(type, pa.DictionaryType) and is_text(type.value_type):
            dictionaries = _Dictionaries(self._arrays, self._trusted)
            self._gather, self._coded = dictionaries.strings, dictionaries.coded
        elif texts := text_gather(self._arrays):
            self._gather = lambda picks, _: to_column(texts(picks), OBJECTS)
            self._coded = partial(_coded_texts, texts, self._trusted)

    def __len__(self) -> int:
        return int(np.frombuffer(self._edges, np.int64)[-1])

    @property
    def nbytes(self) -> int:
        objects = len(self) if self.nested or self.field.dtype.hasobject else 0
        return int(sum(array.nbytes for array in self._arrays)) + OBJECT_BYTES * objects

    def take(self, located: Located, allocate: Allocate) -> Column:
        if not len(located.rows):
            return batch.empty({"": self.field})[""]
        return self._gather(located.among(self._edges), allocate)

    def take_coded(self, located: Located, allocate: Allocate) -> Column:
        """Do what `take` does, but give strings as `Coded`."""
        return self._coded(located.among(self._edges), allocate) if len(located.rows) else self.take(located, allocate)

    def lengths(self) -> Indices | None:
        """Return the length of each row of a ragged column, from offsets alone. That of a null is 0."""
        if not is_ragged(self.field):
            return None
        parts = [
            np.zeros(len(array), np.int64) if isinstance(array, Made) else list_lengths(decoded(self._by_array[number]))
            for number, array in enumerate(self._arrays)
        ]
        return np.concatenate([np.zeros(0, np.int64), *parts])

    def __reduce__(self) -> tuple[Any, ...]:
        return Chunks, (self._arrays, self.field, self._trusted, self._fit, self.nested)


def _coded_texts(texts: TextGather, trusted: bool, picks: Picks, allocate: Allocate) -> Column:
    array = texts(picks)
    if not trusted:  # A dictionary's strings are decoded later, where no error could name the file.
        array.validate(full=True)
    return to_coded(array)


class _Dictionaries:
    """Strings in dictionaries, which arrays that follow each other often share."""

    def __init__(self, arrays: Sequence[ArrowArray], trusted: bool) -> None:
        dictionaries: list[ArrowArray] = []
        firsts, last, count = [], None, 0
        for dictionary in (array.dictionary for array in arrays):
            where = (dictionary.offset, len(dictionary), [part.address for part in dictionary.buffers() if part])
            if where != last:
                dictionaries.append(dictionary)
                last, count = where, count + len(dictionary)
            firsts.append((count - len(dictionary), len(dictionary)))
        self._firsts, self._counts = np.array(firsts, np.int64).T
        self._texts = Chunks(dictionaries, OBJECTS, trusted)
        self._codes = cast(Gather, number_gather([one.indices for one in arrays], field_for(arrays[0].type.index_type)))
        self._count, self._shared = count, cast(Dictionary | None, None)
        self._shares = count <= MOST_SHARED and not any(dictionary.null_count for dictionary in dictionaries)

    def _entries(self, picks: Picks) -> Indices:
        """Return each row's place in the dictionaries laid end to end, or -1 for a null."""
        found = self._codes(picks, np.empty)
        codes, owners = np.asarray(found).astype(np.int64), picks.owners if picks.only is None else picks.only
        nulls = np.ma.getmask(cast(Any, found))
        if (((codes < 0) | (codes >= self._counts[owners])) & ~nulls).any():
            raise pa.ArrowInvalid("a code lies outside its dictionary")
        codes += self._firsts[owners]
        return np.where(nulls, -1, codes) if nulls.any() else codes

    def _used(self, picks: Picks) -> tuple[list[Any], Indices]:
        """Return the values that some rows have, each made once, and which of them each row has."""
        used, places = np.unique(self._entries(picks), return_inverse=True)
        values = self._texts.take(Located(used[used >= 0]), np.empty)
        return [None] * int(used[0] < 0) + list(values), places

    def strings(self, picks: Picks, allocate: Allocate) -> Column:
        values, places = self._used(picks)
        return list(np.array(values, object)[places].tolist())

    def coded(self, picks: Picks, allocate: Allocate) -> Column:
        if not self._shares:
            values, places = self._used(picks)
            present = np.array([value is not None for value in values])
            kept = [value for value in values if value is not None]
            codes = np.where(present, present.cumsum() - 1, -1)[places]
            return cast(Column, Coded(codes, [Dictionary(len(kept), lambda: kept)]))
        if self._shared is None:
            everything = list(self._texts.take(Located(np.arange(self._count)), np.empty))
            self._shared = Dictionary(self._count, lambda: everything)
        return cast(Column, Coded(self._entries(picks), [self._shared]))


class _ByArray:
    """Takes rows of any type, with a call for each array that holds some."""

    def __init__(self, arrays: Sequence[Any], trusted: bool, fit: Callable[[ArrowArray], ArrowArray] | None) -> None:
        self._arrays, self._fit, self._checked = arrays, fit, [trusted] * len(arrays)
        types = [None if isinstance(array, Made) else array.type for array in arrays]
        self.alike = all(type is not None and type == types[0] for type in types)

    def __getitem__(self, number: int) -> ArrowArray:
        if not self._checked[number]:
            check_offsets(self._arrays[number])
            self._checked[number] = True
        return self._arrays[number]

    def _take(self, number: int, rows: Indices) -> ArrowArray:
        array = self._arrays[number]
        taken = array.take(rows) if isinstance(array, Made) else take(self[number], rows)
        return taken if self._fit is None else self._fit(taken)

    def gather(self, convert: Callable[[ArrowArray], Column], picks: Picks, allocate: Allocate) -> Column:
        owners, rows, _ = picks
        order = np.argsort(owners, kind="stable")
        touched, firsts = np.unique(owners[order], return_index=True)
        spans = zip(touched.tolist(), pairwise([*firsts.tolist(), len(rows)]), strict=True)
        parts = [self._take(owner, rows[order[low:high]]) for owner, (low, high) in spans]
        # Dictionaries are not joined, as the union of their values may outgrow the type of their codes.
        joins = len(parts) > 1 and all(part.type == parts[0].type for part in parts)
        if (
            joins
            and "dictionary" not in str(parts[0].type)
            and sum(part.get_total_buffer_size() for part in parts) < _MOST_JOINED_BYTES
        ):
            parts = [pa.concat_arrays(parts)]
        column, places = batch.join([convert(part) for part in parts]), np.argsort(order)
        # These objects are new, and so need no copy.
        if isinstance(column, list):
            return list(map(column.__getitem__, places.tolist()))
        return batch.take(column, places, allocate)
