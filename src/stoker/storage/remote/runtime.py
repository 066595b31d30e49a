"""Access to obstore, which cannot be used in a child that was forked after it was loaded.

obstore has one set of threads for the life of a process, and a forked child has none of them. A request there would
hang, and would hang the parent too, whose sockets it shares.
"""

import sys
from typing import Any

from stoker.arguments import need
from stoker.storage.remote.reading import current
from stoker.support.forks import after_fork

_NAME = "obstore._obstore"


class _Runtime:
    inherited = False

    def note_fork(self) -> None:
        self.inherited = _NAME in sys.modules


_runtime = _Runtime()
after_fork(_runtime, _Runtime.note_fork)


def obstore() -> Any:
    """Return obstore's compiled module."""
    require_usable()
    return sys.modules.get(_NAME) or need(_NAME, "cloud", "obstore")


def require_usable() -> None:
    """Raise if obstore was inherited. It counts as a failure of the store, so no row is blamed or skipped for it."""
    if _runtime.inherited:
        current().failure = error = RuntimeError(
            "remote data cannot be read in a process that was forked after obstore was loaded, as obstore's threads "
            'do not survive a fork; start the process with "spawn", as in DataLoader(multiprocessing_context="spawn"), '
            "or use stoker.Loader"
        )
        raise error
