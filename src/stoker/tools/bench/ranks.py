"""How the ranks of a run exchange small values. No wait is endless, and one rank's failure ends them all."""

import json
import os
import socket
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from time import monotonic, sleep
from typing import Any

from stoker.errors import StokerError
from stoker.messages import listing


class RankError(StokerError, RuntimeError):
    """Another rank has failed, gone or fallen silent."""


def late(ranks: Iterable[int], seconds: float) -> RankError:
    return RankError(f"rank {listing(ranks)} did not answer within {seconds:g} s; if it is only slow, raise --timeout")


class Ranks:
    """By itself, the only rank."""

    rank, size = 0, 1

    def gather(self, value: Any) -> list[Any]:
        """Return every rank's value, on every rank. Values are JSON."""
        return [value]

    def barrier(self) -> None:
        self.gather(None)

    def close(self, failure: str | None) -> None:
        """Tell the others of a failure."""


class OverSockets(Ranks):
    """On one machine. Rank 0 has a link to each of the others, and they have one to it."""

    def __init__(self, rank: int, size: int, links: Sequence[socket.socket], timeout: float) -> None:
        self.rank, self.size, self._links, self._timeout = rank, size, links, timeout
        self._lines = [link.makefile("rb") for link in links]
        for link in links:
            # Rank 0 gives up first, as it knows who is late.
            link.settimeout(timeout + 5 * bool(rank))

    def gather(self, value: Any) -> list[Any]:
        if self.rank:
            self._send({"value": value})
            return list(self._receive(0, 0))
        values = [value, *(self._receive(link, link + 1) for link in range(self.size - 1))]
        self._send({"value": values})
        return values

    def _send(self, message: dict[str, Any]) -> None:
        line = json.dumps(message).encode() + b"\n"
        for link in self._links:
            # A rank that has gone is noticed by the next read, which also gets its last words.
            with suppress(OSError):
                link.sendall(line)

    def _receive(self, link: int, rank: int) -> Any:
        try:
            line = self._lines[link].readline()
        except TimeoutError:
            raise late([rank], self._timeout) from None
        except OSError:
            line = b""
        if not line.endswith(b"\n"):
            raise RankError(f"rank {rank} has ended without a word; it may have been killed for want of memory")
        if "failure" in (message := json.loads(line)):
            raise RankError(message["failure"])
        return message["value"]

    def close(self, failure: str | None) -> None:
        if failure is not None:
            for link in self._links:
                link.settimeout(1)
            self._send({"failure": failure})
        for lines, link in zip(self._lines, self._links, strict=True):
            lines.close()
            link.close()


class OverFiles(Ranks):
    """On several machines, through a folder that they share. It may hold what an earlier run has left."""

    def __init__(self, rank: int, size: int, folder: str, timeout: float, patience: float) -> None:
        self.rank, self.size, self._folder, self._timeout = rank, size, folder, patience
        self._round, self._run = 0, os.urandom(8).hex()
        os.makedirs(folder, exist_ok=True)
        mine = self._run
        self._write(f"hello-{rank}", mine)
        try:
            if rank:
                self._wait(lambda: [] if self._is_welcome(mine) else [0])
            else:
                self._wait(self._welcome)
            self.barrier()
        except RankError as error:
            error.add_note(f"Ranks on several machines meet in {folder}; if they do not share it, pass --meet FOLDER.")
            raise
        self._timeout = timeout

    def _welcome(self) -> list[int]:
        """Rank 0 repeats each rank's hello, which tells that rank that the answer is not an old one."""
        hellos = [self._read(f"hello-{rank}") for rank in range(self.size)]
        if self._read("welcome") != [hellos]:
            self._write("welcome", hellos)
        return [rank for rank in range(1, self.size) if not self._read(f"{self._run}-1-{rank}")]

    def _is_welcome(self, mine: str) -> bool:
        for hellos in self._read("welcome"):
            if hellos[self.rank : self.rank + 1] == [[mine]]:
                self._run = hellos[0][0]
                return True
        return False

    def gather(self, value: Any) -> list[Any]:
        self._round += 1
        self._write(f"{self._run}-{self._round}-{self.rank}", value)
        values: list[list[Any]] = [[] for _ in range(self.size)]

        def missing() -> list[int]:
            present = set(os.listdir(self._folder))  # NFS remembers that a name was not found, unless it lists
            for rank, held in enumerate(values):
                if not held and (name := f"{self._run}-{self._round}-{rank}") in present:
                    held += self._read(name)
            return [rank for rank, held in enumerate(values) if not held]

        self._wait(missing)
        self._remove(f"{self._run}-{self._round - 1}-{self.rank}")
        return [held[0] for held in values]

    def _wait(self, missing: Callable[[], list[int]]) -> None:
        began = monotonic()
        while ranks := missing():
            for failure in self._read(f"{self._run}-failure"):
                raise RankError(failure)
            if (waited := monotonic() - began) > self._timeout:
                raise late(ranks, self._timeout)
            sleep(min(max(waited / 20, 1e-4), 0.1))

    def _write(self, name: str, value: Any) -> None:
        with open(unfinished := os.path.join(self._folder, f"unfinished-{self.rank}"), "w") as file:
            json.dump(value, file)
        os.rename(unfinished, os.path.join(self._folder, name))

    def _read(self, name: str) -> list[Any]:
        """Return the value in a list, which is empty if there is none yet."""
        try:
            with open(os.path.join(self._folder, name)) as file:
                return [json.load(file)]
        except (OSError, ValueError):
            return []

    def _remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(os.path.join(self._folder, name))

    def close(self, failure: str | None) -> None:
        with suppress(OSError):
            if failure is not None:
                self._write(f"{self._run}-failure", failure)
            elif self.rank:
                self._write(f"{self._run}-gone-{self.rank}", None)
            else:
                self._wait(lambda: [one for one in range(1, self.size) if not self._read(f"{self._run}-gone-{one}")])
                for name in os.listdir(self._folder):
                    if name.startswith((self._run, "hello-", "welcome")):
                        self._remove(name)
                os.rmdir(self._folder)
