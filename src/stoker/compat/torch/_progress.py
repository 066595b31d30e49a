"""How far a loader has got, and getting back there.

Any sampler can be resumed: the random generators that it may use are noted as its epoch starts, and it is run again
from there without reading a row.
"""

import base64
import random
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import copy, deepcopy
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from stoker.compat.torch._lightning import batches_held
from stoker.compat.torch._packing import VERSION, pack, unpack
from stoker.engine.stats import Stats
from stoker.errors import StateError
from stoker.order.keys import key
from stoker.support.launchers import torch_distributed
from stoker.support.meter import STAGES

_ADVICE = {
    "read": "More num_workers may help, or a __getitems__ that reads a whole batch at once.",
    "collate": "More num_workers may help, or a dataset that returns whole batches.",
    "deliver": "A larger batch_size spreads the cost of each batch.",
}


def _samplers(loader: Any) -> list[Any]:
    found = [loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None), loader.sampler]
    for shard in (loader.batch_sampler, loader.sampler):
        # Accelerate's, around the user's.
        if hasattr(shard, "process_index") and hasattr(shard, "batch_sampler"):
            found += [shard.batch_sampler, getattr(shard.batch_sampler, "sampler", None)]
    return list({id(sampler): sampler for sampler in found if sampler is not None}.values())


def share_of(loader: Any) -> tuple[int, int] | None:
    """Return the rank and the number of ranks, if a sampler says that it shards."""
    for sampler in _samplers(loader):
        for names in (("rank", "num_replicas"), ("rank", "world_size"), ("process_index", "num_processes")):
            rank, ranks = (getattr(sampler, name, None) for name in names)
            if isinstance(rank, int) and isinstance(ranks, int):
                return rank, ranks
    return None


def _rank(loader: Any) -> int:
    if share := share_of(loader):
        return share[0]
    return int(distributed.get_rank()) if (distributed := torch_distributed()) else 0


def _generators(loader: Any) -> list[Any]:
    owners = (loader, *_samplers(loader))
    return [own for owner in owners if isinstance(own := getattr(owner, "generator", None), torch.Generator)]


def _is_stateful(sampler: Any) -> bool:
    return hasattr(sampler, "state_dict") and hasattr(sampler, "load_state_dict")


@dataclass
class RngState:
    """What a sampler's next draws depend on: the process's generators, and those of the loader and its samplers."""

    shared: tuple[Any, Any, Any] | None
    generators: list[Any]
    samplers: list[Any]

    @staticmethod
    def now(loader: Any) -> "RngState":
        return RngState(
            (torch.get_rng_state(), np.random.get_state(), random.getstate()),
            [generator.get_state() for generator in _generators(loader)],
            [deepcopy(sampler.state_dict()) for sampler in filter(_is_stateful, _samplers(loader))],
        )

    def restore(self, loader: Any) -> None:
        self.restore_shared()
        for generator, state in zip(_generators(loader), self.generators, strict=True):
            generator.set_state(state)
        for sampler, state in zip(filter(_is_stateful, _samplers(loader)), self.samplers, strict=True):
            sampler.load_state_dict(deepcopy(state))

    def restore_shared(self) -> None:
        if self.shared is not None:
            torch.set_rng_state(self.shared[0])
            np.random.set_state(self.shared[1])
            random.setstate(self.shared[2])

    def shares_with(self, other: "RngState") -> bool:
        """Return whether the process's generators are at the same place in both."""
        return bool(self.encode()["shared"] == other.encode()["shared"])

    def encode(self) -> dict[str, Any]:
        shared = None
        if self.shared is not None:
            torchs, (name, words, *numpys), (version, pythons, gauss) = self.shared
            shared = [_text(torchs), [name, _text(words), *numpys], [version, _text(np.uint32(pythons)), gauss]]
        return {"shared": shared, "generators": list(map(_text, self.generators)), "samplers": deepcopy(self.samplers)}

    @staticmethod
    def decode(saved: Mapping[str, Any]) -> "RngState":
        shared = None
        if saved["shared"] is not None:
            torchs, (name, words, *numpys), (version, pythons, gauss) = saved["shared"]
            words, pythons = _array(words, "<u4"), tuple(_array(pythons, "<u4").tolist())
            shared = torch.from_numpy(_array(torchs, "u1")), (name, words, *numpys), (version, pythons, gauss)
        generators = [torch.from_numpy(_array(state, "u1")) for state in saved["generators"]]
        return RngState(shared, generators, deepcopy(list(saved["samplers"])))


def _text(array: Any) -> str:
    return base64.b64encode(zlib.compress(np.asarray(array).tobytes())).decode()


