"""The steps that make batches."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count, islice, pairwise
from typing import Any

from stoker import arguments, messages
from stoker.collate.pad import Pad
from stoker.columns.schema import is_ragged
from stoker.compat.mindspore._functions import Replacement
from stoker.compat.mindspore._plan import Epochs, Op, Run, ViewRows
from stoker.compat.mindspore._values import PadRule, Row, as_value, called, evened, stacked


@dataclass(frozen=True)
class BatchInfo:
    """Tells a function which batch it is called for. Both numbers count from 0."""

    _epoch: int
    _batch: int

    def get_epoch_num(self) -> int:
        return self._epoch

    def get_batch_num(self) -> int:
        return self._batch


class Batch(Op):
    def __init__(
        self,
        child: Op,
        rows: int | Callable[[BatchInfo], int],
        drop: bool,
        rules: dict[str, PadRule],
        mapper: tuple[Callable[..., Any], Replacement] | None = None,
    ) -> None:
        size = None
        if not callable(rows):
            rows = arguments.integer("batch_size", rows, 1)
            size = child.size and (child.size + (0 if drop else rows - 1)) // rows
            size = (size or None) if child.endless and child.size else size
        super().__init__(mapper[1].names if mapper else child.names, size, [child])
        self.rows, self._drop, self._rules, self._mapper = rows, bool(drop), rules, mapper

    @property
    def _source(self) -> ViewRows | None:
        """The rows as a view, if a loader can make the batches from that."""
        source = self.children[0].as_view
        if source is None or callable(self.rows) or self._mapper:
            return None
        # A string's padding may be wider than the column's dtype.
        schema = source.view.schema or {}
        return source if all(name in schema and schema[name].dtype.kind not in "SU" for name in self._rules) else None

    @property
    def from_loaders(self) -> bool:
        return self._source is not None and self._source.dense and not self._rules

    def _open(self, run: Run) -> Epochs:
        source, rules = self._source, self._rules
        if source is None or callable(self.rows):
            return self._row_by_row(run)
        schema = source.view.schema or {}
        values = {name: rule.value or 0 for name, rule in rules.items() if is_ragged(schema[name])}
        batches = source.batches(run, self.rows, self._drop, Pad(values, columns=list(values)) if values else None)
        if self.from_loaders:
            return lambda epoch: map(list, map(dict.values, batches(epoch)))
        return lambda epoch: (
            [evened(name, column, rules.get(name)) for name, column in batch.items()] for batch in batches(epoch)
        )

    def _row_by_row(self, run: Run) -> Epochs:
        child = self.children[0].open(run)

        def batches(epoch: int) -> Iterator[Row]:
            coming = child(epoch)
            for number in count():
                info, size = BatchInfo(epoch, number), self.rows
                if callable(size):
                    size = arguments.integer("what batch_size returns", called("batch_size", size, info), 1)
                rows = list(islice(coming, size))
                if not rows or (self._drop and len(rows) < size):
                    return
                columns = self._mapped(list(map(list, zip(*rows, strict=True))), info)
                yield list(map(stacked, self.names, columns, map(self._rules.get, self.names)))

        return batches

    def _mapped(self, columns: Row, info: BatchInfo) -> Row:
        if self._mapper is None:
            return columns
        function, where = self._mapper
        result = called("per_batch_map", function, *where.taken(columns), info)
        parts = result if isinstance(result, tuple) else (result,)
        if len(parts) != len(where.outputs) or not all(hasattr(part, "__len__") and len(part) for part in parts):
            raise RuntimeError(
                f"per_batch_map({messages.name_of(function)}) must return a tuple with a list of rows for each of "
                f"{messages.listing(map(repr, where.outputs))}; it returned {result!r:.80}"
            )
        named = zip(where.outputs, parts, strict=True)
        return where.placed(columns, [[as_value(item, name) for item in part] for name, part in named])


class Buckets(Op):
    def __init__(
        self,
        child: Op,
        inputs: Sequence[str],
        boundaries: Sequence[int],
        sizes: Sequence[int],
        length: Callable[..., Any] | None,
        rules: dict[str, PadRule],
        to_boundary: bool,
        drop: bool,
    ) -> None:
        super().__init__(child.names, None, [child])
        self._columns = Replacement("bucket_batch_by_length", child.names, inputs, None)
        self._boundaries = [arguments.integer("each of bucket_boundaries", edge, 1) for edge in boundaries]
        self._sizes = [arguments.integer("each of bucket_batch_sizes", size, 1) for size in sizes]
        if not self._boundaries or any(low >= high for low, high in pairwise(self._boundaries)):
            raise ValueError(f"bucket_boundaries must be one or more lengths that rise, not {boundaries}")
        if len(sizes) != len(boundaries) + 1:
            raise ValueError(
                f"{len(boundaries)} bucket_boundaries make {len(boundaries) + 1} buckets, and there are {len(sizes)} "
                "bucket_batch_sizes; give one for each bucket"
            )
        if length is not None:
            arguments.function("element_length_function", length)
        elif len(inputs) != 1:
            raise ValueError("without element_length_function, column_names must name exactly one column")
        self._length, self._rules, self._to_boundary, self._drop = length or len, rules, to_boundary, drop

    def _open(self, run: Run) -> Epochs:
        child = self.children[0].open(run)

        def batches(epoch: int) -> Iterator[Row]:
            buckets: list[list[Row]] = [[] for _ in self._sizes]
            for row in child(epoch):
                length = called("element_length_function", self._length, *self._columns.taken(row))
                number = bisect_right(self._boundaries, length)
                buckets[number].append(row)
                if len(buckets[number]) == self._sizes[number]:
                    yield self._batch(number, buckets[number])
                    buckets[number] = []
            if not self._drop:
                yield from (self._batch(number, rows) for number, rows in enumerate(buckets) if rows)

        return batches

    def _batch(self, bucket: int, rows: list[Row]) -> Row:
        rules = (self._rule(bucket, self._rules.get(name)) for name in self.names)
        return list(map(stacked, self.names, zip(*rows, strict=True), rules))

    def _rule(self, bucket: int, rule: PadRule | None) -> PadRule | None:
        if not self._to_boundary or rule is None or rule.shape is None or None not in rule.shape:
            return rule
        if bucket == len(self._boundaries):
            raise RuntimeError(
                f"pad_to_bucket_boundary: a row of {self._boundaries[-1]} or more has no boundary to be padded to; "
                "add a larger one to bucket_boundaries"
            )
        return rule._replace(shape=tuple(axis or self._boundaries[bucket] - 1 for axis in rule.shape))
