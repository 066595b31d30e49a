"""What a run says: on the console and in its log. Only rank 0 speaks."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from time import monotonic

_REFRESH_SECONDS = 0.25
# Where there is no terminal, progress is a line now and then.
_LINE_SECONDS = 10.0


def now() -> str:
    """Return local time, as DLIO writes it."""
    return datetime.now().strftime("%Y-%m-%dT%H:%M:%S.%f")


class Display:
    def __init__(self, speaks: bool) -> None:
        self._speaks, self._log = speaks, list[str]()
        self.warnings: list[str] = []

    def say(self, text: str) -> None:
        if self._speaks:
            print(text, flush=True)
            self._log.append(f"[INFO] {now()} {text}\n")

    def warn(self, text: str | None) -> None:
        if self._speaks and text and text not in self.warnings:
            print(f"Warning: {text}", file=sys.stderr, flush=True)
            self._log.append(f"[WARNING] {now()} {text}\n")
            self.warnings.append(text)

    def save(self, path: str) -> None:
        if self._speaks:
            with open(path, "a", encoding="utf-8", errors="backslashreplace") as file:
                file.writelines(self._log)
            self._log.clear()

    @contextmanager
    def task(self, title: str, total: int) -> Iterator[Callable[[int], None]]:
        """Give the function that advances it. No thread draws it, since a plugin may fork."""
        bar, done = None, 0
        if self._speaks and sys.stderr.isatty():
            from rich.console import Console
            from rich.progress import MofNCompleteColumn, Progress

            columns = *Progress.get_default_columns(), MofNCompleteColumn()
            bar = Progress(*columns, console=Console(stderr=True), transient=True, auto_refresh=False)
            task = bar.add_task(title, total=total)
            bar.start()
        due = monotonic() + (_REFRESH_SECONDS if bar else _LINE_SECONDS)

        def advance(count: int) -> None:
            nonlocal done, due
            done = min(done + count, total)
            if self._speaks and monotonic() > due:
                if bar:
                    bar.update(task, completed=done, refresh=True)
                else:
                    print(f"{title}: {done:,} of {total:,}", file=sys.stderr, flush=True)
                due = monotonic() + (_REFRESH_SECONDS if bar else _LINE_SECONDS)

        try:
            yield advance
        finally:
            if bar:
                bar.stop()
