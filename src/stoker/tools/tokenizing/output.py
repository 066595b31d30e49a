"""The output folder: who may write to it, what it has so far, and making the shards appear.

The manifest is replaced only after what it counts is on the disk, and the shards stay in a hidden folder until all are
whole. So a run may die anywhere.
"""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from stoker.errors import DataError
from stoker.messages import listing
from stoker.sources.documents import manifest
from stoker.storage import locks
from stoker.storage.atomic import flush

_WORK = ".stoker-unfinished"
_DRAFT = f".{manifest.NAME}.new"


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Make the folder, and keep other runs out of it."""
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file; give --output a new or empty folder")
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        if locks.take(descriptor) is False:
            raise OSError(f"another stoker tokenize is writing to {folder}; wait for it, or stop it")
        yield
    finally:
        os.close(descriptor)


def load(folder: Path, fresh: dict[str, Any]) -> dict[str, Any]:
    """Return the manifest of the same run that the folder has, or else `fresh`."""
    if not (folder / manifest.NAME).exists():
        names = [name for name in sorted(os.listdir(folder)) if name == _WORK or not name.startswith((".", "lost+"))]
        if names:
            raise FileExistsError(f"{folder} already holds {listing(names, 3)}; give --output a new or empty folder")
        return fresh
    saved = manifest.read(str(folder / manifest.NAME))
    if not saved["finished"] and not saved["shards"]:
        return fresh
    for name in {**saved["options"], **fresh["options"]}:
        if (was := saved["options"].get(name)) != (now := fresh["options"].get(name)):
            raise DataError(
                f"{folder} was made with {name} {was!r}, and this run has {now!r}; use the same options, or give "
                "--output a new folder"
            )
    if saved["inputs"] != fresh["inputs"]:
        raise DataError(
            f"{folder} was made from other inputs, or they have been written to or moved since; give --output a new "
            "folder"
        )
    return saved


def save(folder: Path, content: dict[str, Any]) -> None:
    if (folder / _WORK).exists():
        flush(folder / _WORK)
    (folder / _DRAFT).write_text(json.dumps(content, indent=1) + "\n")
    flush(folder / _DRAFT)
    os.replace(folder / _DRAFT, folder / manifest.NAME)
    flush(folder)


def work_folder(folder: Path) -> Path:
    (folder / _WORK).mkdir(exist_ok=True)
    return folder / _WORK


def publish(folder: Path, shards: int) -> None:
    """Move the shards out of the hidden folder, and remove that. Repeatable."""
    work = folder / _WORK
    for name in (manifest.shard_name(number) + suffix for number in range(shards) for suffix in (".idx", ".bin")):
        match (work / name).exists(), os.path.lexists(folder / name):
            case True, False:
                os.rename(work / name, folder / name)
            case True, True:
                raise FileExistsError(f"{folder / name} is not of this run; move it away, and run the command again")
            case False, False:
                raise DataError(f"{folder / name} is missing; restore it, or give --output a new folder")
    flush(folder)
    for path in work.glob("shard-*"):
        if re.fullmatch(r"shard-\d+\.(bin|idx|ends)", path.name):
            path.unlink()
    with suppress(OSError):  # it has gone already, or holds somebody else's files
        work.rmdir()
