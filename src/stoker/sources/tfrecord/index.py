"""Where a file's records lie, and what they hold: from one pass whose result is kept, or from DALI's index."""

import errno
import json
import logging
import os
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from stoker import _kernels
from stoker.columns.arrays import Array, offsets_of
from stoker.errors import DataError
from stoker.sources.tfrecord.framing import FRAME_BYTES, HEADER_BYTES, MOST_RECORD_BYTES, Shard
from stoker.sources.tfrecord.survey import Tally, tallies_of
from stoker.storage.derived import derived
from stoker.storage.files import File, exists

log = logging.getLogger("stoker")

INDEX_EXTENSIONS = (".idx", ".index", ".tfindex")
_VERSION = 1
_SIZE = np.dtype("<u4")
_PROBES = 16
# With this many malformed records, and fewer sound ones, the rest of the file need not be looked at.
_ENOUGH_MALFORMED = 1000


class Index(NamedTuple):
    sizes: Array  # of the records, with their frames
    tallies: list[Tally]


def index_of(shard: Shard, surveyed: bool, given: str | None) -> Index:
    """With `surveyed` it has tallies, which only a pass can give. `given` is the user's index, or its folder."""
    sizes = None if surveyed or shard.packing else _from_dali(shard, given)
    index = Index(sizes, []) if sizes is not None else _from_cache(shard, surveyed)
    if len(index.sizes):
        largest = int(index.sizes.argmax())
        shard.require_small(int(index.sizes[largest]) - FRAME_BYTES, largest, int(index.sizes[:largest].sum()))
    return index


def _from_cache(shard: Shard, surveyed: bool) -> Index:
    def load(folder: str) -> Index:
        sizes = np.fromfile(os.path.join(folder, "sizes"), _SIZE)
        try:
            with open(os.path.join(folder, "features.json")) as stream:
                tallies = [Tally(*fields) for fields in json.load(stream)]
        except (ValueError, TypeError) as error:
            raise DataError(f"its list of features is damaged ({error})") from error
        if sizes.sum(dtype=np.int64) != shard.plain.size:
            raise DataError(f"it does not fit {shard.file.path}")
        return Index(sizes, tallies)

    return derived(shard.file, "tfrecord", (_VERSION, surveyed), load, lambda folder: _scan(shard, surveyed, folder))


def _scan(shard: Shard, surveyed: bool, folder: str) -> None:
    survey, path = _kernels.Survey(), os.path.join(folder, "sizes")
    with open(path, "wb") as out:
        for data, sizes in shard.runs():
            out.write(sizes.astype(_SIZE).data)
            if surveyed:
                survey.add(data, sizes)
            if survey.overflowed or survey.malformed > max(survey.parsed, _ENOUGH_MALFORMED):
                break
    shard.file.check()
    if survey.overflowed:
        raise DataError(
            f"{shard.file.path} has over 100,000 features, or 16 MiB of their names; name those to read with schema="
        )
    if survey.malformed > survey.parsed:
        record = survey.first_malformed
        place = shard.place(record, int(np.fromfile(path, _SIZE, record).sum()))
        raise DataError(f"{place} is no Example or SequenceExample; pass raw=True to get each record's bytes")
    with open(os.path.join(folder, "features.json"), "w") as stream:
        json.dump(tallies_of(survey), stream)


def _from_dali(shard: Shard, given: str | None) -> Array | None:
    found = False
    for path in filter(exists, _index_paths(shard.file.path, given)):
        if (sizes := _checked(File.at(path), shard.file)) is not None:
            shard.index = path
            return sizes
        found = True
        log.warning("%s is stale, or no index of %s, so it is not used", path, shard.file.path)
    if given is not None and not found:
        raise FileNotFoundError(errno.ENOENT, f"No index of {shard.file.path} is there; check index=", given)
    return None


def _index_paths(path: str, given: str | None) -> Iterator[str]:
    if given is not None and given.endswith(INDEX_EXTENSIONS):
        yield given
        return
    folder, name = os.path.split(path)
    for stem in dict.fromkeys([name, os.path.splitext(name)[0]]):
        yield from (os.path.join(folder if given is None else given, stem + end) for end in INDEX_EXTENSIONS)
    if given is None:  # where DLIO keeps them
        yield os.path.join(os.path.dirname(folder), "index", os.path.basename(folder), f"{name}.idx")


def _checked(index: File, file: File) -> Array | None:
    """Return the sizes, if the lines cover the file exactly and some of them agree with it.

    Reading checks each again.
    """
    if index.size > 2 * file.size:  # a line is never twice as long as its record
        return None
    text = index.read(0, index.size)
    if text.translate(None, b"0123456789 \t\r\n"):
        return None
    numbers = np.fromstring(text, np.int64, sep=" ") if text.strip() else np.empty(0, np.int64)
    starts, sizes = numbers[::2], numbers[1::2]
    if ((sizes < FRAME_BYTES) | (sizes > MOST_RECORD_BYTES + FRAME_BYTES)).any():
        return None
    if not np.array_equal(offsets_of(sizes), np.append(starts, file.size)):
        return None
    probes = np.linspace(0, len(sizes) - 1, min(len(sizes), _PROBES)).astype(np.int64)
    headers = np.empty((len(probes), HEADER_BYTES), np.uint8)
    file.read_ranges(starts[probes], np.full(len(probes), HEADER_BYTES), headers)
    lengths = [_kernels.record_length(header.tobytes()) for header in headers]
    return sizes.astype(_SIZE) if lengths == (sizes[probes] - FRAME_BYTES).tolist() else None
