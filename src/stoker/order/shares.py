"""Taking turns among parts, in exact proportion to their weights."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import TypeVar

from stoker import _kernels
from stoker.order.keys import Indices

# The product of two numbers below this fits 64 bits.
_FINEST = 1 << 31
Turns = TypeVar("Turns", int, Indices)


class Shares:
    """An endless sequence of parts, of which any beginning holds each part's share to within a draw or two.

    The parts are split into two halves again and again, and each pair of halves takes turns as evenly as it can.
    """

    def __init__(self, weights: Sequence[float], first: int = 0) -> None:
        from fractions import Fraction

        self._first = first
        self._halves: tuple[Shares, Shares] | None = None
        if len(weights) > 1:
            sums = list(accumulate(map(Fraction, weights)))
            middle = min(range(1, len(weights)), key=lambda at: abs(2 * sums[at - 1] - sums[-1]))
            # Also turns 0.7, as a float has it, back into 7/10.
            self._ratio = (sums[middle - 1] / sums[-1]).limit_denominator(_FINEST).as_integer_ratio()
            self._halves = Shares(weights[:middle], first), Shares(weights[middle:], first + middle)

    @property
    def ratios(self) -> list[int]:
        """All that the turns depend on, whatever the scale of the weights."""
        if self._halves is None:
            return [self._first]
        return [*self._ratio, *self._halves[0].ratios, *self._halves[1].ratios]

    def _left(self, turns: Turns) -> Turns:
        """Return how many of so many turns go to the first half."""
        share, whole = self._ratio
        return turns // whole * share + (turns % whole * share + whole // 2) // whole

    def drawn(self, part: int, turns: Turns) -> Turns:
        """Return how many of the first turns are a part's."""
        if self._halves is None:
            return turns
        left, right = self._halves
        taken = self._left(turns)
        return left.drawn(part, taken) if part < right._first else right.drawn(part, turns - taken)

    def turn_of(self, part: int, draw: int, among: range) -> int:
        return among.start + bisect_right(among, draw, key=lambda turn: self.drawn(part, turn + 1))

    def draws(self, turns: Indices, places: Indices) -> Iterator[tuple[int, Indices, Indices]]:
        """Yield each part that has some of the turns, their `places`, and which of its draws they are.

        Both arrays are overwritten.
        """
        if not len(turns):
            return
        if self._halves is None:
            yield self._first, places, turns
            return
        first = _kernels.split_turns(turns, places, *self._ratio)
        yield from self._halves[0].draws(turns[:first], places[:first])
        yield from self._halves[1].draws(turns[first:], places[first:])
