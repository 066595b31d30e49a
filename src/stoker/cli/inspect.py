"""`stoker inspect`: what some files hold, and how they would be shuffled."""

import ast
import re
import warnings
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from stoker.arguments import counted, listing, name_of, size_text
from stoker.dataset import build
from stoker.dataset.dataset import Dataset, node_of
from stoker.dataset.layout import choose_order, leaves, poor_mixing
from stoker.order.schedule import Shuffle
from stoker.order.windows import blocks_in_window

_ACCESS = {
    "memory": "held in memory",
    "mapped": "uncompressed, read in place",
    "chunked": "stored in chunks",
    "direct": "any row is read in place",
}


def inspect(
    paths: Annotated[list[str], typer.Argument(metavar="PATH...", help="Files, folders, patterns or URLs.")],
    format: Annotated[str | None, typer.Option(help="The format, if its content does not tell.")] = None,
    column: Annotated[list[str] | None, typer.Option("--column", "-c", help="Only this column. Repeatable.")] = None,
    option: Annotated[
        list[str] | None,
        typer.Option("--option", "-o", metavar="NAME=VALUE", help="An option of the format, such as dtype=float32."),
    ] = None,
    seq_len: Annotated[int | None, typer.Option(help="Read tokens, in rows of this length.")] = None,
    memory: Annotated[str, typer.Option(help="The size of a shuffle window.")] = "256MiB",
) -> None:
    """Show the rows, columns and layout of some data, and the shuffle that would be chosen."""
    shuffle, options = Shuffle(memory), dict(map(_parse_option, option or ()))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            if seq_len is not None:
                dataset = build.tokens(paths, seq_len, **options)
            elif len(paths) == 1 and re.match(r"(sqlite|duckdb|postgres)[\w+]*://", paths[0]):
                dataset = build.sql(paths[0], columns=column or None, **options)
            else:
                dataset = build.open(paths, format=format, columns=column or None, **options)
        except ValueError as error:
            if re.search(r"\b\w+=", str(error)):
                error.add_note("Here, columns=[...] is -c NAME, format= is --format, and any other is -o NAME=VALUE.")
            raise
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    with dataset:
        for label, value in [*_facts(dataset, shuffle), *(("Warning", str(warning.message)) for warning in caught)]:
            table.add_row(label, Text(value))
    Console().print(table)


def _parse_option(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise ValueError(f"an option is written NAME=VALUE, such as dtype=float32, not {text!r}")
    try:
        return name, ast.literal_eval({"true": "True", "false": "False"}.get(value, value))
    except (ValueError, SyntaxError):
        return name, value


def _facts(dataset: Dataset, shuffle: Shuffle) -> list[tuple[str, str]]:
    root = node_of(dataset)
    sources, order = leaves(root), choose_order(root, shuffle)
    files = {file.path: file.size for leaf in sources for file in getattr(leaf.source, "files", ())}
    formats = listing(dict.fromkeys(getattr(leaf.source, "format", None) or name_of(leaf.source) for leaf in sources))
    names = {name: name if name.isprintable() else repr(name) for name in dataset.schema}
    width = max(map(len, names.values()), default=0)
    layout = ", ".join(dict.fromkeys("fetched in blocks" if leaf.remote else _ACCESS[leaf.access] for leaf in sources))
    if len(dataset) and all(leaf.access != "direct" for leaf in sources):
        layout += f"; {size_text(root.blocks.total / len(dataset))} a row, {size_text(root.blocks.total)} in all"
    facts = [
        ("Format", formats + (f", {counted(len(files), 'file')}, {size_text(sum(files.values()))}" if files else "")),
        ("Rows", f"{len(dataset):,}"),
        ("Columns", "\n".join(f"{names[name]:{width}}  {field}" for name, field in dataset.schema.items())),
        ("Layout", layout),
        ("Shuffle", f"{order.mode}: {order.reason}"),
    ]
    if order.mode == "blocks" and (blocks := order.blocks) is not None:
        each = f"{counted(len(blocks), 'block')} of about {counted(blocks.count // len(blocks), 'row')}"
        held = blocks_in_window(blocks, order.memory, 1)
        facts.append(("Blocks", f"{each}; a window of {size_text(order.memory)} holds {held:,}"))
    if warning := poor_mixing(order, 1):
        facts.append(("Warning", warning))
    return facts
