"""The `stoker` command."""

import sys

import typer

from stoker.cli.bench import bench
from stoker.cli.demo import demo
from stoker.cli.inspect import inspect
from stoker.cli.profile import profile
from stoker.cli.tokenize import tokenize
from stoker.errors import StokerError

app = typer.Typer(
    help="Shuffled, padded batches for training loops.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(demo)
app.command()(inspect)
app.command()(profile)
app.command()(tokenize)
app.command()(bench)


def main() -> None:
    try:
        app(prog_name="stoker")
    except (StokerError, OSError, ValueError, TypeError, ImportError) as error:
        print(f"stoker: {error}", *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
        sys.exit(1)