def _array(text: str, dtype: str) -> Any:
    return np.frombuffer(zlib.decompress(base64.b64decode(text)), dtype).copy()


def checksum(index: Any) -> int | None:
    """Return a checksum of what a sampler gave, if that is numbers or strings."""
    try:
        values = np.asarray(index)
    except (TypeError, ValueError):
        return None
    return None if values.dtype.hasobject else zlib.crc32(repr(values.tolist()).encode())


class Draws(NamedTuple):
    """What the random maps, mixes and resamples of Stoker's datasets draw from."""

    seed: int
    epoch: int


@dataclass
class Epoch:
    """The first `done` batches have been delivered, and out of order those in `beyond`."""

    before_iter: RngState
    before_next: RngState | None = None
    sampler_epochs: list[int | None] = field(default_factory=list)
    done: int = 0
    beyond: set[int] = field(default_factory=set)
    # The number and the index of the latest batch. In a loaded state, the index's checksum.
    latest: tuple[int, Any] = (-1, None)
    draws: Draws | None = None

    def deliver(self, number: int, index: Any) -> None:
        self.latest = number, index
        self.beyond.add(number)
        while self.done in self.beyond:
            self.beyond.remove(self.done)
            self.done += 1


def sampler_epochs(loader: Any) -> list[int | None]:
    epochs = (
        getattr(sampler, "epoch", None) if hasattr(sampler, "set_epoch") else None for sampler in _samplers(loader)
    )
    return [epoch if isinstance(epoch, int) else None for epoch in epochs]


def set_sampler_epochs(loader: Any, epochs: list[int | None]) -> None:
    for sampler, epoch in zip(_samplers(loader), epochs, strict=True):
        if epoch is not None:
            sampler.set_epoch(epoch)


@contextmanager
def shared_rng_state_kept(loader: Any) -> Iterator[None]:
    rng_state = RngState.now(loader)
    try:
        yield
    finally:
        rng_state.restore_shared()


class Progress:
    """Keeps a loader's place and statistics. It outlives the loader's iterators, and holds none of them."""

    def __init__(self) -> None:
        self.epoch: Epoch | None = None  # that is under way
        self.base_seed: int | None = None
        # A loaded state is kept until a batch has come after it, as a trainer may make an iterator and drop it.
        self.loaded: Mapping[str, Any] | None = None
        self.drawn: Draws | None = None  # in the latest epoch that has delivered a batch
        # Whether the loaded state may be another rank's, and whether that rank had another seed for torch.
        self.foreign = self.seeded_apart = False
        self.rows = self.batches = self.bytes = 0
        self.elapsed = self.waited = self.read = self.collated = 0.0

    def next_draws(self, loader: Any) -> Draws:
        """Return those of a new epoch. Ranks that share out one order must also share one mix."""
        epoch = max([0, *filter(None, sampler_epochs(loader))])
        if self.drawn is not None:
            return Draws(self.drawn.seed, max(self.drawn.epoch + 1, epoch))
        if share_of(loader) is None:
            return Draws(self.base_seed or 0, epoch)
        seeds = [seed for sampler in _samplers(loader) if isinstance(seed := getattr(sampler, "seed", None), int)]
        generators = (getattr(sampler, "generator", None) for sampler in _samplers(loader))
        seeds += [generator.initial_seed() for generator in generators if isinstance(generator, torch.Generator)]
        return Draws(key("draws", *seeds), epoch)

    def snapshot(self) -> "Progress":
        """Return a copy that later batches do not change."""
        other = copy(self)
        other.epoch = self.epoch and replace(self.epoch, beyond=set(self.epoch.beyond))
        return other

    def encode(self, loader: Any, iteration: int = 0) -> dict[str, Any]:
        """Return the state as JSON. `iteration` is Accelerate's count of the epochs."""
        return pack(self.loaded or self._place(loader) | {"iteration": iteration})

    def _place(self, loader: Any) -> dict[str, Any]:
        state = _identity(loader) | {"rank": _rank(loader), "torch_seed": torch.initial_seed()}
        state |= {"base_seed": self.base_seed, "drawn": self.drawn, "batches": 0}
        epoch = self.epoch
        if epoch is None or epoch.before_next is None:
            rng_state = RngState.now(loader) if epoch is None else epoch.before_iter
            return state | {"dice": [RngState(None, rng_state.generators, rng_state.samplers).encode()]}
        if _is_stream(loader) and loader.num_workers > 1 and not getattr(loader, "in_order", True):
            raise StateError(
                "with in_order=False, a stream's batches never come the same way twice; pass in_order=True"
            )
        return state | {
            "batches": epoch.done - (batches_held(loader) if _is_stream(loader) else 0),
            "beyond": sorted(epoch.beyond),
            "latest": [epoch.latest[0], checksum(epoch.latest[1])],
            "sampler_epochs": epoch.sampler_epochs,
            "draws": epoch.draws,
            "dice": [epoch.before_iter.encode(), epoch.before_next.encode()],
        }

    def load(self, saved: Mapping[str, Any], loader: Any, synchronized: bool) -> None:
        """With `synchronized`, the ranks' generators are made equal before each epoch, however they were seeded."""
        if not isinstance(saved, Mapping) or saved.keys().isdisjoint(("place", "dice")):
            raise StateError(f"{saved!r:.80} is not a DataLoader's state; pass what its state_dict() returned")
        if saved.get("version") not in (1, VERSION):
            raise StateError(
                f"the state has version {saved.get('version')!r}, and this Stoker reads {VERSION}; upgrade it"
            )
        try:
            state = unpack(saved)
            rng_state, epoch = RngState.decode(state["dice"][0]), decode(state)
            drawn = state["drawn"] and Draws(*state["drawn"])
            another = state["rank"] not in (None, _rank(loader))
            for name, now in _identity(loader).items():
                if name == "ranks" and not another:
                    continue
                if state[name] != now and (epoch is not None or name == "generators"):
                    raise StateError(
                        f"the state has {name}={state[name]!r}, and this loader has {name}={now!r}; build the loader "
                        "as it was, or skip load_state_dict and start the next epoch"
                    )
        except (KeyError, TypeError, IndexError, ValueError, zlib.error) as error:
            if isinstance(error, StateError):
                raise
            raise StateError("the state is damaged; pass what state_dict() returned, unchanged") from error
        if another and not synchronized:
            _check_generators(state["rank"], rng_state, loader)
        # A state of version 1 does not name its rank. A trainer saves the first's.
        self.foreign = (state["rank"] or 0) != _rank(loader)
        self.seeded_apart = another and state["torch_seed"] != torch.initial_seed()
        if self.seeded_apart and share_of(loader) is None:
            drawn = state["draws"] = None
        self.epoch, self.base_seed, self.drawn, self.loaded = None, state["base_seed"], drawn, state
        if epoch is None:
            rng_state.restore(loader)

    def stats(self) -> Stats:
        stages = dict.fromkeys(STAGES, 0.0) | {"read": self.read, "collate": self.collated}
        elapsed = max(self.elapsed, self.waited)
        return Stats(self.rows, self.batches, self.bytes, elapsed, self.waited, stages, 0, 0, 0.0, 0, _ADVICE)


