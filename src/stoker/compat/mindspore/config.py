"""Settings for the whole process. An iterator reads them when it is made."""

from itertools import count

from stoker import arguments

__all__ = [
    "get_num_parallel_workers",
    "get_prefetch_size",
    "get_seed",
    "set_num_parallel_workers",
    "set_prefetch_size",
    "set_seed",
]

_SEEDS = 1 << 32
_seed: int | None = None
_prefetch_size, _workers = 16, 8
_unseeded_runs = count()


def set_seed(seed: int) -> None:
    """From now on each new iterator replays the same epochs."""
    global _seed
    if arguments.integer("seed", seed, 0) >= _SEEDS:
        raise ValueError(f"seed must be below 2**32, not {seed}")
    _seed = int(seed)


def get_seed() -> int:
    return 5489 if _seed is None else _seed


def set_prefetch_size(size: int) -> None:
    """Set how many rows, or batches, to hold ahead."""
    global _prefetch_size
    _prefetch_size = arguments.integer("size", size, 1)


def get_prefetch_size() -> int:
    return _prefetch_size


def set_num_parallel_workers(num: int) -> None:
    """Record the number, which changes nothing: Stoker sizes its own threads."""
    global _workers
    _workers = arguments.integer("num", num, 1)


def get_num_parallel_workers() -> int:
    return _workers


def _seed_of_run(number: int | None = None) -> int:
    """Return a run's seed. Until one is set, each run has another, which differs in its high bits."""
    if _seed is not None:
        return _seed
    return get_seed() + _SEEDS * (next(_unseeded_runs) if number is None else number)


def _shared(seed: int) -> int:
    """Return the part of a run's seed that is the same in every process, however many runs each has made."""
    return seed % _SEEDS
