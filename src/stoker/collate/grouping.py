"""`ByLength` and `Packed`: what a batch is, when it is not a number of rows."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise
from numbers import Integral, Real

from stoker import arguments
from stoker.order.joint_budget import MOST_COLUMNS

_LONGEST_ROW = 1 << 26


@dataclass(frozen=True, init=False)
class ByLength:
    """Batches of rows whose sequences in `column` are of like length.

        data = stoker.from_arrays({"ids": [[1, 2], [3, 4, 5, 6], [7, 8]]})
        for batch in stoker.Loader(data, stoker.ByLength("ids", max_tokens=4), shuffle=True):
            assert batch["ids"].size <= 4

    `max_tokens` caps a batch's rows times its padded length, and `max_rows` its rows. With `boundaries`, a batch is
    any rows of one bucket, and each boundary is the first length of the next. A row that is over `max_tokens` by
    itself is an error, unless `truncate` cuts its end.

    A column of numbers, such as durations, gives each row's length itself, so planning decodes nothing:

        speech = stoker.open("manifest.jsonl")
        stoker.Loader(speech, stoker.ByLength("duration", max_tokens=60))  # 60 seconds a batch, padding included

    With a list of columns, `max_tokens` caps the sum of their padded sizes, and `truncate` cuts the longest first.
    """

    column: str | tuple[str, ...]
    max_tokens: float | None
    max_rows: int | None
    boundaries: tuple[float, ...] | None
    truncate: bool

    def __init__(
        self,
        column: str | Iterable[str],
        *,
        max_tokens: float | None = None,
        max_rows: int | None = None,
        boundaries: Iterable[float] | None = None,
        truncate: bool = False,
    ) -> None:
        if max_tokens is None and max_rows is None:
            raise ValueError("ByLength needs a size for its batches; pass max_tokens=, max_rows= or both")
        if boundaries is not None:
            if not isinstance(boundaries, Iterable):
                raise TypeError(f"boundaries must be a list of lengths, such as [32, 128], not {boundaries!r}")
            boundaries = tuple(_length("a boundary", boundary) for boundary in boundaries)
            if not boundaries or any(low >= high for low, high in pairwise(boundaries)):
                raise ValueError(f"boundaries must be one or more lengths that rise, not {list(boundaries)}")
        if not 0 < len(names := arguments.column_names("column", column)) <= MOST_COLUMNS:
            raise ValueError(f"ByLength counts from 1 to {MOST_COLUMNS} columns, not {len(names)}; name the sequences")
        vars(self).update(
            column=names[0] if len(names) == 1 else names,
            max_tokens=None if max_tokens is None else _length("max_tokens", max_tokens),
            max_rows=None if max_rows is None else arguments.integer("max_rows", max_rows, 1),
            boundaries=boundaries,
            truncate=_checked_truncate(truncate),
        )
        if len(names) > 1 and self.has_fractions:
            raise ValueError("with several columns, which hold sequences, max_tokens and boundaries must be integers")

    @property
    def has_fractions(self) -> bool:
        """Whether it has a length that only a column of numbers can have."""
        return any(isinstance(length, float) for length in (self.max_tokens, *(self.boundaries or ())))


@dataclass(frozen=True, init=False)
class Packed:
    """Batches of `rows` rows of `seq_len`, each filled with several of the documents in `column`.

        data = stoker.from_arrays({"ids": [[1, 2], [3, 4, 5, 6], [7, 8]]})
        for batch in stoker.Loader(data, stoker.Packed("ids", seq_len=4, rows=2)):
            assert batch["ids"].shape == (2, 4)

    Documents stay whole, and a longer one is an error unless `truncate` cuts its end. With `split` they run on from
    row to row. `cu_seqlens` adds the boundaries that variable-length attention takes, and `hugging_face` gives the
    batch that a causal model of that library takes.
    """

    column: str
    seq_len: int
    rows: int
    split: bool
    truncate: bool
    cu_seqlens: bool
    hugging_face: bool

    def __init__(
        self,
        column: str,
        seq_len: int,
        rows: int,
        *,
        split: bool = False,
        truncate: bool = False,
        cu_seqlens: bool = False,
        hugging_face: bool = False,
    ) -> None:
        if arguments.integer("seq_len", seq_len, 1) > _LONGEST_ROW:
            raise ValueError(f"seq_len must be at most {_LONGEST_ROW:,}, not {seq_len:,}")
        if split and truncate:
            raise ValueError("split=True keeps all of a long document and truncate=True cuts it; pass only one")
        vars(self).update(
            column=arguments.column_names("column", [column])[0],
            seq_len=int(seq_len),
            rows=arguments.integer("rows", rows, 1),
            split=bool(split),
            truncate=_checked_truncate(truncate),
            cu_seqlens=bool(cu_seqlens),
            hugging_face=bool(hugging_face),
        )


def _length(name: str, value: object) -> float:
    """Return a length, as an integer if it is a whole number."""
    if isinstance(value, Integral) or not isinstance(value, Real):
        return arguments.integer(name, value, 1)
    if not 0 < (length := float(value)) < math.inf:
        raise ValueError(f"{name} must be above 0 and finite, not {value}")
    return int(length) if length.is_integer() else length


def _checked_truncate(truncate: object) -> bool:
    if isinstance(truncate, str):
        raise TypeError(
            f"truncate must be True or False here, not {truncate!r}; to cut the start of a row, give ByLength "
            'truncate=True and the loader collate_fn=Pad(truncate="left")'
        )
    return bool(truncate)
