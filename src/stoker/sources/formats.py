"""Which format some files are in, and opening them with it."""

import inspect
import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from functools import cache, partial
from itertools import chain, filterfalse
from typing import Any

from stoker.errors import DataError
from stoker.messages import counted, listing
from stoker.sources.finding.other_formats import other_split
from stoker.sources.finding.selection import Selection, select_files
from stoker.sources.finding.table_logs import refuse_logged_tables
from stoker.sources.format_table import (
    AUDIO,
    BUILT_IN,
    EVERYDAY,
    IMAGES,
    RECORDS,
    UNREADABLE_AUDIO,
    Format,
    format_named,
    format_names,
    format_tiers,
    plugin_formats,
)
from stoker.sources.image_metadata import describing
from stoker.sources.media import MEDIA
from stoker.sources.opened import Opened
from stoker.storage.descriptors import naming_the_limit
from stoker.storage.files import File, exists, is_folder, names_in
from stoker.storage.heads import remembered
from stoker.storage.paths import Paths, find, natural

_HEAD_BYTES = 64
_TFDS_SHARD = re.compile(r"\.tfrecord(-\d+-of-\d+)?$")
_TEXT = re.compile(rb"[^\x00-\x08\x0e-\x1f]*")
_NOTES, _FEW_NOTES = ("json", "text"), 3
# A format's files are far outnumbered by more than so many for each.
_FAR = 10
# Opening these reads only a little of each file, all through `File.read` and `File.recalled`.
_REMEMBERED = ("parquet", "npy", "raw")


def _head(path: str) -> bytes:
    return b"" if is_folder(path) else File.at(path).read(0, _HEAD_BYTES)


def _is_store(folder: str) -> bool:
    return any(format.marks(folder) for format in (*BUILT_IN, *plugin_formats())) and not _is_tfds(folder)


def _is_tfds(folder: str) -> bool:
    """Say whether TensorFlow Datasets wrote a folder. It keeps a dataset_info.json, as Hugging Face does."""
    return exists(os.path.join(folder, "dataset_info.json")) and any(map(_TFDS_SHARD.search, names_in(folder)))


def _is_text(head: bytes) -> bool:
    return bool(head and _TEXT.fullmatch(head))


def _sniffs(format: Format, path: str, head: bytes) -> bool:
    """Say whether a file begins as a format's do. Text is no audio, even if its first column is called "ID3"."""
    return format.sniffs(path, head) and not (format is AUDIO and _is_text(head))


def _detect(path: str) -> Format:
    head = _head(path)
    # A table may begin with the very letters that mark another format, as in "id,name,DUCKS".
    binary = () if _is_text(head) and any(format.suits(path) for format in EVERYDAY) else BUILT_IN
    if found := next((format for format in binary if format.sniffs(path, head)), None):
        return found
    for formats in ([*binary, *plugin_formats()], [*RECORDS, *EVERYDAY]):
        by_content = (format for format in formats if _sniffs(format, path, head))
        if found := next(chain(by_content, (format for format in formats if format.suits(path))), None):
            return found
    raise DataError(
        f"{path} is {'in no format that Stoker knows' if head else 'empty'}. The formats are {format_names()}; "
        'for bare values pass format="raw" with dtype= and shape=, and for tokens use stoker.tokens'
    )


