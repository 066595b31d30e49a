import gzip

import pytest

from stoker import DataError
from stoker.sources.text.encoding import utf8_pieces
from stoker.storage.files import File

WESTERN = "Größe;€ 5\r\ncafé “noir”;São João\n"


def text_of(tmp_path, data, encoding=None):
    (tmp_path / "file").write_bytes(data)
    return "".join(piece.decode() for piece in utf8_pieces(File.at(str(tmp_path / "file")), encoding))


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be", "cp1252"]
)
def test_the_usual_encodings_are_found(tmp_path, encoding, pack):
    assert text_of(tmp_path, pack(WESTERN.encode(encoding))) == WESTERN
    assert text_of(tmp_path, pack(WESTERN.encode(encoding)), encoding) == WESTERN


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("before", [(1 << 20) - 3, (2 << 20) - 1, 3_000_000])
def test_the_first_accent_may_come_late_and_across_pieces(tmp_path, encoding, before):
    text = "a" * before + "é" + WESTERN
    assert text_of(tmp_path, text.encode(encoding)) == text


@pytest.mark.parametrize(("text", "encoding"), [("a\n Привет\n", "cp1251"), ("a\n日本語のテキスト\n", "shift_jis")])
def test_another_script_is_not_taken_for_windows_1252(tmp_path, text, encoding):
    with pytest.raises(DataError, match="is not UTF-8: line 2 .*encoding="):
        text_of(tmp_path, text.encode(encoding))
    assert text_of(tmp_path, text.encode(encoding), encoding) == text


@pytest.mark.parametrize("damage", [b"\xe9 x", b"\xc3"])
def test_damaged_utf8_is_not_taken_for_windows_1252(tmp_path, damage):
    with pytest.raises(DataError, match="is not UTF-8: line 3"):
        text_of(tmp_path, WESTERN.encode() + damage)


def test_what_is_not_text_or_not_an_encoding_is_refused(tmp_path):
    assert text_of(tmp_path, b"") == ""
    with pytest.raises(DataError, match="not text"):
        text_of(tmp_path, bytes(range(256)))
    with pytest.raises(ValueError, match="no text encoding 'hex'"):
        text_of(tmp_path, b"a", "hex")
