"""What Stoker keeps in folders: caches and token shards."""

import json
import os
import sys
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np

import stoker
from stoker.sources.cache.parts import PartWriter
from tests.compatibility.archives import HERE, Case
from tests.compatibility.samples import SAMPLES

_SAME_BYTECODE = sys.version_info[:2] == (3, 11)


def _plain(value):
    if isinstance(value, np.ndarray):
        return {"dtype": value.dtype.name, "values": value.tolist()}
    if isinstance(value, stoker.Ragged):
        return {"values": _plain(value.values), "offsets": value.offsets.tolist()}
    if hasattr(value, "toarray"):
        return {"sparse": _plain(value.toarray())}
    if isinstance(value, list):
        return list(map(_plain, value))
    return {"bytes": value.hex()} if isinstance(value, bytes) else value


def _contents(dataset):
    return {name: _plain(column) for name, column in dataset[:].items()}


def _cached(datasets, prepare=lambda: None, needs=(), mapped=False):
    """A map's bytecode is part of a cache's name, so another Python than the fixtures' makes that cache again."""

    def write():
        for dataset, key in datasets():
            dataset.cache(HERE / "cache", key=key)
        return [_contents(dataset) for dataset, _ in datasets()]

    def read():
        return [_contents(dataset.cache(HERE / "cache", key=key)) for dataset, key in datasets()]

    return Case(prepare, write, read, needs, in_place=not mapped or _SAME_BYTECODE)


def _cells(batch):
    cells = [None, "naïve", b"\x00\xff", {"a": [1, 2.5, None]}, np.arange(6, dtype=np.int16).reshape(2, 3)]
    return {**batch, "cell": [cells[row % 5] for row in batch["id"]]}


def _in_memory():
    """Each kind of column, and each kind of view, as they are a part of an entry's name."""
    ids = np.arange(12)
    table = {"id": ids, "x": ids.reshape(12, 1) / [2, 4], "even": ids % 2 == 0, "word": [*"abc"] * 4}
    data = stoker.from_arrays(table | {"run": [list(range(row % 4)) for row in range(12)]})
    numbers = data.select("id", "even")
    views = [
        data,
        numbers.rename({"id": "n"}).cast({"n": "int16"}).with_index(),
        data.encode("word").stack("features", ["word", "id"]),
        stoker.from_arrays({"x": np.array([1, np.nan], np.float32)}).fill_null(-1),
        data.take([7, 3, 3]),
        data.take(slice(2, 9)),
        data.split([4, 8], seed=1)[0],
        data.where(lambda batch: batch["even"], ["even"]),
        numbers.sliding(3, stride=2),
        stoker.concat([numbers, numbers]),
        stoker.zip([numbers, data.select("word")]),
    ]
    return [*((view, None) for view in views), (numbers.map(_cells), "v1")]


def _sparse_rows():
    import scipy.sparse

    return [(stoker.from_arrays({"X": scipy.sparse.csr_array(np.triu(np.arange(30, dtype="f4").reshape(6, 5)))}), None)]


def _cache_of(name):
    sample, key = SAMPLES[name], "v1" if name == "tokens" else None
    return _cached(lambda: [(sample.open().take(slice(None, None, 57)), key)], sample.write, sample.needs, bool(key))


def _write_texts(*names):
    Path("texts").mkdir(exist_ok=True)
    for name in names:
        Path(f"texts/{name}.txt").write_text("".join(f"{name} {'x' * (row % 3)}\n" for row in range(5)))


def _words(batch):
    if batch["text"][0][0] == "c" and os.path.exists("stop"):
        raise InterruptedError
    words = [word for text in batch["text"] for word in text.split()]
    return {"word": words, "codes": [list(word.encode()) for word in words]}


def _flows():
    texts = stoker.open(HERE / "texts")
    return [texts.filter(lambda batch: [text[-1] == "x" for text in batch["text"]]), texts.flat_map(_words)]


def _cache_flows(folder=HERE / "cache"):
    cached = [flow.cache(folder, key="v1") for flow in _flows()]
    return [_contents(data) | {"places": list(map(data.locate, range(len(data))))} for data in cached]


