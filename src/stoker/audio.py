"""Decoding audio in the loader's threads. Needs the extra `audio`."""

import math
from numbers import Real
from typing import Literal

from stoker import arguments
from stoker.columns.samples import MOST_RATE, libraries
from stoker.views.audio import AudioDecoder, DecodedAudio
from stoker.views.user_code import Step
from stoker.views.view import View

__all__ = ["Decode"]


class Decode(Step):
    """Given to `Dataset.map`, turns a column of WAV, FLAC, Ogg, Opus or MP3 files into float32 samples.

        speech = stoker.open("manifest.jsonl").load("audio", root="clips").map(stoker.audio.Decode(rate=16_000))
        batches = stoker.Loader(speech, stoker.ByLength("duration", max_tokens=60), shuffle=True)

    Each file is resampled to `rate`. Without it, all must have the same rate. `mono` averages the channels, and with
    `mono=False` a row is samples × channels. Rows keep their own lengths, and a `Loader` pads them.

    With `seconds`, only so much of a longer file is decoded: its "start", its "center", or a "random" part, as `crop`
    says. A file that would take more than `max_samples`, over all its channels, is a `DataError`.

    Where each row is a segment of a longer file, `offset` and `duration` name the columns of its start and its length
    in seconds. Rows that have columns of those two names need them, or else `offset=False` for whole files.
    """

    def __init__(
        self,
        column: str = "audio",
        *,
        rate: int | None = None,
        mono: bool = True,
        seconds: float | None = None,
        crop: Literal["start", "center", "random"] = "start",
        offset: str | Literal[False] | None = None,
        duration: str | None = None,
        max_samples: int = 1 << 28,
    ) -> None:
        arguments.column_names("column", [column])
        arguments.one_of("mono", mono, (True, False))
        arguments.one_of("crop", crop, ("start", "center", "random"))
        if rate is not None and arguments.integer("rate", rate, 1) > MOST_RATE:
            raise ValueError(f"rate is in samples a second, and must be at most {MOST_RATE:,}, not {rate:,}")
        if seconds is None:
            if crop != "start":
                raise ValueError(f"crop={crop!r} needs the length of the part, such as seconds=5")
        elif isinstance(seconds, bool) or not isinstance(seconds, Real):
            raise TypeError(f"seconds must be a number, not {seconds!r}")
        elif not 0 < float(seconds) < math.inf:
            raise ValueError(f"seconds must be above 0 and finite, not {seconds}; leave it out for whole files")
        self._decoder = AudioDecoder(
            column,
            None if rate is None else int(rate),
            bool(mono),
            None if seconds is None else float(seconds),
            crop,
            arguments.integer("max_samples", max_samples, 1),
            _segment_columns(offset, duration),
        )
        libraries()

    def after(self, child: View) -> View:
        return DecodedAudio(child, self._decoder)

    def __repr__(self) -> str:
        given = self._decoder
        segment = ", offset={!r}, duration={!r}".format(*given.segment) if given.segment else ""
        return (
            f"Decode({given.column!r}, rate={given.rate}, mono={given.mono}, seconds={given.seconds}, "
            f"crop={given.crop!r}{segment})"
        )


def _segment_columns(
    offset: str | Literal[False] | None, duration: str | None
) -> tuple[str, str] | Literal[False] | None:
    if duration is None and (offset is None or offset is False):
        return offset
    if not isinstance(offset, str) or not isinstance(duration, str):
        raise TypeError(
            'offset and duration go together and name columns, as in offset="offset", duration="duration"; '
            f"they are {offset!r:.80} and {duration!r:.80}"
        )
    return offset, duration
