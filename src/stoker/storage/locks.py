"""Locks between processes. The system frees one if its holder dies."""

import fcntl
from contextlib import suppress


def take(descriptor: int, wait: bool = False) -> bool | None:
    """False if another process has it, and None on a file system that has no locks."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except OSError as error:
        return False if isinstance(error, BlockingIOError) else None
    return True


def release(descriptor: int) -> None:
    """Closing would not do it while a forked child has the descriptor."""
    with suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_UN)
