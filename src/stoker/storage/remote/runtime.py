"""Access to obstore, which cannot be used in a child that was forked after it was loaded.

obstore has one set of threads for the life of a process, and a forked child has none of them. A request there would
hang, and would hang the parent too, whose sockets it shares.
"""

import errno
import sys
from typing import Any

from stoker.arguments import need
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
    return sys.modules.get(_NAME) or need(_NAME, "cloud", "obstore")


def require_usable(url: str) -> None:
    """Raise if obstore was inherited. The error is that of an unreachable store, so no row is skipped for it."""
    if _runtime.inherited:
        problem = (
            "This process was forked after obstore was loaded, and obstore's threads do not survive a fork; "
            'start it with "spawn", as in DataLoader(multiprocessing_context="spawn"), or use stoker.Loader'
        )
        raise ConnectionError(errno.EIO, problem, url)
