"""The compiled TFRecord parser against its plain twin."""

import random
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stoker import _kernels
from tests import tfrecords as twin
from tests.support import ROOT
from tests.tfrecords import BYTES, FLOAT, INT64, example, field, framed, varint

LINES = (ROOT / "tests" / "fuzz" / "tfrecord.txt").read_text().splitlines()
INPUTS = [bytes.fromhex(line.partition("#")[0]) for line in LINES if not line.startswith("#")]


def as_array(data):
    return np.frombuffer(data, np.uint8)


def laid_out(payloads):
    sizes = np.array([len(payload) + 16 for payload in payloads], np.int64)
    return as_array(b"".join(map(framed, payloads))), np.cumsum(sizes) - sizes, sizes


def parse(data, starts, sizes, wanted, outs):
    def allocate(column, count):
        return np.empty(count, np.float32 if wanted[column][2] == FLOAT else np.int64)

    return _kernels.parse_records(data, starts, sizes, wanted, outs, allocate)


def compiled_steps(payloads, section, key, kind):
    try:
        [(values, rows, steps)] = parse(*laid_out(payloads), [(key, section, kind, 0, 0)], [None])
    except _kernels.RecordFault as fault:
        return fault.args[0]
    if kind != BYTES:
        values = [value.tobytes() if kind == FLOAT else int(value) for value in values]
    return [[values[steps[at] : steps[at + 1]] for at in range(*rows[row : row + 2])] for row in range(len(payloads))]


def plain_steps(payloads, section, key, kind):
    """The steps of each record, or the first record that cannot be read."""
    rows = []
    for payload in payloads:
        try:
            steps = twin.steps_of(section, twin.entries(payload).get((section, key), b""))
        except twin.Malformed:
            return len(rows)
        if any(values and found != kind for found, values in steps):
            return len(rows)
        rows.append([values for _, values in steps])
    return rows


def require_agreement(payloads):
    survey = _kernels.Survey()
    data, _, sizes = laid_out(payloads)
    survey.add(data, sizes)
    tallies = {(section, key): rest for key, section, *rest in survey.tallies()}
    for section, key in {*tallies, (1, b"a"), (2, b"a")}:
        for kind in (BYTES, FLOAT, INT64):
            rows = plain_steps(payloads, section, key, kind)
            assert compiled_steps(payloads, section, key, kind) == rows
            if isinstance(rows, list) and (counts := [len(step) for row in rows for step in row]):
                assert tallies[section, key][:3] == [min(counts), max(counts), sum(counts)]


def test_the_checksum_gives_the_standard_values():
    assert twin.crc32c(b"123456789") == _kernels.crc32c(as_array(b"123456789")) == 0xE3069283
    assert _kernels.crc32c(np.zeros(32, np.uint8), portable=True) == 0x8A9136AA
    assert framed(b"abc").hex() == "0300000000000000b099490e6162636e57f121"


@pytest.mark.parametrize("portable", [False, True])
def test_the_checksum_is_right_at_every_length_and_alignment(portable):
    data = random.Random(0).randbytes(5000)
    for start in range(8):
        for size in [*range(70), *range(235, 250), 480, 4099]:
            assert _kernels.crc32c(as_array(data)[start:][:size], portable) == twin.crc32c(data[start:][:size])


@given(st.lists(st.binary(max_size=40), max_size=6), st.integers(0, 300), st.integers(0, 45))
def test_framing_stops_at_a_record_that_is_cut_or_too_long(payloads, cut, limit):
    data, starts, sizes = laid_out(payloads)
    fit = [*((starts + sizes <= cut) & (sizes - 16 <= limit)), False]
    assert _kernels.frame_records(data[:cut], limit).tolist() == sizes[: fit.index(False)].tolist()


def test_a_length_near_the_top_of_its_range_does_not_wrap_round():
    for length in (2**64 - 1, 2**64 - 16, 2**63):
        assert not len(_kernels.frame_records(as_array(twin.header(length) + bytes(40)), 2**64 - 1))
        assert _kernels.record_length(twin.header(length)) == length


