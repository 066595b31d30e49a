"""Two habits of Lightning's `Trainer` that would make a resume lose or repeat batches.

It gives a loader no reference to itself, so its loop is found among the callers of `iter`.
"""

import inspect
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

_fit_loops: "weakref.WeakKeyDictionary[Any, weakref.ref[Any]]" = weakref.WeakKeyDictionary()


def iterator_for(loader: Any, start: Callable[[], Any]) -> Any:
    """Return `start()`, or an iterator that first loads the state which Lightning is about to leave out.

    It restores loaders only as it sets them up, and `estimated_stepping_batches` sets them up before that is possible.
    """
    if "lightning.pytorch" not in sys.modules and "pytorch_lightning" not in sys.modules:
        return start()
    fit_loop, early, frame = None, False, inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name == "setup_data" and frame.f_globals["__name__"].endswith(".loops.fit_loop"):
            _fit_loops[loader] = weakref.ref(fit_loop := frame.f_locals["self"])
        early |= frame.f_code.co_name == "estimated_stepping_batches"
    return _restored(loader, fit_loop, start) if early and fit_loop and fit_loop.trainer.ckpt_path else start()


def _restored(loader: Any, fit_loop: Any, start: Callable[[], Any]) -> Iterator[Any]:
    # The first batch of a stream is asked for at once, while the states are still in the checkpoint.
    loops = fit_loop.trainer._checkpoint_connector._loaded_checkpoint.get("loops", {})
    saved = loops.get("fit_loop", {}).get("state_dict", {}).get("combined_loader", [])
    stateful = [one for one in fit_loop._combined_loader.flattened if hasattr(one, "load_state_dict")]
    for one, state in zip(stateful, saved or fit_loop._combined_loader_states_to_load, strict=False):
        if one is loader:
            loader.load_state_dict(state)
    yield from start()


def batches_held(loader: Any) -> int:
    """Return how many batches Lightning has taken in reserve, as it does to see the end of a stream coming."""
    fit_loop = _fit_loops[loader]() if loader in _fit_loops else None
    return len(getattr(fit_loop and fit_loop._data_fetcher, "batches", ()))
