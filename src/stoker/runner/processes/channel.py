"""Messages between two processes. Large arrays go through shared memory, and the rest down a socket."""

import pickle
import socket
import struct
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from stoker.columns.arrays import Array
from stoker.runner.processes.arena import Borrower, Lender, nameless_file
from stoker.runner.processes.values import Values

_SIZES = struct.Struct("<QQ")
_ALIGNMENT = 64
_BYTES = np.dtype(np.uint8)


class Message(NamedTuple):
    """It is unpickled apart, so that one which cannot be leaves the channel in order."""

    kind: str
    pickled: Any
    buffers: list[Array]


class Channel:
    """Any thread may send, and one at a time may receive."""

    def __init__(self, link: socket.socket, outward: int, inward: int, values: Values) -> None:
        self._socket, self.values = link, values
        self._lender, self._borrower = Lender(outward), Borrower(inward)
        self.allocate = self._lender.allocate
        self._lock = threading.Lock()

    @staticmethod
    def offer(link: socket.socket, values: Values) -> "Channel":
        arenas = nameless_file(), nameless_file()
        socket.send_fds(link, [b"."], arenas)
        return Channel(link, *arenas, values)

    @staticmethod
    def accept(link: socket.socket) -> "Channel":
        link.setblocking(True)
        _, (inward, outward), *_ = socket.recv_fds(link, 1, 2)
        return Channel(link, outward, inward, Values())

    def send(self, kind: str, value: Any) -> None:
        self.send_pickled(kind, *self.values.dumps(value))

    def send_pickled(self, kind: str, pickled: bytes, buffers: list[pickle.PickleBuffer]) -> None:
        """Send a pickle and its buffers. What is in this end's arena already is not copied."""
        parts = [np.frombuffer(buffer.raw(), _BYTES) for buffer in buffers]
        loans = list(map(self._lender.lend, parts))
        starts, size = [], 0
        for part, loan in zip(parts, loans, strict=True):
            starts.append(size)
            size += 0 if loan else len(part) + -len(part) % _ALIGNMENT
        rest = self.allocate((size,), _BYTES)
        for part, loan, start in zip(parts, loans, starts, strict=True):
            if not loan:
                rest[start : start + len(part)] = part
        shared = self._lender.lend(rest)
        places = [(loan, start, len(part)) for part, loan, start in zip(parts, loans, starts, strict=True)]
        with self._lock:
            head = pickle.dumps((kind, self._borrower.ended(), bool(self._borrower.room), shared, places, pickled))
            self._socket.sendall(_SIZES.pack(len(head), 0 if shared else size) + head)
            if size and not shared:
                self._socket.sendall(rest.data)

    def receive(self, waiting: Callable[[], None] = lambda: None) -> Message:
        """Return the next message.

        `waiting` is called whenever nothing has come for a while. Raises `EOFError` if nothing more will.
        """
        head_size, size = _SIZES.unpack(self._read(_SIZES.size, waiting).data)
        kind, ended, has_room, shared, places, pickled = pickle.loads(self._read(head_size, waiting).data)
        self._lender.returned.extend(ended)
        self._lender.room *= has_room
        rest = self._read(size, waiting) if shared is None else self._borrowed(*shared)
        buffers = [(rest[start:] if loan is None else self._borrowed(*loan))[:count] for loan, start, count in places]
        return Message(kind, pickled, buffers)

    def open(self, message: Message) -> Any:
        return self.values.loads(message.pickled, message.buffers)

    def _borrowed(self, start: int, size: int, at: int) -> Array:
        if not self._borrower.room:
            raise MemoryError("this process cannot map shared memory and the other can; raise its `ulimit -v`")
        return self._borrower.borrow(start, size)[at:]

    def _read(self, size: int, waiting: Callable[[], None]) -> Array:
        out = np.empty(size, _BYTES)
        left = out.data
        while left:
            try:
                count = self._socket.recv_into(left)
            except BlockingIOError:
                waiting()
                continue
            if not count:
                raise EOFError
            left = left[count:]
        return out

    def hang_up(self) -> None:
        """End the connection. Both ends see it, even if a forked process has the socket too."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """Close this end, once the other process has ended. What has been received stays valid."""
        self._socket.close()
        self._borrower.outlive()
        del self._lender, self._borrower, self.allocate
