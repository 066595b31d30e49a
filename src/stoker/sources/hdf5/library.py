"""h5py. This package is imported only when HDF5 is read, so that is also when h5py is."""

from functools import cache
from typing import Any

from stoker.arguments import need
from stoker.support import abandoned_threads

_PACKAGES = "h5py hdf5plugin deflate"

h5py = need("h5py", "hdf5", _PACKAGES)
# Freeing h5py's objects takes its lock, so no thread may be ended while it holds that.
abandoned_threads.at_exit(h5py._objects.phil.acquire)

# h5py picks one of these by HDF5's error code, which says little about the cause.
FAILURES = (OSError, RuntimeError, ValueError, KeyError, TypeError)


@cache
def extra(module: str) -> Any:
    return need(module, "hdf5", _PACKAGES)


def encoded(name: str) -> bytes:
    return name.encode("utf-8", "surrogateescape")


def decoded(name: bytes) -> str:
    return name.decode("utf-8", "surrogateescape")
