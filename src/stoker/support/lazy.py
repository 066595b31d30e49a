"""A `cached_property` that a forked child can use."""

import functools
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from stoker.support.forks import after_fork

if TYPE_CHECKING or sys.version_info >= (3, 12):
    from functools import cached_property as cached_property
else:

    class cached_property(functools.cached_property):
        """Python 3.11 has one lock for all instances, which a worker may hold while the process forks."""

        def __init__(self, function: Callable[[Any], Any]) -> None:
            super().__init__(function)
            after_fork(self, lambda own: setattr(own, "lock", threading.RLock()))
