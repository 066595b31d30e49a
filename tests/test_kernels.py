"""Each kernel against a slow, obvious twin, and against arguments that must not crash it."""

import os
from collections import Counter
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from stoker import _kernels
from stoker.order.keys import key, permuted

SEEDS = st.integers(0, 2**32)
DTYPES = st.sampled_from(["u1", "i2", "f4", "i8", "c16", "S3", "M8[s]"])
WILD = st.sampled_from([-(2**63), -(2**31), -1, 0, 1, 2, 3, 7, 2**31, 2**62, 2**63 - 1])


def noise(generator, shape, dtype):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer(generator.bytes(size), dtype).reshape(shape)


def integers(values):
    return np.array(values, np.int64)


def feistel(position, count, secret):
    def scramble(x):
        x = x * 0x9E3779B1 % 2**32
        x = (x ^ x >> 15) * 0x85EBCA77 % 2**32
        return x ^ x >> 13

    bits = max(5, ((count - 1).bit_length() + 1) // 2)
    highs, keys = max(-(-count >> bits), 32), []
    for _ in range(8):
        z = secret = (secret + 0x9E3779B97F4A7C15) % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        keys.append((z ^ z >> 31) >> 32)
    while True:
        high, low = divmod(position, 2**bits)
        for first, second in zip(keys[::2], keys[1::2], strict=True):
            low ^= scramble(high ^ first) >> 32 - bits
            high = (high + (scramble(low ^ second) * highs >> 32)) % highs
        if (position := high << bits | low) < count:
            return position


@given(st.integers(1, 2**62) | st.integers(1, 5000), st.integers(0, 2**64 - 1))
def test_permute_equals_its_twin(count, secret):
    start = max(count - 20, 0)
    assert permuted(start, count, count, secret).tolist() == [feistel(at, count, secret) for at in range(start, count)]


@pytest.mark.parametrize("count", [0, 1, 2, 3, 1009, 1024, 1025, 2**16 + 1, 1_000_003])
def test_a_permutation_has_each_row_once(count):
    assert_array_equal(np.sort(permuted(0, count, count, key(count))), np.arange(count))


@given(st.integers(1, 200), st.lists(st.integers(0, 200), max_size=60))
def test_best_fit_fills_the_fullest_row_that_has_room(capacity, sizes):
    lengths = np.minimum(np.array(sizes, np.int64), capacity)
    rows, rooms = np.empty_like(lengths), []
    count = _kernels.best_fit(lengths, capacity, rows)
    for length, row in zip(lengths, rows, strict=True):
        least = min((room for room in rooms if room >= length), default=None)
        rooms += [capacity] * (least is None)
        assert row == len(rooms) - 1 if least is None else rooms[row] == least
        rooms[row] -= length
    assert count == len(rooms)
    with pytest.raises(ValueError, match="out of range"):
        _kernels.best_fit(np.array([capacity + 1]), capacity, np.empty(1, np.int64))


@given(st.lists(st.integers(1, 9) | st.just(2**63 - 1), max_size=40))
def test_follow_goes_from_step_to_step(steps):
    places, out = [0], np.empty(len(steps), np.int64)
    while places[-1] < len(steps):
        places.append(places[-1] + steps[places[-1]])
    assert out[: _kernels.follow(np.array(steps, np.int64), out)].tolist() == places[:-1]


def test_read_ranges_lays_them_end_to_end(tmp_path):
    (tmp_path / "bytes").write_bytes(data := bytes(range(200)))
    offsets, sizes = np.array([50, 60, 0, 55, 199, 7]), np.array([10, 5, 3, 20, 1, 0])
    with open(tmp_path / "bytes", "rb") as file:
        out = np.empty(39, np.uint8)
        assert _kernels.read_ranges(file.fileno(), offsets, sizes, out)
        assert out.tobytes() == b"".join(data[at : at + size] for at, size in zip(offsets, sizes, strict=True))
        assert not _kernels.read_ranges(file.fileno(), offsets + 1, sizes, out)
        with pytest.raises(ValueError, match="do not fit"):
            _kernels.read_ranges(file.fileno(), offsets, sizes, out[1:])


def test_each_order_of_four_rows_is_as_likely():
    counts = np.array(list(Counter(tuple(permuted(0, 4, 4, key(seed))) for seed in range(12_000)).values()))
    # Chi-squared with 23 degrees of freedom passes 50 once in a thousand times.
    assert len(counts) == 24 and ((counts - 500) ** 2 / 500).sum() < 50


def test_neighbours_in_a_permutation_are_unrelated():
    rows = permuted(0, 200_000, 10**10, key(0)) / 10**10
    for lag in (1, 2, 1024):
        cells = np.histogram2d(rows[:-lag], rows[lag:], 16, [[0, 1], [0, 1]])[0]
        assert ((cells - cells.mean()) ** 2 / cells.mean()).sum() < 400


@given(SEEDS, DTYPES, st.sampled_from([(), (0,), (1,), (5,), (2, 17), (300,)]), st.sampled_from([0, 1, 700, 9000]))
def test_gather_and_copy_equal_indexing(seed, dtype, shape, count):
    generator = np.random.default_rng(seed)
    source = noise(generator, (100, *shape), dtype)[:: generator.choice([1, 2, -3])]
    rows = generator.integers(0, len(source), count)
    size, skew = source[:1].nbytes * count, generator.integers(64)
    memory = np.full(size + 128, 7, np.uint8)
    out = np.ndarray((count, *shape), dtype, memory, skew)
    _kernels.gather(source, rows, out)
    assert out.tobytes() == source[rows].tobytes()
    if count:
        _kernels.copy(source[rows[::-1]], out)
        assert out.tobytes() == source[rows[::-1]].tobytes()
    assert set(memory[:skew]) | set(memory[skew + size :]) == {7}


@pytest.mark.parametrize("width", [64, 192, 400, 2048, 2112])
@pytest.mark.parametrize("skew", [0, 32])
def test_so_does_a_large_gather_to_the_start_of_a_line_or_the_middle(width, skew):
    generator = np.random.default_rng(0)
    source, rows = noise(generator, (99, width), "u1"), generator.integers(0, 99, (1 << 20) // width + 3)
    memory = np.full(len(rows) * width + 192, 7, np.uint8)
    start = -memory.ctypes.data % 64 + skew
    _kernels.gather(source, rows, out := np.ndarray((len(rows), width), "u1", memory, start))
    assert np.array_equal(out, source[rows]) and set(memory[:start]) | set(memory[start + out.size :]) == {7}


@given(
    SEEDS, st.lists(st.tuples(DTYPES, st.sampled_from([(), (), (), (3,)]), st.integers(1, 9)), min_size=1, max_size=4)
)
def test_records_equal_the_columns_bytes_side_by_side(seed, kinds):
    generator = np.random.default_rng(seed)
    count = int(generator.choice([1, 3, 37, 64, 20_001]))
    columns = [noise(generator, (2 * count, *shape), dtype) for dtype, shape, copies in kinds for _ in range(copies)]
    columns = [column[::2] if generator.random() < 0.1 else column[:count] for column in columns]
    want = np.hstack([np.frombuffer(column.tobytes(), "u1").reshape(count, -1) for column in columns])
    _kernels.interleave(columns, records := np.empty_like(want))
    assert_array_equal(records, want)
    rows = generator.integers(0, count, generator.integers(100))
    outs, copies = ([np.empty_like(column[rows]) for column in columns] for _ in range(2))
    _kernels.gather_columns(records, rows, outs)
    _kernels.copy_each(outs, copies)
    assert [copy.tobytes() for copy in copies] == [column[rows].tobytes() for column in columns]


@given(st.lists(st.lists(st.integers(0, 9), max_size=4), max_size=5), st.booleans())
def test_segment_marks_equal_a_loop(rows, left):
    sizes, bounds = np.array(sum(rows, []), np.int64), np.cumsum([0, *map(len, rows)])  # noqa: RUF017
    positions, segments = np.full((2, len(rows) * 36), 7)
    _kernels.mark_segments(sizes, bounds, 36, left, positions, segments)
    want = []
    for row in rows:
        cells = [(at, number) for number, size in enumerate(row, 1) for at in range(size)]
        padding = [(0, 0)] * (36 - len(cells))
        want += padding + cells if left else cells + padding
    assert list(zip(positions, segments, strict=True)) == want
    for sizes, bounds in (([37], [0, 1]), ([-1], [0, 1]), ([1], [0, 2]), ([1], [1, 0]), ([1], [0, 1, 1])):
        with pytest.raises(ValueError):
            _kernels.mark_segments(np.array(sizes), np.array(bounds), 36, left, *np.zeros((2, 36), np.int64))


def test_records_refuse_what_does_not_fit():
    column, records = np.zeros(4, "f4"), np.zeros((4, 8), "u1")
    for columns in ([column], [column] * 3, [column, column[:3]], [column, np.zeros(4, object)]):
        with pytest.raises(ValueError):
            _kernels.interleave(columns, records)
        with pytest.raises(ValueError):
            _kernels.gather_columns(records, np.arange(4), columns)
    with pytest.raises(IndexError):
        _kernels.gather_columns(records, np.array([0, 1, 2, 4]), [column, column.copy()])
    with pytest.raises(ValueError):
        _kernels.copy_each([column], [np.zeros(3, "f4")])


@given(SEEDS, DTYPES, st.sampled_from([(), (3,)]), st.booleans(), st.sampled_from([8, 3000]), st.integers(0, 40))
def test_pad_and_ragged_gather_equal_loops(seed, dtype, item, left, longest, least_rows):
    generator = np.random.default_rng(seed)
    values, fill = noise(generator, (2 * longest, *item), dtype), noise(generator, (1, *item), dtype)
    fill = np.zeros_like(fill) if seed % 2 else fill
    starts, lengths = generator.integers(0, longest, (2, 90))
    bounds, widths = np.sort([0, *generator.integers(0, 90, 2), 90]), generator.integers(0, longest, 3)
    want = []
    for low, high, width in zip(bounds, bounds[1:], widths, strict=False):
        for row in range(low, max(high, low + least_rows)):
            kept = values[starts[row] :][: min(lengths[row], width)] if row < high else values[:0]
            want += [kept, np.repeat(fill, width - len(kept), axis=0)][:: -1 if left else 1]
    out = np.empty_like(want := np.concatenate(want))
    _kernels.pad(values, starts, lengths, bounds, widths, least_rows, fill, left, out)
    assert out.tobytes() == want.tobytes()

    want = np.concatenate([values[start : start + length] for start, length in zip(starts, lengths, strict=True)])
    _kernels.gather_ragged(values, starts, np.append(0, np.cumsum(lengths)), out := np.empty_like(want))
    assert out.tobytes() == want.tobytes()


@given(SEEDS, st.integers(1, 2**31), st.floats(0, 1), st.sampled_from([0, 999, 2**62 - 400]))
def test_split_turns_equals_exact_arithmetic(seed, whole, fraction, first):
    generator, share = np.random.default_rng(seed), round(whole * fraction)
    given = [*range(first, first + 50), *(first + generator.integers(0, 400, 50)).tolist()]
    before, after = ([((turn + step) * share + whole // 2) // whole for turn in given] for step in (0, 1))
    ours = [(before[at], at) for at in range(100) if after[at] > before[at]]
    theirs = [(given[at] - before[at], at) for at in range(100) if after[at] == before[at]]
    count = _kernels.split_turns(turns := integers(given), places := np.arange(100), share, whole)
    assert count == len(ours) and list(zip(turns.tolist(), places.tolist(), strict=True)) == ours + theirs


@given(SEEDS, st.integers(0, 30))
def test_translate_equals_a_lookup(seed, spans):
    generator = np.random.default_rng(seed)
    starts, stops = np.sort(generator.choice(200, 2 * spans, replace=False)).reshape(-1, 2).T.copy()
    bases, positions = (
        generator.integers(0, 999, spans),
        np.append(generator.integers(-5, 205, 150), np.arange(200).repeat(40)),
    )
    table = {
        at: base + at - low for low, high, base in zip(starts, stops, bases, strict=True) for at in range(low, high)
    }
    missed = _kernels.translate(positions, starts, stops, bases, out := np.empty_like(positions))
    assert out.tolist() == [table.get(at, -1) for at in positions] and missed == (out < 0).sum()


@given(SEEDS, st.integers(1, 300), st.integers(1, 63))
def test_translate_finds_spans_however_unevenly_they_lie(seed, spans, bits):
    generator = np.random.default_rng(seed)
    starts = np.unique(generator.integers(-(2**63), 2**63 - 9, spans) >> generator.integers(0, bits, spans))
    stops = np.minimum(starts + 3, np.append(starts[1:], 2**63 - 1))
    positions = np.append(generator.choice(starts, 999) + generator.integers(-1, 5, 999), [-(2**63), 2**63 - 1])
    span = np.maximum(starts.searchsorted(positions, "right") - 1, 0)
    inside = (starts[span] <= positions) & (positions < stops[span])
    _kernels.translate(positions, starts, stops, 10 * np.arange(len(starts)), out := np.empty_like(positions))
    assert np.array_equal(out, np.where(inside, 10 * span + positions - starts[span], -1))


def open_records(path, offset, count, stride, width):
    sizes = integers([path.stat().st_size])
    return _kernels.Files([os.fsencode(path)], sizes, integers([offset]), integers([count]), stride, width, False)


@given(
    SEEDS,
    st.sampled_from(["u1", "i1", "<u2", ">u2", "<i2", "<u4", "<i4", ">i4", "<i8", ">i8"]),
    st.sampled_from([1, 7, 1021]),
)
def test_widen_equals_astype(tmp_path, seed, dtype, length):
    generator, path = np.random.default_rng(seed), tmp_path / f"{seed}-{length}"
    tokens, size = noise(generator, (5000,), dtype), np.dtype(dtype).itemsize
    path.write_bytes(b"odd" + tokens.tobytes())
    records = open_records(path, 3, 1000, 3 * size, (length + 1) * size)
    rows = generator.integers(0, 1000, 200)
    inputs, targets = np.empty((2, 200, length), np.int64)
    extremes = _kernels.widen(records, rows, size, "i" in dtype, ">" in dtype, inputs, targets)
    want = tokens[3 * rows[:, None] + np.arange(length + 1)].astype(np.int64)
    assert_array_equal(inputs, want[:, :-1])
    assert_array_equal(targets, want[:, 1:])
    assert extremes == (want.min(), want.max())


@pytest.mark.parametrize("cold", [False, True])
def test_files_serve_long_runs_and_scattered_rows(tmp_path, cold):
    generator, path = np.random.default_rng(0), tmp_path / "rows"
    table = noise(generator, (80_000, 100), "u1")
    with open(path, "wb") as stream:
        stream.write(b"header!" + table.tobytes())
        stream.flush()
        os.fsync(stream.fileno())
        if cold and hasattr(os, "posix_fadvise"):
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    records = open_records(path, 7, len(table), 100, 100)
    runs = (np.arange(1, 160, 3)[:, None] * 500 + np.arange(500)).ravel()
    for rows in (runs, generator.integers(0, len(table), 20_000), np.arange(len(table))):
        records.gather(rows, out := np.empty((len(rows), 100), np.uint8))
        assert_array_equal(out, table[rows])


@pytest.mark.parametrize(
    "call",
    [
        lambda: _kernels.permute(integers([5]), 5, 0),
        lambda: _kernels.permute(integers([0]), 0, 0),
        lambda: _kernels.permute(integers([0]), 2**63 - 1, 0),
        lambda: _kernels.gather(np.zeros(3), integers([3]), np.zeros(1)),
        lambda: _kernels.gather(np.zeros(3), integers([-1]), np.zeros(1)),
        lambda: _kernels.gather(np.zeros(3), integers([0, 0]), np.zeros(1)),
        lambda: _kernels.gather(np.zeros((3, 4))[:, ::2], integers([0]), np.zeros((1, 2))),
        lambda: _kernels.gather(np.zeros(3, object), integers([0]), np.zeros(1, object)),
        lambda: _kernels.gather(np.zeros(3), integers([0]), np.broadcast_to(0.0, 1)),
        lambda: _kernels.gather_ragged(np.zeros(3), integers([2]), integers([0, 2]), np.zeros(2)),
    ],
)
def test_kernels_refuse_what_lies_out_of_bounds(call):
    with pytest.raises((IndexError, ValueError)):
        call()


@given(st.lists(WILD, min_size=10, max_size=10))
def test_no_numbers_make_a_kernel_write_outside_its_output(wild):
    values, memory = np.arange(6.0), np.full(60, -1.0)
    starts, lengths, bounds = integers(wild[:2]), integers(wild[2:4]), integers(wild[4:6])
    with suppress(IndexError, ValueError):
        _kernels.pad(values, starts, lengths, bounds, integers(wild[6:7]), wild[7], values[:1], False, memory[27:33])
    with suppress(IndexError, ValueError):
        _kernels.gather_ragged(values, starts, integers(wild[7:]), memory[27:33])
    assert (memory[:27] == -1).all() and (memory[33:] == -1).all()
