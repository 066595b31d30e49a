import struct
from itertools import accumulate, chain

import numpy as np
import pytest
import torch

import stoker
from stoker import DataError, Loader, Ragged
from stoker.dataset.dataset import view_of
from stoker.testing import check_source
from tests.sources.test_tokens import rows_of
from tests.support import corpus

CODES = {"u1": 1, "i2": 3, "i4": 4, "i8": 5, "u2": 8}


def documents(count, vocabulary=65_536):
    chance = np.random.default_rng(count)
    return [chance.integers(vocabulary, size=length).tolist() for length in chance.integers(0, 30, count)]


def joined(rows):
    return list(chain.from_iterable(rows))


def write_megatron(prefix, sequences, dtype="u2", boundaries=None, modes=False):
    lengths, count = list(map(len, sequences)), len(sequences)
    boundaries = range(count + 1) if boundaries is None else boundaries
    starts = [np.dtype(dtype).itemsize * start for start in accumulate(lengths, initial=0)][:-1]
    np.array(joined(sequences), dtype).tofile(f"{prefix}.bin")
    with open(f"{prefix}.idx", "wb") as stream:
        stream.write(b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, CODES[dtype], count, len(boundaries)))
        stream.write(struct.pack(f"<{count}i{count + len(boundaries)}q", *lengths, *starts, *boundaries))
        stream.write(bytes(count * modes))


def write_datatrove(path, rows, width=2, loss=False, name="gpt2"):
    tokens = np.array(joined(rows), f"u{width}")
    tokens.tofile(path)
    np.array(list(accumulate(map(len, rows))), "u8").tofile(f"{path}.index")
    path.with_suffix(".ds.metadata").write_text(f"{name}|{width}\n{len(tokens)}\n1.00 kT")
    if loss:
        (tokens % 3 == 0).tofile(f"{path}.loss")


def patch(path, offset, content):
    data = bytearray(path.read_bytes())
    data[offset : offset + len(content)] = content
    path.write_bytes(data)


@pytest.mark.parametrize(("dtype", "vocabulary"), [("u1", 256), ("u2", 65_536), ("i4", 200_000), ("i8", 999)])
def test_megatron_shards_as_documents_and_as_rows(tmp_path, dtype, vocabulary):
    shards = [documents(count, vocabulary) for count in (40, 7, 90)]
    for number, shard in zip((1, 2, 10), shards, strict=True):
        write_megatron(tmp_path / f"part.{number}", shard, dtype, modes=number == 2)
    (tmp_path / "manifest.json").write_text("{}")
    (tmp_path / "README.txt").write_text("notes")
    check_source(stoker.open(tmp_path), {"tokens": Ragged.from_rows(joined(shards), dtype)})
    check_source(stoker.tokens(tmp_path, 8, vocab_size=vocabulary), rows_of(list(map(joined, shards)), 8, 8))


@pytest.mark.parametrize("name", ["a.b.bin", "a.b.idx", "a.*", "", "*", "a.b"])
def test_every_way_to_name_a_megatron_pair_reads_it_once(tmp_path, name):
    write_megatron(tmp_path / "a.b", rows := documents(20))
    assert stoker.tokens(tmp_path / name, 5)[:]["inputs"].tolist() == rows_of([joined(rows)], 5, 5)["inputs"].tolist()
    if name != "a.b":
        assert stoker.open(tmp_path / name)[:]["tokens"].tolist() == rows


def test_an_index_beside_a_file_does_not_change_its_saved_states(tmp_path):
    write_megatron(tmp_path / "a", documents(20))
    with Loader(stoker.tokens(iter([tmp_path / "a"]), 5), 2, shuffle=True) as loader:
        state = loader.state_dict()
    (tmp_path / "a.idx").write_text("another program's")
    with Loader(stoker.tokens(tmp_path, 5, dtype="uint16"), 2, shuffle=True) as loader:
        assert loader.state_dict() == state


