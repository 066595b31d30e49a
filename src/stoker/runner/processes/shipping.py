"""Sending the user's code and objects to new processes, which share one copy of their large arrays."""

import io
import mmap
import pickle
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import cloudpickle
import numpy as np

from stoker.runner.processes.arena import LEAST_SHARED
from stoker.runner.processes.values import reduced
from stoker.support.functions import Portable

_DEEPEST, _WIDEST = 8, 1000


class _Packer(cloudpickle.Pickler):  # type: ignore[misc]
    """Notes the classes that it sends whole."""

    known: list[type]

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Portable):
            return _itself, (value.function,)
        if type(value) is np.memmap and isinstance(value.base, mmap.mmap) and value.filename and value.mode != "c":
            order = "C" if value.flags.c_contiguous else "F"
            mode = "r" if value.mode == "r" else "r+"
            return np.memmap, (value.filename, value.dtype, mode, value.offset, value.shape, order)
        if (own := reduced(value)) is not NotImplemented:
            return own
        whole = super().reducer_override(value)
        if isinstance(value, type) and whole is not NotImplemented:
            self.known.append(value)
        return whole


def _itself(value: Any) -> Any:
    return value


def pickled_with_classes(value: Any, suspects: Mapping[str, Any]) -> tuple[bytes, list[Any], list[type]]:
    """Return a pickle of the value and of the classes that it holds whole, its large buffers, and those classes.

    An error names a part of one of `suspects`.
    """
    stream, large = io.BytesIO(), list[pickle.PickleBuffer]()

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        small = buffer.raw().nbytes < LEAST_SHARED
        large.extend(() if small else [buffer])
        return small

    packer = _Packer(stream, 5, buffer_callback=stays_inside)
    packer.known = known = list[type]()
    try:
        # The list has been filled by the time that it is reached.
        packer.dump((value, known))
    except Exception as error:
        where = fault_among(suspects, _try_packing) or "the dataset"
        raise TypeError(
            f"{where} cannot be sent to a worker process ({error}); make it on first use and not before, "
            "leave it out in __getstate__, or use threads"
        ) from error
    return stream.getvalue(), large, known


def pack(value: Any, descriptor: int, suspects: Mapping[str, Any]) -> list[type]:
    """Write a value to a file, and return the classes that `unpack` gives too."""
    pickled, large, known = pickled_with_classes(value, suspects)
    with open(descriptor, "wb", closefd=False) as file:
        places = []
        for part in (*(buffer.raw() for buffer in large), pickled):
            places.append((file.seek(file.tell() + -file.tell() % 64), file.write(part)))
        size = file.write(pickle.dumps(places))
        file.write(size.to_bytes(8, "little"))
    return known


def unpack(descriptor: int) -> tuple[Any, list[type]]:
    """Read a value back from its file. A page is copied only by the process that writes to it."""
    whole = memoryview(mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY))
    places = pickle.loads(whole[-8 - int.from_bytes(whole[-8:], "little") : -8])
    *large, pickled = (whole[start : start + size] for start, size in places)
    try:
        value, known = pickle.loads(pickled, buffers=large)
    except Exception as error:
        error.add_note("while a worker process was loading the dataset; its modules must be importable from sys.path")
        raise
    return value, known


def fault_among(suspects: Mapping[str, Any], attempt: Callable[[Any], object], depth: int = 0) -> str | None:
    """Name the innermost part of these values for which an attempt to pickle fails."""
    for name, value in suspects.items():
        try:
            attempt(value)
        except Exception:
            parts = {name + step: part for step, part in (_parts(value) if depth < _DEEPEST else ())}
            return fault_among(parts, attempt, depth + 1) or f"{name}, which is a {type(value).__name__},"
    return None


def _try_packing(value: Any) -> None:
    packer = _Packer(io.BytesIO(), 5, buffer_callback=lambda buffer: False)
    packer.known = []
    packer.dump(value)


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        yield from ((f"[{key!r:.40}]", part) for (key, part), _ in zip(value.items(), range(_WIDEST), strict=False))
    elif isinstance(value, list | tuple):
        yield from ((f"[{at}]", part) for at, part in enumerate(value[:_WIDEST]))
    elif isinstance(value, partial):
        yield from ((".func", value.func), (".args", value.args), (".keywords", value.keywords))
    elif hasattr(value, "__self__"):
        yield ".__self__", value.__self__
    elif code := getattr(value, "__code__", None):
        cells = zip(code.co_freevars, value.__closure__ or (), strict=True)
        yield from ((f"'s variable {name}", cell.cell_contents) for name, cell in cells)
        yield from (
            (f"'s global {name}", value.__globals__[name]) for name in code.co_names if name in value.__globals__
        )
    elif not isinstance(value, type):
        # What the object would be pickled as, which has its slots and lacks what it leaves out.
        state = getattr(value, "__dict__", None)
        with suppress(Exception):
            state = value.__getstate__()
        for attributes in state if isinstance(state, tuple) else [state]:
            if isinstance(attributes, dict):
                yield from ((f".{name}", part) for name, part in attributes.items())
        yield from ((f".{name}", part) for name, part in vars(type(value)).items() if hasattr(part, "__code__"))
