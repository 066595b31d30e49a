"""Who makes a Hugging Face model's batches: the Trainer's collator, or the loader."""

from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers

from stoker.collate.collator import LoaderCollator
from stoker.collate.conventions import IGNORED, LABELS, PAD_VALUES
from stoker.collate.grouping import Packed
from stoker.collate.padding import Padding
from stoker.columns.schema import Schema, is_ragged
from stoker.delivery.base import Delivery
from stoker.engine.builder import BatchBuilder
from stoker.loader.loader import Loader
from stoker.messages import name_of

IDS, MASK = "input_ids", "attention_mask"
LABEL_ALIASES = ("label", "label_ids")
_PADDED_BY_TOKENIZERS = (MASK, "special_tokens_mask")


class TrainerNeeds(NamedTuple):
    """What the Trainer and its model ask of a batch."""

    collator: Any
    arguments: frozenset[str]
    removes_unused: bool
    pad_token_id: int | None
    shifts_labels: bool


class Collation(NamedTuple):
    """The loader to loop over. If there is a `collate`, its batches are lists of rows for that."""

    loader: Loader
    collate: Callable[[list[Any]], Any] | None = None


def collation_for(loader: Loader, needs: TrainerNeeds) -> Collation:
    builder, own, collator = loader._options.builder, loader._options.collator, needs.collator
    stacks = collator is transformers.default_data_collator or type(collator) is transformers.DefaultDataCollator
    if collator is own.function:
        return Collation(loader)
    finished = isinstance(loader.batch_size, Packed) or builder.root.form == "finished"
    if not stacks and not finished and own.padding == Padding():
        rows = BatchBuilder(builder.root, LoaderCollator(builder.root, loader.batch_size, list), Delivery())
        collate = _Collator(needs, stored=builder.root.form == "columns")
        return Collation(loader._copy(builder=rows, output="numpy", device=None), collate)
    # The Trainer makes this collator of its processing_class, which is often given only to be saved with the model.
    tokenizer = getattr(collator, "tokenizer", None)
    if not stacks and collator != transformers.DataCollatorWithPadding(tokenizer):
        raise ValueError(
            f"the Trainer has data_collator={name_of(collator)}, and the loader makes its own batches, with a "
            "collate_fn, Packed or batched=True; leave out one of the two"
        )
    if finished or own.padding is None:
        return Collation(loader)
    # Where the user's code makes the columns, it is run on a few rows, but only for a model that takes tokens.
    schema = loader.dataset.schema if IDS in needs.arguments else builder.root.schema or {}
    padding = _for_labels(schema, _for_tokens(loader, schema, needs, tokenizer))
    if padding == own.padding:
        return Collation(loader)
    (padder := copy(own)).padding = padding
    return Collation(loader._copy(builder=BatchBuilder(builder.root, padder, builder.delivery)))


def _with_value(padding: Padding, name: str, value: int) -> Padding:
    """Return the padding with a value for a column, unless the user has chosen one."""
    if isinstance(padding.value, dict):
        return replace(padding, value={name: value} | padding.value)
    return padding if padding.value else replace(padding, value={name: value})


def _for_tokens(loader: Loader, schema: Schema, needs: TrainerNeeds, tokenizer: Any) -> Padding:
    """Return the padding with the model's padding token, and with a mask that hides it."""
    padding = loader._options.collator.padding or Padding()
    if IDS not in schema or not padding.covers(IDS):
        return padding
    stored_even = loader._options.builder.root.schema is not None and not is_ragged(schema[IDS])
    if stored_even and not padding.changes_even_rows:
        return padding
    theirs = getattr(tokenizer, "pad_token_id", None)
    if (token := needs.pad_token_id if theirs is None else theirs) is not None and token > 0:
        padding = _with_value(padding, IDS, token)
    ours = int(padding.filler(IDS, np.dtype(np.int64))), padding.side
    if theirs is not None and ours != (theirs, tokenizer.padding_side):
        raise ValueError(
            f"the loader pads {IDS} with {ours[0]} on the {ours[1]}, and the Trainer's tokenizer with {theirs} on the "
            f"{tokenizer.padding_side}; leave out the loader's collate_fn, or give Pad the same value and side"
        )
    # With position_ids and no mask, a model looks for several documents in a row.
    if MASK in needs.arguments and schema.keys().isdisjoint((MASK, "position_ids")) and not padding.extras(IDS)[0]:
        padding = replace(padding, mask={IDS: MASK} | (padding.mask if isinstance(padding.mask, dict) else {}))
    return padding


def _for_labels(schema: Schema, padding: Padding) -> Padding:
    """Return the padding with that of `labels` for the columns that the Trainer renames to it."""
    sequences = {name for name, field in schema.items() if field.shape}
    for name in LABEL_ALIASES:
        if name in sequences:
            if padding.value and not isinstance(padding.value, dict):
                padding = replace(padding, value=dict.fromkeys(sequences - {*PAD_VALUES, name}, padding.value))
            padding = _with_value(padding, name, IGNORED)
    return padding


class _Collator:
    """Calls the Trainer's collator as the original does: in the loop's thread, on rows without unused columns."""

    def __init__(self, needs: TrainerNeeds, stored: bool) -> None:
        self._collator, self._shifts_labels = needs.collator, needs.shifts_labels
        self._wanted = needs.arguments if needs.removes_unused else None
        # Collators are written for the rows of `datasets`, and some join a sequence to a list with `+`.
        self._wants_lists = stored or type(self._collator).__module__.startswith("transformers.")

    def __call__(self, rows: list[Any]) -> Any:
        if not isinstance(rows[0], Mapping):
            return self._collator(rows)
        rows = list(map(self._features, rows))
        if type(self._collator) is not transformers.DataCollatorWithPadding:
            return self._collator(rows)
        # A tokenizer pads only what it has made, and fails on labels for each token.
        names = [name for name in PAD_VALUES if name not in _PADDED_BY_TOKENIZERS and _follows_tokens(rows, name)]
        apart = {name: [row.pop(name) for row in rows] for name in names}
        batch = self._collator(rows)
        return {**batch, **{name: self._padded(name, apart[name], len(batch[IDS][0])) for name in names}}

    def _features(self, row: Mapping[str, Any]) -> dict[str, Any]:
        kept = {name: value for name, value in row.items() if self._wanted is None or name in self._wanted}
        return {name: _as_python(value) for name, value in kept.items()} if self._wants_lists else kept

    def _padded(self, name: str, sequences: list[list[int]], width: int) -> Any:
        padded = np.full((len(sequences), width), PAD_VALUES[name])
        left = self._collator.tokenizer.padding_side == "left"
        for row, sequence in zip(padded, sequences, strict=True):
            start = (width - len(sequence)) * left
            row[start : start + len(sequence)] = sequence
            # A causal model would learn to predict the first token from the padding before it.
            if left and name == LABELS and self._shifts_labels:
                row[start : start + 1] = IGNORED
        return torch.from_numpy(padded)


def _follows_tokens(rows: list[dict[str, Any]], name: str) -> bool:
    """Return whether each row has an integer for each of its tokens under this name."""
    return all(
        isinstance(value := row.get(name), list)
        and len(value) == len(row.get(IDS, ()))
        and all(isinstance(item, int) for item in value[:1])
        for row in rows
    )


def _as_python(value: Any) -> Any:
    """Return numbers and sequences of integers as Python's. Signals and images stay arrays."""
    is_number = isinstance(value, np.number | np.bool_)
    is_tokens = isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind in "biu"
    return value.tolist() if is_number or is_tokens else value
