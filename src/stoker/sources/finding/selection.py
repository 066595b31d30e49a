"""From what folders and patterns found to the files of one dataset."""

from collections.abc import Sequence
from typing import NamedTuple

from stoker.sources.finding.shards import require_all_shards
from stoker.sources.finding.splits import ALL, choose_split, splits_in
from stoker.storage.paths import Found, in_natural_order


class Selection(NamedTuple):
    """The files of a dataset. A format opens them in natural order, whatever order the user gave."""

    files: list[str]
    # The same files in the user's order.
    listed: list[str]
    # The folders that were read whole. The folder of a split stands in for the one that holds all splits.
    folders: list[str]
    # Whether one folder or pattern found them all, so that their order says nothing.
    searched: bool
    # The split that is still to be chosen, inside the files.
    split: str | None


def select_files(found: Sequence[Found], split: str | None, *, images: bool = False, inner: bool = False) -> Selection:
    """Keep the files of one split, and refuse to join several unasked.

    `images` says that folders may be classes. `inner` says that the format can choose a split inside its files.
    """
    if not isinstance(split, str | None):
        raise TypeError(f'split must be a name such as "train", or "all", not {split!r:.80}')
    if split is None:
        # To list a folder of each split is to ask for both.
        groups = [splits_in([one], images) for one in found if one.kind != "file"]
    else:
        groups = [splits_in(found, images)]
        inner = inner and len(groups[0].names) < 2 and groups[0].meant_by(split) is None
    kept = {file for one in found for file in one.files}
    folders = [folder for one in found for folder in one.folders]
    for splits in groups:
        if inner and split is not None:
            break
        dropped = choose_split(splits, split)
        kept -= dropped
        if split == ALL or dropped:
            folders = splits.narrowed(folders, dropped)
    for one in found:
        if one.kind == "folder" and not images:
            require_all_shards([file for file in one.files if file in kept])
    listed = [file for one in found for file in one.files if file in kept]
    searched = len(found) == 1 and found[0].kind != "file"
    return Selection(in_natural_order(listed), listed, folders, searched, split if inner else None)
