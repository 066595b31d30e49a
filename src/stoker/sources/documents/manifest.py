"""The JSON file that `stoker tokenize` keeps beside its shards. It says which they are, and whether they are all."""

import json
import os
import re
from collections.abc import Iterable
from typing import Any

from stoker.errors import DataError
from stoker.storage.files import File, exists

# Not `.json`, or a folder with no shards yet would open as a table.
NAME, VERSION = "stoker.manifest", 1
_KEYS = {"finished": bool, "written": bool, "shards": list, "position": list, "options": dict, "inputs": str}


def shard_name(number: int) -> str:
    return f"shard-{number:05}"


def is_manifest(path: str) -> bool:
    return os.path.basename(path) == NAME


def may_list(path: str) -> bool:
    return bool(re.fullmatch(r"shard-\d{5,}\.(bin|idx)", os.path.basename(path)))


def read(path: str) -> dict[str, Any]:
    file = File.at(path)
    try:
        content: dict[str, Any] = json.loads(file.read(0, file.size))
        version = content["version"]
        whole = version != VERSION or all(isinstance(content[key], kind) for key, kind in _KEYS.items())
    except (ValueError, KeyError, TypeError):
        whole = False
    if not whole:
        raise DataError(f"{path} is damaged; copy it again, or tokenize into a new folder")
    if version != VERSION:
        raise DataError(f"{path} is of version {version!r}, and this Stoker knows {VERSION}; upgrade Stoker")
    return content


def shard_paths(path: str) -> list[str]:
    """Return the .bin files of a finished run."""
    content, folder = read(path), os.path.dirname(path)
    if not content["finished"]:
        raise DataError(f"stoker tokenize has not finished {folder}; wait for it, or run the same command to go on")
    return [os.path.join(folder, f"{shard_name(number)}.bin") for number in range(len(content["shards"]))]


def require_finished(folders: Iterable[str]) -> None:
    for folder in folders:
        if exists(path := os.path.join(folder, NAME)):
            shard_paths(path)
