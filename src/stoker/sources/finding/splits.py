"""Which split each file belongs to, by the names that Hugging Face's datasets and TensorFlow Datasets give them."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from stoker.messages import listing
from stoker.sources.finding.split_names import WORDS, is_plain, sibling_named, words_in
from stoker.storage.files import is_folder
from stoker.storage.paths import Found, child, parent

ALL = "all"
# A TFDS dataset's own name has no hyphen, and a split's may.
_TFDS_SHARD = re.compile(r"[^-]+-(.+)\.\w+-\d+-of-\d+")
_HUB_SHARD = re.compile(r"(\w+(?:\.\w+)*)-\d{5}-of-\d{5}.*\.")


class Label(NamedTuple):
    split: str
    # The folder that is named after the split, unless the file itself is.
    folder: str | None = None
    # The splits that names inside that folder speak of, if they may be meant instead.
    inner: tuple[str, ...] = ()


class Splits(NamedTuple):
    where: str
    labels: dict[str, Label | None]  # by file

    @property
    def names(self) -> list[str]:
        return sorted({name for label in set(self.labels.values()) if label for name in (label.split, *label.inner)})

    def meant_by(self, wanted: str) -> str | None:
        """Return the split of that name, or else the only one that has a synonym of it."""
        names = self.names
        same = [name for name in names if name.lower() == wanted.lower()]
        meant = same or [name for name in names if name in WORDS.get(wanted.lower(), ())]
        return meant[0] if len(meant) == 1 else None

    def narrowed(self, folders: Sequence[str], dropped: set[str]) -> list[str]:
        """Return the folders with each that holds splits replaced by the folders of the splits that are kept."""
        kept = (label for file, label in self.labels.items() if label and file not in dropped)
        inner = list(dict.fromkeys(label.folder for label in kept if label.folder))
        below = ([own for own in inner if own.startswith(f"{folder}/")] or [folder] for folder in folders)
        return [folder for group in below for folder in group]

    def is_one_folder(self) -> bool:
        """Say whether one split's folder holds all the files, apart from any that lie at the top."""
        strays = (file for file, label in self.labels.items() if not label and os.path.dirname(file) != self.where)
        return len(set(self.labels.values()) - {None}) == 1 and not any(strays)


def splits_in(found: Sequence[Found], images: bool) -> Splits:
    """Label the files by the names below the folders that were searched."""
    roots = {file: one.root for one in found for file in one.files}
    where = str(found[0].files[0] if found[0].kind == "file" else found[0].root)
    labels = _by_word(roots, images)
    if not images:
        labels |= _by_shard_name(list(roots), labels)
    if found[0].kind != "file" and (not labels or (images and _are_classes_of_a_split(roots, labels))):
        # The folder that was named may be the split's own.
        labels = {file: Label(words[0]) for file, root in roots.items() if (words := words_in(os.path.basename(root)))}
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
        fix = f"choose with split=, one of {choices}" if names else _without_splits(splits.labels, wanted)
        raise ValueError(f"{splits.where} has no split {wanted!r}; {fix}")
    for label in dict.fromkeys(splits.labels.values()):
        if label and label.inner and meant in (label.split, *label.inner):
            raise ValueError(
                f"{label.folder} is named after the split {label.split!r} and holds names of the splits "
                f"{listing(map(repr, label.inner))}, so split={wanted!r} is ambiguous; open a split's own folder, "
                f'with split="{ALL}" to read all of it'
            )
    return {file for file, label in splits.labels.items() if label is None or label.split != meant}


def _without_splits(files: Iterable[str], wanted: str) -> str:
    """Return the advice for files that have no splits. A Hive partition of any column may be what the user means."""
    partition = re.compile(rf".*/[^/]+={re.escape(wanted)}(?=/)")
    match = next(filter(None, map(partition.match, files)), None)
    return f"open the partition {match[0]} itself, without split=" if match else "leave out split="


def _by_shard_name(files: Sequence[str], by_word: Mapping[str, Label]) -> dict[str, Label]:
    """Label shards by the rules of their writers, whose splits may be any word, unless that hides what words tell."""
    names = {file: os.path.basename(file) for file in files if "-of-" in file}
    splits = {file: match[1] for file, name in names.items() if (match := _TFDS_SHARD.fullmatch(name))}
    if not splits:
        splits = {file: match[1] for file, name in names.items() if (match := _HUB_SHARD.match(name))}
        in_data = all(os.path.basename(os.path.dirname(file)) == "data" for file in splits)
        if len(stems := set(splits.values())) < 2 or not (in_data or stems & WORDS.keys()):
            return {}
    ours = set(splits.values())
    pairs = {(split, by_word[file].split) for file, split in splits.items() if file in by_word}
    joins_splits = len(pairs) > len({split for split, _ in pairs})
    says_less = not any(map(words_in, ours)) and len({word for _, word in pairs}) >= min(len(ours), 2)
    return {} if joins_splits or says_less else {file: Label(split) for file, split in splits.items()}