def _choose_in_folder(wanted: Format | None, split: str | None, folder: str, paths: list[str]) -> list[str]:
    """Return the files of one format. A folder often holds notes and metadata too."""
    if wanted and not (wanted.markers or wanted.extensions or wanted.magic or wanted.detect):
        if len(kinds := sorted({os.path.splitext(path)[1] for path in paths})) > 1:
            raise DataError(f"{folder} holds {listing(map(repr, kinds))} files; choose some with a pattern")
        return paths
    first, plugins, *later = [[wanted], []] if wanted else format_tiers()
    tiers = [[*first, *plugins], *later]
    formats = [format for tier in tiers for format in tier]
    sorted_out: dict[Format, list[str]] = {}
    for path in filterfalse(_is_thumbnails, paths):
        format = next((format for format in formats if format.suits(path)), None)
        if format is None:
            head = _head(path)
            format = next((format for format in formats if _sniffs(format, path, head)), None)
        if format:
            sorted_out.setdefault(format, []).append(path)
    if _accompanies_data(sorted_out):
        del sorted_out[AUDIO]
    shares = ({format.name: sorted_out[format] for format in tier if format in sorted_out} for tier in tiers)
    found = next(filter(None, shares), {})
    for name in _NOTES[::-1]:
        others = sum(len(files) for other, files in found.items() if other != name)
        if others and len(found.get(name, ())) <= max(others, _FEW_NOTES):
            found.pop(name, None)
    if len(found) > 1:
        raise DataError(f"{folder} holds {' and '.join(found)} files; choose with format= or a pattern")
    if not found:
        raise DataError(
            f"{folder} holds no {wanted.name if wanted else 'known'} files, only "
            f"{listing(map(os.path.basename, paths), 3)}; check the path, or pass format=, one of {format_names()}"
        )
    name, chosen = found.popitem()
    if AUDIO in sorted_out and name == AUDIO.name:
        _refuse_unreadable_audio(folder, paths, chosen)
    for other, files in sorted_out.items():
        lists = (
            name == "jsonl" and other.name == "json" and any(_head(path).lstrip().startswith(b"[") for path in files)
        )
        if lists or (other.name not in _NOTES and len(files) > _FAR * len(chosen)):
            raise DataError(
                f"{folder} holds {counted(len(files), f'{other.name} file')} beside "
                f'{listing(map(os.path.basename, chosen), 3)}; pass format="{other.name}" or format="{name}" to choose'
            )
        if other.name != name and (file := other_split(folder, chosen, files, split, notes=other.name in _NOTES)):
            raise DataError(
                f"{file} is {other.name}, and is named after a split that the {name} files of {folder} lack; pass "
                f'format="{other.name}" or format="{name}" to choose, and concat the two if both are wanted'
            )
    return chosen


def _refuse_unreadable_audio(folder: str, paths: list[str], chosen: list[str]) -> None:
    if unreadable := [path for path in paths if path.lower().endswith(UNREADABLE_AUDIO)]:
        raise DataError(
            f"{folder} holds {counted(len(unreadable), 'recording')} that soundfile cannot read, such as "
            f"{unreadable[0]}; replace them by FLAC, as ffmpeg can write it, or choose the others with a pattern, "
            f'such as "{folder}/**/*{os.path.splitext(chosen[0])[1]}"'
        )


def _accompanies_data(files: Mapping[Format, list[str]]) -> bool:
    """Say whether a folder's audio lies beside other data, such as its manifest. Notes and album covers are none."""
    others = (format for format in files if format is not AUDIO and format.name not in _NOTES)
    return AUDIO in files and any(
        format is not IMAGES or len(files[AUDIO]) <= _FAR * len(files[IMAGES]) for format in others
    )


def _is_thumbnails(path: str) -> bool:
    """Say whether a file is the Thumbs.db that Windows leaves among pictures, which is no database."""
    return path[-10:].lower() == f"{os.sep}thumbs.db" and not format_named("sqlite").sniffs(path, _head(path))


def _underscored_media(wanted: Format | None, shown: list[str], underscored: Callable[[], list[str]]) -> list[str]:
    """Return files such as `_DSC0001.JPG` or those of the class `_background_`, unless they lie beside other data."""
    listed = cache(underscored)
    return [path for media in MEDIA if wanted in (None, media) for path in _underscored(media, wanted, shown, listed)]


def _underscored(
    media: Format, wanted: Format | None, shown: list[str], underscored: Callable[[], list[str]]
) -> list[str]:
    rivals = 0
    if wanted is None and not any(map(media.suits, shown)):
        formats = [format for tier in format_tiers() for format in tier]
        for path in filterfalse(_is_thumbnails, shown):
            if format := next((format for format in formats if format.suits(path)), None):
                if format not in EVERYDAY:
                    return []
                rivals += 1 if format.name in _NOTES else _FAR
    with suppress(PermissionError):  # another program's unfinished work may be closed to us
        files = list(filter(media.suits, underscored()))
        return files if len(files) > rivals else []
    return []


