"""The options by which `inspect` and `profile` choose their data."""

from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import typer

from stoker.dataset.dataset import Dataset
from stoker.loader.loader import Loader
from stoker.tools.cli.data import naming_flags, open_data, parse_options


def _option(help: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel="The data", **more)


Paths = Annotated[list[str] | None, typer.Argument(metavar="[PATH]...", help="Files, folders, patterns or URLs.")]
Function = Annotated[
    str | None,
    _option(
        "Your function that returns a dataset or a Loader, in place of paths.", "--dataset", metavar="MODULE:FUNCTION"
    ),
]
Format = Annotated[str | None, _option("The format, if its content does not tell.")]
Columns = Annotated[list[str] | None, _option("Only this column. Repeatable.", "--column", "-c")]
Options = Annotated[
    list[str] | None,
    _option(
        "An option of the format, the reader or your function. Repeatable.", "--option", "-o", metavar="NAME=VALUE"
    ),
]
SeqLen = Annotated[int | None, _option("Read tokens, in rows of this length.")]
Reader = Annotated[str | None, _option("A FormatReader of your own.", metavar="MODULE.CLASS")]
SamplesPerFile = Annotated[int | None, _option("For a reader that does not count them.")]
Decode = Annotated[bool | None, _option("Whether to decode images and audio. By default only profile does.")]
ImageSize = Annotated[int | None, _option("The side of a decoded image, if not 224.", min=1)]
SampleRate = Annotated[int | None, _option("The rate of decoded audio, if not 16000.", min=1)]


class Opened(NamedTuple):
    dataset: Dataset
    steps: str  # what is done to its rows, in words
    loader: Loader | None = None  # if the user's function gave one


@dataclass(frozen=True)
class Choices:
    paths: list[str] | None
    function: str | None
    format: str | None
    columns: list[str] | None
    options: list[str] | None
    seq_len: int | None
    reader: str | None
    samples_per_file: int | None
    decode: bool | None
    image_size: int | None
    sample_rate: int | None

    def open(self, *, to_time: bool) -> Opened:
        """Open the data. Files that are only looked at stay as stored."""
        from stoker.tools.cli import pipelines

        self._check()
        if self.function is not None:
            made = pipelines.called(self.function, parse_options(self.options))
            dataset, loader = (made.dataset, made) if isinstance(made, Loader) else (made, None)
            dataset = dataset.select(self.columns) if self.columns else dataset
            return Opened(dataset, pipelines.steps_of(dataset, "decode it in your function"), loader)
        flags = {"format": self.format, "reader": self.reader, "samples_per_file": self.samples_per_file}
        options = parse_options(self.options, columns=self.columns, **flags)
        with naming_flags():
            dataset = open_data(self.paths or [], options, self.seq_len)
        if self.decode or self.image_size or self.sample_rate or (to_time and self.decode is None):
            return Opened(*pipelines.decoded(dataset, self.image_size, self.sample_rate))
        return Opened(dataset, pipelines.steps_of(dataset, "leave out --no-decode") if to_time else "")

    def _check(self) -> None:
        if bool(self.paths) == (self.function is not None):
            raise ValueError("give either the data's paths, or --dataset MODULE:FUNCTION for a pipeline of your own")
        decoding = {"--image-size": self.image_size, "--sample-rate": self.sample_rate}
        opening = {"--format": self.format, "--seq-len": self.seq_len, "--reader": self.reader}
        opening |= {
            "--samples-per-file": self.samples_per_file,
            "--decode" if self.decode else "--no-decode": self.decode,
        }
        for flag in (flag for flag, value in (opening | decoding).items() if value is not None):
            if self.function is not None:
                raise ValueError(f"{flag} is for paths; --dataset takes the rows as your function gives them")
            if flag in decoding and self.decode is False:
                raise ValueError(f"{flag} is a way to decode, so it cannot go with --no-decode")
