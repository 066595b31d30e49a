"""`stoker inspect`: what some data holds, and how it would be shuffled."""

import warnings
from typing import Annotated

import typer
from rich.console import Console

from stoker.order.shuffle import Shuffle
from stoker.tools.cli import choices
from stoker.tools.cli.data import facts_of, facts_table


def inspect(
    paths: choices.Paths = None,
    function: choices.Function = None,
    format: choices.Format = None,
    column: choices.Columns = None,
    option: choices.Options = None,
    seq_len: choices.SeqLen = None,
    reader: choices.Reader = None,
    samples_per_file: choices.SamplesPerFile = None,
    decode: choices.Decode = None,
    image_size: choices.ImageSize = None,
    sample_rate: choices.SampleRate = None,
    memory: Annotated[str | None, typer.Option(help="The size of a shuffle window, if not the default.")] = None,
) -> None:
    """Show the rows, columns and layout of some data, and the shuffle that would be chosen."""
    shuffle = Shuffle(memory)
    data = choices.Choices(
        paths, function, format, column, option, seq_len, reader, samples_per_file, decode, image_size, sample_rate
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        dataset, steps, _ = data.open(to_time=False)
    with dataset:
        facts = [*facts_of(dataset, shuffle, reader), *[("Steps", steps)] * bool(steps)]
    Console().print(facts_table([*facts, *(("Warning", str(warning.message)) for warning in caught)]))
