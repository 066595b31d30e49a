"""The indexes of some delimited files, with what only a whole file or a whole Spark job tells of their dialect."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial

from stoker.errors import DataError
from stoker.sources.text.csv_options import BACKSLASH, Options
from stoker.sources.text.csv_quotes import refuse_merged_rows
from stoker.sources.text.csv_scan import begin
from stoker.sources.text.index import Index, index_of
from stoker.sources.text.plain import Plain
from stoker.sources.text.source import indexes_of
from stoker.sources.text.spark import job_of


def csv_indexes(paths: Sequence[str], encoding: str | None, options: Options) -> list[Index]:
    indexes = indexes_of(paths, encoding, partial(_index, options))
    if not (agreed := _agreed_in_jobs(indexes, options)):
        return indexes
    again = indexes_of(list(agreed), encoding, lambda plain: _index(agreed[plain.file.path], plain))
    redone = dict(zip(agreed, again, strict=True))
    return [redone.get(index.plain.file.path, index) for index in indexes]


def _index(options: Options, plain: Plain) -> Index:
    """Quotes are doubled or else follow a backslash, and only the whole file tells. Spark's usual way is the second."""
    if job_of(plain.file.path):
        options = options.for_spark()
    escapes = [options.escape] if options.escape or not options.quote else [options.quote, BACKSLASH]
    ways = [partial(begin, replace(options, escape=escape)) for escape in escapes[:: -1 if options.spark else 1]]
    check = partial(refuse_merged_rows, plain.file.path, options.quote)
    return index_of(plain, ("csv", asdict(options)), *ways, check=check)


def _agreed_in_jobs(indexes: Sequence[Index], options: Options) -> dict[str, Options]:
    """Return other options for those of Spark's parts that were read, each by itself, unlike the rest of their job."""
    jobs: dict[str, list[Index]] = defaultdict(list)
    for index in indexes:
        if job := job_of(index.plain.file.path):
            jobs[job].append(index)
    firsts = Counter(index.facts["first"] for parts in jobs.values() for index in parts if index.facts["first"])
    agreed = {}
    for parts in jobs.values():
        if not (filled := [index for index in parts if index.facts["first"]]):
            continue
        largest = max(filled, key=lambda index: index.counts.sum())
        delimiter = largest.facts["dialect"]["delimiter"]
        header = _has_header(parts, largest, firsts) if options.header is None else options.header
        for index in filled:
            if (index.facts["dialect"]["delimiter"], bool(index.facts["header"])) != (delimiter, header):
                agreed[index.plain.file.path] = replace(options, delimiter=delimiter, header=header)
    return agreed


def _has_header(parts: Sequence[Index], largest: Index, firsts: Counter[str]) -> bool:
    """A job that writes a header writes it to every part, also to one with no rows."""
    filled, first = [index for index in parts if index.facts["first"]], largest.facts["first"]
    verdicts = {index.facts["header"] for index in filled}
    if any(index.facts["first"] != first for index in filled):
        return verdicts == {True}
    if True in verdicts or False in verdicts:
        return True in verdicts
    if firsts[first] > 1 or len(filled) < len(parts):
        return firsts[first] > 1
    cells = partial(str.split, sep=largest.facts["dialect"]["delimiter"])
    if len(firsts) > 1 and all(set(cells(first)).isdisjoint(cells(other)) for other in firsts if other != first):
        return False
    raise DataError(
        f"the first row of {largest.plain.file.path}, {first!r:.60}, may be names or values, as Spark writes a header "
        "only if it is asked to; pass header=True or header=False"
    )
