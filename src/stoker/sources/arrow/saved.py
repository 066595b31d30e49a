"""The Arrow files of a folder that Hugging Face's datasets library wrote."""

import json
import os
import re
from typing import Any, NamedTuple

from stoker.errors import DataError
from stoker.sources.finding.splits import ALL, Label, Splits, choose_split
from stoker.storage.files import File, exists, names_in
from stoker.storage.paths import natural


class Saved(NamedTuple):
    paths: list[str]
    columns: list[str] | None = None  # if only some were in use when it was saved


def saved_files(folder: str, split: str | None) -> list[Saved]:
    """Return the files of each split that is wanted."""
    try:
        splits = _saved_files(folder, split)
    except DataError:
        raise
    except (json.JSONDecodeError, UnicodeError, KeyError, TypeError, AttributeError) as error:
        raise DataError(f"{folder} has a damaged JSON file ({error!r:.200}); save the dataset again") from error
    if not all(saved.paths for saved in splits):
        raise DataError(f"{folder} holds a dataset with no Arrow files, and so no rows; check that it is the right one")
    return splits


def _saved_files(folder: str, split: str | None) -> list[Saved]:
    if (splits := _json(folder, "dataset_dict.json")) is not None:
        chosen = _chosen(folder, split, splits["splits"])
        return [saved for name in chosen for saved in _saved_files(os.path.join(folder, name), None)]
    if (state := _json(folder, "state.json")) is None:
        if not (splits := (_json(folder, "dataset_info.json") or {}).get("splits")):
            raise DataError(f"{folder} has no state.json to list its files; save the dataset again, or give the files")
        return [_cached_files(folder, name) for name in _chosen(folder, split, list(splits))]
    if split not in (None, ALL, state.get("_split")):
        raise ValueError(f"{folder} holds one dataset and no split {split!r}; leave out split=")
    if state.get("_indices_data_files"):
        raise DataError(f"{folder} keeps its order in a file apart; load it with datasets 2 or later and save it again")
    columns = None if state.get("_output_all_columns") else state.get("_format_columns")
    return [Saved([os.path.join(folder, entry["filename"]) for entry in state["_data_files"]], columns)]


def _cached_files(folder: str, split: str) -> Saved:
    """Return the library's own cache, where the files of all splits lie beside those that `map` has made."""
    pattern = re.compile(rf"(?!cache-).*-{re.escape(split)}(?:-\d+-of-(\d+))?\.arrow")
    found = [match for name in sorted(names_in(folder), key=natural) if (match := pattern.fullmatch(name))]
    if found and len(found) != int(found[0][1] or 1):
        raise DataError(f"{folder} has {len(found)} of the {int(found[0][1] or 1)} files of {split!r}; fetch it again")
    return Saved([os.path.join(folder, match[0]) for match in found])


def _chosen(folder: str, split: str | None, splits: list[str]) -> list[str]:
    dropped = choose_split(Splits(folder, {name: Label(name) for name in splits}), split)
    return [name for name in splits if name not in dropped]


def _json(folder: str, name: str) -> Any:
    if not exists(path := os.path.join(folder, name)):
        return None
    file = File.at(path)
    return json.loads(file.read(0, file.size))
