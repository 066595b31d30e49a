import numpy as np
import pytest

from stoker import Ragged
from stoker.columns.convert import from_values


@pytest.mark.parametrize(
    "rows",
    [
        [[], [1, 2], [3]],
        [[1, True], [np.int8(3)]],
        [[1, -100], [2]],
        [[1, 2**63], [2]],
        [[1], [2, 0.5]],
        [[True], [False, True]],
        [[np.int8(1)], [np.int8(2), np.int8(3)]],
    ],
    ids=str,
)
def test_lists_become_what_the_same_tuples_do(rows):
    quick, plain = from_values("x", rows), from_values("x", list(map(tuple, rows)))
    assert isinstance(quick, Ragged) and quick.values.flags.writeable
    assert quick.values.dtype == plain.values.dtype and quick.tolist() == plain.tolist() == rows
