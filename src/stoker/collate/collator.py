"""A loader's choice between padding, packing and the user's own `collate_fn`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise, repeat
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import numpy as np

from stoker import arguments
from stoker.collate.conventions import LABELS
from stoker.collate.documents import Documents
from stoker.collate.grouping import ByLength, Packed
from stoker.collate.packing import pack_columns, packed_rows, padding_for
from stoker.collate.pad import Pad, padding_of
from stoker.collate.padding import VALID, Padding, Setting, pad_batch, pad_columns
from stoker.collate.structure import emptied, is_nested, pad_finished, pad_rows
from stoker.columns.arrays import Array
from stoker.columns.batch import size_of, slices, to_rows
from stoker.columns.nulls import refuse
from stoker.columns.ownership import finished
from stoker.columns.ragged import Ragged
from stoker.columns.schema import Batch, is_ragged
from stoker.columns.sparse import Sparse
from stoker.delivery.base import Delivery
from stoker.support.functions import Portable
from stoker.views.annotations import annotations_of
from stoker.views.request import Request
from stoker.views.view import View
from stoker.views.vocabularies import vocabularies

if TYPE_CHECKING:
    from stoker.collate import fitting

_NBYTES = attrgetter("nbytes")
_PLAIN = Padding()
# With fewer batches than this in a run, converting them column by column saves less than it costs.
_FEW_BATCHES = 8
Results = Iterator[tuple[Any, int, Sequence[Any]]]


class LoaderCollator:
    """Has a `padding` or a `function`, and a `fitting` unless a batch is a number of rows.

    With `fixed`, every batch must have one shape in all processes.
    """

    def __init__(self, root: View, batch_size: Any, collate_fn: Any, fixed: bool = False) -> None:
        self.padding = _padding_in(collate_fn)
        self.function: Callable[[Any], Any] | None = collate_fn if self.padding is None else None
        if self.padding is not None:
            self.padding = replace(
                self.padding, encoded=_encoded_lists(root), fixed=fixed, annotations=annotations_of(root)
            )
        self.fitting: fitting.Fitting | None = None
        self._packed = batch_size if isinstance(batch_size, Packed) else None
        self._documents = Documents() if self._packed and self._packed.split else None
        if isinstance(batch_size, ByLength | Packed):
            from stoker.collate.given_lengths import fitting_for

            self.batch_size: int | ByLength | Packed = batch_size
            self.fitting = fitting_for(batch_size, self.padding or Padding(), root)
        else:
            self.batch_size = arguments.integer("batch_size", batch_size, 1)
        if self.padding is not None and root.schema is not None:
            padding = padding_for(self._packed, self.padding, ()) if self._packed else self.padding
            causal = self._packed and self._packed.hugging_face
            padding.check({name: field for name, field in root.schema.items() if not (causal and name == LABELS)})
        self._form = root.form
        if self._packed or (self.fitting and root.form == "finished"):
            self._form = "columns"
        # A `collate_fn` gets rows, unless it is given packed ones or the user's finished batch.
        if self.function is not None and self._form == "columns" and not self._packed:
            self._form = "rows"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"function": self.function and Portable(self.function)}

    @property
    def positions(self) -> int:
        """The number of an epoch's positions that a full batch takes."""
        size = self.batch_size
        return size.rows if isinstance(size, Packed) else 1 if isinstance(size, ByLength) else size

    def check_columns(self, root: View, names: Sequence[str]) -> None:
        """Raise now if it is already known that batches will not have these columns."""
        if self.padding is not None and root.schema is not None and self._packed is None:
            added = [extra for name in root.schema for extra in self.padding.extras(name) if extra]
            if self.padding.fill_batch:
                added.append(VALID)
            arguments.require_columns(names, [*root.schema, *added])

    def results(
        self, view: View, request: Request, pieces: Array, bounds: Sequence[int], delivery: Delivery
    ) -> Results:
        if self._form == "columns" and view.reads_runs and self.function is None:
            return self._whole_run(view, request, pieces, bounds, delivery)
        reads: Iterator[Any]
        if self._form == "finished":
            reads = map(view.read_finished, request.split(bounds, skip_empty=True))
        elif self._form == "rows":
            reads = view.row_batches(request, _without_empty(bounds))
        elif self._documents is not None and not view.reads_runs:
            reads = self._documents.batches(view, request, pieces, _without_empty(bounds))
        else:
            reads = view.batches(request, _without_empty(bounds))
        return self._each_batch(reads, view, request, pieces, bounds, delivery)

    def check(self, view: View, request: Request, pieces: Array) -> None:
        read = {"finished": view.read_finished, "rows": view.read_rows, "columns": view.read}[self._form]
        prepared = self._prepared(read(request), view, request, pieces)
        if self.function is None:
            self._collated(prepared, view, request, pieces)

    def _whole_run(
        self, view: View, request: Request, pieces: Array, bounds: Sequence[int], delivery: Delivery
    ) -> Results:
        """Read and pad all the batches together, so that no Python runs for each."""
        read = self._prepared(view.read_run(request), view, request, pieces)
        meter = request.context.meter
        if self.padding == _PLAIN and self.fitting is None and not request.stacked and (size := _bytes_of_arrays(read)):
            # In a wide table, anything more that is done for each column would cost as much as reading it.
            meter.enter("deliver", "the framework")
            meter.held, sizes = size, (np.diff(bounds) * (size // bounds[-1])).tolist()
            if len(sizes) < _FEW_BATCHES and delivery.is_cheap:
                return zip(map(delivery.arrays, slices(read, bounds)), sizes, repeat(()))
            spans = list(map(slice, bounds, bounds[1:]))
            cut = {name: list(map(column.__getitem__, spans)) for name, column in read.items()}
            return zip(delivery.batches(cut), sizes, repeat(()))
        columns = self._padded(read, view, request, pieces, bounds)
        meter.enter("deliver", "the framework")
        by_column = [
            map(size_of if self._packed or isinstance(read.get(name), list | Sparse) else _NBYTES, parts)
            for name, parts in columns.items()
        ]
        sizes = sum((np.fromiter(own, np.int64) for own in by_column), np.zeros(len(bounds) - 1, np.int64)).tolist()
        meter.held = sum(sizes)
        return zip(delivery.batches(columns), sizes, repeat(()))

    def _each_batch(
        self,
        reads: Iterator[Any],
        view: View,
        request: Request,
        pieces: Array,
        bounds: Sequence[int],
        delivery: Delivery,
    ) -> Results:
        """Finish each batch as it is asked for. `reads` gives what the view has for each batch that has rows."""
        enter, deliver_arrays, copies = request.context.meter.enter, delivery.arrays, not delivery.is_cheap
        takes_arrays = self.padding == _PLAIN and self.fitting is None and self._form == "columns"
        for low, high in pairwise(bounds):
            batch = next(reads) if high > low else None
            # Even columns need no padding, unless they are even only by chance.
            if takes_arrays and batch and not request.stacked and (size := _bytes_of_arrays(batch)):
                if copies:
                    enter("deliver", "the framework")
                yield deliver_arrays(batch), size, ()
                continue
            own, own_pieces = request.slice(low, high), pieces[low:high]
            if high > low:
                batch = self._collated(self._prepared(batch, view, own, own_pieces), view, own, own_pieces)
            elif self.function is None:
                batch = self._collated(self._no_rows(view, own), view, own, own_pieces)
            enter("deliver", "the framework")
            yield delivery.batch(batch), size_of(batch), ()

    def _no_rows(self, view: View, request: Request) -> Any:
        if self._form == "columns":
            return view.read_whole(request)
        return view.stand_in(view.read_finished if self._form == "finished" else view.read_rows, request)

    def _prepared(self, read: Any, view: View, request: Request, pieces: Array) -> Any:
        """Refuse nulls, and hold the rows to the lengths that were planned."""
        describe = partial(view.describe, request)
        if self._form == "columns":
            read = refuse(read, describe, to_pad=True)
            if self._packed and request.stacked:
                read = self._as_documents(read, view, request)
        return read if self.fitting is None else self.fitting.fitted(read, pieces, describe, request.stacked)

    def _as_documents(self, read: Batch, view: View, request: Request) -> Batch:
        """Settle which columns are sequences.

        Beside uneven documents, a vector of one size is never a sequence, though this batch's may be as long.
        """
        assert self._packed is not None
        if self._packed.column in request.stacked and isinstance(read.get(self._packed.column), np.ndarray):
            read = view.with_usual_kinds(read, request)
            if isinstance(read[self._packed.column], Ragged):
                request.stacked = set()
        return read

    def _collated(self, read: Any, view: View, request: Request, pieces: Array) -> Any:
        rows = request.rows
        if self._packed:
            padded = self._padded(read, view, request, pieces, [0, len(rows)])
            read = {name: parts[0] for name, parts in padded.items()}
            if self.function is None:
                return read
            read = packed_rows(read)
        if self.padding is None:
            return self._call(read if self._form == "finished" else list(read), view, request)
        setting = self._setting(view, request)
        if self._form == "columns":
            if any(is_nested(read.get(name)) for name in request.stacked):
                return pad_rows(self.padding, to_rows(read), setting)
            return pad_batch(self.padding, read, len(rows), setting)
        if self._form == "rows":
            return pad_rows(self.padding, read, setting, keep=None if len(rows) else 0)
        return pad_finished(self.padding, read if len(rows) else emptied(read), len(rows), setting)

    def _call(self, rows: Any, view: View, request: Request) -> Any:
        assert self.function is not None
        with request.context.calling("collate", self.function):
            try:
                return finished([self.function(rows)])
            except Exception as error:
                error.add_note(f"in collate_fn, on the batch that starts with {view.describe(request, 0)}")
                raise

    def _padded(
        self, read: Batch, view: View, request: Request, pieces: Array, bounds: Sequence[int]
    ) -> Mapping[str, Sequence[Any]]:
        padding, setting = self.padding or Padding(), self._setting(view, request)
        if self._packed:
            return pack_columns(self._packed, padding, read, pieces, bounds, setting)
        return pad_columns(padding, read, bounds, setting)

    def _setting(self, view: View, request: Request) -> Setting:
        context = request.context
        context.meter.enter("collate", "Pad")
        rows = self.batch_size.max_rows or 0 if isinstance(self.batch_size, ByLength) else self.positions
        describe, probed = partial(view.describe, request), partial(view.probed, context)
        return Setting(describe, rows, context.allocate, context.meter, request.stacked, probed)


def _bytes_of_arrays(batch: Batch) -> int:
    """Return the size of a batch that has nothing but plain arrays, and 0 for any other."""
    size = 0
    for column in batch.values():
        if type(column) is not np.ndarray:
            return 0
        size += column.nbytes
    return size


def _padding_in(collate_fn: Any) -> Padding | None:
    """Return the padding that a `collate_fn` stands for, or None if it is a function of the user's."""
    if collate_fn is None:
        return Padding()
    if isinstance(collate_fn, Pad) and type(collate_fn).__call__ is Pad.__call__:
        return padding_of(collate_fn)
    if collate_fn is Pad:
        raise TypeError("collate_fn is the class Pad; give an instance, as in collate_fn=Pad()")
    arguments.function("collate_fn", collate_fn)
    return None


def _encoded_lists(root: View) -> frozenset[str]:
    """Return the encoded columns, less those that are known to be even."""
    encoded, schema = frozenset(vocabularies(root)), root.schema
    return encoded if schema is None else encoded.intersection(name for name in schema if is_ragged(schema[name]))


def _without_empty(bounds: Sequence[int]) -> list[int]:
    return list(dict.fromkeys(bounds))
