"""A column of audio files as samples."""

import math
from collections.abc import Collection, Iterable, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Literal, NamedTuple

import numpy as np

from stoker.arguments import require_columns
from stoker.columns import ragged
from stoker.columns.arrays import Allocate, Array
from stoker.columns.ragged import Ragged
from stoker.columns.samples import BadAudio, Opener, Recording
from stoker.columns.schema import Batch, Field, field_of
from stoker.errors import DataError
from stoker.views.file_transform import FileTransform
from stoker.views.request import Context, Request, Turns
from stoker.views.view import View

_FLOAT32, _UINT8 = np.dtype(np.float32), np.dtype(np.uint8)
# The first of so many rows that can be opened says what the others must be like.
_PROBED_ROWS = 16
# One long row says little about the rest, so room for more than this is taken only by doubling.
_SPARE_SAMPLES = 1 << 22
# Manifests round their times, so a segment may end so many seconds after its file does.
_OVERRUN_SECONDS = 0.1


@dataclass(frozen=True)
class AudioDecoder:
    """The arguments of `stoker.audio.Decode`, checked."""

    column: str
    rate: int | None
    mono: bool
    seconds: float | None
    crop: str
    max_samples: int
    # The columns of each row's offset and duration. With False, such columns are known to mean nothing here.
    segment: tuple[str, str] | Literal[False] | None = None

    @property
    def needs_standard(self) -> bool:
        """Whether the files must agree in something that it does not convert."""
        return self.rate is None or not self.mono

    def __call__(self, recording: Recording, generator: "np.random.Generator | None", *times: Any) -> Array:
        first, frames = _segment(recording, *times) if times else (0, recording.frames)
        rate, count, kept = self.rate or recording.rate, frames, None
        if self.seconds is not None:
            kept = max(round(self.seconds * rate), 1)
            count = min(-(-kept * recording.rate // rate), count)
        self._refuse_long(recording, count, rate)
        spare = frames - count
        start = spare // 2 if self.crop == "center" else 0
        if generator is not None:
            start = int(generator.random() * (spare + 1))
        return recording.read(first + start, count, self.mono, rate)[:kept]

    def _refuse_long(self, recording: Recording, count: int, rate: int) -> None:
        after = count * rate // recording.rate * (1 if self.mono else recording.channels)
        if (samples := max(count * recording.channels, after)) > self.max_samples:
            raise BadAudio(
                f"claims {recording.frames / recording.rate:,.0f} seconds, and would take {samples:,} samples, over "
                f"the limit of {self.max_samples:,}; decode a part with seconds=, or pass a greater max_samples"
            )


def _segment(recording: Recording, offset: Any, duration: Any) -> tuple[int, int]:
    """Return a segment's first frame and its number of frames. A null means the file's start, or all that is left."""
    whole = recording.frames / recording.rate
    offset = _seconds("offset", offset, 0.0)
    duration = _seconds("duration", duration, max(whole - offset, 0.0))
    if not duration or offset >= whole or offset + duration > whole + _OVERRUN_SECONDS:
        raise BadAudio(
            f"lasts {whole:,.3f} seconds, and has no segment with the offset {offset:,.10g} and the duration "
            f"{duration:,.10g}; give both in seconds, or pass offset=False if the files are cut already"
        )
    first = round(offset * recording.rate)
    return first, min(round(duration * recording.rate), recording.frames - first)


def _seconds(name: str, value: Any, default: float) -> float:
    if value is None or value is np.ma.masked or (isinstance(value, Real) and math.isnan(value)):
        return default
    if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise BadAudio(f"has the {name} {value!s:.80}, which must be a number of seconds, 0 or more; mend or cast it")
    return float(value)


class _Standard(NamedTuple):
    """The rate and the channels of one row, which the others must share unless they are converted."""

    rate: int
    channels: int
    where: str


class DecodedAudio(FileTransform):
    """Decodes a column of audio files."""

    def __init__(self, child: View, decoder: AudioDecoder) -> None:
        super().__init__(child, decoder, decoder.crop == "random")
        self._decoder = self.recipe = decoder
        self.column = decoder.column
        # The first item counts. The views of all epochs share the list.
        self._standards: list[_Standard] = []
        if child.schema is not None:
            self._require_columns(child.schema)
            self._check(child.schema[self.column])
            if decoder.mono:
                self.schema = child.schema | {self.column: Field(_FLOAT32, (None,))}

    def __str__(self) -> str:
        return f"the decoding of {self.column!r}"

    def after(self, child: View) -> "DecodedAudio":
        return DecodedAudio(child, self._decoder)

    def pruned(self, wanted: frozenset[str]) -> View:
        if self.column not in wanted:
            return self.child.pruned(wanted)
        return self.after(self.child.pruned(wanted.union(self._decoder.segment or ())))

    @property
    def given_rate(self) -> int | None:
        return self._decoder.rate

    def probed_rate(self) -> int | None:
        """Return the rate that its files must have, or None if no file can be read yet."""
        if not self._standards:
            self._find_standard(Context(turns=Turns()))
        return self._standards[0].rate if self._standards else None

    def _require_columns(self, names: Collection[str]) -> None:
        require_columns([self.column, *(self._decoder.segment or ())], names)
        if self._decoder.segment is None and "offset" in names and "duration" in names:
            raise ValueError(
                "the rows have the columns 'offset' and 'duration', so each may be a segment of its file; give Decode "
                'offset="offset", duration="duration" to decode only that, or offset=False to decode whole files'
            )

    def _check(self, field: Field) -> None:
        if not (field.dtype.kind in "OS" and not field.shape) and (field.dtype, len(field.shape)) != (_UINT8, 1):
            raise ValueError(
                f"column {self.column!r} is {field}, and Decode needs the bytes of audio files; name their column, "
                "as in Decode('flac'), and read a column of paths with load first"
            )

    def _apply(self, given: Batch, request: Request) -> Batch:
        self._require_columns(given)
        self._check(field_of(given[self.column]))
        if self._decoder.needs_standard and not self._standards:
            self._find_standard(request.context)
        request.context.meter.enter("transform", self)
        with closing(Opener()) as opener:
            cells = zip(*(given[name] for name in (self.column, *(self._decoder.segment or ()))), strict=True)
            rows = (self._samples(opener, request, place, *row) for place, row in enumerate(cells))
            samples = _end_to_end(rows, len(request.rows), request.context.allocate)
        request.stacked.discard(self.column)
        return given | {self.column: samples}

    def _samples(self, opener: Opener, request: Request, place: int, value: Any, *times: Any) -> Array:
        request.context.check()
        generator = self._generator(request, int(request.ids[place])) if self.random else None
        try:
            with opener.opened(self._contents(value)) as recording:
                if self._decoder.needs_standard:
                    self._require_standard(recording, int(request.rows[place]))
                return self._decoder(recording, generator, *times)
        except BadAudio as error:
            raise DataError(f"column {self.column!r} of {self.describe(request, place)} {error}") from error.__cause__

    def _find_standard(self, context: Context) -> None:
        """Look at the first rows, so that every batch, worker and rank agrees on which rows are the odd ones.

        A stream cannot be read out of turn, so there the first row to be decoded is the standard.
        """
        child, quiet = self.original.children[0], replace(context, seed=0, epoch=0, allocate=np.empty, explains=False)
        for row in range(min(child.count, _PROBED_ROWS) if child.numbering.can_probe else 0):
            with suppress(Exception):  # A bad row fails again in its turn.
                (value,) = child.read(Request.of(np.array([row]), quiet))[self.column]
                with closing(Opener()) as opener, opener.opened(self._contents(value)) as recording:
                    self._standards.append(_Standard(recording.rate, recording.channels, child.locate(row)))
                return

    def _require_standard(self, recording: Recording, row: int) -> None:
        if not self._standards:
            self._standards.append(_Standard(recording.rate, recording.channels, self.locate(row)))
        rate, channels, where = self._standards[0]
        if self._decoder.rate is None and recording.rate != rate:
            raise BadAudio(
                f"has a sample rate of {recording.rate:,} Hz, and {where} has {rate:,} Hz; give Decode one for all, "
                f"as in rate={rate}"
            )
        if not self._decoder.mono and recording.channels != channels:
            raise BadAudio(
                f"has {recording.channels} as its number of channels, and {where} has {channels}; pass mono=True, "
                "or load the two kinds apart"
            )

    def _contents(self, value: Any) -> bytes:
        if isinstance(value, Mapping) and "bytes" in value:  # as Hugging Face stores audio
            value = value.get("path") if value["bytes"] is None else value["bytes"]
        if value is None:
            raise BadAudio("is null; leave such rows out with where, or pass skip_errors to the Loader")
        if isinstance(value, str):
            raise BadAudio(f"holds only a path; read the files first, with load({self.column!r})")
        if not isinstance(value, bytes | bytearray | memoryview) and getattr(value, "dtype", None) != _UINT8:
            raise BadAudio(f"is a {type(value).__name__}; Decode needs the bytes of an audio file")
        return bytes(value)


def _end_to_end(rows: Iterable[Array], count: int, allocate: Allocate) -> Ragged:
    """Copy each of so many rows as it comes, so that its memory serves for the next. The total is not known before."""
    values, offsets = np.empty(0, _FLOAT32), np.zeros(count + 1, np.int64)
    for place, row in enumerate(rows):
        start = int(offsets[place])
        offsets[place + 1] = stop = start + len(row)
        if not place or stop > len(values):
            expected = stop * (count - place - 1) // (place + 1) * 5 // 4
            larger = allocate((stop + min(expected, max(stop, _SPARE_SAMPLES)), *row.shape[1:]), _FLOAT32)
            if start:
                larger[:start] = values[:start]
            values = larger
        values[start:stop] = row
    return ragged.unchecked(values[: offsets[-1]], offsets)
