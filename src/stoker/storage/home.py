"""Where Stoker keeps its own files, since none may appear beside the user's data.

They hold the user's data or parts of it, so only the user who made them may read them.
"""

import logging
import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from functools import cache

log = logging.getLogger("stoker")

# Release 0.2.0 left these folders open to every user.
_ONCE_PUBLIC = ("downloads", "heads", "sqlite", "text", "tfrecord", "unpacked", "webdataset")
# `tempfile` would end with the working folder, which may be where the data is.
_TEMPORARY = ("/tmp", "/var/tmp", "/dev/shm")
PRIVATE = 0o700


def cache_folder(kind: str) -> str:
    """Return the usual folder for one kind of file. It may not exist yet, and anything in it may be deleted."""
    shared = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.path.join(os.path.abspath(os.environ.get("STOKER_CACHE") or os.path.join(shared, "stoker")), kind)


def usual_folder(kind: str) -> str:
    """Return `cache_folder(kind)`, after closing to other users what an earlier release left open to them."""
    _close_old_folders(os.path.dirname(usual := cache_folder(kind)))
    return usual


def private_folder(kind: str) -> str:
    """Return an existing folder for one kind of file that this user can write and no other can read."""
    for folder in private_folders(kind):
        return folder
    raise no_folder_error(kind)


def private_folders(kind: str) -> Iterator[str]:
    """Yield the usual folder if it will do, and then its stand-ins. Each process of a user finds the same ones."""
    home = os.path.dirname(usual := usual_folder(kind))
    with suppress(OSError):
        os.makedirs(home, exist_ok=True)
    if _claim(usual):
        yield usual
    # A cache folder that users share comes first, as it was chosen for its room.
    for parent in filter(None, (home, os.environ.get("TMPDIR"), *_TEMPORARY)):
        own = os.path.join(os.path.abspath(parent), f"stoker-{os.geteuid()}")
        # Anyone may have put a link in a temporary folder.
        if not os.path.islink(own) and _claim(own) and _claim(folder := os.path.join(own, kind)):
            _report_stand_in(home, own)
            yield folder


def _claim(folder: str) -> bool:
    """Make a folder or close it to others, and return whether it is now private and writable."""
    with suppress(OSError):
        os.mkdir(folder, PRIVATE)
    return _close(folder) and os.access(folder, os.W_OK | os.X_OK)


def _close(folder: str) -> bool:
    """Take a folder of this user's away from all others, and return whether that worked."""
    try:
        status = os.stat(folder)
        if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid():
            return False
        if status.st_mode & 0o077:
            os.chmod(folder, stat.S_IMODE(status.st_mode) & ~0o077)
            status = os.stat(folder)  # some file systems ignore modes
    except OSError:
        return False
    return not status.st_mode & 0o077


@cache
def _close_old_folders(home: str) -> None:
    for kind in _ONCE_PUBLIC:
        _close(os.path.join(home, kind))


@cache
def _report_stand_in(home: str, own: str) -> None:
    log.warning("%s cannot be written or kept private, so %s is used; set STOKER_CACHE to choose another", home, own)


def no_folder_error(kind: str) -> OSError:
    return OSError(
        f"neither {cache_folder(kind)} nor a temporary folder can be written and kept private; "
        "set STOKER_CACHE to a folder of your own that has room"
    )
