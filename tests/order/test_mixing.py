"""Shuffled means mixed, whatever the size of the blocks. The sources only claim their sizes, so the tests are quick."""

from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import stoker
from stoker import Loader, Shuffle
from stoker.dataset.dataset import view_of
from stoker.order.arrangements import Spill
from stoker.order.blocks import Blocks
from stoker.order.strands import Strands
from stoker.views.layout import choose_order
from tests.support import few_blocks, on_ranks

MIB, CLASSES = 1 << 20, 100


class Claimed:
    """So many blocks of `rows` rows, each of which claims `size` bytes."""

    def __init__(self, blocks, size, rows=1024):
        self.count, self.rows, self.decoded = blocks * rows, rows, 0
        self.schema = {"id": stoker.Field(np.dtype(np.int64))}
        self.block_starts, self.block_bytes = np.arange(blocks) * rows, size

    def __len__(self):
        return self.count

    def read(self, rows, columns):
        self.decoded += len(np.unique(rows // self.rows))
        return {"id": rows}


def entropy(batches):
    shares = np.array([np.bincount(labels, minlength=CLASSES) / len(labels) for labels in batches])
    return -(shares * np.log(np.maximum(shares, 1e-9))).sum(axis=1).mean()


TRUE_SHUFFLE = entropy(np.random.default_rng(0).integers(CLASSES, size=(2000, 256)))


def mixing(labels):
    return entropy(labels) / TRUE_SHUFFLE


def ids_of(data, steps=60, **options):
    with Loader(data, 256, shuffle=True, workers=0, **options) as loader:
        return [batch["id"] for batch in islice(loader, steps)]


@pytest.mark.parametrize(
    ("blocks", "size"),
    [
        (3, 1024 * MIB),
        (3, 100 * MIB),
        (97, 11 * MIB),
        (130, 2 * MIB),
        (130, 8 * MIB),
        (193, 10 * MIB),
        (255, 3 * MIB),
        (255, 30 * MIB),
        (257, 30 * MIB),
        (700, 60 * MIB),
        (9000, MIB // 16),
    ],
)
def test_sorted_labels_are_mixed_in_bounded_memory(size, blocks):
    source = Claimed(blocks, size, rows=1024 if blocks > 3 else 30_000)
    assert mixing([ids * CLASSES // len(source) for ids in ids_of(source)]) > 0.95
    order = choose_order(view_of(stoker.Dataset(source)), Shuffle())
    assert order.memory <= 1024 * MIB and order.disk <= 256 * size


@pytest.mark.parametrize("blocks", [40, 384])
def test_so_are_files_that_are_each_sorted(blocks):
    source = Claimed(blocks, 40 * MIB)
    assert mixing([ids % 1024 * CLASSES // 1024 for ids in ids_of(source)]) > 0.95


@pytest.mark.parametrize("blocks", [4, 1500])
def test_so_is_each_ranks_own_batch(blocks):
    source = Claimed(blocks, (600 if blocks == 4 else 30) * MIB, rows=1024 if blocks > 4 else 30_000)
    assert mixing([ids * CLASSES // len(source) for ids in ids_of(source, rank=3, world_size=8)]) > 0.95


def test_so_are_the_parts_of_a_mix():
    sources = [Claimed(blocks, 40 * MIB) for blocks in (300, 300, 300)]
    assert mixing([ids * CLASSES // len(sources[0]) for ids in ids_of(stoker.mix(sources, [8, 1, 1]))]) > 0.95


@pytest.mark.parametrize(("blocks", "most"), [(20, 0), (256, 0), (257, 1.5), (700, 1.2)])
def test_a_steady_epoch_decodes_little_more_than_the_data(blocks, most):
    source = Claimed(blocks, 16 * MIB, rows=64)
    with Loader(source, 4096, shuffle=True, workers=0) as loader:
        for _ in range(2):
            before, ids = source.decoded, np.concatenate([batch["id"] for batch in loader])
            assert np.array_equal(np.sort(ids), np.arange(len(source)))
    assert source.decoded - before <= most * blocks


def test_each_lane_of_a_rank_has_its_own_room_on_the_disk():
    source = Claimed(400, 16 * MIB, rows=64)
    with Loader(source, 2048, shuffle=Shuffle("64MiB", lanes=4, disk="1GiB"), workers=0) as loader:
        assert sum(len(batch["id"]) for batch in loader) == len(source)
    assert source.decoded <= 1.5 * 400


def test_the_users_limits_are_obeyed():
    def order(**limits):
        return choose_order(view_of(stoker.Dataset(Claimed(500, 50 * MIB))), Shuffle(**limits))

    assert (order(disk=0).memory, order(disk=0).disk) == (1024 * MIB, 0)
    assert (order(memory="64MiB").memory, order(memory="64MiB").disk) == (64 * MIB, order().disk)
    assert order(memory="400MiB").disk == 0 < order(memory="400MiB", disk="5GiB").disk <= 5 << 30


def test_blocks_of_one_row_need_no_more_memory_and_no_disk():
    order = choose_order(view_of(stoker.Dataset(Claimed(900, 60 * MIB, rows=1))), Shuffle())
    assert (order.memory, order.disk) == (256 * MIB, 0)


@given(st.lists(st.tuples(st.integers(1, 40), st.integers(1, 5000)), min_size=1, max_size=40), st.data())
def test_strands_give_each_row_once_from_the_window_that_holds_it(shapes, data):
    counts, sizes = map(np.array, zip(*shapes, strict=True))
    blocks = Blocks(np.append(0, np.cumsum(counts)), sizes, sizes)
    cuts = sorted(data.draw(st.sets(st.integers(0, blocks.count), max_size=3)))
    spill = Spill(1, data.draw(st.integers(1, 9)), 0.5)
    strands = Strands(
        blocks, data.draw(st.integers(50, 9000)), len(cuts) + 1, cuts, data.draw(st.integers(0, 99)), spill
    )
    rows = strands.rows(np.arange(blocks.count))
    assert sorted(rows) == list(range(blocks.count))
    for spec in strands.windows_for(0, blocks.count):
        assert sorted(rows[spec.span]) == spec.contents().rows().tolist()


@given(st.sampled_from([6, 40]), st.integers(1, 4), st.integers(1, 4), st.integers(0, 30), st.booleans())
@settings(max_examples=20)
def test_a_state_goes_on_through_the_disk_on_other_ranks(blocks, first, second, steps, by_length):
    data = stoker.Dataset(Claimed(blocks, MIB, rows=60))
    if by_length:
        data = data.map(lambda batch: batch | {"run": [[1] * (1 + row % 5) for row in batch["id"]]})
    batching = stoker.ByLength("run", max_rows=7) if by_length else 7
    options = {"shuffle": Shuffle("512KiB", disk="8MiB"), "workers": 0}
    with few_blocks():
        before, state = on_ranks(data, batching, first, steps=min(steps, 2 * blocks), **options)
        after, _ = on_ranks(data, batching, second, state, **options)
    seen = np.concatenate([batch["id"] for batches in before + after for batch in batches])
    assert sorted(seen) == list(range(len(data)))


@pytest.mark.parametrize("size", [4 * MIB, 24 * MIB])
def test_rare_rows_that_are_drawn_often_come_in_every_batch(size):
    source = Claimed(600, size, rows=100)
    is_rare = np.arange(len(source)) < 200
    data = stoker.Dataset(source).resample(np.where(is_rare, 1 / 200, 1 / (len(source) - 200)))
    batches = ids_of(data, steps=None)
    shares = np.array([(ids < 200).mean() for ids in batches[:-1]])
    assert shares.min() > 0.25 and shares.max() < 0.75 and source.decoded <= 1.5 * 600
    assert np.mean([len(set(ids[ids < 200])) for ids in batches[:-1]]) > 60


def test_sliding_over_large_rows_trades_some_decoding_for_more_places():
    source = Claimed(2000, 2 * MIB, rows=1)
    with Loader(stoker.Dataset(source).sliding(9), 32, shuffle=True, workers=0) as loader, few_blocks():
        firsts = [batch["id"][:, 0] for batch in loader]
    assert np.mean([len(set(ids // 100)) for ids in firsts]) > 10 and source.decoded <= 1.5 * 2000


def test_a_state_of_version_1_keeps_its_run_in_that_versions_order():
    source = Claimed(40, 100 * MIB)
    old = Loader(source, 256, shuffle=Shuffle("256MiB", disk=0), workers=0)
    with few_blocks():
        batches = [batch["id"].tolist() for batch in islice(old, 5)]
        state = old.state_dict() | {"version": 1}
        old.load_state_dict(old.state_dict())
        rest = [batch["id"].tolist() for batch in old]
        new = Loader(source, 256, shuffle=True, workers=0)
        fresh = new.state_dict()
        new.load_state_dict(state)
        assert [batch["id"].tolist() for batch in new] == rest and new.state_dict()["version"] == 1
    assert len(batches) + len(rest) == 160
    new.load_state_dict(fresh)
    assert new.state_dict() == fresh and fresh["version"] == 2
