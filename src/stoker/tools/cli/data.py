"""The data that a command is given: its options, opening it, and what can be said of it."""

import ast
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from rich.table import Table
from rich.text import Text

from stoker.dataset import build
from stoker.dataset.dataset import Dataset, view_of
from stoker.engine.scratch import SCRATCH
from stoker.messages import counted, listing, name_of, size_text
from stoker.order.shuffle import Shuffle
from stoker.storage.home import cache_folder
from stoker.views.layout import choose_order, leaves, poor_mixing, strata_in_window
from stoker.views.stream import stream_in

_DATABASE = re.compile(r"(sqlite|duckdb|postgres)[\w+]*://")
# A shell takes the quotes off, so in these what looks like a number is text.
_TEXT_OPTIONS = ("encoding", "field", "key", "names", "null_values", "split", "table")
_ACCESS = {
    "memory": "held in memory",
    "mapped": "uncompressed, read in place",
    "chunked": "stored in chunks",
    "direct": "any row is read in place",
}


def parse_options(texts: Iterable[str] | None, **flags: Any) -> dict[str, Any]:
    """Those of `-o NAME=VALUE`, and the options with a flag of their own that were given."""
    return dict(map(_parse_option, texts or ())) | {name: it for name, it in flags.items() if it not in (None, [])}


def _parse_option(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise ValueError(f"an option is written NAME=VALUE, such as dtype=float32, not {text!r}")
    if value == r"\t":  # a shell leaves it as two characters
        return name, "\t"
    try:
        parsed = ast.literal_eval({"true": "True", "false": "False"}.get(value, value))
    except (ValueError, SyntaxError):
        return name, value
    return name, value if name in _TEXT_OPTIONS and type(parsed) in (int, float) else parsed


def is_database(paths: Sequence[str]) -> bool:
    return any(map(_DATABASE.match, paths))


@contextmanager
def naming_flags() -> Iterator[None]:
    """Messages name Python's arguments, so one that does is told how they are written in a command."""
    try:
        yield
    except ValueError as error:
        if re.search(r"\b\w+=", str(error)):
            error.add_note("Here, columns=[...] is -c NAME, format= is --format, and any other is -o NAME=VALUE.")
        raise


def open_data(paths: Sequence[str], options: Mapping[str, Any], seq_len: int | None = None) -> Dataset:
    """Files, a database, or with `seq_len` rows of tokens."""
    database = is_database(paths)
    if database and len(paths) > 1:
        raise ValueError("give one database URL, and no other path")
    if (seq_len is not None or database) and (unused := sorted(options.keys() & {"format", "reader"})):
        raise ValueError(f"--{unused[0]} is for files of rows, and not for {'a database' if database else 'tokens'}")
    if "reader" in options:
        # As `python -m` would. It goes last, so that nothing beside the data can stand in for a library.
        sys.path.append(os.getcwd())
    if seq_len is not None:
        tokens = build.tokens(paths, seq_len, **{name: it for name, it in options.items() if name != "columns"})
        return tokens.select(options["columns"]) if "columns" in options else tokens
    return build.sql(paths[0], **options) if database else build.open(paths, **options)


def facts_of(dataset: Dataset, shuffle: Shuffle, reader: str | None = None) -> list[tuple[str, str]]:
    root = view_of(dataset)
    has_length = root.numbering.has_length
    sources, order = leaves(root), choose_order(root, shuffle)
    files = {file.path: file.size for leaf in sources for file in leaf.files}
    formats = listing(dict.fromkeys(getattr(leaf.source, "format", None) or name_of(leaf.source) for leaf in sources))
    names = {name: name if name.isprintable() else repr(name) for name in dataset.schema}
    width = max(map(len, names.values()), default=0)
    layout = ", ".join(dict.fromkeys("fetched in blocks" if leaf.remote else _ACCESS[leaf.access] for leaf in sources))
    if reader:
        layout = f"{counted(len(dataset), 'sample')}, read by {reader}"
    elif has_length and len(dataset) and sources and all(leaf.access != "direct" for leaf in sources):
        layout += f"; {size_text(root.blocks.total / len(dataset))} a row, {size_text(root.blocks.total)} in all"
    facts = [
        ("Format", formats + (f", {counted(len(files), 'file')}, {size_text(sum(files.values()))}" if files else "")),
        ("Rows", f"{len(dataset):,}" if has_length else "known only once they are read"),
        ("Columns", "\n".join(f"{names[name]:{width}}  {field}" for name, field in dataset.schema.items())),
        ("Layout", layout),
        ("Shuffle", f"{order.mode}: {order.reason}" if stream_in(root) is None else "within the stream's buffer"),
    ]
    facts = [(label, fact) for label, fact in facts if fact]
    if order.mode == "blocks" and (blocks := order.blocks) is not None:
        each = f"{counted(len(blocks), 'block')} of about {counted(blocks.count // len(blocks), 'row')}"
        held = f"{'holds' if order.spill is None else 'draws from'} {strata_in_window(order, 1):,}"
        facts.append(("Blocks", f"{each}; a window of {size_text(order.memory)} {held}{' places' * bool(order.spill)}"))
    if order.disk:
        why = "since the blocks are too large to mix in memory; Shuffle(disk=...) changes that"
        facts.append(("Disk", f"each rank decodes up to {size_text(order.disk)} into {cache_folder(SCRATCH)}, {why}"))
    if warning := poor_mixing(order, 1):
        facts.append(("Warning", warning))
    return facts


def facts_table(facts: Iterable[tuple[str, str]]) -> Table:
    from stoker.tools.report.words import plain

    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for label, value in facts:
        table.add_row(label, Text(plain(value)))
    return table
