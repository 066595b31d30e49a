"""The steps that choose, order and join rows, and name columns."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, compress, count, islice
from typing import Any

import numpy as np

from stoker import arguments, messages
from stoker.compat.mindspore._plan import Epochs, Op, Run, ViewRows
from stoker.compat.mindspore._samplers import BufferShuffle, shuffled
from stoker.compat.mindspore._values import Row, require_columns
from stoker.compat.mindspore._views import FixedEpoch, Repeated, Sampled
from stoker.dataset import build
from stoker.dataset.dataset import Dataset, view_of
from stoker.order.keys import key
from stoker.views.stream import stream_in


class Project(Op):
    transparent = True

    def __init__(self, child: Op, names: Sequence[str], call: str = "project") -> None:
        require_columns(call, names, child.names)
        super().__init__(names, child.size, [child])

    def _as_view(self, *parts: ViewRows) -> ViewRows:
        return parts[0].changed(lambda data: data.select(self.names))

    def _open(self, run: Run) -> Epochs:
        rows, places = self.children[0].open(run), list(map(self.children[0].names.index, self.names))
        return lambda epoch: ([row[place] for place in places] for row in rows(epoch))


class Rename(Op):
    transparent = True

    def __init__(self, child: Op, mapping: dict[str, str]) -> None:
        require_columns("rename", mapping, child.names)
        super().__init__(distinct("rename", [mapping.get(name, name) for name in child.names]), child.size, [child])
        self._mapping = mapping

    def _as_view(self, *parts: ViewRows) -> ViewRows:
        return parts[0].changed(lambda data: data.rename(self._mapping))

    def _open(self, run: Run) -> Epochs:
        return self.children[0].open(run)


def distinct(call: str, names: list[str]) -> list[str]:
    if twice := arguments.repeats(names):
        raise RuntimeError(f"{call} would give two columns the name {twice[0]!r}; rename or project one of them first")
    return names


class Slice(Op):
    transparent = True

    def __init__(self, child: Op, start: int, stop: int | None) -> None:
        size = None if child.size is None else len(range(child.size)[start:stop])
        super().__init__(child.names, size, [child])
        self._start, self._stop = start, stop
        if child.endless and stop is not None:
            # A filter may leave nothing of a pass, and then an endless repeat ends.
            self.endless, self.size = False, stop - start if child.size else child.size
        elif child.endless:
            self.size = size or child.size  # skipping the whole first pass leaves the others

    def _as_view(self, *parts: ViewRows) -> ViewRows | None:
        return parts[0].changed(lambda data: data.take(slice(self._start, self._stop))) if parts[0].in_order else None

    def _open(self, run: Run) -> Epochs:
        rows = self.children[0].open(run)
        return lambda epoch: islice(rows(epoch), self._start, self._stop)


class Repeat(Op):
    transparent = True

    def __init__(self, child: Op, times: int | None) -> None:
        super().__init__(child.names, child.size and child.size * (times or 1), [child])
        self.times, self.endless = times, child.endless or times is None

    def _as_view(self, *parts: ViewRows) -> ViewRows | None:
        if self.children[0].endless:
            return parts[0]
        return ViewRows(Repeated(parts[0].view, self.times)) if parts[0].random_access else None

    def _open(self, run: Run) -> Epochs:
        child = self.children[0].open(replace(run, many=True))

        def rows(epoch: int) -> Iterator[Row]:
            for number in range(epoch * self.times, (epoch + 1) * self.times) if self.times else count(epoch << 32):
                row = None
                for row in child(number):
                    yield row
                if row is None and self.times is None:
                    return

        return rows

    def once(self) -> Op:
        return super().once() if self.times else self.children[0].once()


class Shuffle(Op):
    def __init__(self, child: Op, buffer: int) -> None:
        super().__init__(child.names, child.size, [child])
        self._buffer, self.shuffled = buffer, True

    def _as_view(self, *parts: ViewRows) -> ViewRows | None:
        (part,) = parts
        if part.mixed:
            return part
        if part.random_access:
            return ViewRows(Sampled(part.view, BufferShuffle(self._buffer, self.depth)))
        return None if stream_in(part.view) else replace(part, shuffle=True, mixed=True)

    def _open(self, run: Run) -> Epochs:
        child = self.children[0].open(run)

        def rows(epoch: int) -> Iterator[Row]:
            draws, coming = random.Random(key(run.seed, epoch, self.depth)), child(epoch)
            held = list(islice(coming, self._buffer))
            for row in coming:
                slot = draws.randrange(len(held))
                held[slot], row = row, held[slot]
                yield row
            draws.shuffle(held)
            yield from held

        return rows


class Part(Op):
    """One part of a split. Every part sees the same epoch of the child, and they share out its `total` rows."""

    transparent = True

    def __init__(self, child: Op, span: range, total: int, seed: int, randomize: bool) -> None:
        super().__init__(child.names, len(span), [child])
        self._span, self._total, self._seed, self._randomize = span, total, seed, randomize

    def _rows(self) -> Any:
        if not self._randomize:
            return self._span
        return shuffled(np.arange(self._span.start, self._span.stop), self._total, "split", self._seed)

    def _as_view(self, *parts: ViewRows) -> ViewRows | None:
        (part,) = parts
        if part.random_access:
            return ViewRows(view_of(Dataset(FixedEpoch(part.view, self._seed)).take(self._rows())))
        if stream_in(part.view) or part.view.varies or (part.shuffle and not self._randomize):
            return None
        return part.changed(lambda data: data.take(np.sort(self._rows())))

    def _open(self, run: Run) -> Epochs:
        rows, mine = self.children[0].open(replace(run, seed=self._seed, many=False)), np.zeros(self._total, bool)
        mine[self._rows()] = True
        return lambda epoch: compress(rows(0), mine)


class Zip(Op):
    transparent = True

    def __init__(self, children: Sequence[Op]) -> None:
        sizes = [child.size for child in children if not child.endless] or [child.size for child in children]
        names = distinct("zip", [name for child in children for name in child.names])
        super().__init__(names, None if None in sizes else min(size or 0 for size in sizes), children)
        self.endless = all(child.endless for child in children)

    def _as_view(self, *parts: ViewRows) -> ViewRows | None:
        if not all(part.in_order for part in parts) or len({part.random_access for part in parts}) > 1:
            return None
        rows = slice(min(part.view.count for part in parts))
        return ViewRows(view_of(build.zip(Dataset(part.view).take(rows) for part in parts)), parts[0].random_access)

    def _open(self, run: Run) -> Epochs:
        sides = [child.open(run) for child in self.children]
        return lambda epoch: (list(chain(*rows)) for rows in zip(*(side(epoch) for side in sides), strict=False))


class Concat(Op):
    def __init__(self, children: Sequence[Op]) -> None:
        names, sizes = children[0].names, [child.size for child in children]
        for child in children:
            if child.names != names:
                raise RuntimeError(
                    f"concat: one dataset has the columns {messages.listing(names)} and another has "
                    f"{messages.listing(child.names)}; make them agree with project or rename"
                )
        super().__init__(names, None if None in sizes else sum(size or 0 for size in sizes), children)

    def _as_view(self, *parts: ViewRows) -> ViewRows | None:
        first = parts[0]
        alike = all(
            part.in_order and (part.random_access, part.view.schema) == (first.random_access, first.view.schema)
            for part in parts
        )
        if not alike or first.view.schema is None:
            return None
        return ViewRows(view_of(build.concat(part.view for part in parts)), first.random_access)

    def _open(self, run: Run) -> Epochs:
        parts = [child.open(run) for child in self.children]

        def rows(epoch: int) -> Iterator[Row]:
            expected: list[str] = []
            for part in parts:
                coming = part(epoch)
                for row in islice(coming, 1):
                    kinds = list(map(_kind, row))
                    expected = expected or kinds
                    for name, one, other in zip(self.names, expected, kinds, strict=True):
                        if one != other:
                            raise RuntimeError(
                                f"concat: column {name!r} is {one} in one dataset and {other} in another; "
                                "make them agree with map"
                            )
                    yield row
                yield from coming

        return rows


def _kind(value: Any) -> str:
    if not isinstance(value, np.ndarray):
        return type(value).__name__
    return f"{value.dtype.type.__name__} of rank {value.ndim}"
