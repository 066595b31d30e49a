"""Which row comes at each position of an epoch, as arithmetic on whole arrays of positions."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from stoker import _kernels, arguments, messages
from stoker.columns.arrays import Indices, as_rows
from stoker.compat.mindspore import config
from stoker.order.keys import key
from stoker.support.lru import LRU
from stoker.views.resample import checked_weights

# From positions to rows. It leaves its argument alone.
Picker: TypeAlias = Callable[[Indices], Indices]
_LEAST_STRETCH = 1 << 18


class Sampler(ABC):
    """The base of MindSpore's samplers, and of the order that `shuffle` gives."""

    # Whether any arrangement of the rows that it picks is as likely as another.
    _mixes = False

    def __init__(self, num_samples: int | None = None) -> None:
        self._most = None if num_samples is None else arguments.integer("num_samples", num_samples, 0) or None

    def _size(self, count: int) -> int:
        """Return the number of positions in an epoch over `count` rows."""
        whole = self._whole(count)
        return min(whole, self._most or whole)

    def _whole(self, count: int) -> int:
        return count

    @abstractmethod
    def _picker(self, count: int, seed: int, epoch: int) -> Picker:
        """Return the function that gives the rows at some positions of one epoch."""


def shuffled(positions: Indices, count: int, *parts: int | str) -> Indices:
    rows = positions.astype(np.int64)
    _kernels.permute(rows, count, key(*parts))
    return rows


class SequentialSampler(Sampler):
    def __init__(self, start_index: int | None = None, num_samples: int | None = None) -> None:
        super().__init__(num_samples)
        self._start = arguments.integer("start_index", start_index or 0, 0)

    def _whole(self, count: int) -> int:
        if self._start >= max(count, 1):
            raise ValueError(f"start_index={self._start} is past the last of {messages.counted(count, 'row')}")
        return count - self._start

    def _picker(self, count: int, seed: int, epoch: int) -> Picker:
        return lambda positions: positions + self._start


class RandomSampler(Sampler):
    _mixes = True

    def __init__(self, replacement: bool = False, num_samples: int | None = None) -> None:
        super().__init__(num_samples)
        self._replacement = replacement

    def _picker(self, count: int, seed: int, epoch: int) -> Picker:
        if self._replacement:
            return np.random.default_rng(key(seed, epoch)).integers(count, size=self._size(count)).take
        return lambda positions: shuffled(positions, count, seed, epoch)


