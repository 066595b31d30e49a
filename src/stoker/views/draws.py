"""What random maps, mixes and resamples draw from when another program indexes a dataset."""

import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from stoker.order.schedule import Drawing

_current: ContextVar[Drawing | None] = ContextVar("drawing", default=None)


@contextmanager
def drawing(seed: int, epoch: int) -> Iterator[None]:
    """Make datasets that are indexed in this thread draw as they would in that epoch of a loader."""
    token = _current.set(Drawing(seed, epoch))
    try:
        yield
    finally:
        _current.reset(token)


def current_drawing(varies: bool) -> Drawing:
    """Return the seed and epoch for a dataset that draws. `varies` says whether it draws its rows too.

    PyTorch's own DataLoader tells a dataset nothing about epochs. Under it, each read takes a new seed from torch's
    generator, as torchvision's transforms do.
    """
    if (entered := _current.get()) is not None:
        return entered
    if not _called_by_pytorch():
        return Drawing()
    if varies:
        raise ValueError(
            "PyTorch's DataLoader has no epochs, so a mix or a resample would give it the same rows in each pass; "
            "use stoker.Loader, or import DataLoader from stoker.compat.torch"
        )
    return Drawing(int(sys.modules["torch"].randint(1 << 62, (), device="cpu")))


def _called_by_pytorch() -> bool:
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__") != "torch.utils.data._utils.fetch":
        frame = frame.f_back
    return frame is not None
