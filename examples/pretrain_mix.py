"""Pretrains a tiny Llama on Parquet text, which is tokenized, filtered, mixed and packed on the fly.

`python pretrain_mix.py FOLDER LAST_STEP web=7 code=3` trains to that step with those shares of the tokens. Started
again, also under `torchrun` on other ranks or with other shares, it goes on from the checkpoint in the folder. Needs
the extras `arrow` and `torch`, and transformers.
"""

import os
import random
import sys
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import torch
import torch.distributed as dist
import transformers

import stoker

END_OF_TEXT, LENGTH = 256, 64
# Made-up lines. A corpus has pages of one to twelve of one kind.
LINES = {
    "web": lambda n: f"the train leaves at {n}. ",
    "code": lambda n: f"X = F({n});\n",
    "math": lambda n: f"{n}+1={n + 1} ",
}


def write_corpus(folder, line):
    generator = random.Random(0)
    folder.mkdir(parents=True)
    for shard in range(2):
        pages = ["".join(line(generator.randrange(9)) for _ in range(generator.randint(1, 12))) for _ in range(1000)]
        pq.write_table(pa.table({"text": pages}), folder / f"{shard}.parquet", row_group_size=100)


def tokenize(batch):
    """A token for each byte stands for `tokenizer(batch["text"])["input_ids"]`."""
    return {"input_ids": [[*text.encode(), END_OF_TEXT] for text in batch["text"]]}


def corpus(folder):
    return stoker.open(folder / "*.parquet").map(tokenize).filter(lambda batch: batch["input_ids"].lengths >= 20)


def loader_for(folder, weights):
    data = stoker.mix({name: corpus(folder / name) for name in weights}, weights, by="input_ids")
    packed = stoker.Packed("input_ids", LENGTH, 8, split=True, hugging_face=True)
    return stoker.Loader(data, packed, shuffle=True, epochs=None, output="torch")


def states_of_all_ranks(loader):
    states = [loader.state_dict()] * loader.world_size
    if loader.world_size > 1:
        dist.all_gather_object(states, loader.state_dict())
    return states


def train(folder, last_step, weights):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=END_OF_TEXT + 1, **sizes))
    parallel = torch.nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model
    optimizer, step, checkpoint = torch.optim.AdamW(model.parameters(), 0.01), 0, folder / "checkpoint.pt"

    with loader_for(folder, weights) as loader:
        if checkpoint.exists():
            saved = torch.load(checkpoint)
            step = saved["step"]
            model.load_state_dict(saved["model"])
            optimizer.load_state_dict(saved["optimizer"])
            loader.load_state_dict(saved["data"])

        for batch in islice(loader, last_step - step):
            loss = parallel(**batch).loss
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1
            if loader.rank == 0:
                print(f"step {step} loss {loss.item():.6f}")

        saved = {"step": step, "data": states_of_all_ranks(loader)}
        if loader.rank == 0:
            torch.save(saved | {"model": model.state_dict(), "optimizer": optimizer.state_dict()}, checkpoint)


def main(folder, last_step, weights):
    if launched := "RANK" in os.environ:
        dist.init_process_group("gloo")
    for name in weights:
        if os.environ.get("RANK", "0") == "0" and not (folder / name).exists():
            write_corpus(folder / name, LINES[name])
    if launched:
        dist.barrier()
    train(folder, last_step, weights)
    if launched:
        dist.destroy_process_group()


if __name__ == "__main__":
    shares = {name: float(share) for name, share in (pair.split("=") for pair in sys.argv[3:] or ["web=7", "code=3"])}
    main(Path(sys.argv[1] if sys.argv[1:] else "pretrain_mix"), int(sys.argv[2]) if sys.argv[2:] else 40, shares)
