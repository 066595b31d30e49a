"""A map under `Packed(split=True)`, and the scan that finds its lengths."""

import io
import sys
from collections import Counter

import numpy as np
import pytest

import stoker
from stoker import Loader, Packed
from stoker.collate import documents
from stoker.engine import lengths, scan
from stoker.views.request import Context
from tests.support import on_ranks

LENGTHS = np.random.default_rng(0).choice([1, 3, 5, 40, 150], 60)
TEXTS = stoker.from_arrays({"id": np.arange(len(LENGTHS)), "length": LENGTHS})
PACKED = Packed("ids", 16, 3, split=True)


def tokenize(batch):
    ids = [list(range(1000 * row + 1, 1000 * row + 1 + n)) for row, n in zip(batch["id"], batch["length"], strict=True)]
    return {"ids": ids, "id": batch["id"], "meta": [{"seen": []} for _ in ids]}


def noisy(batch, rng):
    """Its values depend on its generator and on the rows beside each."""
    return tokenize(batch) | {"noise": rng.random(len(batch["id"])) + batch["id"].sum()}


def counting(calls):
    return lambda batch: calls.update(batch["id"].tolist()) or tokenize(batch)


def plain(batches):
    return [{name: own if name == "meta" else own.tolist() for name, own in batch.items()} for batch in batches]


@pytest.mark.parametrize("workers", [0, 3])
@pytest.mark.parametrize("shuffle", [False, True])
def test_a_document_is_transformed_once_an_epoch_and_the_batches_are_those_of_stored_tokens(shuffle, workers):
    calls = Counter()
    data = TEXTS.map(counting(calls))
    with Loader(data, PACKED, shuffle=shuffle, workers=workers, epochs=2) as loader:
        data._view.probed(Context())  # The look at a few rows, which is made once.
        len(loader)
        calls.clear()
        found = plain(loader)
    assert calls == dict.fromkeys(range(len(LENGTHS)), 2)
    assert found == plain(Loader(stoker.from_arrays(tokenize(TEXTS[:])), PACKED, shuffle=shuffle, epochs=2))


def test_values_do_not_depend_on_workers_resumption_or_memory(monkeypatch):
    data = stoker.mix([TEXTS.map(noisy, random=True), TEXTS.take(slice(9)).map(noisy, random=True)], [2, 1])
    whole = plain(Loader(data, PACKED, shuffle=True, workers=0, epochs=2))
    for workers in (3, stoker.Processes(2)):
        with Loader(data, PACKED, shuffle=True, workers=workers, epochs=2) as loader:
            assert plain(loader) == whole
    _, state = on_ranks(data, PACKED, 1, steps=7, shuffle=True, epochs=2)
    assert plain(on_ranks(data, PACKED, 1, state, shuffle=True, epochs=2)[0][0]) == whole[7:]
    monkeypatch.setattr(documents, "_MOST_BYTES", 5000)
    assert plain(Loader(data, PACKED, shuffle=True, workers=2, epochs=2)) == whole


def test_all_pieces_of_a_document_come_from_one_draw():
    batches = list(Loader(TEXTS.map(noisy, random=True), PACKED, shuffle=True))
    assert len({pair for batch in batches for pair in zip(batch["id"], batch["noise"], strict=True)}) == len(LENGTHS)


def test_memory_is_bounded_and_given_back(monkeypatch):
    made = []
    monkeypatch.setattr("stoker.collate.collator.Documents", lambda: made.append(documents.Documents()) or made[-1])
    list(Loader(TEXTS.map(tokenize), PACKED, shuffle=True, workers=0))
    assert not len(made[0]._kept)
    monkeypatch.setattr(documents, "_MOST_BYTES", 5000)
    assert 0 < max(len(made[1]._kept) for _ in Loader(TEXTS.map(tokenize), PACKED, shuffle=True, workers=0)) <= 4


def test_writing_to_a_batch_does_not_reach_later_pieces():
    for batch in Loader(TEXTS.take([LENGTHS.argmax()]).map(tokenize), Packed("ids", 16, 1, split=True), workers=0):
        assert batch["id"].tolist() == [LENGTHS.argmax()] and batch["meta"] == [{"seen": []}]
        batch["id"][:] = -1
        batch["meta"][0]["seen"].append(1)


def test_arrays_of_several_shapes_stay_a_list():
    rows = [{"ids": [1] * 5, "image": np.ones((2, n))} for n in range(1, 5)]
    (batch,) = Loader(rows, Packed("ids", 4, 5, split=True))
    assert [image.shape[1] for image in batch["image"]] == [1, 1, 2, 2, 3, 3, 4, 4]


def test_a_failure_names_its_document_and_can_be_skipped():
    bad, failing = int(LENGTHS.argmax()), []

    def fragile(batch):
        if set(failing) & set(batch["id"].tolist()):
            raise OSError("gone")
        return tokenize(batch)

    strict, lenient = (Loader(TEXTS.map(fragile), PACKED, shuffle=True, skip_errors=n) for n in (0, 99))
    assert len(strict) == len(lenient)
    failing.append(bad)
    with pytest.raises(OSError, match=f"row {bad} "):
        list(strict)
    assert sum((batch["ids"] > 0).sum() for batch in lenient) == LENGTHS.sum() - LENGTHS[bad]


def test_a_long_scan_says_once_how_to_avoid_it(monkeypatch, caplog):
    monkeypatch.setattr(scan, "_USER_ROWS", 10)
    assert len(Loader(TEXTS.map(tokenize), PACKED)) and not caplog.records
    monkeypatch.setattr(lengths, "_LONG_SECONDS", -1)
    assert len(Loader(stoker.from_arrays(tokenize(TEXTS[:])), PACKED)) and not caplog.records
    assert len(Loader(stoker.mix([TEXTS.map(tokenize), TEXTS.map(tokenize)], [1, 1]), PACKED))
    (record,) = caplog.records
    assert record.name == "stoker" and record.levelname == "WARNING"
    assert all(words in record.message for words in ("'ids'", "10 of 60 rows", "cache(", "stream()"))


def test_a_long_scan_shows_progress_on_a_terminal(monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setattr(scan, "_USER_ROWS", 10)
    monkeypatch.setattr(scan, "_QUIET_SECONDS", -1)
    len(Loader(TEXTS.map(tokenize), PACKED))
    assert "Lengths of ids" in terminal.getvalue() and "%" in terminal.getvalue()
