"""The Arrow files of a folder that Hugging Face's datasets library wrote."""

import json
import os
import re
from typing import Any, NamedTuple

from stoker.errors import DataError
from stoker.messages import listing
from stoker.storage.files import File, exists, names_in
from stoker.storage.paths import natural


class Saved(NamedTuple):
    paths: list[str]
    columns: list[str] | None = None  # if only some were in use when it was saved


def saved_files(folder: str, split: str | None) -> Saved:
    try:
        saved = _saved_files(folder, split)
    except DataError:
        raise
    except (json.JSONDecodeError, UnicodeError, KeyError, TypeError, AttributeError) as error:
        raise DataError(f"{folder} has a damaged JSON file ({error!r:.200}); save the dataset again") from error
    if not saved.paths:
        raise DataError(f"{folder} holds a dataset with no Arrow files, and so no rows; check that it is the right one")
    return saved


def _saved_files(folder: str, split: str | None) -> Saved:
    if (splits := _json(folder, "dataset_dict.json")) is not None:
        return _saved_files(os.path.join(folder, _chosen(folder, split, splits["splits"])), None)
    if (state := _json(folder, "state.json")) is None:
        return _cached_files(folder, split)
    if split is not None and split != state.get("_split"):
        raise ValueError(f"{folder} holds one dataset and no split {split!r}; leave out split=")
    if state.get("_indices_data_files"):
        raise DataError(f"{folder} keeps its order in a file apart; load it with datasets 2 or later and save it again")
    columns = None if state.get("_output_all_columns") else state.get("_format_columns")
    return Saved([os.path.join(folder, entry["filename"]) for entry in state["_data_files"]], columns)


def _cached_files(folder: str, split: str | None) -> Saved:
    """The library's own cache, where the files of all splits lie beside those that `map` has made."""
    if not (splits := (_json(folder, "dataset_info.json") or {}).get("splits")):
        raise DataError(f"{folder} has no state.json to list its files; save the dataset again, or give the files")
    split = _chosen(folder, next(iter(splits)) if split is None and len(splits) == 1 else split, list(splits))
    pattern = re.compile(rf"(?!cache-).*-{re.escape(split)}(?:-\d+-of-(\d+))?\.arrow")
    found = [match for name in sorted(names_in(folder), key=natural) if (match := pattern.fullmatch(name))]
    if found and len(found) != int(found[0][1] or 1):
        raise DataError(f"{folder} has {len(found)} of the {int(found[0][1] or 1)} files of {split!r}; fetch it again")
    return Saved([os.path.join(folder, match[0]) for match in found])


def _chosen(folder: str, split: str | None, splits: list[str]) -> str:
    if split not in splits:
        problem = "holds splits" if split is None else f"has no split {split!r}"
        raise ValueError(f"{folder} {problem}; choose with split=, one of {listing(map(repr, splits), 30)}")
    return split


def _json(folder: str, name: str) -> Any:
    if not exists(path := os.path.join(folder, name)):
        return None
    file = File.at(path)
    return json.loads(file.read(0, file.size))