def _by_word(roots: Mapping[str, str], images: bool) -> dict[str, Label]:
    """Label each file by the outermost split word below its root, unless the words inside that folder say more."""
    outermost: dict[tuple[str, str], str | None] = {}
    # The files in each outermost folder that has a word. Those in no such folder are under None.
    members: dict[str | None, list[str]] = {}
    for file, root in roots.items():
        if (place := (file.rpartition("/")[0], root)) not in outermost:
            outermost[place] = _outermost_with_word(parent(file), root)
        members.setdefault(outermost[place], []).append(file)
    labels = {file: Label(split) for file, split in _splits_named(members.pop(None, [])).items()}
    folders = _splits_named(filter(None, members))
    named = set(folders.values())
    for folder, split in folders.items():
        labels |= _inside(Label(split, folder), members[folder], named - {split}, images)
    if not images or 2 * len(labels) > len(roots):
        return labels
    # A few classes or pictures may happen to be called "train" and "test_tube".
    plain = {file: label for file, label in labels.items() if is_plain(os.path.basename(label.folder or ""))}
    return plain if len(set(plain.values())) > 1 else {}


def _inside(own: Label, files: list[str], rivals: set[str], images: bool) -> dict[str, Label]:
    """Label the files of a folder that has a split word. `rivals` are the splits that other folders are named after."""
    assert own.folder is not None
    inner = _by_word(dict.fromkeys(files, own.folder), images)
    splits = {label.split for label in inner.values()}
    name = os.path.basename(own.folder)
    if not splits:
        return dict.fromkeys(files, own)
    if not is_plain(name) and (not rivals or own.split not in WORDS):
        # A folder such as `unit_test` or `train_val` holds splits, and is none itself.
        return inner if len(splits) > 1 else dict.fromkeys(files, own) | inner
    if len(splits) == 1 or (images and not _are_split_folders(files, inner)):
        return dict.fromkeys(files, own)
    if len(inner) == len(files) and not splits & rivals:
        return inner
    return dict.fromkeys(files, own._replace(inner=tuple(sorted(splits))))


def _are_split_folders(files: Iterable[str], labels: Mapping[str, Label]) -> bool:
    """Say whether every image lies in one of several splits' folders, as opposed to classes with such names."""
    return len({label.split for label in labels.values()}) > 1 and all(
        file in labels and labels[file].folder for file in files
    )


def _are_classes_of_a_split(roots: Mapping[str, str], labels: Mapping[str, Label]) -> bool:
    """Say whether images were searched for in a split's own folder, where words are names of classes and pictures."""
    return not _are_split_folders(roots, labels) and all(map(_is_in_split_folder, set(roots.values())))


def _is_in_split_folder(folder: str) -> bool:
    """Say whether a folder is in one split, as `train` is, and as `seg_train` or `train/cat` is beside its twin."""
    name = os.path.basename(folder)
    if is_plain(name) or _other_split_beside(folder):
        return True
    other = _other_split_beside(parent(folder))
    return other is not None and (name == os.path.basename(parent(folder)) or is_folder(child(other, name)))


def _other_split_beside(folder: str) -> str | None:
    return sibling_named(folder, sorted(WORDS.keys() - words_in(os.path.basename(folder))))


def _splits_named(paths: Iterable[str]) -> dict[str, str]:
    """Return the split of each path whose last name has words. `train_val` is a split of its own.

    A word that all of them share does not count, as long as each has another.
    """
    words = {path: found for path in paths if (found := words_in(path.rpartition("/")[2]))}
    kinds = set(words.values())
    shared = {word for word in next(iter(kinds), ()) if all(word in kind for kind in kinds)}
    if any(shared.issuperset(kind) for kind in kinds):
        shared = set()
    splits = {kind: "_".join(word for word in kind if word not in shared) for kind in kinds}
    return {path: splits[kind] for path, kind in words.items()}


def _outermost_with_word(folder: str, root: str) -> str | None:
    found = None
    while len(folder) > len(root):
        if words_in(os.path.basename(folder)):
            found = folder
        folder = parent(folder)
    return found