def open_files(
    paths: Paths, format: str | None, columns: Sequence[str] | None, split: str | None, options: Mapping[str, Any]
) -> tuple[Opened, Selection]:
    """Open the files that `paths` stand for, in natural order."""
    with naming_the_limit():
        return _open_files(paths, format, columns, split, options)


def _open_files(
    paths: Paths, format: str | None, columns: Sequence[str] | None, split: str | None, options: Mapping[str, Any]
) -> tuple[Opened, Selection]:
    wanted = None if format is None else format_named(format)
    tables: set[str] = set()

    def data_among(files: list[str]) -> list[str]:
        """Set aside the files that only describe others."""
        for media in MEDIA.values():
            tables.update(describing(media, files, files))
        return [file for file in _without_sidecars(files) if file not in tables]

    def choose(folder: str, files: list[str]) -> list[str]:
        return _choose_in_folder(wanted, split, folder, files if wanted else data_among(files))

    found = find(paths, choose, _is_store, partial(_underscored_media, wanted))
    if wanted is None:
        found = [one._replace(files=data_among(one.files)) if one.kind == "pattern" else one for one in found]
    chosen = wanted or _detect(min((one.files[0] for one in found), key=natural))
    if chosen.name == "parquet":
        refuse_logged_tables(found)
    opener = chosen.open
    _check_options(chosen.name, opener, list(options))
    parameters = inspect.signature(opener).parameters
    selection = select_files(found, split, images=chosen in MEDIA, inner="split" in parameters)
    if wanted is None and chosen in EVERYDAY:
        _refuse_strays(chosen, selection.files)
    if chosen in MEDIA and options.get("metadata") is None and describing(MEDIA[chosen], tables, selection.files):
        options = {**options, "metadata": True}
    # A plugin that has the option always gets it.
    offered = {
        "columns": columns,
        "folders": selection.folders,
        "split": selection.split if chosen in BUILT_IN else split,
    }
    given = {name: value for name, value in offered.items() if name in parameters}
    # Only `columns` changes which of their bytes are read.
    with remembered(selection.files, (chosen.name, columns)) if chosen.name in _REMEMBERED else nullcontext():
        try:
            return opener(selection.files, **given, **options), selection
        except ValueError:
            if "split" in given and given["split"] is None and split is not None:
                # A file such as `test_run.h5` has matched the split by its name, and may still hold several.
                with suppress(ValueError):
                    return opener(selection.files, **given | {"split": split}, **options), selection
            raise


def _without_sidecars(paths: list[str]) -> list[str]:
    """Leave out `00000.parquet` and `00000_stats.json`, in which img2dataset describes the samples of `00000.tar`."""
    stems = [path.removesuffix(".tar") for path in paths if path.endswith(".tar")]
    sidecars = {stem + ending for stem in stems for ending in (".parquet", "_stats.json")}
    return [path for path in paths if path not in sidecars]


def _refuse_strays(chosen: Format, files: Sequence[str]) -> None:
    """Raise if text files differ in format, as nothing would stop one being parsed as another. JSON's forms agree."""
    others = [format for format in (*BUILT_IN, *EVERYDAY) if {format.name, chosen.name} != {"json", "jsonl"}]
    for path in filterfalse(chosen.suits, files[1:]):
        if (other := next((format for format in others if format.suits(path)), None)) and _detect(path) is not chosen:
            raise DataError(
                f"{files[0]} is {chosen.name} and {path} is {other.name}; open them apart and concat them, "
                "or pass format= if they are alike"
            )


def _check_options(name: str, opener: Callable[..., Opened], given: Sequence[str]) -> None:
    parameters = inspect.signature(opener).parameters.values()
    known = [parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]
    unknown = [option for option in given if option not in known]
    if unknown and not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        raise TypeError(f"the {name} format has no option {unknown[0]!r}; it has {listing(known) or 'none'}")
