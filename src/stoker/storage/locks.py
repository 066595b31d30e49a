"""Locks between processes. The system frees one if its holder dies."""

import fcntl
from contextlib import suppress


def take(descriptor: int, wait: bool = False, shared: bool = False) -> bool | None:
    """Take the lock. Return False if another process has it, and None on a file system that has no locks."""
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))
    except OSError as error:
        return False if isinstance(error, BlockingIOError) else None
    return True


def release(descriptor: int) -> None:
    """Release the lock. Closing the descriptor would not do so while a forked child has a copy of it."""
    with suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_UN)
