"""Finding the rows at fault after a read has failed."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, cast

# Below this many rows, trying each costs little more than sampling them.
_FEW = 8


class Fault(NamedTuple):
    places: range
    error: Exception


def find_faults(
    count: int,
    attempt: Callable[[range], object],
    *,
    is_fault: Callable[[Exception], bool] = lambda error: True,
    whole_ranges: bool = False,
) -> Iterator[Fault]:
    """Yield each of `count` places that fails by itself, in order, by halving the ranges that fail.

    `attempt` is called first with all the places, and in the end with every good one in some range that passes. An
    error that is no fault of the rows is raised. With `whole_ranges`, a range whose first, middle and last places each
    fail with the very message that it does is one fault, as a damaged block is.
    """

    def failure(places: range) -> Exception | None:
        try:
            attempt(places)
        except Exception as error:
            if not is_fault(error):
                raise
            return error
        return None

    def fails_throughout(places: range, message: str) -> bool:
        samples = (places[at : at + 1] for at in (0, len(places) // 2, len(places) - 1))
        return whole_ranges and len(places) > _FEW and all(repr(failure(one)) == message for one in samples)

    suspects = [range(count)] if count else []
    while suspects:
        # A list holds the error, since this frame is in its traceback and must not keep it.
        box = [failure(places := suspects.pop())]
        if box[0] is not None and (len(places) == 1 or fails_throughout(places, repr(box[0]))):
            yield Fault(places, cast(Exception, box.pop()))
        elif box.pop() is not None:
            middle = (len(places) + 1) // 2
            suspects += [places[middle:], places[:middle]]