def _cache_some_parts():
    """Leaves an entry of the first file, and the part of the second in the workspace of a run that failed."""
    with tempfile.TemporaryDirectory() as elsewhere:
        expected = _cache_flows(elsewhere)
    stoker.open(HERE / "texts/a.txt").flat_map(_words).cache(HERE / "cache", key="v1")
    Path("stop").touch()
    with suppress(InterruptedError):
        _flows()[1].cache(HERE / "cache", key="v1")
    Path("stop").unlink()
    return {"flows": expected, "kept": True}


def _finish_parts():
    with mock.patch.object(PartWriter, "finish", autospec=True, side_effect=PartWriter.finish) as finish:
        _flows()[1].cache(HERE / "cache", key="v1")
    return {"flows": _cache_flows(), "kept": finish.call_count == 1 or not _SAME_BYTECODE}


_WORDS = ["<|endoftext|>", *"abcdefg"]
# The second file is one document, so long that it is encoded in parts.
_DOCUMENTS = [[1 + (row + at) % 7 for at in range(1 + row % 9)] for row in range(300)]
_FILES = [_DOCUMENTS[:200], [[1 + at % 7 for at in range(150_000)]], _DOCUMENTS[200:]]
_TOKENS = [[*document, 0] for documents in _FILES for document in documents]


def _texts():
    model = {"type": "WordLevel", "vocab": {word: number for number, word in enumerate(_WORDS)}, "unk_token": "a"}
    Path("tokenizer.json").write_text(json.dumps({"model": model, "pre_tokenizer": {"type": "WhitespaceSplit"}}))
    Path("texts").mkdir()
    for number, documents in enumerate(_FILES):
        lines = (" ".join(_WORDS[token] for token in document) + "\n" for document in documents)
        Path(f"texts/{number}.txt").write_text("".join(lines))


def _tokenize():
    from stoker.tools.cli import app

    options = "--document line --tokenizer tokenizer.json --shard-tokens 500 --output shards"
    app(["tokenize", str(HERE / "texts"), *options.split()], standalone_mode=False)


def _read_shards():
    rows = stoker.tokens("shards", 16)[:2]["inputs"].tolist()
    return {"documents": stoker.open("shards")[:]["tokens"].tolist(), "rows": rows}


def _expected_shards():
    return {"documents": _TOKENS, "rows": np.concatenate(_TOKENS)[:32].reshape(2, 16).tolist()}


def _write_shards():
    _tokenize()
    return _expected_shards()


def _write_half():
    """Stops inside the long document, with some shards whole, and with tokens written that the manifest lacks."""
    replace = os.replace

    def stopping(draft, target):
        if sum(shard["tokens"] for shard in json.loads(Path(draft).read_text())["shards"]) > 90_000:
            raise InterruptedError
        replace(draft, target)

    small = mock.patch.multiple("stoker.tools.tokenizing.run", SAVE_SECONDS=0, CHARACTERS_A_CORE=100)
    try:
        with small, mock.patch("os.replace", stopping):
            _tokenize()
    except InterruptedError:
        assert 2000 < sum(shard["tokens"] for shard in _manifest()["shards"]) < 90_000
        return _expected_shards() | {"kept": True}
    raise AssertionError("the run was not stopped")


def _manifest():
    return json.loads(Path("shards/stoker.manifest").read_text())


def _finish_half():
    first = Path("shards/.stoker-unfinished/shard-00000.bin").stat().st_mtime_ns
    _tokenize()
    return _read_shards() | {"kept": Path("shards/shard-00000.bin").stat().st_mtime_ns == first}


CASES = {
    "cache": _cached(_in_memory, mapped=True),
    **{f"cache-of-{name}": _cache_of(name) for name in SAMPLES},
    "cache-2": _cached(lambda: [_in_memory()[0], _in_memory()[-1]], mapped=True),
    "cache-2-of-sparse-rows": _cached(_sparse_rows, needs=("scipy",)),
    "cache-2-of-flows": Case(partial(_write_texts, *"abc"), _cache_flows, _cache_flows, in_place=_SAME_BYTECODE),
    "cache-2-unfinished": Case(partial(_write_texts, *"abc"), _cache_some_parts, _finish_parts, in_place=False),
    "shards": Case(_texts, _write_shards, _read_shards),
    "shards-unfinished": Case(_texts, _write_half, _finish_half, ("tokenizers",), in_place=False),
}
