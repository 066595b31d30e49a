"""A text file as UTF-8, which it is unless the user names another encoding."""

import codecs
import re
from collections.abc import Generator, Iterable, Iterator

from stoker.errors import DataError
from stoker.storage import unpack
from stoker.storage.files import File

_PIECE_BYTES = 1 << 20
_ADVICE = 'name its encoding, as in encoding="cp1252" or encoding="utf-16", or save it as UTF-8'


def codec_name(encoding: object) -> str | None:
    """Return the usual name of an encoding that the user gave."""
    if encoding is None:
        return None
    if not isinstance(encoding, str):
        raise TypeError(f'encoding must be a name such as "utf-8" or "cp1252", not {encoding!r}')
    try:
        "".encode(encoding)
        return codecs.lookup(encoding).name.removesuffix("-sig")
    except LookupError:
        raise ValueError(f'there is no text encoding {encoding!r}; use a name such as "utf-8" or "cp1252"') from None


def stored_pieces(file: File) -> Iterator[bytes]:
    """Yield a file's bytes, unpacked if it is compressed."""
    if packing := unpack.packing_of(file.read(0, 16)):
        yield from unpack.pieces(file, packing)
    else:
        with file.stream() as stream:
            yield from iter(lambda: stream.read(_PIECE_BYTES), b"")


def text_pieces(file: File, encoding: str | None) -> Generator[str, None, None]:
    """Yield the text of a plain or compressed file."""
    yield from decoded(file.path, stored_pieces(file), encoding)


def decoded(path: str, pieces: Iterable[bytes], encoding: str | None) -> Iterator[str]:
    """Yield the text of a file's pieces, without a byte-order mark and with its line ends as they are."""
    codec, lines = encoding or "utf-8", 0
    try:
        for number, text in enumerate(codecs.iterdecode(pieces, codec)):
            if not number and encoding is None:
                _refuse_binary(path, text[:1024])
            lines += text.count("\n")
            yield text if number else text.removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        lines += error.object[: error.start].decode(codec, "replace").count("\n")
        raise DataError(f"line {lines + 1:,} of {path} {undecodable(error, codec)}") from None
    except UnicodeError as error:
        raise DataError(f"{path} is not {codec.upper()} ({error}); pass another encoding=") from None


def undecodable(error: UnicodeDecodeError, codec: str) -> str:
    """Return the words that follow the name of a line which cannot be decoded."""
    return f"is not {codec.upper()}, as it has the byte 0x{error.object[error.start]:02x}; {_ADVICE}"


def _refuse_binary(path: str, head: str) -> None:
    """Zeros are valid UTF-8, so UTF-16 with no mark would pass. Text may have a stray one."""
    if "\0" in head and len(re.findall(r"[\0-\x08]", head)) > min(max(len(head) // 10, 1), 8):
        raise DataError(f"{path} is not text in UTF-8, as it is full of control codes; check the format, or {_ADVICE}")
