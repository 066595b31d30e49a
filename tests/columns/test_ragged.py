import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stoker import Ragged


@given(st.lists(st.lists(st.integers(0, 9), max_size=4), max_size=8), st.slices(8), st.sampled_from(["<i4", ">i4"]))
def test_it_is_indexed_as_a_list_is(rows, cut, dtype):
    values = np.array([7, *(item for row in rows for item in row), 7], dtype)
    ragged = Ragged(values, np.cumsum([1, *map(len, rows)], dtype=np.int32))
    assert ragged.tolist() == rows == pickle.loads(pickle.dumps(ragged)).tolist()
    assert ragged.offsets.dtype == np.int64 and ragged.offsets[0] == 0
    assert ragged.lengths.tolist() == list(map(len, rows))
    assert ragged[cut].tolist() == rows[cut]
    order = list(range(-len(rows), len(rows)))
    assert ragged[order].tolist() == [ragged[row].tolist() for row in order] == rows + rows


@pytest.mark.parametrize("offsets", [[], [0, 4], [2, 1], [-1, 2], [0.0, 1.0], [[0, 1]]])
def test_offsets_that_do_not_fit_are_refused(offsets):
    with pytest.raises((ValueError, TypeError), match="offsets"):
        Ragged([1, 2, 3], offsets)


@pytest.mark.parametrize(
    ("rows", "dtype"), [([[1], [2]], "i8"), ([[], [1]], "i8"), ([[0.5]], "f4"), ([np.ones(1)], "f8"), ([], "i8")]
)
def test_from_rows(rows, dtype):
    ragged = Ragged.from_rows(iter(rows))
    assert ragged.tolist() == list(map(list, rows)) and ragged.dtype == dtype


@pytest.mark.parametrize(
    "rows", [[[2**63 + 1], [], [1, 2]], [[2**63 + 1, 1]], [np.array([2**53 + 1], "u8"), np.array([-1, 2])]]
)
def test_from_rows_never_rounds_integers(rows):
    assert Ragged.from_rows(rows).tolist() == [list(map(int, row)) for row in rows]
    with pytest.raises(ValueError, match="no integer dtype holds both"):
        Ragged.from_rows([*rows, [-1], [2**63]])


def test_repr_is_short():
    assert repr(Ragged(range(9), [0, 1, 9])) == "Ragged([[0], [1, 2, 3, 4, 5, 6, ...]], dtype=int64)"
