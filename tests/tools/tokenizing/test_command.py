import json
import os
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

import stoker
from stoker.tools.cli import app
from tests.support import corpus, run_python
from tests.tools.tokenizing.samples import contents, described, ids_of, text

TEXTS = ["one token", "naïve\nStraße", ""]


@pytest.fixture(autouse=True)
def in_a_folder_with_inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tokenizer.json").write_text(json.dumps(described()))
    os.mkdir("texts")
    for number, content in zip((1, 2, 10), TEXTS, strict=True):
        (tmp_path / "texts" / f"{number}.txt").write_text(content, "utf-8")
    pq.write_table(pa.table({"id": [1, 2, 3], "body": TEXTS}), "rows.parquet")


def tokenize(line):
    done = CliRunner().invoke(app, ["tokenize", "-t", ".", "--output", "out", *line.split()], catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.output


@pytest.mark.parametrize("line", ["texts", "rows.parquet -c body", "sqlite:///rows.db -o table=posts -c body"])
def test_files_tables_and_databases_give_the_same_documents(line):
    with closing(sqlite3.connect("rows.db")) as database, database:
        database.executescript("CREATE TABLE posts (body TEXT); CREATE TABLE other (x)")
        database.executemany("INSERT INTO posts VALUES (?)", zip(TEXTS))
    for _ in range(2):
        shown = tokenize(line)
        assert "100%" in shown and "out has 3 documents" in shown and "ends with '<|endoftext|>'" in shown
        assert stoker.open("out")[:]["tokens"].tolist() == ids_of(TEXTS)


def test_splits_are_not_joined_unasked(tmp_path):
    os.mkdir("wiki")
    for split in ("train", "test"):
        (tmp_path / "wiki" / f"{split}.txt").write_text(split)
    with pytest.raises(ValueError, match="holds the splits 'test', 'train'"):
        tokenize("wiki")
    tokenize("wiki -o split=train")
    assert stoker.open("out")[:]["tokens"].tolist() == ids_of(["train"])


@pytest.mark.parametrize("flags", ["", "-c text --format text"])
def test_a_list_keeps_its_order_and_a_run_goes_on_in_no_other(tmp_path, flags):
    (tmp_path / "texts" / "2.txt").write_text("two")
    tokenize(f"texts/2.txt texts/1.txt {flags}")
    assert stoker.open("out")[:]["tokens"].tolist() == ids_of(["two", TEXTS[0]])
    with pytest.raises(stoker.DataError, match="made from other inputs"):
        tokenize(f"texts/1.txt texts/2.txt {flags}")


def test_a_null_is_a_document_only_on_request():
    pq.write_table(pa.table({"body": ["a", None]}), "gaps.parquet")
    with pytest.raises(stoker.DataError, match="row 1 of .*gaps.parquet is null.*--keep-nulls"):
        tokenize("gaps.parquet -c body")
    assert "has 2 documents" in tokenize("gaps.parquet -c body --keep-nulls")


def test_options_reach_the_run(tmp_path):
    (tmp_path / "ru.txt").write_text("\n".join(lines := ["привет", "мир"]), "cp1251")
    with pytest.raises(stoker.DataError, match=r"(?s)ru\.txt is not UTF-8.*-o NAME=VALUE"):
        tokenize("ru.txt")
    shown = tokenize("ru.txt -o encoding=cp1251 --document line --no-eod --dtype int32 --shard-tokens 1")
    assert "of int32 in 2 shards" in shown
    assert stoker.open("out")[:]["tokens"].tolist() == [ids[:-1] for ids in ids_of(lines)]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("rows.parquet", "is a table by its name; pass --column"),
        ("rows.parquet --format text", "is not .*UTF-8"),
        ("rows.parquet -c text", "no column 'text'"),
        ("rows.parquet -c id", "is int64, not text"),
        ("rows.parquet -c body --document line", "leave --document out"),
        ("sqlite:///rows.db", "pass --column"),
        ("texts --document page", "--document must be one of"),
        ("texts -o delimiter=,", "no option 'delimiter'"),
        ("texts --dtype float32", "--dtype must be one of"),
        ("texts --dtype uint8", "uint8 cannot hold"),
        ("texts --eod 0 --no-eod", "contradict"),
        ("texts --output texts/out", "inside the input"),
        ("texts --output rows.parquet", "is a file"),
        ("texts --output s3://bucket/out", "must be a local folder"),
        ("texts -t ./missing", "No such tokenizer"),
        ("texts -t texts", "has no tokenizer.json"),
        ("texts -t texts/1.txt", "is not a tokenizer.json"),
        ("texts/10.txt --document line", "hold no documents"),
        ("missing.txt", "No such file"),
    ],
)
def test_mistakes_say_what_to_pass(line, message):
    with pytest.raises((ValueError, OSError), match=message):
        tokenize(line)


