"""Strings as numbers into dictionaries, on their way from a source to `encode`. Users never see them."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from stoker.columns.arrays import Array, Indices
from stoker.support.lazy import cached_property


class Dictionary:
    """So many distinct values, none of them None, which become Python objects only when they are first needed."""

    def __init__(self, count: int, values: Callable[[], list[Any]]) -> None:
        self.count, self._make = count, values
        self._translations: dict[Hashable, Indices] = {}
        self._coded: Coded | None = None

    @staticmethod
    def of_coded(values: "Coded") -> "Dictionary":
        """Return a dictionary of values that others hold too, and whose translations it takes from those."""
        dictionary = Dictionary(len(values), values.tolist)
        dictionary._coded = values
        return dictionary

    @cached_property
    def values(self) -> list[Any]:
        return self._make()

    def translated(self, translate: Callable[[list[Any]], Indices]) -> Indices:
        """Return what a function makes of the values. It is called once, however many pieces share them."""
        if self._coded is not None:
            return self._coded.translation(translate).take(self._coded.codes)
        if translate not in self._translations:
            self._translations[translate] = translate(self.values)
        return self._translations[translate]


class Coded:
    """A column whose row i is value `codes[i]` of the dictionaries laid end to end, or null where that is -1."""

    def __init__(self, codes: Array, dictionaries: Sequence[Dictionary]) -> None:
        self.codes, self.dictionaries = codes, dictionaries

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: slice | Indices) -> "Coded":
        return Coded(self.codes[rows], self.dictionaries)

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes

    def tolist(self) -> list[Any]:
        values = [*(value for dictionary in self.dictionaries for value in dictionary.values), None]
        return list(map(values.__getitem__, self.codes.tolist()))

    def filled(self, value: Any) -> "Coded":
        """Return the column with a value in place of each null."""
        code = np.int64(sum(dictionary.count for dictionary in self.dictionaries))
        return Coded(np.where(self.codes < 0, code, self.codes), [*self.dictionaries, Dictionary(1, lambda: [value])])

    def translation(self, translate: Callable[[list[Any]], Indices]) -> Indices:
        """Return a table that `codes` index, of what a function makes of each value and lastly of None."""
        return np.concatenate([*(one.translated(translate) for one in self.dictionaries), translate([None])])


def join(parts: Sequence[Coded]) -> Coded:
    """Return the columns one after another. Parts that share their dictionaries go on sharing them."""
    firsts: dict[tuple[Dictionary, ...], int] = {}
    codes, total = [], 0
    for part in parts:
        if (own := tuple(part.dictionaries)) not in firsts:
            firsts[own], total = total, total + sum(dictionary.count for dictionary in own)
        first = np.int64(firsts[own])
        codes.append(np.where(part.codes < 0, -1, part.codes.astype(np.int64) + first) if first else part.codes)
    return Coded(np.concatenate(codes), [dictionary for own in firsts for dictionary in own])
