"""What many tests need."""

import json
import subprocess
import sys
import textwrap
import warnings
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

import stoker

ROOT = Path(__file__).parent.parent
CORPUS = ROOT.parent / "shared" / "corpus"


def corpus(name):
    """A public file written by another program. The test is skipped where the corpus is absent."""
    if not (CORPUS / name).exists():
        pytest.skip(f"the corpus has no {name}")
    return CORPUS / name


@contextmanager
def few_blocks():
    """Data of a test's size has too few blocks to mix well."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "a shuffle window", stoker.StokerWarning)
        yield


def epoch_on_ranks(dataset, batch_size, world_size, column, **options):
    """One column of a whole epoch over all ranks, and each rank's statistics."""
    values, stats = [], []
    for rank in range(world_size):
        with stoker.Loader(dataset, batch_size, rank=rank, world_size=world_size, **options) as loader, few_blocks():
            values += [batch[column] for batch in loader]
            stats.append(loader.stats())
    return np.concatenate(values), stats


def on_ranks(data, batch_size, world_size, state=None, steps=None, **options):
    """Each rank's batches, and the state after them."""
    batches, states = [], []
    for rank in range(world_size):
        with stoker.Loader(data, batch_size, rank=rank, world_size=world_size, **options) as loader:
            if state is not None:
                loader.load_state_dict(json.loads(json.dumps(state)))
            batches.append(list(islice(loader, steps)))
            states.append(loader.state_dict())
            assert state or steps is not None or len(batches[-1]) == len(loader) * options.get("epochs", 1)
    assert all(state == states[0] for state in states)
    assert len(set(map(len, batches))) == 1
    return batches, states[0]


def decode_ratio(stats):
    return sum(one.decoded_bytes for one in stats) / sum(one.needed_bytes for one in stats)


def run_python(code, *arguments, **options):
    """Runs code in a new interpreter, and returns what it printed."""
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, timeout=90, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout
