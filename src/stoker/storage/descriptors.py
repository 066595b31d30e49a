"""Telling a lack of file descriptors from a fault of the data."""

import errno
import os
import resource
from collections.abc import Iterator
from contextlib import contextmanager


def lacks_descriptors(error: BaseException) -> bool:
    """Say whether an error means that the process, or the whole system, has too many open files."""
    return isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE)


def too_many_open_files(path: object) -> OSError:
    """Return the error for a file or an address that could not be opened for that reason."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    advice = f"this process may have {limit:,}, so close some, or raise the limit with `ulimit -n`"
    return OSError(errno.EMFILE, f"Too many open files; {advice}", path)


def open_descriptor(path: str, flags: int = os.O_RDONLY) -> int:
    """Do as `os.open` does, and name the limit if it is in the way. It may be the `opener` of `open`."""
    try:
        return os.open(path, flags)
    except OSError as error:
        if error.errno != errno.EMFILE:
            raise
    raise too_many_open_files(path)


def require_descriptor(path: str) -> None:
    """Raise if no file can be opened. It is for use after a library that hides that error has worked on `path`."""
    try:
        os.close(open_descriptor(os.devnull))
    except OSError as error:
        error.filename = path
        raise


@contextmanager
def naming_the_limit() -> Iterator[None]:
    """Add the limit and its remedy to the system's own error for too many open files."""
    try:
        yield
    except OSError as error:
        if error.errno == errno.EMFILE:
            error.strerror = too_many_open_files(error.filename).strerror
        raise
