import bz2
import gzip
import json
import lzma
import os
import re
from itertools import count, groupby

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import stoker
from stoker import DataError
from stoker.tools.tokenizing import inputs, output, pieces, run, shards
from stoker.tools.tokenizing.inputs import TextColumn, TextFiles
from stoker.tools.tokenizing.tokenizer import Tokenizer
from tests.tools.tokenizing.samples import END, KINDS, contents, described, ids_of, text, with_model


class Stopped(BaseException):
    pass


@pytest.fixture
def load(tmp_path):
    def load(tokenizer=None, **options):
        (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer or described()))
        return Tokenizer(str(tmp_path), **options)

    return load


@pytest.fixture
def files(tmp_path):
    def files(*texts, document="file", encoding=None):
        paths = [tmp_path / f"{number}.txt" for number in range(len(texts))]
        for path, content in zip(paths, texts, strict=True):
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return TextFiles(list(map(str, paths)), document, encoding)

    return files


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def small_steps(monkeypatch):
    monkeypatch.setattr(pieces, "PART", 300)
    monkeypatch.setattr(inputs, "_UNIT_ROWS", 7)
    monkeypatch.setattr(shards, "_CHUNK_DOCUMENTS", 5)
    monkeypatch.setattr(run, "CHARACTERS_A_CORE", 1000)
    monkeypatch.setattr(run, "SAVE_SECONDS", 0)
    monkeypatch.setattr(run, "usable_cpus", lambda: 1)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


def read(folder):
    return stoker.open(folder)[:]["tokens"].tolist()


def stop_after(batches):
    calls = count(1)

    def report(done, tokens):
        if next(calls) == batches:
            raise Stopped

    return report


def column(cells, **options):
    return TextColumn(stoker.from_arrays({"text": cells}), "text", None, **options)


@given(st.lists(st.text("ab \t\r\n", max_size=6), max_size=8), st.sampled_from(["line", "paragraph"]))
def test_splitting_does_not_depend_on_where_reads_end(parts, document):
    lines = re.split(r"\r\n|\r|\n", "".join(parts))
    paragraphs = [list(group) for solid, group in groupby(lines, lambda line: bool(line.strip())) if solid]
    expected = list(map("\n".join, paragraphs)) if document == "paragraph" else list(filter(str.strip, lines))
    found = []
    for first, *others in inputs._split(parts, inputs._BREAKS[document]):
        found[-1:] = ["".join(found[-1:]) + first, *others]
    assert found == expected


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("marks", [False, True])
def test_long_documents_are_cut_without_changing_a_token(load, files, out, small_steps, kind, marks):
    texts = [text(6000, 1), "", text(9), "1" * 2000 + text(900, 2) + "東京都の天気。" * 300]
    run.tokenize(files(*texts), load(described(kind), add_special_tokens=marks), out)
    assert read(out) == ids_of(texts, kind, marks)


def test_a_document_is_never_held_whole(load, files):
    source, position = files(text(700_000).replace("\n", " "), document="line"), pieces.Position()
    sizes = [sum(map(len, batch)) for batch, *_ in pieces.batches(source, load(), position, 100_000)]
    assert len(sizes) > 20 and max(sizes) < 100_000 + 2 * pieces.PART


def test_text_that_cannot_be_cut_is_refused(load, files, out, small_steps, monkeypatch):
    monkeypatch.setattr(pieces, "MOST_UNCUT", 5000)
    with pytest.raises(DataError, match=r"0\.txt has over 5,000 characters"):
        run.tokenize(files("ACGT" * 2000), load(), out)


def test_files_are_read_however_they_were_saved(load, files, out):
    plain = "naïve one\ntwo\n\n \nthree\n"
    packed = [module.compress(plain.encode()) for module in (gzip, bz2, lzma)]
    marked = plain.replace("\n", "\r\n").encode("utf-8-sig")
    run.tokenize(files(plain, "", *packed, marked, document="paragraph"), load(), out)
    assert read(out) == ids_of(["naïve one\ntwo", "three"] * 5)


@pytest.mark.parametrize("encoding", ["cp1250", "utf-16", "utf-16-le"])
def test_an_encoding_is_never_guessed(load, files, tmp_path, encoding):
    stored = "Warszawa i Wrocław".encode(encoding)
    with pytest.raises(DataError, match=r"0\.txt is not .*UTF-8.*encoding="):
        run.tokenize(files(stored), load(), tmp_path / "a")
    run.tokenize(files(stored, encoding=encoding), load(), tmp_path / "a")
    assert read(tmp_path / "a") == ids_of(["Warszawa i Wrocław"])