def test_any_flipped_bit_is_a_fault():
    data, starts, sizes = laid_out([example({"a": 1})])
    for bit in range(8 * len(data)):
        flipped = data.copy()
        flipped[bit // 8] ^= 1 << bit % 8
        with pytest.raises(_kernels.RecordFault) as caught:
            parse(flipped, starts, sizes, [(b"", 0, 0, 1, 1)], [None])
        assert caught.value.args[2] == (0 if bit < 96 else 2)


def test_integers_of_every_width_are_read_at_every_place_in_a_run():
    numbers = [sign * (2**bits + step) for bits in range(63) for step in (-1, 0) for sign in (1, -1)]
    numbers += [2**63 - 1, -(2**63)]
    rows = [[number] * (1 + at % 9) for at, number in enumerate(numbers)] + [numbers]
    assert compiled_steps([example({"a": row}) for row in rows], 1, b"a", INT64) == [[row] for row in rows]


def test_lengths_of_every_width_are_read():
    rows = [[bytes([size % 251]) * size] for size in (0, 1, 127, 128, 129, 16_383, 16_384, 16_385)]
    assert compiled_steps([example({"a": row}) for row in rows], 1, b"a", BYTES) == [[row] for row in rows]


def test_an_integer_of_over_ten_bytes_names_its_record():
    overlong = field(INT64, field(1, b"\x01" + b"\x80" * 10 + b"\x01"))
    good = [example({"a": [1, 2]}, {"a": [[1], [], [2, 3]]}), example({})]
    assert compiled_steps([*good, field(1, twin.entry("a", overlong)), *good], 1, b"a", INT64) == 2
    assert compiled_steps([*good, field(2, twin.entry("a", field(1, overlong))), *good], 2, b"a", INT64) == 2


def even_rows(payloads):
    """The last record's values, or its fault."""
    outs = [np.zeros((len(payloads), 2), np.float32), np.zeros((len(payloads), 3), np.int64)]
    try:
        missing = parse(*laid_out(payloads), [(b"x", 3, FLOAT, 2, 1), (b"y", 3, INT64, 3, 1)], outs)
    except _kernels.RecordFault as fault:
        assert fault.args[0] == len(payloads) - 1
        return fault.args[1:]
    return [out[-1].tobytes() for out in outs], [rows is not None for rows in missing]


def test_a_record_that_is_nearly_the_one_before_is_read_as_it_would_be_alone():
    first = example({"x": [0.5, 2.0], "other": [b"unread"], "y": [1, 300, -1]})
    outcomes = set()
    for bit in range(8 * len(first)):
        changed = bytearray(first)
        changed[bit // 8] ^= 1 << bit % 8
        alone = even_rows([bytes(changed)])
        assert even_rows([first, first, bytes(changed)]) == alone, bit
        outcomes.add(repr(alone))
    assert len(outcomes) > 100


def test_any_flipped_bit_in_such_a_record_is_a_fault():
    data, starts, sizes = laid_out([example({"a": 1.5})] * 2)
    for bit in range(8 * starts[1], 8 * len(data)):
        flipped = data.copy()
        flipped[bit // 8] ^= 1 << bit % 8
        with pytest.raises(_kernels.RecordFault):
            parse(flipped, starts, sizes, [(b"a", 1, FLOAT, 1, 1)], [np.empty(2, np.float32)])


def message(*parts):
    """Any of these fields in any order, with unknown ones of each wire type among them."""
    unknown = st.sampled_from([b"\x28\x96\x01", b"\x31" + bytes(8), field(1000, b"\x0a\x05"), b"\x3d" + bytes(4)])
    return st.lists(st.one_of(*parts, *parts, unknown), max_size=4).map(b"".join)


def inside(number, content):
    return content.map(lambda value: field(number, value))


INTEGER = st.integers(-(2**63), 2**63 - 1).map(varint)
SINGLE = st.floats(width=32).map(struct.Struct("<f").pack)
LISTS = {
    BYTES: message(inside(1, st.binary(max_size=5))),
    FLOAT: message(inside(1, st.lists(SINGLE, max_size=3).map(b"".join)), SINGLE.map(b"\x0d".__add__)),
    INT64: message(inside(1, st.lists(INTEGER, max_size=3).map(b"".join)), INTEGER.map(b"\x08".__add__)),
}
FEATURE = message(*(inside(kind, content) for kind, content in LISTS.items()))
KEY = inside(1, st.sampled_from([b"a", b"b", b""]))
RECORD = message(
    inside(1, message(inside(1, message(KEY, inside(2, FEATURE))))),
    inside(2, message(inside(1, message(KEY, inside(2, message(inside(1, FEATURE))))))),
)


@given(st.lists(RECORD, min_size=1, max_size=3))
def test_any_way_of_writing_a_message_is_read_as_the_twin_reads_it(payloads):
    require_agreement(payloads)


@pytest.mark.parametrize("data", INPUTS, ids=range(len(INPUTS)))
def test_the_fuzzers_inputs_and_changes_to_them_are_read_as_the_twin_reads_them(data):
    require_agreement(data.split(b"|", 1))
    chance = random.Random(data)
    for _ in range(150):
        changed = bytearray(data)
        for _ in range(chance.randint(1, 2)):
            at = chance.randrange(len(data))
            changed[at : at + 1] = [chance.choice([data[at] ^ 1 << chance.randrange(8), 0, 8, 10, 13, 18, 26, 255])]
        require_agreement(bytes(changed[: chance.choice([None, None, at])]).split(b"|", 1))


@pytest.mark.parametrize(
    ("payload", "expected"),
    [
        (field(1, twin.entry("a", field(INT64, b"\x08\x01" + field(1, b"\x02\x03") + b"\x08\x04"))), [1, 2, 3, 4]),
        (example({"a": 1}) + example({"a": [2, 3]}), [2, 3]),
        (field(1, field(1, field(2, twin.feature(5)) + field(1, b"a"))), [5]),
        (field(1, twin.entry("a", twin.feature(1) + twin.feature(0.5) + twin.feature(2) + twin.feature(3))), [2, 3]),
        (field(1, field(1, field(1, b"a") + field(2, twin.feature(1)) + field(2, twin.feature(2)))), [1, 2]),
    ],
    ids=["packed and unpacked", "the last key wins", "value before key", "the last kind wins", "a value in parts"],
)
def test_protobufs_rules_for_merging_hold(payload, expected):
    assert compiled_steps([payload], 1, b"a", INT64) == [[expected]]


def test_the_parser_checks_its_bounds():
    data, starts, sizes = laid_out([example({"a": [1, 2, 3]})])
    wanted = [(b"a", 1, INT64, 2, 1)]
    for arguments in [
        (data, starts + 1, sizes, wanted, [None]),
        (data, starts - 1, sizes, wanted, [None]),
        (data, starts, sizes[:0], wanted, [None]),
        (data, starts, sizes, wanted, []),
        (data, starts, sizes, wanted, [np.empty((1, 2), np.int32)]),
        (data, starts, sizes, wanted, [np.empty((0, 2), np.int64)]),
        (data, starts, sizes, [(b"a", 1, 9, 2, 1)], [None]),
    ]:
        with pytest.raises(ValueError):
            parse(*arguments)
    with pytest.raises(ValueError):
        _kernels.parse_records(data, starts, sizes, [(b"a", 1, INT64, 0, 1)], [None], lambda *_: np.empty(2, np.int64))
    with pytest.raises(ValueError):
        _kernels.Survey().add(data, sizes + 1)
    out = np.zeros((2, 2), np.int64)
    with pytest.raises(_kernels.RecordFault):
        parse(data, starts, sizes, wanted, [out[:1]])
    assert not out[1].any()
