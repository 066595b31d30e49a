"""A loader's batches as the arguments of a Hugging Face model, and the sums of an evaluation."""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object

from stoker import messages
from stoker.collate.conventions import IGNORED, LABELS
from stoker.collate.padding import VALID
from stoker.columns.arrays import Indices
from stoker.delivery.tensors import to_torch
from stoker.trainers._checks import is_flow, length_of, refuse_indexing
from stoker.trainers._flows import evaluation
from stoker.trainers._gather import gather_rows
from stoker.trainers._order import rows_by_step
from stoker.trainers._rows import cut, filling_of, made_up_row, present
from stoker.trainers._run import END, Run
from stoker.trainers._transformers_collate import IDS, LABEL_ALIASES, MASK, Collation
from stoker.trainers.accelerate import _Batches

# Models take these through **kwargs, so their signatures do not show that they are used.
_BOUNDARIES = frozenset({"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"})
UNNAMED = _BOUNDARIES | {"position_ids", "use_cache", "shift_labels"}


class StandIn(dict[str, Any]):
    """Return a made-up row for a rank that has none: models fail on no rows, and other ranks wait for its step."""

    @classmethod
    def like(cls, batch: Mapping[str, Any]) -> "StandIn":
        return cls({name: made_up_row(value) for name, value in batch.items() if name not in _BOUNDARIES})

    def unlabelled(self) -> dict[str, Any]:
        names = self.keys() & {LABELS, "shift_labels"}
        return self | {name: torch.full(self[name].shape, IGNORED, device=self[name].device) for name in names}


def _height(batch: Mapping[str, Any]) -> int:
    return next(len(value) for value in batch.values() if getattr(value, "ndim", 0))


class Inputs:
    """Turns a batch into a model's arguments. `wanted` is their names, or None for any."""

    def __init__(self, collation: Collation, wanted: frozenset[str] | None) -> None:
        self.loader, self._collate = collation
        self._wanted, self._latest = None if self._collate else wanted, None
        padding = self.loader._options.collator.padding
        self._mask = padding and padding.extras(IDS)[0]

    def __call__(self, batch: Any) -> Any:
        if batch is None or (self._collate and not batch):
            if self._latest is None and self._collate and length_of(self.loader) is not None:
                self([self.loader.dataset[0]])
            elif self._latest is None and self._collate and is_flow(self.loader):
                self([next(iter(self.loader.dataset))])
            return StandIn.like(present(self._latest))
        if self._collate:
            batch = self._collate(batch)
        if not isinstance(batch, Mapping):
            raise TypeError(
                f"the Trainer needs dicts of the model's arguments, and a batch is a {type(batch).__name__}"
            )
        inputs = to_torch(dict(batch))
        if filling := filling_of(inputs, self.loader):
            del inputs[VALID]
            if filling[0] < filling[1] and not _BOUNDARIES.isdisjoint(inputs):
                raise ValueError("the rows of fill_batch cannot be taken out of cu_seqlens; leave fill_batch out")
            inputs = cut(inputs, *filling)
        for alias in LABEL_ALIASES:
            if alias in inputs and LABELS not in inputs and not self._collate:
                inputs[LABELS] = inputs.pop(alias)
        if self._mask in inputs and MASK not in inputs and MASK in (self._wanted or ()):
            inputs[MASK] = inputs[self._mask]
        if self._wanted is not None:
            inputs = {name: value for name, value in inputs.items() if name in self._wanted}
        if not inputs:
            raise ValueError(
                f"the model takes none of the columns {messages.listing(map(repr, batch))}; "
                "rename them as its arguments, or pass remove_unused_columns=False"
            )
        self._latest = inputs
        return inputs if _height(inputs) else StandIn.like(inputs)


class Training:
    """The Trainer takes as many batches as it has left of the epoch. A stream has no end, but for max_steps."""

    def __init__(self, run: Run, inputs: Inputs) -> None:
        self.run, self.dataset, self._inputs = run, run.loader.dataset, inputs
        self.before: tuple[int, Any] = -1, None  # the latest step whose batches were fetched, and the state before them

    def __len__(self) -> int:
        return len(self.run.loader) if self.run.length is None else self.run.length

    def __getitem__(self, index: int) -> Any:
        refuse_indexing()

    def __iter__(self) -> Iterator[Any]:
        return map(self._inputs, islice(iter(self.run.next, END), self.run.length))


class Evaluation(_Batches):
    def __init__(self, accelerator: Any, inputs: Inputs, tensor_parallel: int) -> None:
        inputs.loader.set_epoch(0)
        super().__init__(accelerator, inputs.loader, tensor_parallel)
        self._inputs = inputs
        self.predicts = False

    def shuffled_rows(self) -> Indices | None:
        """Return the numbers of the rows that all ranks gather, if they come out of order. All must call it."""
        if (steps := rows_by_step(self._loader)) is None:
            return None
        ranks = gather_object([] if self.repeats else [steps])
        rows: Indices = np.concatenate([part for step in zip(*ranks, strict=True) for part in step])
        return rows if (np.diff(rows) < 0).any() else None

    def _delivered(self, batch: Any) -> Any:
        return self._inputs(batch)

    def _source(self) -> Iterator[Any]:
        return evaluation(self._loader)


class Scores:
    """Averages one evaluation's loss over all labels, and gathers its outputs without any made-up row."""

    def __init__(self, shifts_labels: bool, repeats: bool) -> None:
        self._shifts_labels, self._repeats = shifts_labels, repeats
        self._all_rows = 0
        self._total: Any = 0.0
        self._count: Any = 0.0
        self._rows = 0
        self._weight: Any = 0
        self._loss: Any = None

    def begin(self, inputs: Mapping[str, Any]) -> None:
        self._rows = self._weight = 0 if isinstance(inputs, StandIn) else _height(inputs)
        self._all_rows += self._rows
        labels = inputs.get("shift_labels", inputs.get(LABELS))
        if self._rows and labels is not None and not labels.is_floating_point():
            shifted = self._shifts_labels and "shift_labels" not in inputs and labels.ndim > 1
            self._weight = int((labels[..., 1:] if shifted else labels).ne(IGNORED).sum())

    def add(self, loss: Any) -> None:
        self._loss = loss
        if loss is not None and self._weight:
            self._total += float(loss) * self._weight
            self._count += self._weight

    def gather(self, values: Any) -> Any:
        # The loss comes first, repeated for the batch size of the arguments, which is not the loader's.
        if self._loss is not None:
            values, self._loss = self._loss.repeat(self._rows), None
        return gather_rows(values, None if self._rows else (0, 1), repeats=self._repeats)

    def rows(self) -> int:
        """Return how many rows the models of all ranks have been given. All must call it."""
        return sum(gather_object([0 if self._repeats else self._all_rows]))

    def mean_loss(self, device: Any) -> float:
        total, count = gather_rows(torch.tensor([[self._total, self._count]], device=device), None).sum(0)
        return float(total / count)
