"""Noticing that a numbered shard is missing."""

import re
from collections.abc import Iterable
from itertools import islice

from stoker.errors import DataError
from stoker.messages import listing

_NUMBERED = re.compile(r"(.*?)(\d{2,9})-of-(\d{2,9})(?!\d)[^/]*")


def require_all_shards(files: Iterable[str]) -> None:
    """Raise if names such as `train-00001-of-00003` promise more files than there are. They count from 0 or 1."""
    series: dict[tuple[str, int, str], set[int]] = {}
    for file in files:
        if "-of-" in file and (match := _NUMBERED.fullmatch(file)):
            series.setdefault((match[1], len(match[2]), match[3]), set()).add(int(match[2]))
    for (stem, width, total), present in series.items():
        count = int(total)
        expected = range(int(count in present and 0 not in present), count + (count in present))
        if missing := list(islice((number for number in expected if number not in present), 3)):
            raise DataError(
                f"only {len(present):,} of the {len(expected):,} shards are there, and "
                f"{listing(f'{stem}{number:0{width}}-of-{total}' for number in missing)} cannot be found; "
                "copy the rest, or open a part of them with a pattern or a list"
            )
