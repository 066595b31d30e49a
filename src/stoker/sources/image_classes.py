"""The class of each folder of images."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from stoker.arguments import repeats
from stoker.messages import listing
from stoker.sources.finding.splits import TRAINING, WORD
from stoker.sources.format_table import IMAGES
from stoker.storage.files import is_folder, names_in
from stoker.storage.paths import child, is_shown, may_be_shown, parent


class Classes(NamedTuple):
    names: list[str]
    # The class of each folder that holds images, or None if it lies outside them all.
    owners: list[str | None]


def find_classes(parents: Sequence[str], named: Sequence[str], given: Iterable[str] | None) -> Classes:
    """Return the classes of the images in `parents`. `named` are the folders that the user opened."""
    tops = {top.rstrip("/") for top in named}
    below = [_steps_below(folder, tops) for folder in parents]
    if given is not None:
        names = _checked(given)
        known = set(names)
        return Classes(names, [_among(known, folder, steps) for folder, steps in zip(parents, below, strict=True)])
    # How many levels each folder lies below the one that holds the classes.
    depths = [len(steps or ()) for steps in below] if any(below) else [_differing_level(parents)] * len(parents)
    owners: list[str | None] = []
    holders: dict[str, set[str]] = {}
    for folder, depth in zip(parents, depths, strict=True):
        owner = None
        for _ in range(depth):
            folder, owner = parent(folder), os.path.basename(folder)
        owners.append(owner)
        if owner is not None:
            holders.setdefault(folder, set()).add(owner)
    classes = (_classes_in(holder, used, whole=holder in tops) for holder, used in holders.items())
    return Classes(sorted(set().union(*classes)), owners)


def _classes_in(holder: str, used: set[str], whole: bool) -> set[str]:
    """A split has the classes of the training split. Elsewhere a pattern has only the folders that it matches."""
    if (training := _training_folder(holder)) is None or not (known := _subfolders(training, used)):
        return used | _subfolders(holder, used) if whole else used
    if strange := sorted(used - known):
        raise ValueError(
            f"{holder} has the folder {strange[0]!r} and the training split, {training}, has not, so their labels "
            f"would disagree; name the classes of both with classes=[...]"
        )
    return known


def _training_folder(holder: str) -> str | None:
    """Return the like of `holder` in the training split, as `train2017/images` is that of `val2017/images`."""
    for split, inner in ((holder, None), (parent(holder), os.path.basename(holder))):
        if not WORD.search(name := os.path.basename(split)):
            continue
        wanted = [
            name[: word.start()] + train + name[word.end() :] for word in WORD.finditer(name) for train in TRAINING
        ]
        with suppress(PermissionError):
            siblings = {sibling.lower(): sibling for sibling in sorted(names_in(parent(split)))}
            for sibling in filter(None, (siblings.get(one.lower()) for one in wanted)):
                folder = child(parent(split), sibling)
                if is_folder(folder := folder if inner is None else child(folder, inner)):
                    return folder
    return None


def _subfolders(folder: str, used: set[str]) -> set[str]:
    """Empty folders count too, but one that starts with `_` only if it holds something."""
    names = [name for name in names_in(folder) if name in used or may_be_shown(name)]
    folders = (name for name in names if name in used or is_folder(child(folder, name)))
    return {name for name in folders if name in used or is_shown(name) or _holds_images(child(folder, name))}


def _holds_images(folder: str) -> bool:
    with suppress(PermissionError):
        return any(map(IMAGES.suits, names_in(folder)))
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


def _among(classes: set[str], folder: str, below: list[str] | None) -> str | None:
    """Return the class of a folder. The one that the user named counts last, and images in it may have none."""
    steps = folder.split("/")
    candidates = steps[::-1] if below is None else [*below, steps[-len(below) - 1]]
    owner = next((step for step in candidates if step in classes), None)
    if owner is None and below != []:
        raise ValueError(
            f"{folder} holds images, and {candidates[0]!r} is not among the classes "
            f"{listing(map(repr, sorted(classes)))}; add it, or open only the folders of those classes"
        )
    return owner


def _differing_level(folders: Sequence[str]) -> int:
    """Return the one step, counted from the end, in which the folders differ, or 0. Splits do not count."""
    steps = [folder.split("/")[::-1] for folder in folders]
    if len(set(map(len, steps))) > 1:
        return 0
    levels = {at: names for at, level in enumerate(zip(*steps, strict=True), 1) if len(names := set(level)) > 1}
    differing = [at for at, names in levels.items() if not all(map(WORD.search, names))]
    return differing[0] if len(differing) == 1 else 0
