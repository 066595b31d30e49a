"""The class of each folder of images or audio files."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from stoker.arguments import repeats
from stoker.messages import listing
from stoker.sources.finding.split_names import TRAINING, sibling_named, words_in
from stoker.sources.media import Media
from stoker.storage.files import is_folder, names_in
from stoker.storage.paths import child, is_shown, may_be_shown, parent

# The folders of a split's classes lie at most so deep in it, as in `val/val/images`.
_DEEPEST = 3


class Classes(NamedTuple):
    names: list[str]
    # The class of each folder that holds images, or None if it lies outside them all.
    owners: list[str | None]


def find_classes(media: Media, parents: Sequence[str], named: Sequence[str], given: Iterable[str] | None) -> Classes:
    """Return the classes of the images in `parents`. `named` are the folders that the user opened."""
    tops = {top.rstrip("/") for top in named}
    below = [_steps_below(folder, tops) for folder in parents]
    if given is not None:
        names = _checked(given)
        known = set(names)
        return Classes(
            names, [_among(media, known, folder, steps) for folder, steps in zip(parents, below, strict=True)]
        )
    # How many levels each folder lies below the one that holds the classes.
    depths = [len(steps or ()) for steps in below] if any(below) else [_differing_level(parents)] * len(parents)
    # The steps down to the folders of images, from each folder that seems to hold the classes.
    holders: dict[str, dict[int, list[str]]] = {}
    for at, (folder, depth) in enumerate(zip(parents, depths, strict=True)):
        steps: list[str] = []
        for _ in range(depth):
            folder, steps = parent(folder), [os.path.basename(folder), *steps]
        if steps:
            holders.setdefault(folder, {})[at] = steps
    classes, owners = set[str](), dict[int, str]()
    for holder, paths in holders.items():
        found, level = _classes_in(media, holder, list(paths.values()), whole=holder in tops)
        classes |= found
        owners |= {at: steps[level] for at, steps in paths.items() if len(steps) > level}
    return Classes(sorted(classes), [owners.get(at) for at in range(len(parents))])


def _classes_in(media: Media, holder: str, paths: list[list[str]], whole: bool) -> tuple[set[str], int]:
    """Return the classes of the images below a folder, and which step of their paths is the class.

    A split has the classes of the training split. Elsewhere a pattern has only the folders that it matches.
    """
    training = _training_folder(media, holder)
    known = _subfolders(media, training, {step for steps in paths for step in steps}) if training else set()
    level = 0
    if known:
        while (only := _only_step(paths, level)) and _wraps(holder, only, known, [one[level + 1 :] for one in paths]):
            holder, level = child(holder, only), level + 1
    elif whole and _only_step(paths, 0):
        inner = _class_holder(media, holder)
        holder, level = inner, inner[len(holder) :].count("/")
    used = {steps[level] for steps in paths if len(steps) > level}
    if not used or not known:
        return (used | _subfolders(media, holder, used) if whole and used else used), level
    if strange := sorted(used - known):
        raise ValueError(
            f"{holder} has the folder {strange[0]!r} and the training split, {training}, has not, so their labels "
            f"would disagree; name the classes of both with classes=[...]"
        )
    return known, level


def _only_step(paths: Sequence[list[str]], level: int) -> str | None:
    """Return the folder that all the paths pass through at this level, if there is one."""
    steps = {one[level] if len(one) > level else None for one in paths}
    return steps.pop() if len(steps) == 1 else None


def _wraps(holder: str, name: str, known: set[str], inside: Sequence[list[str]]) -> bool:
    """Say whether a split's only folder holds the classes, rather than being one of them."""
    if name not in known:
        return all(inside) or name == os.path.basename(holder)
    return name == os.path.basename(holder) and all(map(known.intersection, inside))