def test_sentences_are_joined_and_an_empty_shard_has_no_rows(tmp_path):
    write_megatron(tmp_path / "a", [])
    write_megatron(tmp_path / "b", [[1], [2, 3], [4], [5, 6]], boundaries=[0, 2, 2, 4])
    data = stoker.open(tmp_path)
    assert data[:]["tokens"].tolist() == [[1, 2, 3], [], [4, 5, 6]]
    assert view_of(data).locate(2) == f"document 2 of {tmp_path}/b.bin"


def test_the_corpus():
    index = corpus("tokens/meg-gpt2-openwebtext_text_document.idx")
    ids, lengths = np.fromfile(index.with_suffix(".bin"), "u2"), np.fromfile(index, "i4", 1000, offset=34)
    assert (len(ids), lengths.min(), lengths.max()) == (1_361_845, 193, 21_809)
    check_source(stoker.open(index), {"tokens": Ragged(ids, np.append(0, lengths.cumsum()))})
    check_source(stoker.tokens(index.with_suffix(""), 4096, vocab_size=5000), rows_of([ids], 4096, 4096))
    with pytest.raises(DataError, match="nanogpt.* has no .idx"):
        stoker.open(index.parent)


@pytest.mark.parametrize(
    ("offset", "content", "message", "rows_too"),
    [
        (9, b"\2", "version 2", True),
        (17, b"\6", "dtype code 6", True),
        (17, b"\4", "describes 18 bytes of int32 tokens, and .*a.bin has 12", True),
        (18, b"\xff" * 8, "header for 18,446,744,073,709,551,615 sequences", True),
        (34, b"\1", "sequence 1 does not follow", False),
        (34 + 36 + 8, b"\3", "do not cover its 3 sequences", False),
    ],
)
def test_a_damaged_megatron_index(tmp_path, offset, content, message, rows_too):
    write_megatron(tmp_path / "a", [[1, 2], [3], [4, 5, 6]])
    patch(tmp_path / "a.idx", offset, content)
    for read in [stoker.open, lambda path: stoker.tokens(path, 2)][: 1 + rows_too]:
        with pytest.raises(DataError, match=message):
            read(tmp_path)


def test_a_megatron_pair_that_is_cut_short_or_incomplete(tmp_path):
    write_megatron(tmp_path / "a", documents(9))
    with pytest.raises(DataError, match=r"a\.idx says uint16, and dtype says int32; leave dtype out"):
        stoker.tokens(tmp_path, 2, dtype="int32")
    whole = (tmp_path / "a.idx").read_bytes()
    for size in (9, 20, 34, len(whole) - 1):
        (tmp_path / "a.idx").write_bytes(whole[:size])
        with pytest.raises(DataError, match=r"a\.idx has a Megatron header"):
            stoker.open(tmp_path)
    (tmp_path / "a.idx").write_bytes(whole)
    data = stoker.open(tmp_path)
    (tmp_path / "a.bin").write_bytes(b"xx")
    with pytest.raises(DataError, match=r"a\.bin had .* bytes when it was opened"):
        data[:]
    (tmp_path / "a.bin").rename(tmp_path / "b.bin")
    with pytest.raises(DataError, match=r"a\.bin is missing"):
        stoker.tokens(tmp_path / "a", 2)
    with pytest.raises(DataError, match=r"b\.bin is not a \.bin with a Megatron \.idx"):
        stoker.open(tmp_path / "b.bin", format="megatron")
    with pytest.raises(DataError, match=r"a\.idx has no \.bin"):
        stoker.tokens(tmp_path, 1, dtype="u1")


