"""Workers that did not end in time, and were left behind."""

import threading
import weakref
from collections.abc import Callable

threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


def at_exit(settle: Callable[[], object]) -> None:
    """Calls it if any is still running once the loaders that are made from now on have been closed.

    Python ends such a thread wherever it next asks for the GIL, which some libraries do not survive.
    """
    weakref.finalize(threads, lambda: any(thread.is_alive() for thread in threads) and settle())