def _class_holder(media: Media, folder: str) -> str:
    """Return the folder that holds the classes, past any that only wrap them, as `train/train` and `train/images` do.

    One folder is no wrapper if it lies beside an empty class, or holds just one folder under a name of its own.
    """
    holder = folder
    with suppress(PermissionError):
        while len(names := list(islice(_possible_classes(media, folder), 2))) == 1:
            is_doubled = names[0] == os.path.basename(folder)
            folder = child(folder, names[0])
            if is_doubled:
                holder = folder
            if _holds(media, folder):
                return holder
        return folder if names else holder
    return holder


def _possible_classes(media: Media, folder: str) -> Iterator[str]:
    """Yield the folders that hold images, folders or nothing. One of other files, such as `labels`, is left out."""
    for name in filter(may_be_shown, names_in(folder)):
        if not media.format.suits(name) and is_folder(inner := child(folder, name)):
            names = list(filter(may_be_shown, names_in(inner)))
            if not names or any(map(media.format.suits, names)) or any(islice(_possible_classes(media, inner), 1)):
                yield name


def _training_folder(media: Media, holder: str) -> str | None:
    """Return the like of `holder` in the training split, as `train2017/images` is that of `val2017/images`."""
    split, inner = holder, list[str]()
    for _ in range(_DEEPEST):
        name = os.path.basename(split)
        if folder := sibling_named(split, TRAINING):
            for step in inner:
                # An archive may have doubled either split's folder.
                doubled = child(folder, os.path.basename(folder))
                if step != name:
                    folder = child(folder if is_folder(child(folder, step)) else doubled, step)
            if is_folder(folder):
                return _class_holder(media, folder)
        split, inner = parent(split), [name, *inner]
    return None


def _subfolders(media: Media, folder: str, used: set[str]) -> set[str]:
    """Return the classes in a folder. Empty folders count too, unless they start with `_`."""
    names = [name for name in names_in(folder) if name in used or may_be_shown(name)]
    folders = (name for name in names if name in used or is_folder(child(folder, name)))
    return {name for name in folders if name in used or is_shown(name) or _holds(media, child(folder, name))}


def _holds(media: Media, folder: str) -> bool:
    with suppress(PermissionError):
        return any(map(media.format.suits, names_in(folder)))
    return False


def _checked(classes: Iterable[str]) -> list[str]:
    if isinstance(classes, str | set | frozenset | Mapping) or not isinstance(classes, Iterable):
        raise TypeError(f"classes must be a list of folder names in the order of their labels, not {classes!r:.200}")
    names = list(classes)
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"classes must be folder names, which are strings, not {listing(map(repr, names))}")
    if twice := repeats(names):
        raise ValueError(f"classes has {twice[0]!r} twice; name each class once")
    return list(map(str, names))


def _steps_below(folder: str, named: set[str]) -> list[str] | None:
    """Return the steps down to a folder from the nearest that the user named, if there is one."""
    steps = folder.split("/")
    return next((steps[at:] for at in range(len(steps), 0, -1) if "/".join(steps[:at]) in named), None)


def _among(media: Media, classes: set[str], folder: str, below: list[str] | None) -> str | None:
    """Return the class of a folder. The one that the user named counts last, and images in it may have none."""
    steps = folder.split("/")
    candidates = steps[::-1] if below is None else [*below, steps[-len(below) - 1]]
    if below and len(below) > 1 and below[0] == candidates[-1]:
        candidates = candidates[1:]  # The first step of `train/train/bus` is no class.
    owner = next((step for step in candidates if step in classes), None)
    if owner is None and below != []:
        raise ValueError(
            f"{folder} holds {media.noun}s, and {candidates[0]!r} is not among the classes "
            f"{listing(map(repr, sorted(classes)))}; add it, or open only the folders of those classes"
        )
    return owner


def _differing_level(folders: Sequence[str]) -> int:
    """Return the one step, counted from the end, in which the folders differ, or 0. Splits do not count."""
    steps = [folder.split("/")[::-1] for folder in folders]
    if len(set(map(len, steps))) > 1:
        return 0
    levels = {at: names for at, level in enumerate(zip(*steps, strict=True), 1) if len(names := set(level)) > 1}
    differing = [at for at, names in levels.items() if not all(map(words_in, names))]
    return differing[0] if len(differing) == 1 else 0
