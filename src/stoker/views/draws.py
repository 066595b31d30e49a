"""What random maps, mixes and resamples draw from when another program indexes a dataset."""

import inspect
import sys
from contextvars import ContextVar

from stoker.order.schedule import Drawing

_current: ContextVar[tuple[int, int] | None] = ContextVar("drawing", default=None)


class drawing:
    """Makes datasets that are indexed in this thread draw as they would in that epoch of a loader."""

    def __init__(self, seed: int, epoch: int) -> None:
        self._drawn = seed, epoch

    def __enter__(self) -> None:
        self._token = _current.set(self._drawn)

    def __exit__(self, *_: object) -> None:
        _current.reset(self._token)


def current_drawing(varies: bool) -> Drawing:
    """Return the seed and epoch for a dataset that draws. `varies` says whether it draws its rows too.

    PyTorch's own DataLoader tells a dataset nothing about epochs. Under it, each read takes a new seed from torch's
    generator, as torchvision's transforms do.
    """
    if (entered := _current.get()) is not None:
        return Drawing(*entered)
    if not _called_by_pytorch():
        return Drawing()
    if varies:
        raise ValueError(
            "PyTorch's DataLoader has no epochs, so a mix, a resample or random patches would give it the same rows "
            "in each pass; use stoker.Loader, or import DataLoader from stoker.compat.torch"
        )
    return Drawing(int(sys.modules["torch"].randint(1 << 62, (), device="cpu")))


def _called_by_pytorch() -> bool:
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__") != "torch.utils.data._utils.fetch":
        frame = frame.f_back
    return frame is not None
