"""Text is UTF-8 unless `encoding=` says otherwise, in every format."""

import gzip
import json

import pytest

import stoker
from stoker import DataError

POLISH = ["Warszawa i okolice", "Wrocław"]
SHAPES = {
    "a.csv": lambda cells: "text\n" + "".join(f"{cell}\n" for cell in cells),
    "a.txt": lambda cells: "".join(f"{cell}\r\n" for cell in cells),
    "a.jsonl": lambda cells: "".join(f'{{"text": "{cell}"}}\n' for cell in cells),
    "a.json": lambda cells: json.dumps([{"text": cell} for cell in cells], ensure_ascii=False, indent=1),
}


@pytest.fixture
def read(tmp_path):
    def read(name, data, **options):
        (tmp_path / name).write_bytes(data)
        return stoker.open(tmp_path / name, **options)[:]["text"]

    return read


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("saved", ["utf-8", "utf-8-sig"])
def test_utf8_needs_no_option_with_or_without_a_mark(read, name, pack, saved):
    for encoding in (None, "UTF8", "utf-8-sig"):
        assert read(name, pack(SHAPES[name](POLISH).encode(saved)), encoding=encoding) == POLISH


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("encoding", ["cp1250", "utf-16", "utf-16-be", "utf-32-le"])
def test_another_encoding_is_never_guessed(read, name, pack, encoding):
    data = pack(SHAPES[name](POLISH).encode(encoding))
    with pytest.raises(DataError, match=f"{name} is not .*UTF-8.*encoding="):
        read(name, data)
    assert read(name, data, encoding=encoding) == POLISH


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_even_a_short_file_in_utf16_is_refused_and_its_mark_is_dropped(read, encoding):
    with pytest.raises(DataError, match="encoding="):
        read("a.txt", "a\n".encode(encoding))
    assert read("a.txt", "\ufeffa\n".encode(encoding), encoding=encoding) == ["a"]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("before", [(1 << 16) - 1, (1 << 20) - 1, 3_000_000])
def test_the_first_accent_may_come_late_and_across_pieces(read, pack, before):
    lines = ["a" * (before - 1), "é"]
    assert read("a.txt", pack("\n".join(lines).encode())) == lines
    with pytest.raises(DataError, match="line 2 of .*a.txt is not UTF-8, as it has the byte 0xe9.*encoding="):
        read("a.txt", pack("\n".join(lines).encode("cp1252")))


@pytest.mark.parametrize(("data", "encoding"), [(b"a\n\x81", "cp1252"), (b"a\0", "utf-16"), (b"a\0b", "utf-16-le")])
def test_a_wrong_encoding_names_the_file(read, data, encoding):
    with pytest.raises(DataError, match=f"a.txt is not {encoding.upper()}.*encoding="):
        read("a.txt", data, encoding=encoding)


def test_what_is_not_an_encoding_is_refused(read):
    with pytest.raises(ValueError, match="no text encoding 'hex'"):
        read("a.txt", b"a", encoding="hex")
