"""Which split each file belongs to, by the names that Hugging Face's datasets and TensorFlow Datasets give them."""

import os
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from stoker.messages import listing
from stoker.storage.paths import Found, parent

ALL = "all"
TRAINING = ("train", "training")
SYNONYMS = (TRAINING, ("validation", "valid", "val", "dev"), ("test", "testing", "eval", "evaluation"))
_WORDS = {word: synonyms for synonyms in SYNONYMS for word in synonyms}
# A split's word stands between separators or digits, as in "seg_train" and "val2017".
WORD = re.compile(rf"(?<![^-._ 0-9])(?:{'|'.join(_WORDS)})(?![^-._ 0-9])", re.IGNORECASE)
# A TFDS dataset's own name has no hyphen, and a split's may.
_TFDS_SHARD = re.compile(r"[^-]+-(.+)\.\w+-\d+-of-\d+")
_HUB_SHARD = re.compile(r"(\w+(?:\.\w+)*)-\d{5}-of-\d{5}.*\.")


class Label(NamedTuple):
    split: str
    # The folder that is named after the split, unless the file itself is.
    folder: str | None = None


class Splits(NamedTuple):
    where: str
    labels: dict[str, Label | None]  # by file

    @property
    def names(self) -> list[str]:
        return sorted({label.split for label in self.labels.values() if label})

    def meant_by(self, wanted: str) -> str | None:
        """Return the split of that name, or else the only one that has a synonym of it."""
        names = self.names
        same = [name for name in names if name.lower() == wanted.lower()]
        meant = same or [name for name in names if name in _WORDS.get(wanted.lower(), ())]
        return meant[0] if len(meant) == 1 else None

    def narrowed(self, folders: Sequence[str], dropped: set[str]) -> list[str]:
        """Return the folders with each that holds splits replaced by the folders of the splits that are kept."""
        kept = (label for file, label in self.labels.items() if label and file not in dropped)
        inner = list(dict.fromkeys(label.folder for label in kept if label.folder))
        below = ([own for own in inner if own.startswith(f"{folder}/")] or [folder] for folder in folders)
        return [folder for group in below for folder in group]


def splits_in(found: Sequence[Found], images: bool) -> Splits:
    """Label the files by the names below the folders that were searched."""
    roots = {file: one.root for one in found for file in one.files}
    where = str(found[0].files[0] if found[0].kind == "file" else found[0].root)
    labels = {} if images else _by_shard_name(list(roots))
    if not labels:
        labels = _by_word(roots, images)
    if not labels and found[0].kind != "file":
        # The folder that was named may be the split's own.
        labels = {file: Label(words[0]) for file, root in roots.items() if (words := _words(os.path.basename(root)))}
    return Splits(where, dict.fromkeys(roots) | labels)


def choose_split(splits: Splits, wanted: str | None) -> set[str]:
    """Return the files that are not in the wanted split."""
    names = splits.names
    if wanted == ALL or (wanted is None and len(names) < 2):
        return set()
    choices = listing(map(repr, names), 30)
    if wanted is None:
        raise ValueError(
            f"{splits.where} holds the splits {choices}; choose one with split={names[0]!r}, "
            f'or join them with split="{ALL}"'
        )
    if (meant := splits.meant_by(wanted)) is None:
        fix = f"choose with split=, one of {choices}" if names else "leave out split="
        raise ValueError(f"{splits.where} has no split {wanted!r}; {fix}")
    return {file for file, label in splits.labels.items() if label is None or label.split != meant}


def _by_shard_name(files: Sequence[str]) -> dict[str, Label]:
    """These writers name each shard after its split, which may be any word."""
    names = {file: os.path.basename(file) for file in files if "-of-" in file}
    if tfds := {file: Label(match[1]) for file, name in names.items() if (match := _TFDS_SHARD.fullmatch(name))}:
        return tfds
    stems = {file: match[1] for file, name in names.items() if (match := _HUB_SHARD.match(name))}
    distinct = set(stems.values())
    in_data = all(os.path.basename(os.path.dirname(file)) == "data" for file in stems)
    if len(distinct) > 1 and (in_data or distinct & _WORDS.keys()):
        return {file: Label(stem) for file, stem in stems.items()}
    return {}


def _by_word(roots: dict[str, str], images: bool) -> dict[str, Label]:
    """The outermost word decides, unless every file has it and other words tell them apart."""
    by_folder: dict[tuple[str, str], tuple[Label, ...]] = {}
    candidates: dict[str, tuple[Label, ...]] = {}
    for file, root in roots.items():
        folder, _, name = file.rpartition("/")
        if (labels := by_folder.get((folder, root))) is None:
            labels = by_folder[folder, root] = _folder_labels(parent(file), root)
        candidates[file] = labels + tuple(map(Label, _words(name)))
    kinds = set(candidates.values())
    shared = set.intersection(*({label.split for label in labels} for labels in kinds))
    telling = {labels: next((label for label in labels if label.split not in shared), None) for labels in kinds}
    if len({label.split for label in telling.values() if label}) < 2:
        telling = {labels: next(iter(labels), None) for labels in kinds}
    found = {file: label for file, labels in candidates.items() if (label := telling[labels])}
    if not images or 2 * len(found) > len(roots):
        return found
    # A few classes or pictures may happen to be called "train" and "test_tube".
    plain = {file: label for file, label in found.items() if os.path.basename(label.folder or "").lower() in _WORDS}
    return plain if len(set(plain.values())) > 1 else {}


def _folder_labels(folder: str, root: str) -> tuple[Label, ...]:
    if len(folder) <= len(root):
        return ()
    own = tuple(Label(word, folder) for word in _words(os.path.basename(folder)))
    return _folder_labels(parent(folder), root) + own


@lru_cache(1024)
def _words(name: str) -> tuple[str, ...]:
    """A Hive partition such as `kind=unit_test` is a column's value, and no split."""
    return () if "=" in name else tuple(word.lower() for word in WORD.findall(name))