def test_a_killed_run_goes_on_to_the_same_bytes(tmp_path):
    (tmp_path / "long.txt").write_text(text(250_000), "utf-8")
    line, manifest = "long.txt --document paragraph --shard-tokens 50000", tmp_path / "out" / "stoker.manifest"
    often = "from stoker.tools.tokenizing import run; run.SAVE_SECONDS, run.CHARACTERS_A_CORE = 0.02, 500"
    command = [sys.executable, "-c", f"{often}; from stoker.tools.cli import main; main()", "tokenize", *line.split()]

    def saved():
        return sum(shard["tokens"] for shard in json.loads(manifest.read_text())["shards"]) if manifest.exists() else 0

    for tokens in (20_000, 120_000):
        with subprocess.Popen([*command, "-t", ".", "--output", "out"], stderr=subprocess.DEVNULL) as process:
            while saved() < tokens and process.poll() is None:
                time.sleep(0.005)
            process.kill()
        assert process.returncode == -signal.SIGKILL
        with pytest.raises(stoker.DataError, match="has not finished"):
            stoker.tokens("out", 8)
    tokenize(line)
    tokenize(f"{line} --output whole")
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


def test_the_corpus_goes_through_gpt2_and_decodes_back_to_itself(tmp_path):
    code = """
        import sys, pathlib, subprocess, huggingface_hub, stoker, tokenizers
        name, (texts, out) = "openai-community/gpt2", sys.argv[1:]
        try:
            bare = tokenizers.Tokenizer.from_file(huggingface_hub.hf_hub_download(name, "tokenizer.json"))
        except (OSError, huggingface_hub.errors.HfHubHTTPError) as error:
            print("unreachable:", error)
            sys.exit()
        bare = bare.compile() if hasattr(bare, "compile") else bare
        subprocess.run([sys.executable, "-m", "stoker", "tokenize", texts, "-t", name, "--output", out], check=True)
        originals = [path.read_bytes().decode() for path in sorted(pathlib.Path(texts).iterdir())]
        for original, ids in zip(originals, stoker.open(out)[:]["tokens"].tolist(), strict=True):
            assert ids == [*bare.encode(original).ids, 50256] and bare.decode(ids[:-1]) == original
    """
    online = {name: value for name, value in os.environ.items() if name != "HF_HUB_OFFLINE"}
    printed = run_python(code, corpus("text"), tmp_path / "out", env=online)
    if printed.startswith("unreachable"):
        pytest.skip(f"the Hugging Face hub is {printed}")
    assert "338,026 tokens of uint16" in printed


@pytest.mark.parametrize("line", ["rows.jsonl -c body", "rows.jsonl -c meta.body", r"rows.csv -c body -o delimiter=\t"])
def test_a_column_of_a_text_table(line, tmp_path):
    texts = TEXTS * 200
    (tmp_path / "rows.jsonl").write_text("\n".join(json.dumps({"body": it, "meta": {"body": it}}) for it in texts))
    (tmp_path / "rows.csv").write_text("id\tbody\n" + "".join(f'1\t"{it}"\n' for it in texts), "utf-8")
    tokenize(line)
    assert stoker.open("out")[:]["tokens"].tolist() == ids_of(texts)


def test_numbers_in_a_csv_file_can_be_taken_as_written(tmp_path):
    (tmp_path / "sums.csv").write_text("id,answer\n1,12\n2,1.50\n")
    with pytest.raises(stoker.DataError, match=r"not text.*-o \"dtypes=\{'answer': 'str'\}\""):
        tokenize("sums.csv -c answer")
    tokenize("sums.csv -c answer -o dtypes={'answer':'str'}")
    assert stoker.open("out")[:]["tokens"].tolist() == ids_of(["12", "1.50"])


def test_half_of_a_surrogate_pair_is_replaced(tmp_path, caplog):
    (tmp_path / "cut.jsonl").write_text("\n".join(json.dumps({"body": it}) for it in ["🙂", "é\ud83d", "\ude42🙂"]))
    tokenize("cut.jsonl -c body")
    assert stoker.open("out")[:]["tokens"].tolist() == ids_of(["🙂", "é\ufffd", "\ufffd🙂"])
    assert caplog.text.count("surrogate pair") == 1 and "row 1 of" in caplog.text


@pytest.mark.parametrize("name", ["a.jsonlines", "a.psv", "a.tab.gzip", "a.tar", "a.tfrecord-00000-of-00002", "a.h5"])
def test_every_kind_of_table_needs_a_column(name, tmp_path):
    (tmp_path / name).write_text("text")
    with pytest.raises(ValueError, match="is a table by its name; pass --column"):
        tokenize(name)
