"""What is done to a command's rows: by the user's own function, or by the usual decoding of images and audio."""

import os
import pkgutil
import re
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from stoker.dataset.dataset import Dataset
from stoker.loader.loader import Loader
from stoker.messages import name_of
from stoker.tools.profiling.settings import functions_of
from stoker.tools.profiling.unread import some_rows

_IMAGE_SIZE, _SAMPLE_RATE = 224, 16_000
# A batch of whole recordings might not fit in memory.
_MOST_SECONDS = 30
# How the files of each kind begin.
_SIGNATURES = {
    "images": rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|II\*\0|MM\0\*|BM....\0\0\0\0|P[1-6]\s+[\d#]"
    rb"|....ftypavi[fs]|\0\0\0\x0cjP  |\xffO\xffQ",
    "audio": rb"RIFF....WAVE|RF64|fLaC|OggS|ID3[\2-\4]|\xff[\xe2\xe3\xf2\xf3\xfa\xfb]",
}


def called(name: str, arguments: Mapping[str, Any]) -> Dataset | Loader:
    """Return the dataset or the loader that `module:function` or `file.py:function` makes."""
    module, _, function = name.rpartition(":")
    folder = os.getcwd()
    if module.endswith(".py"):
        path = Path(module).resolve(strict=True)
        folder, module = str(path.parent), path.stem
    if not all(part.isidentifier() for part in f"{module}.{function}".split(".")):
        raise ValueError(f"--dataset is written MODULE:FUNCTION, such as train:make_dataset, not {name!r}")
    sys.path.insert(0, folder)  # as Python does for the user's own script
    with _placing_errors(name):
        try:
            made = pkgutil.resolve_name(f"{module}:{function}")
        except AttributeError as error:
            if error.name not in function.split("."):
                raise
            raise ImportError(f"{error}; name a function there that returns a dataset") from None
        if callable(made):
            made = made(**arguments)
        elif arguments:
            raise TypeError(f"-o gives arguments to a function, and {name} is a {name_of(made)}")
    if isinstance(made, Loader):
        made.close()
        return made
    if hasattr(made, "dataset") and hasattr(made, "batch_size"):
        raise TypeError(f"{name} gave another library's loader; return its dataset, or a stoker.Loader")
    if made is None or (
        isinstance(made, list | tuple) and any(isinstance(part, Dataset | Loader) for part in made[:1])
    ):
        raise TypeError(f"{name} gave {'None' if made is None else 'several datasets'}; it must return one dataset")
    return Dataset(made)


@contextmanager
def _placing_errors(name: str) -> Iterator[None]:
    """Note the line of the user's code, since the command prints the usual errors without a traceback."""
    try:
        yield
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if frame.filename not in (__file__, pkgutil.__file__)]
        lines = [f", at line {one.lineno} of {one.filename}" for one in own if "importlib" not in one.filename]
        error.add_note(f"in --dataset {name}{lines[0] if lines else ', which is looked for in the current folder'}")
        raise


def decoded(dataset: Dataset, image_size: int | None, sample_rate: int | None) -> tuple[Dataset, str]:
    """Return the dataset with its images and its audio decoded as training usually has them, and say so in words."""
    found, steps = encoded_columns(dataset), []
    for flag, given, kind in (("--image-size", image_size, "images"), ("--sample-rate", sample_rate, "audio")):
        if given is not None and kind not in found.values():
            raise ValueError(f"{flag} is for {kind}, and no column holds any; leave it out")
    for name, kind in found.items():
        if kind == "images":
            from stoker import images

            size = image_size or _IMAGE_SIZE
            dataset = dataset.map(images.Decode(name, size=size, crop="random", flip=True))
            steps.append(f"decoding {name!r} to random {size} × {size} crops")
        else:
            from stoker import audio

            rate = sample_rate or _SAMPLE_RATE
            dataset = dataset.map(audio.Decode(name, rate=rate, seconds=_MOST_SECONDS, offset=False))
            steps.append(f"decoding {name!r} to clips of at most {_MOST_SECONDS} s at {rate:,} Hz")
    return dataset, _in_words(steps)


def steps_of(dataset: Dataset, remedy: str) -> str:
    """Say which functions a dataset runs, and whether it leaves files in its rows that a model could not take."""
    words = _in_words(functions_of(dataset))
    left = [f"the {kind} in {name!r}" for name, kind in encoded_columns(dataset).items()]
    return f"{words}, without decoding {' or '.join(left)} ({remedy})" if left else words


def _in_words(steps: list[str]) -> str:
    return f"reading, {', '.join(steps)}, and batching" if steps else "reading and batching"


def encoded_columns(dataset: Dataset) -> dict[str, str]:
    """Return the columns whose first or last rows hold the bytes of images or of audio, each with that kind."""
    return {name: kind for name, values in some_rows(dataset).items() for kind in map(_kind_of, values) if kind}


def _kind_of(value: Any) -> str | None:
    content = value.get("bytes") if isinstance(value, Mapping) else value  # as Hugging Face stores a file
    if not isinstance(content, bytes):
        return None
    return next((kind for kind, signature in _SIGNATURES.items() if re.match(signature, content, re.DOTALL)), None)