def test_shards_end_with_the_document_that_fills_them(load, out, small_steps):
    texts = [text(seed % 40, seed) for seed in range(200)]
    made = run.tokenize(column(texts), load(), out, shard_tokens=500)
    each = [read(out / f"shard-{number:05}.bin") for number in range(len(made["shards"]))]
    assert read(out) == read(out / "*") == read(out / "stoker.manifest") == ids_of(texts) and len(each) > 5
    assert all(sum(map(len, shard[:-1])) < 500 <= sum(map(len, shard)) for shard in each[:-1])
    assert made["shards"] == [{"documents": len(shard), "tokens": sum(map(len, shard))} for shard in each]
    (out / "shard-00001.bin").unlink(), (out / "shard-00001.idx").unlink()
    for attempt in (stoker.open, lambda path: stoker.tokens(path, 4)):
        with pytest.raises(DataError, match=r"shard-00001\.bin is missing"):
            attempt(out)


def test_a_document_too_long_for_the_index_is_several_sequences(load, out, monkeypatch):
    monkeypatch.setattr(shards, "LONGEST_SEQUENCE", 4)
    run.tokenize(column([END * 9, "", END * 4]), load(eod=False), out)
    assert read(out) == [[0] * 9, [], [0] * 4]
    assert np.fromfile(out / "shard-00000.idx", "i4", 5, offset=34).tolist() == [4, 4, 1, 0, 4]


def test_cells_may_be_bytes_or_null_and_nothing_else(load, tmp_path):
    with pytest.raises(DataError, match="row 1 .* is null.*--keep-nulls"):
        run.tokenize(column(["a", None, "é".encode(), None]), load(), tmp_path / "a")
    run.tokenize(column(["a", None, "é".encode(), None], keep_nulls=True), load(), tmp_path / "a")
    assert read(tmp_path / "a") == ids_of(["a", "", "é", ""])
    for cells, message in ([1, 2], "is int64, not text"), (["a", {}], "row 1 .* dict"), ([b"\xff"], "not UTF-8"):
        with pytest.raises(DataError, match=message):
            run.tokenize(column(cells), load(), tmp_path / "b")


@pytest.mark.parametrize("kind", ["file", "line", "column"])
def test_a_run_that_stops_after_any_batch_goes_on_to_the_same_bytes(load, files, tmp_path, small_steps, kind):
    texts = [text(words, words) for words in (30, 0, 1200, 5, 200)]
    source = column([*texts, *map(text, range(30))]) if kind == "column" else files(*texts, document=kind)
    tokenizer, reports = load(), []
    run.tokenize(source, tokenizer, tmp_path / "whole", None, 700, lambda *told: reports.append(told))
    assert len(reports) > 5 and reports[-1][0] == source.total
    for stop in range(1, len(reports) + 1):
        folder, rest = tmp_path / str(stop), []
        with pytest.raises(Stopped):
            run.tokenize(source, tokenizer, folder, None, 700, stop_after(stop))
        for path in (folder / ".stoker-unfinished").iterdir():
            if path.stem == f"shard-{len(json.loads((folder / 'stoker.manifest').read_text())['shards']) - 1:05}":
                path.write_bytes(path.read_bytes() + b"half of a write")
        run.tokenize(source, tokenizer, folder, None, 700, lambda *told, rest=rest: rest.append(told))
        assert contents(folder) == contents(tmp_path / "whole") and rest == reports[stop:]


def test_a_run_that_dies_at_any_change_of_names_is_never_read_as_whole(load, tmp_path, small_steps, monkeypatch):
    source, tokenizer = column([text(150, seed) for seed in range(4)]), load()
    run.tokenize(source, tokenizer, tmp_path / "whole", None, 300)
    for stop in count(2):
        folder, dying = tmp_path / str(stop), stop_after(stop)
        with monkeypatch.context() as patch:
            for name in ("rename", "replace", "unlink", "rmdir"):
                real = getattr(os, name)
                patch.setattr(os, name, lambda *paths, real=real, dying=dying: dying(0, 0) or real(*paths))
            try:
                run.tokenize(source, tokenizer, folder, None, 300)
                break
            except Stopped:
                pass
        for path in (folder, folder / "*", *folder.glob("*.bin")):
            for attempt in (stoker.open, lambda path: stoker.tokens(path, 4, dtype="uint16")):
                with pytest.raises(DataError, match="has not finished"):
                    attempt(path)
        run.tokenize(source, tokenizer, folder, None, 300)
        assert contents(folder) == contents(tmp_path / "whole")
    assert stop > 10


