"""The `stoker` command."""

import sys

import typer

from stoker.errors import StokerError
from stoker.tools.cli.bench import bench
from stoker.tools.cli.demo import demo
from stoker.tools.cli.inspect import inspect
from stoker.tools.cli.profile import profile
from stoker.tools.cli.tokenize import tokenize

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
