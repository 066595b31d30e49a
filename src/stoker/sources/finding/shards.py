"""Noticing that a numbered shard is missing, or is left over from an earlier write."""

import re
from collections.abc import Iterable
from itertools import islice

from stoker.errors import DataError
from stoker.messages import listing

_NUMBERED = re.compile(r"(.*?)(\d{2,9})-of-(\d{2,9})(?!\d)(-[0-9a-f]{16}(?=\.))?[^/]*")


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


def refuse_stale_shards(files: Iterable[str]) -> None:
    """Raise if shards of one name disagree on their total, or one number has two of Hugging Face's hashes."""
    by_name: dict[str, re.Match[str]] = {}
    by_number: dict[tuple[str, str], re.Match[str]] = {}
    for match in filter(None, (_NUMBERED.fullmatch(file) for file in files if "-of-" in file)):
        first, twin = by_name.setdefault(match[1], match), by_number.setdefault((match[1], match[2]), match)
        if int(first[3]) != int(match[3]) or twin[4] != match[4]:
            other = first if int(first[3]) != int(match[3]) else twin
            raise DataError(
                f"{other[0]} and {match[0]} are shards of two different writes, so rows would repeat; delete the older "
                "shards, or choose the files with a narrower pattern or a list"
            )
