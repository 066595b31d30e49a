"""What the records hold under each key, and the columns that follow from it."""

from collections.abc import Iterable
from typing import NamedTuple

from stoker import _kernels
from stoker.errors import DataError
from stoker.sources.tfrecord.features import BYTES, FEATURE_LISTS, FEATURES, KIND_NAMES, LIST_PREFIX, Feature


class Tally(NamedTuple):
    """As in csrc/examples.h. A feature list counts the values of each step, and a feature those of a record."""

    key: str
    section: int
    least: int
    most: int
    values: int
    bytes: int
    steps: int
    empty: int
    first: tuple[int, int, int]


def tallies_of(survey: _kernels.Survey) -> list[Tally]:
    return [Tally._make((key.decode(errors="surrogateescape"), *rest)) for key, *rest in survey.tallies()]


class Census:
    """The tallies of many files, and the bytes that they were taken from."""

    def __init__(self) -> None:
        self.stored_bytes = 0
        self._tallies: dict[tuple[str, int], Tally] = {}
        # For each kind that a key has, the first record with it.
        self._kinds: dict[tuple[str, int], dict[int, str]] = {}

    def add(self, path: str, tallies: Iterable[Tally], stored_bytes: int) -> None:
        self.stored_bytes += stored_bytes
        for new in tallies:
            kinds = self._kinds.setdefault(name := (new.key, new.section), {})
            for kind, record in enumerate(new.first, 1):
                if record >= 0 and kind not in kinds:
                    kinds[kind] = f"record {record} of {path}"
            if old := self._tallies.get(name):
                new = old._replace(
                    least=min(old.least, new.least),
                    most=max(old.most, new.most),
                    values=old.values + new.values,
                    bytes=old.bytes + new.bytes,
                    steps=old.steps + new.steps,
                    empty=old.empty or new.empty,
                )
            self._tallies[name] = new

    def columns(self) -> dict[str, Tally]:
        """Return the columns in the order of their names, since records keep none."""
        named: dict[str, Tally] = {}
        for section in (FEATURES, FEATURE_LISTS):
            for key in sorted(key for key, within in self._tallies if within == section):
                name = key
                while name in named or (name != key and (name, section) in self._tallies):
                    name = LIST_PREFIX + name
                named[name] = self._tallies[key, section]
        return dict(sorted(named.items()))

    def feature(self, tally: Tally) -> Feature:
        """Return the narrowest that holds every record's values. An empty list suits any kind."""
        kinds = self._kinds[tally.key, tally.section]
        if len(kinds) > 1:
            found = ", and ".join(f"{KIND_NAMES[kind]} in {place}" for kind, place in kinds.items())
            raise DataError(
                f"the feature {tally.key!r} is {found}; leave it out with columns=[...], or write it with one type"
            )
        shape: tuple[int | None, ...] = (None,)
        kind = next(iter(kinds), tally.empty or BYTES)
        if tally.least == tally.most == 1 or tally.least > tally.most:  # the second, if it never has a list
            shape = ()
        elif tally.least == tally.most > 1 and kind != BYTES:
            shape = (tally.most,)
        return Feature(tally.key, tally.section, kind, shape if tally.section == FEATURES else (None, *shape))
