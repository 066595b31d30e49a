"""The words that name splits, as Hugging Face's datasets knows them."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache

from stoker.storage.files import is_folder, names_in
from stoker.storage.paths import child, parent

TRAINING = ("train", "training")
SYNONYMS = (TRAINING, ("validation", "valid", "val", "dev"), ("test", "testing", "eval", "evaluation"))
WORDS = {word: synonyms for synonyms in SYNONYMS for word in synonyms}
# A split's word stands between separators or digits, as in "seg_train" and "val2017".
WORD = re.compile(rf"(?<![^-._ 0-9])(?:{'|'.join(WORDS)})(?![^-._ 0-9])", re.IGNORECASE)


@lru_cache(1024)
def words_in(name: str) -> tuple[str, ...]:
    """Return the split words in a name.

    The Hive partition `split=holdout` names a split with any word. Others, such as `kind=unit_test`, name none.
    """
    key, is_partition, value = name.partition("=")
    if is_partition:
        return (value.lower(),) if key.lower() == "split" else ()
    return tuple(dict.fromkeys(word.lower() for word in WORD.findall(name)))


def is_plain(name: str) -> bool:
    """Say whether a name is that of a split and nothing more."""
    return name.lower() in WORDS or name.lower().startswith("split=")


def sibling_named(folder: str, words: Iterable[str]) -> str | None:
    """Return a folder beside this one whose name has one of `words` in the place of its split word."""
    name = os.path.basename(folder)
    wanted = [name[: own.start()] + word + name[own.end() :] for word in words for own in WORD.finditer(name)]
    with suppress(PermissionError):
        siblings = {sibling.lower(): sibling for sibling in sorted(names_in(parent(folder)))} if wanted else {}
        paths = (child(parent(folder), siblings[one.lower()]) for one in wanted if one.lower() in siblings)
        return next(filter(is_folder, paths), None)
    return None
