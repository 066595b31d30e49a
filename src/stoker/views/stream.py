"""Rows that come from an iterator, in a number that is not known."""

import os
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from stoker.messages import name_of
from stoker.support.functions import Portable
from stoker.support.lazy import cached_property
from stoker.views.request import Request
from stoker.views.user_code import UserCode
from stoker.views.view import View

BUFFER_ROWS = 10_000


def is_iterable_dataset(thing: Any) -> bool:
    return any(kind.__name__ == "IterableDataset" for kind in type(thing).__mro__)


def _is_hugging_faces(thing: Any) -> bool:
    return is_iterable_dataset(thing) and hasattr(thing, "_ex_iterable")


def _is_split(thing: Any) -> bool:
    """Say whether Hugging Face's `split_dataset_by_node` has split a stream."""
    return _is_hugging_faces(thing) and getattr(thing, "_distributed", None) is not None


def keeps_its_place(thing: Any) -> bool:
    """Say whether a stream's own state is enough to resume it.

    Hugging Face's state leaves out the rows in its shuffle buffer.
    """
    if _is_hugging_faces(thing) and _has_buffer(thing._ex_iterable):
        return False
    return hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")


def _has_buffer(step: Any) -> bool:
    inner = getattr(step, "ex_iterables", None) or ([step.ex_iterable] if hasattr(step, "ex_iterable") else [])
    return "BufferShuffled" in type(step).__name__ or any(map(_has_buffer, inner))


class Stream(UserCode):
    """Whoever pulls rows from it hands them down in the context.

    Its count is one, so that any of them can stand in for none. If it is `sharded`, each rank reads its own rows.
    """

    form = "rows"
    has_length = can_probe = False

    def __init__(self, thing: Any, buffer: int = BUFFER_ROWS, sharded: bool | None = None) -> None:
        super().__init__(1)
        self._is_factory = callable(thing) and (isinstance(thing, type) or not isinstance(thing, Iterable))
        if isinstance(thing, Iterator) and not is_iterable_dataset(thing):
            raise TypeError("an iterator can be read only once; give a function that makes it, as in lambda: rows()")
        if isinstance(thing, str | bytes | os.PathLike) or not (self._is_factory or isinstance(thing, Iterable)):
            raise TypeError(f"from_iterable needs a function that returns an iterable of rows, not {thing!r:.80}")
        if sharded and not (self._is_factory or is_iterable_dataset(thing)):
            raise TypeError("with sharded=True, give a function of (index, count) that returns that share of the rows")
        self.thing, self.buffer = thing, buffer
        self.sharded = bool(sharded) or _is_split(thing)
        self._stated = sharded is not None or _is_hugging_faces(thing)
        self.splits_among_workers = self.sharded or is_iterable_dataset(thing)

    def __str__(self) -> str:
        return name_of(self.thing)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"thing": Portable(self.thing)}

    def require_stated(self, world_size: int) -> None:
        """Raise if several ranks would have to guess whether the stream gives each of them other rows."""
        if world_size > 1 and not self._stated:
            raise ValueError(
                f"{self} is read on {world_size} ranks, and Stoker cannot tell whether it splits itself among them; "
                "wrap it in from_iterable with sharded=False if every rank gets the same rows from it, or with "
                "sharded=True if each gets its own"
            )

    def iterable(self, epoch: int, index: int, count: int) -> Iterable[Any]:
        """Return one share of an epoch's rows."""
        rows = self.thing
        if self._is_factory:
            rows = rows(index, count) if self.sharded else rows()
            if not isinstance(rows, Iterable):
                raise TypeError(f"{self} returned {rows!r:.80}; it must return an iterable of rows, or yield them")
            if not self.sharded and _is_split(rows):
                raise ValueError(
                    f"{self} returns a stream that is split by rank already; give the loader that stream itself"
                )
        if _is_hugging_faces(rows):
            # It would keep a state that is loaded into it, and `copy` gives one that shares its attributes.
            rows, original = object.__new__(type(rows)), rows
            vars(rows).update(vars(original))
        if hasattr(rows, "set_epoch"):
            rows.set_epoch(epoch)
        assert isinstance(rows, Iterable)
        return rows

    def become_worker(self, number: int, count: int, seed: int) -> None:
        """Tell PyTorch's `get_worker_info` which of a rank's workers this process is."""
        if not self._is_factory and (worker := sys.modules.get("torch.utils.data._utils.worker")):
            info = worker.WorkerInfo(id=number, num_workers=count, seed=seed, dataset=self.thing)
            vars(worker)["_worker_info"] = info

    def read_rows(self, request: Request) -> list[Any]:
        given = request.context.given
        spare = next(iter(given.values()))
        return [given.get(row, spare) for row in request.rows.tolist()]

    def locate(self, row: int) -> str:
        return f"row {row} of the stream {self}"

    @cached_property
    def fingerprint(self) -> int:
        return 0


def stream_in(view: View) -> Stream | None:
    return found if isinstance(found := view.numbering, Stream) else None


def require_length(view: View, what: str) -> None:
    if (stream := stream_in(view)) is not None:
        raise TypeError(
            f"{what} needs to know the rows, and {stream} is a stream of unknown length; "
            "do that in the stream's own code, or save the rows and open them"
        )
    if not view.numbering.has_length:
        raise TypeError(
            f"{what} needs to know the rows, and their number after {view.numbering} is not known; "
            "do that before it, or call cache first"
        )
