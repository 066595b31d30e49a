"""`stoker tokenize`: text to shards of tokens."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from stoker.messages import counted
from stoker.sources.finding.selection import select_files
from stoker.storage.paths import find, in_natural_order
from stoker.storage.remote.urls import is_url
from stoker.tools.cli.data import is_database, naming_flags, open_data, parse_options
from stoker.tools.tokenizing import inputs, run
from stoker.tools.tokenizing.tokenizer import Tokenizer

_TABLE = re.compile(
    r"\.(jsonl?|ndjson|jsonlines|[ctp]sv|tab|parquet|parq|pq|arrows?|feather|ipc|sqlite3?|db|duckdb|ddb|h5|hdf5|np[yz]"
    r"|tar|tgz|tfrec(ords?)?(-\d+-of-\d+)?)(\.(gz|gzip|bz2|xz|zstd?|lz4))?$",
    re.I,
)


def tokenize(
    paths: Annotated[list[str], typer.Argument(metavar="PATH...", help="Files, folders, patterns, or a database URL.")],
    tokenizer: Annotated[
        str, typer.Option("--tokenizer", "-t", help="A name on the Hugging Face hub, a tokenizer.json, or its folder.")
    ],
    output: Annotated[str, typer.Option(metavar="FOLDER", help="A new or empty folder, or that of a stopped run.")],
    document: Annotated[
        str | None, typer.Option(help="What a document is in text files: file (the default), line or paragraph.")
    ] = None,
    column: Annotated[
        str | None, typer.Option("--column", "-c", help="Read a table or a store, with a document in each row of this.")
    ] = None,
    keep_nulls: Annotated[
        bool, typer.Option("--keep-nulls", help="Make an empty document of each null in the column.")
    ] = False,
    format: Annotated[str | None, typer.Option(help="The format, if its content does not tell.")] = None,
    option: Annotated[
        list[str] | None,
        typer.Option("--option", "-o", metavar="NAME=VALUE", help="An option of the format, such as encoding=cp1251."),
    ] = None,
    eod: Annotated[
        str | None, typer.Option(help="The token that ends each document, or its id. By default the tokenizer's own.")
    ] = None,
    no_eod: Annotated[bool, typer.Option("--no-eod", help="End documents with no token.")] = False,
    add_special_tokens: Annotated[
        bool, typer.Option("--add-special-tokens", help="Add the tokenizer's own marks, such as <s> or CLS.")
    ] = False,
    dtype: Annotated[
        str | None, typer.Option(help="uint8, uint16, int32 or int64. By default uint16 if it fits, and else int32.")
    ] = None,
    shard_tokens: Annotated[int, typer.Option(min=1, help="Start a new shard after this many.")] = run.SHARD_TOKENS,
) -> None:
    """Turn text into token shards in Megatron's format. If it is stopped, run it again to go on."""
    if eod is not None and no_eod:
        raise ValueError("--eod and --no-eod contradict each other; pass one")
    folder = _output_folder(output, paths)
    with naming_flags(), _opened(paths, document, column, keep_nulls, format, parse_options(option)) as source:
        loaded = Tokenizer(tokenizer, not no_eod if eod is None else eod, add_special_tokens)
        columns = BarColumn(), TaskProgressColumn(), TextColumn("{task.fields[tokens]:,} tokens"), TimeRemainingColumn()
        with Progress(TextColumn("Tokenizing"), *columns, console=Console(stderr=True), refresh_per_second=4) as bar:
            task = bar.add_task("", total=source.total, tokens=0)
            made = run.tokenize(
                source, loaded, folder, dtype, shard_tokens, lambda done, n: bar.update(task, completed=done, tokens=n)
            )
            documents, tokens = (sum(shard[key] for shard in made["shards"]) for key in ("documents", "tokens"))
            bar.update(task, completed=source.total, tokens=tokens)
    print(
        f"{output} has {counted(documents, 'document')} and {counted(tokens, 'token')} of {made['options']['dtype']} "
        f"in {counted(len(made['shards']), 'shard')}."
    )
    if loaded.eod is not None:
        print(f"Each document ends with {loaded.inner.id_to_token(loaded.eod)!r}, which is {loaded.eod}.")


def _output_folder(output: str, paths: list[str]) -> Path:
    if is_url(output):
        raise ValueError("--output must be a local folder; copy it to the store once it is finished")
    folder = Path(output).expanduser()
    for path in paths:
        if not is_url(path) and folder.resolve().is_relative_to(Path(path).expanduser().resolve()):
            raise ValueError(f"{output} is inside the input {path}; give --output a folder elsewhere, or use a pattern")
    return folder


@contextmanager
def _opened(
    paths: list[str],
    document: str | None,
    column: str | None,
    keep_nulls: bool,
    format: str | None,
    options: dict[str, Any],
) -> Iterator[inputs.Inputs]:
    if column is None:
        if is_database(paths) or format not in (None, "text"):
            raise ValueError("pass --column NAME to say which column has the text; stoker inspect lists them")
        yield _text_files(paths, document or "file", format == "text", options)
        return
    if document is not None:
        raise ValueError("with --column each row is a document; leave --document out")
    with open_data(paths, options | parse_options(None, format=format, columns=[column])) as dataset:
        # The sources do not tell in which order their files were listed.
        order = () if paths == in_natural_order(paths) else (paths,)
        yield inputs.TextColumn(dataset, column, (format, sorted(options.items()), *order), keep_nulls)


def _text_files(paths: list[str], document: str, forced: bool, options: dict[str, Any]) -> inputs.TextFiles:
    if unknown := options.keys() - {"encoding", "split"}:
        raise ValueError(
            f"text files have no option {min(unknown)!r}, only encoding and split; for a table pass --column"
        )
    found = select_files(find(paths, lambda folder, below: below), options.get("split")).listed
    if not forced and (table := next(filter(_TABLE.search, found), None)):
        raise ValueError(
            f"{table} is a table by its name; pass --column NAME for the text in it, --format text to take it as "
            "it stands, or a pattern that leaves it out"
        )
    return inputs.TextFiles(found, document, options.get("encoding"))
