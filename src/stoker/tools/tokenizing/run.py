"""One run, from its start or from where it was stopped."""

from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from time import monotonic
from typing import Any

import numpy as np

from stoker.arguments import integer, one_of
from stoker.errors import DataError
from stoker.runner.cpus import usable_cpus
from stoker.runner.ordered import map_in_order
from stoker.sources.documents import manifest
from stoker.tools.tokenizing import output
from stoker.tools.tokenizing.inputs import Inputs
from stoker.tools.tokenizing.pieces import Encoded, Position, batches, encode
from stoker.tools.tokenizing.shards import Shards
from stoker.tools.tokenizing.tokenizer import Tokenizer

SHARD_TOKENS = 1_000_000_000
SAVE_SECONDS = 2.0
CHARACTERS_A_CORE = 1 << 18
# While one batch is turned into an array, or waits for its longest piece, the other keeps the cores busy.
_IN_FLIGHT = 2


def tokenize(
    inputs: Inputs,
    tokenizer: Tokenizer,
    folder: Path,
    dtype: str | None = None,
    shard_tokens: int = SHARD_TOKENS,
    report: Callable[[int, int], None] = lambda done, tokens: None,
) -> dict[str, Any]:
    """Return the finished manifest. `report` is told how much of the input is done, and the tokens so far."""
    options = {
        **inputs.options,
        "tokenizer_digest": tokenizer.digest,
        "eod": tokenizer.eod,
        "tokens_before": tokenizer.head,
        "tokens_after": tokenizer.tail,
        "dtype": _dtype_for(tokenizer, dtype),
        "shard_tokens": integer("--shard-tokens", shard_tokens, 1),
    }
    fresh = {
        "version": manifest.VERSION,
        "finished": False,
        "tokenizer": tokenizer.name,
        "vocab_size": tokenizer.vocab_size,
        "options": options,
        "inputs": inputs.version(),
        "shards": [],
        # Whether every shard is whole, though some may not have been moved into place.
        "written": False,
        "position": Position(),
    }
    with output.claimed(folder):
        state = output.load(folder, fresh)
        if state is fresh:
            output.save(folder, state)
        if not state["written"]:
            _write_shards(inputs, tokenizer, folder, state, report)
        elif (end := Position(*state["position"])).checksum is not None:
            next(inputs.passages(end.unit, end.checksum))  # raises if the text has changed
        output.publish(folder, len(state["shards"]))
        if not state["finished"]:
            state["finished"] = True
            output.save(folder, state)
    return state


def _dtype_for(tokenizer: Tokenizer, dtype: str | None) -> str:
    largest = tokenizer.vocab_size - 1
    dtype = dtype or ("uint16" if largest < 1 << 16 else "int32")
    one_of("--dtype", dtype, ("uint8", "uint16", "int32", "int64"))
    if largest > np.iinfo(dtype).max:
        raise DataError(f"{tokenizer.name} has the token {largest:,}, which {dtype} cannot hold; pass a wider --dtype")
    return dtype


def _write_shards(
    inputs: Inputs, tokenizer: Tokenizer, folder: Path, state: dict[str, Any], report: Callable[[int, int], None]
) -> None:
    options, saved = state["options"], monotonic()
    shards = Shards(output.work_folder(folder), np.dtype(options["dtype"]), options["shard_tokens"], state["shards"])
    tokens = sum(count["tokens"] for count in shards.counts)

    def work(batch: tuple[list[str], Position, int]) -> tuple[Encoded, Position, int]:
        pieces, position, done = batch
        return encode(tokenizer, pieces), position, done

    coming = batches(inputs, tokenizer, Position(*state["position"]), CHARACTERS_A_CORE * usable_cpus())
    with closing(shards), closing(map_in_order(work, coming, _IN_FLIGHT)) as results:
        for encoded, position, done in results:
            shards.write(encoded)
            state |= {"shards": shards.counts, "position": position}
            if monotonic() - saved >= SAVE_SECONDS:
                shards.flush()
                output.save(folder, state)
                saved = monotonic()
            report(done, tokens := tokens + len(encoded.tokens))
        if inputs.version() != state["inputs"]:
            raise DataError("the inputs changed while they were read; once they are still, give --output a new folder")
        if not shards.counts[0]["documents"]:
            raise DataError("the inputs hold no documents; check the paths")
        shards.finish()
    state |= {"shards": shards.counts, "written": True}
    output.save(folder, state)