class DistributedSampler(Sampler):
    """Takes every `num_shards`-th row of one order that all shards share. A short shard is filled from its start."""

    def __init__(self, num_shards: int, shard_id: int, shuffle: bool = True, num_samples: int | None = None) -> None:
        super().__init__(num_samples)
        self._shards, self._shard = arguments.integer("num_shards", num_shards, 1), shard_id
        if not 0 <= arguments.integer("shard_id", shard_id) < num_shards:
            raise ValueError(f"shard_id={shard_id} is outside num_shards={num_shards}; use 0 to {num_shards - 1}")
        self._mixes = shuffle

    def _whole(self, count: int) -> int:
        return -(-count // self._shards)

    def _picker(self, count: int, seed: int, epoch: int) -> Picker:
        def pick(positions: Indices) -> Indices:
            places = (positions * self._shards + self._shard) % count
            return shuffled(places, count, config._shared(seed), epoch) if self._mixes else places

        return pick


class SubsetSampler(Sampler):
    def __init__(self, indices: Iterable[int], num_samples: int | None = None) -> None:
        super().__init__(num_samples)
        self._indices = np.array(indices if isinstance(indices, np.ndarray) else list(indices))

    def _whole(self, count: int) -> int:
        return len(as_rows(self._indices, count))

    def _picker(self, count: int, seed: int, epoch: int) -> Picker:
        rows = as_rows(self._indices, count)
        return lambda positions: rows[shuffled(positions, len(rows), seed, epoch) if self._mixes else positions]


class SubsetRandomSampler(SubsetSampler):
    _mixes = True


class WeightedRandomSampler(Sampler):
    def __init__(self, weights: Any, num_samples: int | None = None, replacement: bool = True) -> None:
        super().__init__(num_samples)
        self._weights, self._replacement = np.array(checked_weights(weights, len(weights), "row"), float), replacement

    def _whole(self, count: int) -> int:
        if len(self._weights) > count:
            raise ValueError(f"there are {len(self._weights):,} weights for {count:,} rows; give one a row")
        return count if self._replacement else int(np.count_nonzero(self._weights))

    def _picker(self, count: int, seed: int, epoch: int) -> Picker:
        draws, shares = np.random.default_rng(key(seed, epoch)), self._weights / self._weights.sum()
        return draws.choice(len(shares), self._size(count), self._replacement, shares).take


class BufferShuffle(Sampler):
    """Orders rows as a shuffle buffer would. The buffer is emptied after each long stretch, to bound the memory."""

    def __init__(self, buffer: int, salt: int) -> None:
        super().__init__()
        self._buffer, self._salt = buffer, salt

    def _picker(self, count: int, seed: int, epoch: int) -> Picker:
        if self._buffer >= count:
            return lambda positions: shuffled(positions, count, seed, epoch, self._salt)
        length = max(8 * self._buffer, _LEAST_STRETCH)

        tables = LRU[int, Indices](2)

        def table(start: int) -> Indices:
            draws = np.random.default_rng(key(seed, epoch, self._salt, start))
            return _through_buffer(min(length, count - start), self._buffer, draws) + start

        def pick(positions: Indices) -> Indices:
            rows, stretches = np.empty_like(positions), positions // length
            for stretch in np.unique(stretches).tolist():
                within = stretches == stretch
                rows[within] = tables.get_or_make(stretch, partial(table, stretch * length))[positions[within] % length]
            return rows

        return pick


def _through_buffer(count: int, buffer: int, draws: "np.random.Generator") -> Indices:
    """Return the order in which rows leave a buffer, where each pushes out the one in a random slot."""
    buffer = min(buffer, count)
    slots = np.concatenate([np.arange(buffer), draws.integers(buffer, size=count - buffer), draws.permutation(buffer)])
    by_slot = np.argsort(slots.astype(np.min_scalar_type(buffer)), kind="stable")
    pushed = np.empty(len(slots), np.int64)
    pushed[by_slot[1:]] = by_slot[:-1]
    return pushed[buffer:]


def is_random(order: Sampler | Iterable[Any]) -> bool:
    """Return whether it is one of these samplers, and draws another order in each epoch."""
    return isinstance(order, WeightedRandomSampler) or (isinstance(order, Sampler) and order._mixes)


def chosen_sampler(
    sampler: Any, shuffle: Any, num_samples: Any, num_shards: Any, shard_id: Any
) -> Sampler | Iterable[Any]:
    """Return the sampler that a source's arguments ask for. One of the user's is returned as it is."""
    if shuffle not in (True, False, None):
        raise TypeError(f"shuffle must be True, False or None, not {shuffle!r}")
    if (num_shards is None) != (shard_id is None):
        raise RuntimeError(f"num_shards={num_shards} and shard_id={shard_id}: give both, or neither")
    if sampler is None:
        mixes = shuffle is None or bool(shuffle)
        if num_shards is not None:
            return DistributedSampler(num_shards, shard_id, mixes, num_samples)
        return RandomSampler(False, num_samples) if mixes else SequentialSampler(0, num_samples)
    if any(value is not None for value in (shuffle, num_samples, num_shards)):
        raise RuntimeError("a sampler decides the order by itself; leave out shuffle, num_samples and num_shards")
    if isinstance(sampler, list | tuple | range | np.ndarray):
        return SubsetSampler(sampler)
    if isinstance(sampler, str) or not isinstance(sampler, Sampler | Iterable):
        raise TypeError(
            f"sampler must be a list of rows, an iterable of them, or one of the samplers in {__package__}, "
            f"not {messages.name_of(sampler)}"
        )
    return sampler
