"""A plugin's own format: its class says which files are data, and how many samples each has."""

from collections.abc import Sequence
from typing import Any

from stoker.tools.bench.plugins import names
from stoker.tools.bench.plugins.feeds import blamed
from stoker.tools.bench.ranks import Ranks
from stoker.tools.bench.settings import Settings
from stoker.views.plugins.classes import ReaderFactory
from stoker.views.plugins.opening import count_with_reader
from stoker.views.plugins.reader import FormatReader


def extensions(settings: Settings) -> tuple[str, ...]:
    given = getattr(_reader(settings), "extensions", ())
    return (given,) if isinstance(given, str) else tuple(given)


def counts_samples(settings: Settings) -> bool:
    """Return whether the plugin has a `count` of its own. Those of `stoker.readers` do not know DLIO's layouts."""
    kind = _reader(settings)
    return kind is not None and issubclass(kind, FormatReader) and not kind.count.__module__.startswith("stoker.")


def counts(settings: Settings, paths: Sequence[str], ranks: Ranks) -> list[int]:
    """Return each file's number of samples. The ranks share the counting."""
    with blamed(f"counting with the reader {settings.reader_classname}"):
        own = count_with_reader(ReaderFactory(_reader(settings), {}), paths[ranks.rank :: ranks.size])
    found = [0] * len(paths)
    for rank, theirs in enumerate(ranks.gather(own)):
        found[rank :: ranks.size] = [settings.num_samples_per_file if count is None else count for count in theirs]
    return found


def _reader(settings: Settings) -> Any:
    return names.reader_class(settings.reader_classname) if settings.reader_classname else None
