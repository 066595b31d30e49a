"""`stoker profile`: how fast the loader is on some data, what limits it, and which setting to change."""

import math
import os
import sys
import tempfile
import time
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn
from rich.text import Text

from stoker.engine.options import Processes
from stoker.messages import counted
from stoker.order.shuffle import Shuffle
from stoker.storage.home import private_folder
from stoker.tools.cli.data import facts_of, facts_table, naming_flags, open_data, parse_options

if TYPE_CHECKING:
    from stoker.tools.report import Run

_DATA, _LOADER = "The data", "The loader"


def _of(panel: str, help: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel=panel, **more)


def profile(
    paths: Annotated[list[str], typer.Argument(metavar="PATH...", help="Files, folders, patterns or URLs.")],
    format: Annotated[str | None, _of(_DATA, "The format, if its content does not tell.")] = None,
    column: Annotated[list[str] | None, _of(_DATA, "Only this column. Repeatable.", "--column", "-c")] = None,
    option: Annotated[
        list[str] | None, _of(_DATA, "An option of the format or the reader.", "--option", "-o", metavar="NAME=VALUE")
    ] = None,
    seq_len: Annotated[int | None, _of(_DATA, "Read tokens, in rows of this length.")] = None,
    reader: Annotated[str | None, _of(_DATA, "A FormatReader of your own.", metavar="MODULE.CLASS")] = None,
    samples_per_file: Annotated[int | None, _of(_DATA, "For a reader that does not count them.")] = None,
    batch_size: Annotated[int, _of(_LOADER, "Rows in a batch.", "--batch-size", "-b", min=1)] = 256,
    shuffle: Annotated[bool, _of(_LOADER, "Whether to shuffle.")] = True,
    memory: Annotated[str | None, _of(_LOADER, "The size of a shuffle window, if not the default.")] = None,
    mode: Annotated[str | None, _of(_LOADER, "The shuffle's mode.", metavar="full|blocks")] = None,
    workers: Annotated[int | None, _of(_LOADER, "Threads, or 0 to work inline.", min=0)] = None,
    processes: Annotated[int | None, _of(_LOADER, "Worker processes, for a reader.", min=1)] = None,
    prefetch: Annotated[str, _of(_LOADER, "Batches to hold ahead, as a size or a count.")] = "256MiB",
    output: Annotated[str, _of(_LOADER, "What batches are made of.", metavar="numpy|torch|jax")] = "numpy",
    device: Annotated[str | None, _of(_LOADER, "Where batches go, such as cuda.")] = None,
    skip_errors: Annotated[int, _of(_LOADER, "Bad rows that an epoch may skip.", min=0)] = 0,
    world_size: Annotated[int, _of(_LOADER, "Time the first of so many ranks.", min=1)] = 1,
    step: Annotated[float, typer.Option(help="Seconds of emulated compute after each batch.", min=0)] = 0,
    seconds: Annotated[float, typer.Option(help="The most time to take, once the data is open.")] = 20,
    tune: Annotated[bool, typer.Option(help="Try other settings too.")] = True,
    out: Annotated[
        Path | None, typer.Option(help="A folder for report.html and trace.json. By default, a new one in the cache.")
    ] = None,
) -> None:
    """Time the loader on some data, and find what limits it and which setting to change."""
    from stoker.tools.profiling.findings import record_of
    from stoker.tools.profiling.settings import Settings
    from stoker.tools.profiling.study import run_study

    if not 0 <= step < seconds < math.inf:
        raise ValueError(f"--seconds must be finite and longer than a step, which is {step:g} s; got {seconds:g}")
    if processes and (workers is not None or not reader):
        raise ValueError("--processes runs a --reader, in place of the threads of --workers; give it with that alone")
    if mode and not shuffle:
        raise ValueError("--mode is a way to shuffle, so it cannot go with --no-shuffle")
    shuffling = Shuffle(memory, mode=mode) if shuffle else None  # type: ignore[arg-type]
    ahead = int(prefetch) if prefetch.isdecimal() else prefetch
    pool = Processes(processes) if processes else workers
    given = Settings(batch_size, shuffling, pool, ahead, output, device, skip_errors, world_size)
    options = parse_options(option, format=format, columns=column, reader=reader, samples_per_file=samples_per_file)
    if "reader" in options:
        # As `python -m` would. It goes last, so that nothing beside the data can stand in for a library.
        sys.path.append(os.getcwd())
    if out is not None:
        out.mkdir(parents=True, exist_ok=True)
    columns = BarColumn(), TaskProgressColumn(), TextColumn("{task.description}", markup=False)
    bar = Progress(
        TextColumn("Profiling"), *columns, console=Console(stderr=True), refresh_per_second=2, transient=True
    )
    with warnings.catch_warnings(record=True) as caught, bar:
        warnings.simplefilter("always")
        task = bar.add_task("opening the data", total=1)

        def watch(done: float, label: str, rate: float) -> None:
            bar.update(task, completed=done, description=f"{label}: {rate:,.0f} rows/s")

        with naming_flags():
            dataset = open_data(paths, options, seq_len)
        with dataset:
            study = run_study(dataset, given, step, seconds, tune, watch)
            hidden = ("Warning",) if shuffle else ("Warning", "Shuffle", "Blocks", "Disk")
            facts = {name: fact for name, fact in facts_of(dataset, shuffling or Shuffle()) if name not in hidden}
            if reader:
                facts["Layout"] = f"{counted(len(dataset), 'sample')}, read by {reader}"
            run = record_of(study, facts, list(dict.fromkeys(str(warning.message) for warning in caught)))
    _show(run, out or _new_folder())


def _new_folder() -> Path:
    return Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=private_folder("profiles")))


def _show(run: "Run", folder: Path) -> None:
    from stoker.tools.report import write_report, write_trace
    from stoker.tools.report.words import plain

    facts = [*run.facts.items(), *(("Warning", warning) for warning in run.warnings)]
    table = facts_table((label, plain(value)) for label, value in facts)
    Console(highlight=False).print(table, "", Text(plain(run.verdict), style="bold"), "", sep="\n")
    for label, write, name in (("Report", write_report, "report.html"), ("Trace", write_trace, "trace.json")):
        write(run, folder / name)
        print(f"{label}: {plain(folder / name)}")
