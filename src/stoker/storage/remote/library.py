"""obstore's compiled module, in a state that this process can use."""

import os
import sys
from importlib import util
from typing import Any

from stoker.arguments import need

_NAME = "obstore._obstore"
_module: Any = None
_inherited = False


def library() -> Any:
    """Callers take turns."""
    global _module
    if _module is None:
        module = need(_NAME, "cloud", "obstore")
        _module = _copy_of(module) if _inherited else module
    return _module


def _copy_of(module: Any) -> Any:
    """obstore has one runtime for the life of a process, and a forked child gets it without its threads.

    A request there hangs, and hangs the parent too, whose sockets it shares. A copy of the module is another library
    to the system's loader, and so starts a runtime of its own.
    """
    import shutil
    import tempfile

    from stoker.storage.home import private_folder

    own = {name: loaded for name, loaded in sys.modules.copy().items() if name.startswith("obstore")}
    with tempfile.TemporaryDirectory(dir=private_folder("forks")) as folder:
        spec = util.spec_from_file_location(_NAME, shutil.copy(module.__file__, folder))
        assert spec is not None and spec.loader is not None
        copy = util.module_from_spec(spec)
        spec.loader.exec_module(copy)
    sys.modules.update(own)
    return copy


def abandon(inherited: object) -> None:
    """Keeps something of the parent's alive for good, since its destructor would touch the parent's sockets."""
    import ctypes

    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))


def _forked() -> None:
    global _module, _inherited
    _module, _inherited = None, _NAME in sys.modules


os.register_at_fork(after_in_child=_forked)
