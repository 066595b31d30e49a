"""From what folders and patterns found to the files of one dataset."""

from collections.abc import Sequence
from typing import NamedTuple

from stoker.sources.finding.shards import refuse_stale_shards, require_all_shards
from stoker.sources.finding.splits import choose_split, splits_in
from stoker.storage.paths import Found, in_natural_order


class Selection(NamedTuple):
    """The files of a dataset. A format opens them in natural order, whatever order the user gave."""

    files: list[str]
    # The same files in the user's order.
    listed: list[str]
    # The folders that were read whole. The folder of a split stands in for the one that holds all splits.
    folders: list[str]
    # The files of each folder, pattern or file that the user gave, and whether any was more than a file.
    groups: list[list[str]]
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
        labelled = [splits_in([one], images) for one in found if one.kind != "file"]
    else:
        labelled = [splits_in(found, images)]
        inner = inner and len(labelled[0].names) < 2 and labelled[0].meant_by(split) is None
    kept = {file for one in found for file in one.files}
    folders = [folder for one in found for folder in one.folders]
    for splits in labelled:
        if inner and split is not None:
            break
        dropped = choose_split(splits, split)
        kept -= dropped
        if split is not None or (images and splits.is_one_folder()):
            folders = splits.narrowed(folders, dropped)
    groups = [[file for file in one.files if file in kept] for one in found]
    for one, files in zip(found, groups, strict=True):
        if one.kind != "file" and not images:
            refuse_stale_shards(files)
        if one.kind == "folder" and not images:
            require_all_shards(files)
    listed = [file for files in groups for file in files]
    searched = any(one.kind != "file" for one in found)
    groups = list(filter(None, groups))
    return Selection(in_natural_order(listed), listed, folders, groups, searched, split if inner else None)
