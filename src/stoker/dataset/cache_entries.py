"""Choosing among the entries that one name has, when its rows depend on the user's code.

No entry is deleted for being stale, since it is right for whoever made it, and they may still be reading it.
"""

import glob
import json
import logging
import os
from collections.abc import Callable
from hashlib import blake2b
from itertools import count, filterfalse
from typing import Literal, NamedTuple

from stoker.dataset.cache_check import Rerun
from stoker.dataset.cache_inputs import Inputs
from stoker.errors import DataError
from stoker.messages import listing, warn
from stoker.storage.atomic import discard, making
from stoker.views.view import View

log = logging.getLogger("stoker")

_RECORD = "inputs.json"


class _Record(NamedTuple):
    """The digests of what the code reached before and after it made an entry."""

    before: dict[str, str]
    after: dict[str, str]
    opaque: bool

    def judge(self, now: Inputs) -> Literal["current", "doubtful", "stale"]:
        if now.digests in (self.before, self.after):
            return "doubtful" if self.opaque or now.opaque else "current"
        # What the code changes by running, such as a counter, a log or a memo, is no sign of other rows.
        moving = tuple(f"{path}/" for path in _changed(self.before, self.after))
        settings = [path for path in _changed(self.before, now.digests) if not f"{path}/".startswith(moving)]
        if settings:
            log.info("a cache's entry was made with other values of %s", listing(settings))
        return "stale" if settings else "doubtful"


def _changed(old: dict[str, str], new: dict[str, str]) -> list[str]:
    return [path for path in old | new if old.get(path) != new.get(path)]


def _record_in(folder: str) -> _Record:
    try:
        with open(os.path.join(folder, _RECORD)) as stream:
            stored = json.load(stream)
        return _Record(dict(stored["before"]), dict(stored["after"]), stored["opaque"])
    except (ValueError, TypeError, KeyError) as error:
        raise DataError(f"{_RECORD} in {folder} is damaged") from error


def current_entry(
    stem: str,
    inputs: Callable[[], Inputs],
    rerun: Rerun,
    open_folder: Callable[[str], View],
    fill: Callable[[str], None],
) -> View:
    """Open an entry that has the rows which the code gives now. One process makes it if there is none.

    Entries lie at `stem` and a suffix. One at `stem` itself is of release 0.2.0, and has no record.
    """
    now, seen, damaged = inputs(), set[str](), dict[str, Exception]()

    def candidates() -> list[tuple[View, bool]]:
        """Return the entries not yet seen that may be right, and whether each is sure to be. Sure ones come first."""
        found = []
        for path in [*sorted(glob.glob(f"{glob.escape(stem)}-*")), stem]:
            if path in seen or not os.path.isdir(path):
                continue
            try:
                verdict = "doubtful" if path == stem else _record_in(path).judge(now)
                entry = None if verdict == "stale" else open_folder(path)
            except (FileNotFoundError, DataError) as error:
                damaged[path] = error
                continue
            if entry is not None:
                found.append((entry, verdict == "current"))
            seen.add(path)
        return sorted(found, key=lambda pair: not pair[1])

    def fill_and_record(scratch: str) -> None:
        fill(scratch)
        after = inputs()
        with open(os.path.join(scratch, _RECORD), "w") as stream:
            json.dump(_Record(now.digests, after.digests, now.opaque or after.opaque)._asdict(), stream, indent=1)

    for entry, sure in candidates():
        if sure or rerun.agrees_with(entry):
            return entry
    damaged.clear()
    with making(stem) as make:
        # An entry that is new by now is another rank's. Ranks share it even if the code never gives the same twice.
        for entry, sure in candidates():
            if sure or rerun.agrees_with(entry) or rerun.is_unsteady():
                return entry
        if rerun.is_unsteady():
            warn(
                f"the rows differ each time that they are made, so no entry in {os.path.dirname(stem)} can be shown "
                "to be current, and every run makes another; seed the draws by row, or make them after cache"
            )
        for path, error in damaged.items():
            discard(path, stem, error)
        digest = blake2b(ascii(now.digests).encode(), digest_size=8).hexdigest()
        # Where the file system has no locks, an entry that appears from now on is another rank's, and as good.
        path = next(filterfalse(os.path.exists, (f"{stem}-{digest}-{number}" for number in count())))
        make(path, fill_and_record)
        return open_folder(path)
