"""`stoker demo`: a shuffled epoch that is stopped and resumed, beside a loop that fetches one row at a time."""

import json
import tempfile
from itertools import islice
from pathlib import Path
from time import perf_counter
from typing import Annotated

import numpy as np
import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from stoker.columns.arrays import Array
from stoker.dataset import build
from stoker.errors import StokerError
from stoker.loader.loader import Loader
from stoker.messages import size_text

_FEATURES, _BATCH_SIZE = 64, 1024
_PER_ROW_SECONDS = 1.0


def demo(rows: Annotated[int, typer.Option(min=2 * _BATCH_SIZE, help="The rows to make.")] = 1_000_000) -> None:
    """Make a data set, run a shuffled epoch, stop and resume it, and compare its speed with a per-row loop."""
    console = Console(highlight=False, markup=False)
    with tempfile.TemporaryDirectory(prefix="stoker-demo-") as folder:
        files = _make_files(Path(folder), rows)
        size = size_text(sum(path.stat().st_size for path in files.values()))
        console.print(f"Made {rows:,} rows of {_FEATURES} floats and a label in two NPY files, {size}.\n")
        resumed = _stop_and_resume(files, console)
        began = perf_counter()
        with _loader(files) as loader:
            unbroken = [batch["y"] for batch in loader]
        speed = rows / (perf_counter() - began)
        order = np.concatenate(resumed)
        if not np.array_equal(order, np.concatenate(unbroken)) or not np.array_equal(np.sort(order), np.arange(rows)):
            raise StokerError("the resumed epoch differs from an unbroken one; please report this")
        console.print("Each row came once, in the order of an unbroken epoch.\n")
        slow = _per_row_speed(files, rows)
    console.print(f"A loop over rows  {slow:>12,.0f} rows/s")
    console.print(f"Stoker            {speed:>12,.0f} rows/s, {speed / slow:.0f}× as fast", style="bold")


def _make_files(folder: Path, rows: int) -> dict[str, Path]:
    files = {"x": folder / "x.npy", "y": folder / "y.npy"}
    generator = np.random.default_rng(0)
    with files["x"].open("wb") as stream:
        header = {"descr": np.dtype(np.float32).str, "fortran_order": False, "shape": (rows, _FEATURES)}
        np.lib.format.write_array_header_1_0(stream, header)
        for start in range(0, rows, 100_000):
            stream.write(generator.random((min(100_000, rows - start), _FEATURES), np.float32).data)
    np.save(files["y"], np.arange(rows))
    return files


def _loader(files: dict[str, Path]) -> Loader:
    return Loader(build.open(files), _BATCH_SIZE, shuffle=True, rank=0, world_size=1)


def _stop_and_resume(files: dict[str, Path], console: Console) -> list[Array]:
    labels, saved = list[Array](), None
    for title in ("Shuffled epoch", "Resumed       "):
        with _loader(files) as loader:
            if saved is not None:
                loader.load_state_dict(json.loads(saved))
            with Progress(TextColumn(title), BarColumn(), MofNCompleteColumn(), console=console) as progress:
                bar = progress.add_task("", total=len(loader), completed=len(labels))
                for batch in loader if saved else islice(loader, len(loader) // 2):
                    labels.append(batch["y"])
                    progress.advance(bar)
            if saved is None:
                saved = json.dumps(loader.state_dict())
                console.print(f"Stopped, and saved the state as {len(saved)} bytes of JSON for a new loader.")
    return labels


def _per_row_speed(files: dict[str, Path], rows: int) -> float:
    """What a per-row loader does: index each row, then stack them."""
    x, y = (np.asarray(np.load(files[name], mmap_mode="r")) for name in "xy")
    order, done, began = np.random.default_rng(0).permutation(rows), 0, perf_counter()
    while done < rows and perf_counter() - began < _PER_ROW_SECONDS:
        samples = [(x[row], y[row]) for row in order[done : done + _BATCH_SIZE].tolist()]
        features, _ = map(np.stack, zip(*samples, strict=True))
        done += len(features)
    return done / (perf_counter() - began)
