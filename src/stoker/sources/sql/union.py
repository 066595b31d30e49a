"""One set of columns for several databases: the union of theirs by name, and those of Hive's folders."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial

from stoker.columns.schema import Field, common_field
from stoker.errors import DataError
from stoker.sources.arrow.convert import ArrowType, field_for
from stoker.sources.arrow.partitions import partition_type
from stoker.sources.arrow.unify import Union, spellings
from stoker.sources.sql.source import Output, SqlSource

Folders = Mapping[str, str | None]


def unified(sources: Sequence[SqlSource], folders: Sequence[Folders]) -> list[dict[str, Output]]:
    """Return each source's outputs, which have the same names. A stored column comes before a folder of its name."""
    outputs: list[dict[str, Output]] = [{} for _ in sources]
    for name, holders in _holders(sources).items():
        given = _outputs_of(name, holders)
        absent = Output(next(iter(given.values())).field)
        for source, own, values in zip(sources, outputs, folders, strict=True):
            if source not in given and len(source) and values.get(name) is not None:
                raise DataError(
                    f"{source} has the column {name!r} only as a folder, and other files store it; write them alike, "
                    "or pass partitions=False to leave it null there"
                )
            own[name] = given.get(source, absent)
    keys = dict.fromkeys(key for values in folders for key in values if key not in outputs[0])
    complete = [keys | dict(values) for values in folders]
    for key in keys:
        type = partition_type(key, complete)
        for own, values in zip(outputs, complete, strict=True):
            own[key] = Output(field_for(type), folder=(values[key], type))
    return outputs


def _holders(sources: Sequence[SqlSource]) -> dict[str, dict[SqlSource, str]]:
    """Return the sources that store each column, with their own spelling of its name."""
    holders: dict[str, dict[SqlSource, str]] = {}
    # A writer that had no rows to save often saves the wrong types.
    for source in [source for source in sources if len(source)] or sources[:1]:
        for stored, name in spellings(source.fields, holders).items():
            holders.setdefault(name, {})[source] = stored
    return holders


def _outputs_of(name: str, holders: Mapping[SqlSource, str]) -> dict[SqlSource, Output]:
    as_stored = {source: Output(source.fields[stored], stored) for source, stored in holders.items()}
    types = [source.types[stored] for source, stored in holders.items()]
    # Python objects are not cast. If they do not fit the other files' column, joining the sources says so.
    if any(type is None for type in types):
        return as_stored
    agree = _agree(output.field for output in as_stored.values())
    if agree and (len(set(types)) == 1 or not all(map(_has_struct, types))):
        return as_stored
    union = Union()
    try:
        for source, type in zip(holders, types, strict=True):
            union.add(str(source), name, type)
    except DataError:
        if agree:
            return as_stored
        raise
    field = field_for(union.types[name])
    return {one: Output(field, stored, partial(union.conform, str(one), name)) for one, stored in holders.items()}


def _agree(fields: Iterable[Field]) -> bool:
    """Return whether columns of these fields can follow each other as they are."""
    first, *others = set(fields)
    return all(common_field(first, other) is not None for other in others)


def _has_struct(type: ArrowType) -> bool:
    return "struct<" in str(type)
