import os
import re

from hypothesis import given, settings
from hypothesis import strategies as st

from stoker.storage.paths import natural

PIECES = st.sampled_from([*"\0\1\2\3//0019a-. é٣\udc80", "00", "10", "9" * 47, "1" + "0" * 48])
PATHS = st.lists(PIECES, max_size=5).map("".join)


def released(path):
    parts = (enumerate(re.split(r"([0-9]+)", name)) for name in path.split(os.sep))
    return [[int(piece) if at % 2 else piece for at, piece in part] for part in parts], path


@settings(max_examples=300)
@given(PATHS, st.lists(PATHS, min_size=2, max_size=20))
def test_the_order_is_the_released_one(start, ends):
    paths = [start + end for end in ends]
    assert sorted(paths, key=natural) == sorted(paths, key=released)


def test_the_order_is_the_released_one_for_every_short_path():
    paths = [""]
    for _ in range(5):
        paths = ["", *(path + letter for path in paths for letter in "\0\1\2\3/019a")]
    assert sorted(paths, key=natural) == sorted(paths, key=released)
