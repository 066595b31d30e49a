"""What a member's bytes become, by its extension. The names are WebDataset's, less those whose loading runs code."""

import gzip
import io
import json
from collections.abc import Callable
from typing import Any

from stoker.messages import size_text

MOST_BYTES = 1 << 30


def _integer(data: bytes) -> int:
    number = int(_text(data))
    if not -(2**63) <= number < 2**63:
        raise ValueError("it does not fit int64")
    return number


def _text(data: bytes) -> str:
    return data.decode("utf-8-sig")


def _gunzip(data: bytes) -> bytes:
    plain, stream = io.BytesIO(), gzip.GzipFile(fileobj=io.BytesIO(data))
    while piece := stream.read(1 << 18):
        if plain.tell() + len(piece) > MOST_BYTES:
            raise ValueError(f"it unpacks to over {size_text(MOST_BYTES)}")
        plain.write(piece)
    return plain.getvalue()


_PARSERS: dict[str, Callable[[bytes], Any]] = {
    **dict.fromkeys(("cls", "cls2", "index", "inx", "id"), _integer),
    **dict.fromkeys(("txt", "text", "transcript"), _text),
    **dict.fromkeys(("json", "jsn"), json.loads),
}


def steps_for(extension: str) -> list[Callable[[bytes], Any]]:
    """Return the functions to apply in turn."""
    rest, _, last = extension.rpartition(".")
    if last == "gz" and rest:
        inner = _PARSERS.get(rest.rpartition(".")[2])
        return [_gunzip, inner] if inner else [_gunzip]
    return [_PARSERS[last]] if last in _PARSERS else []


def is_integer(extension: str) -> bool:
    return _integer in steps_for(extension)
