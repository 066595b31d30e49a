"""`stoker profile`: how fast the loader is on some data, what limits it, and which setting to change."""

import math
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
from stoker.order.shuffle import Shuffle
from stoker.storage.home import private_folder
from stoker.tools.cli import choices
from stoker.tools.cli.data import facts_of, facts_table

if TYPE_CHECKING:
    from stoker.tools.report import Run

_LOADER = "The loader"


def _of(panel: str, help: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel=panel, **more)


def profile(
    paths: choices.Paths = None,
    function: choices.Function = None,
    format: choices.Format = None,
    column: choices.Columns = None,
    option: choices.Options = None,
    seq_len: choices.SeqLen = None,
    reader: choices.Reader = None,
    samples_per_file: choices.SamplesPerFile = None,
    decode: choices.Decode = None,
    image_size: choices.ImageSize = None,
    sample_rate: choices.SampleRate = None,
    batch_size: Annotated[
        int | None, _of(_LOADER, "Rows in a batch. By default 256, or as in your Loader.", "--batch-size", "-b", min=1)
    ] = None,
    shuffle: Annotated[bool, _of(_LOADER, "Whether to shuffle.")] = True,
    memory: Annotated[str | None, _of(_LOADER, "The size of a shuffle window, if not the default.")] = None,
    mode: Annotated[str | None, _of(_LOADER, "The shuffle's mode.", metavar="full|blocks")] = None,
    workers: Annotated[int | None, _of(_LOADER, "Threads, or 0 to work inline.", min=0)] = None,
    processes: Annotated[int | None, _of(_LOADER, "Worker processes, for a reader or your maps.", min=1)] = None,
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
    from stoker.tools.cli.pipelines import encoded_columns
    from stoker.tools.profiling.findings import record_of
    from stoker.tools.profiling.settings import Settings
    from stoker.tools.profiling.study import run_study
    from stoker.tools.profiling.unread import unread_files

    if not 0 <= step < seconds < math.inf:
        raise ValueError(f"--seconds must be finite and longer than a step, which is {step:g} s; got {seconds:g}")
    if processes and (workers is not None or not (reader or function)):
        raise ValueError("--processes runs a --reader or a --dataset, in place of the threads of --workers")
    if mode and not shuffle:
        raise ValueError("--mode is a way to shuffle, so it cannot go with --no-shuffle")
    shuffling = Shuffle(memory, mode=mode) if shuffle else None  # type: ignore[arg-type]
    ahead = int(prefetch) if prefetch.isdecimal() else prefetch
    pool = Processes(processes) if processes else workers
    given = Settings(batch_size or 256, shuffling, pool, ahead, output, device, skip_errors, world_size)
    data = choices.Choices(
        paths, function, format, column, option, seq_len, reader, samples_per_file, decode, image_size, sample_rate
    )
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

        dataset, steps, loader = data.open(to_time=True)
        if loader is not None:
            given = given.batching_as(loader, batch_size)
            steps += ", with your Loader's batching and collate_fn, and this command's other settings"
        with dataset:
            # A collate_fn of the user's may open the files itself.
            unread = {} if given.has_user_collate else unread_files(dataset, encoded_columns(dataset))
            study = run_study(dataset, given, step, seconds, tune, watch)
            usual = shuffling or Shuffle()
            hidden = ("Warning",) if shuffle else ("Warning", "Shuffle", "Blocks", "Disk")
            facts = {name: fact for name, fact in facts_of(dataset, usual, reader) if name not in hidden}
            warned = list(dict.fromkeys(str(warning.message) for warning in caught))
            run = record_of(study, facts, warned, steps, function, unread)
    _show(run, out or _new_folder())


def _new_folder() -> Path:
    return Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=private_folder("profiles")))


def _show(run: "Run", folder: Path) -> None:
    from stoker.tools.report import write_report, write_trace
    from stoker.tools.report.words import plain

    facts = [*run.facts.items(), *(("Warning", warning) for warning in run.warnings)]
    table = facts_table(facts)
    Console(highlight=False).print(table, "", Text(plain(run.verdict), style="bold"), "", sep="\n")
    for label, write, name in (("Report", write_report, "report.html"), ("Trace", write_trace, "trace.json")):
        write(run, folder / name)
        print(f"{label}: {plain(folder / name)}")
