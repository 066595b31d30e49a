"""Telling sequences from arrays of a fixed size, where the rows of one batch cannot show it."""

from collections.abc import Collection

from stoker.columns.ragged import Ragged
from stoker.columns.schema import Batch, Field, Schema, is_ragged, schema_of
from stoker.errors import DataError


def find_sequences(
    batch: Batch, stacked: Collection[str], named: Collection[str], probed: Schema | None, resizes: bool
) -> set[str]:
    """Return the columns that get Pad's masks and lengths, which are the same in every batch.

    `stacked` are the columns that came from the user's code row by row, and `probed` is what they were like over a
    few fixed rows, if the data could be asked. `resizes` says that Pad changes the width of even sequences too.
    docs/padding.md gives the rule.
    """
    fields = {name: field for name, field in schema_of(batch).items() if field.shape}
    own = {name: (probed or {}).get(name, field) for name, field in fields.items() if name in stacked}
    stored = {name: field for name, field in fields.items() if name not in own}
    known = {*named, *(name for name, field in (stored | (own if probed else {})).items() if is_ragged(field))}
    tokens = {name: field for name, field in (own if known else stored | own).items() if _is_tokens(field)}
    found = known | tokens.keys()
    if not found:
        return set(own)
    if probed:
        found |= {name for name, field in own.items() if field.shape in (one.shape for one in tokens.values())}
    elif not resizes:
        found |= {name for name, field in own.items() if len(field.shape) <= 1 + (field.dtype.kind == "f")}
    for name in own.keys() - found:
        if isinstance(batch[name], Ragged) or (not probed and len(own[name].shape) == 1):
            raise DataError(
                f"Pad cannot tell in every batch whether column {name!r} is a sequence or has a fixed size; "
                "name all the sequences in Pad(columns=[...])"
            )
    return found


def _is_tokens(field: Field) -> bool:
    return len(field.shape) == 1 and field.dtype.kind in "biu"
