"""The samples of an audio file that is in memory, through soundfile and soxr."""

import io
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np

from stoker.arguments import need
from stoker.columns.arrays import Array

MOST_RATE = 2_000_000
# libsndfile gives this as the length of a stream that does not state one.
_UNKNOWN_FRAMES = 2**63 - 1
# A program that writes to a pipe cannot go back to state the size, so it states nearly the most that it can.
_OPEN_SIZES = (range(0x7EFF_0000, 0x7F01_0000), range(0x7FFF_0000, 0x8001_0000), range(0xFFFF_0000, 1 << 32))
# Some programs count a WAV file's header in the size of its samples.
_HEADER_BYTES = 64
_MP3_FRAME = 1152
# An MP3 frame may keep its bits in those before it, which libsndfile does not read when it seeks.
_MP3_LEAD = 32 * _MP3_FRAME
_LONGEST_VORBIS_BLOCK = 8192
_SKIPPED_FRAMES = 1 << 16


class BadAudio(Exception):
    """Its message ends a sentence that begins with the row's place."""


@cache
def libraries() -> tuple[Any, Any]:
    """Return soundfile and soxr."""
    return need("soundfile", "audio", "soundfile soxr"), need("soxr", "audio", "soundfile soxr")


class Recording:
    """An open file, of which only the header has been read."""

    def __init__(self, file: Any, data: bytes, scratch: Callable[[int], Array]) -> None:
        self._file, self._data, self._scratch = file, data, scratch
        self.rate: int = file.samplerate
        self.channels: int = file.channels
        self.frames: int = file.frames
        if self.rate > MOST_RATE:
            raise BadAudio(f"claims {self.rate:,} samples a second, over the limit of {MOST_RATE:,}; replace the file")
        if self.frames == _UNKNOWN_FRAMES:
            raise BadAudio("does not state its length, as when it was written to a pipe; encode it again, to a file")
        if self._lacks_its_end():
            raise BadAudio("is cut short; copy or write it again")
        if not self.frames and self._hides_samples():
            raise BadAudio(
                "states that it has no samples, though some follow, as when a recorder was stopped before it closed "
                "the file; mend it, as with sox --ignore-length"
            )

    def _hides_samples(self) -> bool:
        """Say whether a WAV file's empty chunk of samples is followed by something other than a chunk."""
        rest = self._data.partition(b"data\0\0\0\0")[2] if self._data.startswith(b"RIFF") else b""
        is_chunk = re.match(rb"[\w ]{4}", rest) and int.from_bytes(rest[4:8], "little") + 8 <= len(rest)
        return bool(rest) and not is_chunk

    def _lacks_its_end(self) -> bool:
        """libsndfile reads what there is of most kinds of file, and says only in its log that more should follow."""
        if self._data.startswith(b"OggS"):
            return bool(re.search("lacks an end-of-stream bit.\nOgg ?: Junk after", self._file.extra_info))
        if self._data.startswith(b"RIFF") and int.from_bytes(self._data[4:8], "little") + 8 != len(self._data):
            for stated, found in re.findall(r"data : (\d+) \(should be (\d+)\)", self._file.extra_info):
                return _falls_short(int(stated), int(found))
        elif self._file.format in ("AIFF", "AU", "CAF", "RF64", "W64"):
            sizes = re.findall(
                r"(?:SSND|Data Size|data|riff|Riff size) +: (\d+) \(should be (\d+)\)", self._file.extra_info
            )
            return any(_falls_short(int(stated), int(found)) for stated, found in sizes)
        return False

    def read(self, start: int, count: int, mono: bool, rate: int) -> Array:
        """Return so many frames at another rate, as float32 frames × channels, or with `mono` as their mean.

        The next file that is read may overwrite them.
        """
        first = max(self._safe_start(start), 0) if start else 0
        room = self._scratch((start - first + count) * self.channels).reshape(-1, self.channels)
        samples = self._fill(first, room)[start - first :]
        if mono:
            samples = _mixed_down(samples)
        if rate != self.rate and len(samples):
            samples = libraries()[1].resample(samples, self.rate, rate)
        return samples

    def _safe_start(self, start: int) -> int:
        """Return where to seek to, so that the samples from `start` on are those of the whole file."""
        if self._file.format == "MP3":
            return start - _MP3_LEAD
        if self._file.subtype == "OPUS":  # Its decoder takes a while to settle.
            return start - self.rate // 2
        if self._file.subtype == "VORBIS":  # A seek into the last page lands in the wrong place.
            return min(start, self.frames - _frames_in_last_page(self._data) - _LONGEST_VORBIS_BLOCK)
        return start

    def _fill(self, start: int, out: Array) -> Array:
        """Return the part of `out` that is filled. It is one read, as soundfile's seeks between reads harm an MP3."""
        if not self._file.seekable():  # as in the GSM of telephone recordings
            for first in range(0, start, _SKIPPED_FRAMES):
                self._file.read(min(_SKIPPED_FRAMES, start - first), "int16")
        elif start:
            self._file.seek(start)
        samples: Array = self._file.read(out=out)
        if len(samples) < len(out) and not self._may_lack(len(out) - len(samples)):
            raise BadAudio(
                f"is cut short, with {start + len(samples):,} of the {self.frames:,} samples that its header "
                "claims; copy or write it again"
            )
        return samples

    def _may_lack(self, frames: int) -> bool:
        """The length of an MP3 is an estimate, unless its first frame has a Xing or an Info tag."""
        if self._file.format != "MP3":
            return False
        data, first = self._data, 0
        if data.startswith(b"ID3"):
            first = 10 + sum(byte << 7 * place for place, byte in enumerate(reversed(data[6:10])))
        return frames <= 2 * _MP3_FRAME or not re.search(b"Xing|Info", data[first : first + 64])