def test_changed_options_and_inputs_are_refused(load, files, out, small_steps, tmp_path):
    source, tokenizer = files(text(2000), "more"), load()
    with pytest.raises(Stopped):
        run.tokenize(source, tokenizer, out, report=stop_after(2))
    paths, before = [str(tmp_path / "0.txt"), str(tmp_path / "1.txt")], contents(out / ".stoker-unfinished")
    for changes, message in [
        ({"dtype": "int32"}, "dtype 'uint16', and this run has 'int32'"),
        ({"shard_tokens": 5}, "shard_tokens"),
        ({"tokenizer": load(eod="<s>")}, "eod 0, and this run has 1"),
        ({"tokenizer": load(described("llama3"))}, "tokenizer_digest"),
        ({"inputs": TextFiles(paths, "line", None)}, "document 'file'"),
        ({"inputs": TextFiles(paths[:1], "file", None)}, "other inputs"),
    ]:
        with pytest.raises(DataError, match=message):
            run.tokenize(**{"inputs": source, "tokenizer": tokenizer, "folder": out} | changes)
    assert contents(out / ".stoker-unfinished") == before
    (out / ".stoker-unfinished" / "shard-00000.bin").write_bytes(b"")
    with pytest.raises(DataError, match="has lost some of its"):
        run.tokenize(source, tokenizer, out)
    (tmp_path / "1.txt").write_text("MORE")
    with pytest.raises(DataError, match="written to or moved"):
        run.tokenize(source, tokenizer, out)
    with pytest.raises(DataError, match="changed while they were read"):
        run.tokenize(source, tokenizer, tmp_path / "new", report=lambda *_: (tmp_path / "1.txt").write_text("less!"))


def test_rows_with_no_version_are_compared_by_their_text(load, out, small_steps):
    class Server:
        def __len__(self):
            return len(texts)

        def read(self, rows, columns):
            return {"text": [texts[row] for row in rows]}

    texts = [text(20, seed) for seed in range(60)]
    source, tokenizer, first = TextColumn(stoker.Dataset(Server()), "text", None), load(), texts[0]
    with pytest.raises(Stopped):
        run.tokenize(source, tokenizer, out, report=stop_after(2))
    for _ in ("stopped", "finished"):
        texts[0] = "changed"
        with pytest.raises(DataError, match="rows have changed"):
            run.tokenize(source, tokenizer, out)
        texts[0] = first
        run.tokenize(source, tokenizer, out)
        assert read(out) == ids_of(texts)


def test_files_of_others_are_left_alone(load, files, out, small_steps):
    source, tokenizer = files(text(900)), load()
    out.mkdir()
    (theirs := out / "shard-00000.bin").write_text("theirs")
    with pytest.raises(FileExistsError, match=r"already holds shard-00000\.bin"):
        run.tokenize(source, tokenizer, out)
    theirs.rename(out / ".kept")
    with pytest.raises(Stopped):
        run.tokenize(source, tokenizer, out, report=stop_after(1))
    theirs.write_text("theirs")
    with pytest.raises(FileExistsError, match="not of this run"):
        run.tokenize(source, tokenizer, out)
    theirs.rename(moved := out / ".stoker-unfinished" / "notes")
    with output.claimed(out), pytest.raises(OSError, match="another stoker tokenize"):
        run.tokenize(source, tokenizer, out)
    run.tokenize(source, tokenizer, out)
    assert moved.read_text() == (out / ".kept").read_text() == "theirs" and read(out) == ids_of([text(900)])


@pytest.mark.parametrize(("content", "message"), [('{"version": 2}', "version 2"), ("{", "damaged"), ("[]", "damaged")])
def test_a_manifest_that_cannot_be_understood_is_refused(load, out, content, message):
    run.tokenize(column(["a"]), load(), out)
    (out / "stoker.manifest").write_text(content)
    for attempt in (lambda: stoker.open(out), lambda: run.tokenize(column(["a"]), load(), out)):
        with pytest.raises(DataError, match=message):
            attempt()


def test_token_70000_gets_a_wider_dtype_or_an_error(load, out):
    wide = with_model({"type": "WordLevel", "vocab": {END: 0, "far": 70_000}, "unk_token": END})
    with pytest.raises(DataError, match="token 70,000, which uint16 cannot hold"):
        run.tokenize(column(["far"]), load(wide), out, "uint16")
    run.tokenize(column(["far"]), load(wide), out)
    assert read(out) == [[70_000, 0]] and stoker.open(out).schema["tokens"].dtype == np.int32


def test_a_saved_tokenizer_does_not_cut_pad_or_draw(load, out):
    texts = [text(200), "a"]
    tokenizer = described() | {
        "truncation": {"direction": "Right", "max_length": 8, "strategy": "LongestFirst", "stride": 0},
        "padding": {"strategy": "BatchLongest", "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": END},
        "model": described()["model"] | {"dropout": 0.5},
    }
    run.tokenize(column(texts), load(tokenizer), out)
    assert read(out) == ids_of(texts)


def test_the_end_of_a_document(load, tmp_path):
    assert [load(eod=eod).tail for eod in (True, False, "<s>", "2")] == [[0], [], [1], [2]]
    for eod in ("</s>", "99999"):
        with pytest.raises(ValueError, match=f"no token '{eod}'.*special tokens are .*<s>"):
            load(eod=eod)
    with pytest.raises(ValueError, match="no usual end-of-document token; pass --eod"):
        load(with_model({"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "a"}, ()))
    for named in ("<unk>", {"content": "<unk>"}):
        (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": named}))
        assert load().eod == Tokenizer(str(tmp_path / "tokenizer.json")).eod == 2
