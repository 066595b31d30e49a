import os
import re

import numpy as np
import pytest

import stoker
from stoker import Loader, Shuffle, StokerWarning
from tests.doubles import Blocks, Items, Numbers


def mode(data):
    return Loader(data, 1, shuffle=True).state_dict()["shuffle"]


def test_the_mode_follows_from_the_layout(tmp_path):
    def sparse(size, row_bytes):
        (path := tmp_path / f"{size}-{row_bytes}").touch()
        os.truncate(path, size * row_bytes)
        return stoker.open(path, format="raw", dtype="u1", shape=row_bytes).rename({"data": f"of{row_bytes}"})

    wide, narrow = sparse(1 << 19, 4096), sparse(1 << 19, 4095)
    assert mode(Items(9)) == mode(Numbers(10**10)) == mode(stoker.from_arrays(np.zeros(9))) == "full"
    assert mode(sparse(1 << 22, 256)) == mode(wide) == mode(stoker.zip([wide, sparse(1 << 19, 8)])) == "full"
    assert mode(stoker.tokens(tmp_path / f"{1 << 19}-4096", 64, dtype="u2")) == "full"
    assert mode(sparse((1 << 22) + 1, 256)) == mode(narrow) == mode(stoker.zip([wide, narrow])) == "blocks"
    assert mode(Blocks([10**5] * 200)) == mode(stoker.concat([Blocks([10**5] * 200), Items(3)])) == "blocks"
    assert mode(Blocks([10] * 100)) == mode(Blocks([10**5] * 100)) == "full"


def test_a_window_of_few_blocks_is_warned_of_and_the_named_memory_cures_it():
    source = Blocks([200] * 1000)
    with pytest.warns(StokerWarning, match="holds only 4 of the 1,000 blocks") as caught:
        next(iter(Loader(source, 8, shuffle=Shuffle(80_000))))
    assert caught[0].filename == __file__
    memory = re.search(r'memory="(\w+)"', str(caught[0].message))[1]
    assert len(set(next(iter(Loader(source, 256, shuffle=Shuffle(memory))))["id"] // 200)) > 100