class Opener:
    """Opens audio files one after another, in one thread, until it is closed.

    From a `BytesIO` soundfile takes the GIL for every few kilobytes, and waits each time for a training loop that holds
    it. From a descriptor it decodes a whole file without. Only Linux has descriptors for plain memory. One serves for
    all the files, as does one array for their samples, because new pages are slow to touch.
    """

    def __init__(self) -> None:
        self._descriptor = os.memfd_create("stoker-audio") if hasattr(os, "memfd_create") else None
        self._floats = np.empty(0, np.float32)

    def _scratch(self, size: int) -> Array:
        if size > len(self._floats):
            self._floats = np.empty(size + size // 4, np.float32)
        return self._floats[:size]

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)

    @contextmanager
    def opened(self, data: bytes) -> Iterator[Recording]:
        """Open a file. Whatever is wrong with it, now or as it is read, is a `BadAudio`."""
        soundfile = libraries()[0]
        if not data:
            raise BadAudio("is empty; restore the file, or pass skip_errors to the Loader")
        try:
            with soundfile.SoundFile(self._as_file(data)) as file:
                yield Recording(file, data, self._scratch)
        except soundfile.LibsndfileError as error:
            if data[4:8] == b"ftyp" or data.startswith(b"\x1a\x45\xdf\xa3"):
                raise BadAudio("is MP4, M4A or WebM, which soundfile cannot read; convert it to FLAC") from error
            raise BadAudio(
                f"is damaged, cut short, or not WAV, FLAC, Ogg, Opus or MP3 ({error.error_string.rstrip('.')}); "
                "replace it, or pass skip_errors to the Loader"
            ) from error

    def _as_file(self, data: bytes) -> int | io.BytesIO:
        """Return what soundfile is to read and to close. Some versions close a bad file even if told not to."""
        if self._descriptor is None:
            return io.BytesIO(data)
        written = 0
        while written < len(data):
            written += os.pwrite(self._descriptor, memoryview(data)[written:], written)
        os.ftruncate(self._descriptor, len(data))
        os.lseek(self._descriptor, 0, os.SEEK_SET)
        return os.dup(self._descriptor)


def _falls_short(stated: int, found: int) -> bool:
    return stated > found + _HEADER_BYTES and not any(stated in sizes for sizes in _OPEN_SIZES)


def _frames_in_last_page(ogg: bytes) -> int:
    """Each page states how many frames there are up to its end, or -1 if no packet ends in it."""
    ends, page = list[int](), len(ogg)
    while len(ends) < 2 and (page := ogg.rfind(b"OggS\0", 0, page)) >= 0:
        if (end := int.from_bytes(ogg[page + 6 : page + 14], "little", signed=True)) >= 0:
            ends.append(end)
    return max(ends[0] - ends[-1], 0) if ends else 0


def _mixed_down(samples: Array) -> Array:
    """Return the mean of the channels. Adding whole columns is several times as fast as `mean` along a short axis."""
    if (channels := samples.shape[1]) == 1:
        return samples[:, 0]
    total: Array = samples[:, 0] + samples[:, 1]
    for channel in range(2, channels):
        total += samples[:, channel]
    total /= channels
    return total
