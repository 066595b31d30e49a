"""Trains under torchrun on text that is tokenized, filtered, mixed and packed on the fly.

`train_on_the_fly.py FOLDER [STEP]` goes on from the checkpoint in the folder. At that step it is killed, with no
warning and two steps after its last checkpoint. A run that gets to its end then checks what ranks ask each other.
"""

import os
import signal
import sys
import warnings
from datetime import timedelta
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import torch.distributed as dist

import stoker

# A document's first word is its number, and its others are below 10. One of under three words is filtered out.
PARTS = {"web": range(10, 6010), "code": range(6010, 12010)}
SHORTEST, STEPS = 3, 100


def words_of(number):
    return [number, *range(number % 10)]


def write_corpus(folder):
    for name, numbers in PARTS.items():
        texts = [" ".join(map(str, words_of(number))) for number in numbers]
        pq.write_table(pa.table({"text": texts}), folder / f"{name}.parquet", row_group_size=100)


def tokenize(row, random):
    """The draw differs from pass to pass, and so tells a document's next pass from a repeat."""
    words = list(map(int, row["text"].split()))
    return {"input_ids": words, "visit": words[0] << 40 | int(random.integers(1 << 40))}


def tokenized(folder, name):
    return stoker.open(folder / f"{name}.parquet").map_rows(tokenize, random=True)


def new_loader(folder, epochs=None, shuffle=True):
    parts = {name: tokenized(folder, name).filter(lambda rows: rows["input_ids"].lengths >= SHORTEST) for name in PARTS}
    data = stoker.mix(parts, dict.fromkeys(PARTS, 1), by="input_ids")
    return stoker.Loader(data, stoker.Packed("input_ids", 32, 16), shuffle=shuffle, epochs=epochs, output="torch")


def everyones(value):
    gathered = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, value)
    return gathered


def train_step(weights, batch):
    """The loss is the sum of the tokens' weights, so each weight counts the times that its token was trained on."""
    (gradient,) = torch.autograd.grad(weights[batch["input_ids"][batch["segment_ids"] > 0]].sum(), weights)
    dist.all_reduce(gradient)
    weights.data += gradient


def train(folder, last_step):
    checkpoint, loader = folder / "checkpoint.pt", new_loader(folder)
    run = {"step": 0, "weights": torch.zeros(PARTS["code"].stop), "visits": []}
    if checkpoint.exists():
        run = torch.load(checkpoint)
        loader.load_state_dict(run["data"])
    loader.check_ranks()
    for batch in islice(loader, STEPS - run["step"]):
        train_step(run["weights"].requires_grad_(), batch)
        run["visits"] += [visit for own in everyones(batch["visit"].tolist()) for visit in own]
        run["step"] += 1
        if run["step"] == last_step:
            os.kill(os.getpid(), signal.SIGKILL)
        if run["step"] in (last_step - 2, STEPS):
            run["data"] = everyones(loader.state_dict())
            if dist.get_rank() == 0:
                torch.save(run, checkpoint)


def check_a_distributed_checkpoint(folder):
    import torch.distributed.checkpoint as dcp

    first, second = new_loader(folder), new_loader(folder)
    list(islice(loop := iter(first), 3 + 17 * dist.get_rank()))
    dcp.save({"loader": first}, checkpoint_id=folder / "distributed")
    dcp.load({"loader": second}, checkpoint_id=folder / "distributed")
    second.check_ranks()
    for ours, theirs in islice(zip(loop, second, strict=True), 20):
        assert torch.equal(ours["input_ids"], theirs["input_ids"])


def check_what_ranks_ask_each_other():
    def loader(**options):
        return stoker.Loader(stoker.from_arrays({"id": range(40)}).filter(lambda rows: rows["id"] < 26), 2, **options)

    with pytest.raises(ValueError, match=r"loop over loader.together\(\)"):
        list(loader())
    assert [batch["id"][0] for batch in loader().together()] == [[0, 2, 4], [20, 22, 24]][dist.get_rank()]
    with pytest.raises(stoker.StateError, match="the ranks disagree on seed"):
        loader(shuffle=True, seed=dist.get_rank()).check_ranks()
    if dist.get_rank() == 0:
        with pytest.raises(stoker.StateError, match="no other rank"):
            list(loader(shuffle=True, seed=5, timeout=1).together(bool))
    dist.barrier()


if __name__ == "__main__":
    warnings.simplefilter("ignore", stoker.StokerWarning)
    dist.init_process_group("gloo", timeout=timedelta(seconds=100))
    train(Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 1 << 30)
    check_a_distributed_checkpoint(Path(sys.argv[1]))
    check_what_ranks_ask_each_other()
    dist.destroy_process_group()