@pytest.mark.parametrize(("width", "loss", "pattern"), [(2, False, ""), (4, True, "*"), (2, True, "*.ds")])
def test_datatrove_shards_as_documents_and_as_rows(tmp_path, width, loss, pattern):
    shards = [documents(count, 60_000 * (width - 1)) for count in (40, 7, 90)]
    for number, shard in enumerate(shards):
        write_datatrove(tmp_path / f"00{number}_web.ds", shard, width, loss, "Unknown Tokenizer|2")
    (tmp_path / "web.ds.metadata").write_text("gpt2|2\n999\n999 T")
    tokens = Ragged.from_rows(joined(shards), f"u{width}")
    masks = {"loss_mask": Ragged(tokens.values % 3 == 0, tokens.offsets)} if loss else {}
    check_source(stoker.open(tmp_path / pattern), {"tokens": tokens, **masks})
    check_source(stoker.tokens(tmp_path / pattern, 8, stride=9), rows_of(list(map(joined, shards)), 8, 9))


def test_datatrove_needs_only_one_file_that_gives_the_width(tmp_path):
    write_datatrove(path := tmp_path / "a.ds", [[70_000, 2], [3]], 4)
    for metadata in ("gpt2\n3\n3 T", "gpt2|4\r\n3\r\n3 T", None):
        (tmp_path / "a.ds.metadata").write_text(metadata) if metadata else (tmp_path / "a.ds.metadata").unlink()
        assert stoker.open(path)[:]["tokens"].tolist() == [[70_000, 2], [3]]
        assert stoker.tokens(path, 2)[0]["inputs"].tolist() == [70_000, 2]
    (tmp_path / "a.ds.index").unlink()
    assert stoker.tokens(path, 2, dtype="u4")[0]["inputs"].tolist() == [70_000, 2]
    with pytest.raises(DataError, match="pass dtype="):
        stoker.tokens(path, 2)
    with pytest.raises(DataError, match=r"no \.index beside it"):
        stoker.open(path)


@pytest.mark.parametrize(
    ("suffix", "content", "message"),
    [
        ("", bytes(4), "describes 3 tokens of 2 bytes, and .* has 4 bytes"),
        (".metadata", b"gpt2|4\n3\n", "describes 3 tokens of 4 bytes"),
        (".metadata", b"", "does not give a tokenizer and a count"),
        (".index", bytes(9), "no whole number of 8-byte ends"),
        (".index", struct.pack("<2Q", 1, 2), "do not cover the 3 tokens"),
        (".index", struct.pack("<2Q", 2**63, 3), "do not cover the 3 tokens"),
        (".loss", bytes(2), "has 2 bytes for the 3 tokens"),
    ],
)
def test_datatrove_files_that_disagree(tmp_path, suffix, content, message):
    write_datatrove(tmp_path / "a.ds", [[1, 2], [3]])
    (tmp_path / f"a.ds{suffix}").write_bytes(content)
    with pytest.raises(DataError, match=message):
        stoker.open(tmp_path)


def test_a_mask_in_only_some_shards_must_be_left_out(tmp_path):
    write_datatrove(tmp_path / "a.ds", [[1, 2]], loss=True)
    write_datatrove(tmp_path / "b.ds", [[3]])
    with pytest.raises(DataError, match="has the column 'loss_mask'"):
        stoker.open(tmp_path)
    assert stoker.open(tmp_path, columns="tokens")[:]["tokens"].tolist() == [[1, 2], [3]]


def test_torch_gets_the_stored_dtype_and_a_cast_keeps_large_ids(tmp_path):
    write_megatron(tmp_path / "a", [[40_000, 65_535], [7]])
    data = stoker.open(tmp_path)
    (batch,) = Loader(data, 2, output="torch")
    assert batch["tokens"].dtype == torch.uint16 and batch["tokens"].long().tolist() == [[40_000, 65_535], [7, 0]]
    (batch,) = Loader(data.cast({"tokens": "int64"}), 2, output="torch", collate_fn=stoker.Pad(-100))
    assert batch["tokens"].tolist() == [[40_000, 65_535], [7, -100]]
    with pytest.raises(ValueError, match="-100"):
        list(Loader(data, 2, collate_fn=stoker.Pad(-100)))
