"""Workers that did not end in time, and were left behind."""

import atexit
import threading
import weakref
from collections.abc import Callable

threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


def at_exit(settle: Callable[[], object]) -> None:
    """Call it after every exit handler, if any such thread is still running.

    Python then ends each wherever it next asks for the GIL, which some libraries do not survive.
    """
    # A handler's arguments are freed once the last handler has returned.
    atexit.register(id, _Last(settle))


class _Last:
    def __init__(self, settle: Callable[[], object]) -> None:
        self._settle = settle

    def __del__(self) -> None:
        if any(thread.is_alive() for thread in threads):
            self._settle()
