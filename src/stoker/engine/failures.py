"""Keeping an error from keeping everything else alive."""

from contextlib import suppress
from inspect import CO_GENERATOR
from traceback import walk_tb
from types import FrameType


def release(error: BaseException) -> None:
    """Empty Stoker's own finished frames behind an error. Its traceback stays, and so do the user's variables.

    Those frames hold windows and often the error itself. That cycle would keep the windows, and a dropped loader's
    workers, until the collector's next full pass.
    """
    errors, frames = [error], set[FrameType]()
    for one in errors:
        causes = filter(None, (one.__cause__, one.__context__))
        errors += [cause for cause in causes if not any(cause is known for known in errors)]
        frame: FrameType | None
        for frame, _ in walk_tb(one.__traceback__):
            while frame is not None and frame not in frames:
                frames.add(frame)
                frame = frame.f_back
    for frame in frames:
        # Emptying a generator's frame would end it.
        if frame.f_globals.get("__name__", "").startswith("stoker.") and not frame.f_code.co_flags & CO_GENERATOR:
            with suppress(RuntimeError):  # it is still running
                frame.clear()
