"""`stoker inspect`: what some files hold, and how they would be shuffled."""

import warnings
from typing import Annotated

import typer
from rich.console import Console

from stoker.order.shuffle import Shuffle
from stoker.tools.cli.data import facts_of, facts_table, naming_flags, open_data, parse_options


def inspect(
    paths: Annotated[list[str], typer.Argument(metavar="PATH...", help="Files, folders, patterns or URLs.")],
    format: Annotated[str | None, typer.Option(help="The format, if its content does not tell.")] = None,
    column: Annotated[list[str] | None, typer.Option("--column", "-c", help="Only this column. Repeatable.")] = None,
    option: Annotated[
        list[str] | None,
        typer.Option("--option", "-o", metavar="NAME=VALUE", help="An option of the format, such as dtype=float32."),
    ] = None,
    seq_len: Annotated[int | None, typer.Option(help="Read tokens, in rows of this length.")] = None,
    memory: Annotated[str | None, typer.Option(help="The size of a shuffle window, if not the default.")] = None,
) -> None:
    """Show the rows, columns and layout of some data, and the shuffle that would be chosen."""
    shuffle, options = Shuffle(memory), parse_options(option, format=format, columns=column)
    with warnings.catch_warnings(record=True) as caught, naming_flags():
        warnings.simplefilter("always")
        dataset = open_data(paths, options, seq_len)
    with dataset:
        facts = [*facts_of(dataset, shuffle), *(("Warning", str(warning.message)) for warning in caught)]
    Console().print(facts_table(facts))
