"""Copying a dataset's parts into one entry, which then reads as fast as if it had been written in one go."""

import os
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from functools import partial
from hashlib import blake2b
from itertools import count, filterfalse

import numpy as np

from stoker.columns.schema import Schema, schema_of
from stoker.dataset.cache.batches import Batching
from stoker.dataset.cache.stock import CLAIM, Holder, Workspace
from stoker.dataset.cache.work import Work, require_same_columns
from stoker.sources.cache.parts import SUFFIX, Joined, Part, PartWriter
from stoker.sources.cache.pieces import Form, Stretch, common_field
from stoker.sources.cache.write import EntryWriter
from stoker.storage.atomic import flush, flush_folder, publish
from stoker.views.flows import FlatMap
from stoker.views.request import Context, Request

# Parts are removed once so many of their bytes are safe in the entry, so the disk never holds much twice.
_SAVE_BYTES = 256 << 20


def join(work: Work, holders: Sequence[Holder], stem: str) -> str:
    """Make an entry of the parts that these holders have, and return its path. The caller holds the lock of `stem`."""
    schema, widened = _schema(work, holders)
    record = work.record()
    with work.stock.locked():
        draft = Workspace(work.stock.family, record)
    with closing(draft):
        _copy(work, holders, EntryWriter(draft.path, schema, work.batching.origins, widened), schema, draft.path)
        flush_folder(draft.path)
        digest = blake2b(ascii(record.before).encode(), digest_size=8).hexdigest()
        with work.stock.locked():
            path = next(filterfalse(os.path.exists, (f"{stem}-{digest}-{number}" for number in count())))
            os.remove(os.path.join(draft.path, CLAIM))
            publish(draft.path, path)
            work.stock.tidy(path, {part.key for part in work.parts})
    return path


def _schema(work: Work, holders: Sequence[Holder]) -> tuple[Schema, list[str]]:
    """Return the columns of the whole dataset, and those in which some part has another type."""
    forms: dict[str, dict[Form, int]] = {}

    def describe(row: int) -> str:
        return f"the batch that starts with {work.batching.root.locate(row)}"

    for task, name, holder in zip(work.tasks, work.parts, holders, strict=True):
        with holder.reading(name.key):
            part = holder.part(name.key)
        if forms and part.rows:
            require_same_columns(forms, part.forms, partial(describe, task.start))
        for column, found in part.forms.items():
            for form, row in found.items():
                forms.setdefault(column, {}).setdefault(form, task.start + row)
    schema = {column: common_field(column, found, describe) for column, found in forms.items()}
    widened = [column for column, found in forms.items() if not all(form.is_kept_by(schema[column]) for form in found)]
    return schema or _schema_of_no_rows(work.batching), widened


def _schema_of_no_rows(batching: Batching) -> Schema:
    """Return the columns that a dataset would have. A flow that keeps nothing may have no way to show them."""
    root = batching.root
    if root.schema is not None:
        return root.schema
    if batching.base.count and not batching.is_stream:
        with suppress(Exception):
            if isinstance(root, FlatMap) and root.child is batching.base:
                return schema_of(batching.run(np.arange(1)).columns)
            return schema_of(root.read_whole(Request.of(np.zeros(0, np.int64), Context())))
    if batching.origins:
        return {}
    return schema_of(root.read_whole(Request.of(np.zeros(0, np.int64), Context())))


def _copy(work: Work, holders: Sequence[Holder], writer: EntryWriter, schema: Schema, folder: str) -> None:
    last = {name.key: at for at, name in enumerate(work.parts)}
    lines, copied = list[Joined](), list[str]()
    for at, (task, name, holder) in enumerate(zip(work.tasks, work.parts, holders, strict=True)):
        start, origin = writer.rows, task.start
        with holder.reading(name.key):
            part = holder.part(name.key)
            for stretch in part.stretches():
                describe = partial(_describe, work.batching, stretch := stretch.shifted(task.start), origin)
                writer.append(_conformed(stretch, schema, describe))
                origin += stretch.rows
            if _is_kept(part, schema):
                lines.append(Joined(name.key, start, part.rows, task.start, name.file, Joined.forms_of(part)))
            else:
                _keep_as_it_is(part, name.key, folder)
        copied += [name.key] if last[name.key] == at else []
        if writer.unsaved_bytes >= _SAVE_BYTES:
            _save(work, writer, lines, copied)
            lines, copied = [], []
    _save(work, writer, lines, copied)


def _describe(batching: Batching, stretch: Stretch, start: int, place: int) -> str:
    where = batching.root.locate(int(stretch.origins["first"][place]) if stretch.origins else start + place)
    return where if batching.is_exact else f"the batch that starts with {where}"


def _conformed(stretch: Stretch, schema: Schema, describe: Callable[[int], str]) -> Stretch:
    columns = {name: stretch.columns[name].to(name, field, describe) for name, field in schema.items()}
    return stretch._replace(columns=columns)


def _is_kept(part: Part, schema: Schema) -> bool:
    return all(form.is_kept_by(schema[name]) for name, forms in part.forms.items() for form in forms)


def _keep_as_it_is(part: Part, key: str, folder: str) -> None:
    """Give an entry the file of a part whose rows it has widened, since a dataset of other shards would not."""
    path = os.path.join(folder, key + SUFFIX)
    with closing(PartWriter(path)) as writer:
        before = 0
        for stretch in part.stretches():
            writer.append(stretch, int(stretch.origins["first"][0]) if stretch.origins else before)
            before += stretch.rows
        writer.finish()
    flush(path)


def _save(work: Work, writer: EntryWriter, lines: Sequence[Joined], copied: Sequence[str]) -> None:
    writer.save(lines)
    with work.stock.locked():
        for holder in work.stock.usable:
            for key in holder.loose.intersection(copied) if holder.is_workspace and holder.verdict == "current" else ():
                with suppress(OSError):
                    os.remove(holder.file_of(key))
