"""The record of what the user's code reached when it made some rows, which says whether they can still be right."""

import json
import logging
import os
from typing import Literal, NamedTuple

from stoker.dataset.cache.inputs import Inputs
from stoker.errors import DataError
from stoker.messages import listing

log = logging.getLogger("stoker")

RECORD = "inputs.json"
Verdict = Literal["current", "doubtful", "stale"]


class Record(NamedTuple):
    """The digests of what the code reached before and after it ran."""

    before: dict[str, str]
    after: dict[str, str]
    opaque: bool

    @property
    def moving(self) -> list[str]:
        """The places that the code changes by running, such as a counter, a log or a memo."""
        return _changed(self.before, self.after)

    def judge(self, now: Inputs) -> Verdict:
        if now.digests in (self.before, self.after):
            return "doubtful" if self.opaque or now.opaque else "current"
        moving = tuple(f"{path}/" for path in self.moving)
        settings = [path for path in _changed(self.before, now.digests) if not f"{path}/".startswith(moving)]
        if settings:
            log.info("a cache's entry was made with other values of %s", listing(settings))
        return "stale" if settings else "doubtful"

    def save(self, folder: str) -> None:
        with open(draft := os.path.join(folder, f"{RECORD}.unfinished"), "w") as stream:
            json.dump(self._asdict(), stream, indent=1)
        os.replace(draft, os.path.join(folder, RECORD))

    @staticmethod
    def load(folder: str) -> "Record":
        try:
            with open(os.path.join(folder, RECORD)) as stream:
                stored = json.load(stream)
            return Record(dict(stored["before"]), dict(stored["after"]), stored["opaque"])
        except (ValueError, TypeError, KeyError) as error:
            raise DataError(f"{RECORD} in {folder} is damaged") from error


def _changed(old: dict[str, str], new: dict[str, str]) -> list[str]:
    return [path for path in old | new if old.get(path) != new.get(path)]
