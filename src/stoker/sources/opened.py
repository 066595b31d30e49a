"""What a format opens: one source, or several that follow each other or lie side by side."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from stoker.sources.protocol import Source, file_starts_of, files_of


@dataclass(frozen=True)
class Chain:
    """What a format opens when its files need a source each: their rows, one after another."""

    parts: Sequence["Opened"]
    paths: Sequence[str]  # the first of each part


@dataclass(frozen=True)
class Beside:
    """What a format opens when its columns need a source each: the same rows, side by side."""

    parts: Sequence["Opened"]
    labels: Sequence[str]


Opened: TypeAlias = Source | Chain | Beside


def file_rows(opened: Opened, first: str) -> Iterator[tuple[str, int]]:
    """Yield each file and the number of its rows. `first` is the path of the first."""
    if isinstance(opened, Chain):
        for part, path in zip(opened.parts, opened.paths, strict=True):
            yield from file_rows(part, path)
    elif isinstance(opened, Beside):
        yield from file_rows(opened.parts[0], first)
    elif len(starts := file_starts_of(opened)) > 2:
        paths = getattr(opened, "file_paths", None) or [file.path for file in files_of(opened)]
        yield from zip(paths, np.diff(starts).tolist(), strict=True)
    else:
        yield first, len(opened)
