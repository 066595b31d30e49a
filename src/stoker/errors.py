"""Stoker's own errors and warnings. Bad arguments raise Python's."""


class StokerError(Exception):
    """The base of Stoker's errors."""


class DataError(StokerError, ValueError):
    """The data is damaged, or cannot be delivered as it is."""


class StateError(StokerError, ValueError):
    """A saved state does not fit this loader."""


class WorkerError(StokerError, RuntimeError):
    """A worker process has died."""


class StokerWarning(UserWarning):
    """The result is right, but probably not what was wanted."""
