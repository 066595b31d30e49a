"""Staying the drop-in through `accelerator.prepare`, which rebuilds any `DataLoader` as PyTorch's own.

Accelerate has no hook for that, so two of its functions are wrapped when it first looks at a drop-in. They do nothing
new for any other loader.
"""

import sys
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from stoker.compat.torch._progress import Progress
from stoker.errors import StateError


class NotPrepared:
    """The attribute `_is_accelerate_prepared`, which Accelerate reads just before it rebuilds a loader."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._kind = owner

    def __get__(self, loader: Any, owner: type) -> bool:
        module: Any = sys.modules.get("accelerate.accelerator")
        if module is not None and getattr(module.prepare_data_loader, "func", None) is not _prepare:
            module.prepare_data_loader = partial(_prepare, self._kind, module.prepare_data_loader)
            module.skip_first_batches = partial(_skip_first_batches, module.skip_first_batches)
        return False


def _prepare(kind: type[Any], original: Any, loader: Any, *args: Any, **options: Any) -> Any:
    if not isinstance(loader, kind):
        return original(loader, *args, **options)
    prepared = original(loader, *args, **options | {"use_stateful_dataloader": False})
    # On XLA there is another wrapper around it.
    wrapper = getattr(prepared, "dataloader", prepared)
    wrapper.base_dataloader.__class__ = kind
    # In one process it is the same loader, and takes the same states.
    if wrapper.batch_sampler is loader.batch_sampler:
        vars(wrapper.base_dataloader).update(sampler=loader.sampler, batch_size=loader.batch_size)
    elif loader._progress.loaded is not None and not isinstance(loader.dataset, torch.utils.data.IterableDataset):
        raise StateError("prepare shards the loader, which changes its batches; load its state after prepare")
    wrapper.use_stateful_dataloader = options.get("use_stateful_dataloader", False)
    loaded = None if loader._progress.loaded is None else loader.state_dict()
    loader._prepared = Prepared(wrapper, loader)
    if loaded is not None:
        wrapper.load_state_dict(loaded)
    return prepared


def _skip_first_batches(original: Any, loader: Any, *args: Any, **options: Any) -> Any:
    progress = getattr(loader, "_progress", None)
    if isinstance(progress, Progress) and progress.loaded is not None:
        raise ValueError("the loader's state has been loaded, so it skips by itself; leave out skip_first_batches")
    return original(loader, *args, **options)


class Prepared:
    """The state of Accelerate's wrapper, which reads one step ahead of the loop and counts the epochs."""

    def __init__(self, wrapper: Any, origin: Any) -> None:
        self._wrapper, self._origin, self._loader = wrapper, origin, wrapper.base_dataloader
        self._mark: tuple[Progress, int] | None = None
        wrapper.state_dict, wrapper.load_state_dict = self.state_dict, self.load_state_dict
        # The first process may read for all, with several batches in a step.
        self._dispatches = hasattr(wrapper, "_fetch_batches")
        if self._dispatches:
            wrapper._fetch_batches = partial(self._before_step, wrapper._fetch_batches)
        wrapper._update_state_dict = self._before_batch
        # Accelerate's seedable sampler would make its generator only as its first epoch starts.
        if hasattr(sampler := wrapper.get_sampler(), "initial_seed") and sampler.generator is None:
            sampler.generator = torch.Generator()

    def _note(self) -> None:
        wrapper, self._origin._prepared = self._wrapper, self
        self._mark = self._loader._progress.snapshot(), wrapper.iteration + wrapper.end_of_dataloader

    def _before_batch(self) -> None:
        if not self._dispatches or self._wrapper.end_of_dataloader:
            self._note()

    def _before_step(self, fetch: Any, iterator: Any) -> Any:
        self._note()
        return fetch(iterator)

    def state_dict(self) -> dict[str, Any]:
        progress, iteration = self._mark or (self._loader._progress, self._wrapper.iteration)
        return progress.encode(self._loader, iteration)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._loader._load(state, synchronized=True)
        progress, self._mark, self._origin._prepared = self._loader._progress, None, self
        if self._dispatches and progress.foreign and not self._wrapper.state.process_index:
            raise StateError("the first process reads the batches of all, and this is another's state; give it its own")
        self._wrapper.iteration = progress.loaded["iteration"]