def _check_generators(rank: int, rng_state: RngState, loader: Any) -> None:
    """Raise if taking another rank's generators would make ranks draw alike that were meant not to."""
    for own, state in zip(_generators(loader), rng_state.generators, strict=True):
        if (seed := torch.Generator(own.device).set_state(state).initial_seed()) != own.initial_seed():
            raise StateError(
                f"the state is from rank {rank}, whose generator had the seed {seed}, and this rank's has "
                f"{own.initial_seed()}; give each rank its own state, or give all the same generator= and a "
                "DistributedSampler"
            )


def decode(state: Mapping[str, Any]) -> Epoch | None:
    """Return the epoch that a state is in the middle of, or None."""
    if len(state["dice"]) < 2:
        return None
    before_iter, before_next = map(RngState.decode, state["dice"])
    number, index = state["latest"]
    epochs, beyond = list(state["sampler_epochs"]), set(map(int, state["beyond"]))
    draws = state["draws"] and Draws(*state["draws"])
    return Epoch(before_iter, before_next, epochs, int(state["batches"]), beyond, (number, index), draws)


def _is_stream(loader: Any) -> bool:
    return isinstance(loader.dataset, torch.utils.data.IterableDataset)


def _sharding(loader: Any) -> str | None:
    """Return what the order of a sharded sampler depends on, as no checksum shows that to another rank."""
    if (share := share_of(loader)) is None:
        return None
    options = ((name, getattr(sampler, name, None)) for sampler in _samplers(loader) for name in ("seed", "shuffle"))
    return ", ".join([str(share[1]), *(f"{name}={value}" for name, value in options if isinstance(value, int))])


def _identity(loader: Any) -> dict[str, Any]:
    sized = not _is_stream(loader) and hasattr(loader.dataset, "__len__")
    return {
        "rows": len(loader.dataset) if sized else None,
        "batch_size": loader.batch_size,
        "sampler": " of ".join(type(sampler).__name__ for sampler in _samplers(loader)),
        "generators": [len(_generators(loader)), sum(map(_is_stateful, _samplers(loader)))],
        "num_workers": loader.num_workers if _is_stream(loader) else None,
        "ranks": _sharding(loader),
    }
