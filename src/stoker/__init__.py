"""Shuffled, padded batches for training loops, read in place at the speed of the storage.

    data = stoker.open("train/*.parquet")
    for batch in stoker.Loader(data, batch_size=256, shuffle=True):
        x, y = batch["x"], batch["y"]

`open` makes a `Dataset` of files, and a `Loader` delivers it in batches. See `help(stoker.open)` and
`help(stoker.Loader)`.

The public API is the names here, and the modules `audio`, `compat`, `formats`, `images`, `ray`, `readers`,
`testing` and `trainers`. Every other module is private.
"""

from typing import TYPE_CHECKING

from stoker.collate.grouping import ByLength, Packed
from stoker.collate.pad import Pad
from stoker.columns.ragged import Ragged
from stoker.columns.schema import Batch, Field
from stoker.dataset.build import concat, from_arrays, from_iterable, sql, tokens
from stoker.dataset.build import open as open
from stoker.dataset.build import zip as zip
from stoker.dataset.dataset import Dataset
from stoker.dataset.mixing import mix
from stoker.engine.options import Processes
from stoker.engine.stats import Stats
from stoker.errors import DataError, StateError, StokerError, StokerWarning, WorkerError
from stoker.loader.loader import Loader
from stoker.loader.token_reader import TokenReader
from stoker.order.shuffle import Shuffle
from stoker.sources.protocol import Source

if TYPE_CHECKING:
    from stoker.views.plugins.reader import FormatReader

__version__ = "0.3.0"

# `open` and `zip` are left out, so that `from stoker import *` cannot hide the built-ins.
__all__ = [
    "Batch",
    "ByLength",
    "DataError",
    "Dataset",
    "Field",
    "FormatReader",
    "Loader",
    "Packed",
    "Pad",
    "Processes",
    "Ragged",
    "Shuffle",
    "Source",
    "StateError",
    "Stats",
    "StokerError",
    "StokerWarning",
    "TokenReader",
    "WorkerError",
    "concat",
    "from_arrays",
    "from_iterable",
    "mix",
    "sql",
    "tokens",
]


def __getattr__(name: str) -> object:
    if name in ("audio", "compat", "formats", "images", "ray", "readers", "testing", "trainers"):
        from importlib import import_module

        return import_module(f"stoker.{name}")
    if name == "FormatReader":
        from stoker.views.plugins.reader import FormatReader

        return FormatReader
    raise AttributeError(f"module 'stoker' has no attribute {name!r}")
