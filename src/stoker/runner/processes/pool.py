"""The loader's side of its worker processes."""

import os
import signal
import socket
import struct
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic
from typing import Any, Protocol

from stoker.errors import WorkerError
from stoker.runner.processes.channel import Channel, Message
from stoker.runner.processes.serving import ERROR, JOB, QUESTION, VALUE
from stoker.runner.processes.values import Values

# How long a wait goes on before the processes are looked at, as a `struct timeval`.
_LOOK_EVERY = struct.pack("ll", 0, 500_000)
_LEAVING_SECONDS = 1.0
_CAUSES = {
    "SIGKILL": "the likely cause is that memory ran out; use fewer workers, smaller batches or less prefetch",
    "SIGBUS": "the likely cause is a mapped file that was cut short, or a full /dev/shm; check both",
    "SIGTERM": "something asked it to end, such as a job scheduler or `kill`",
}
_CRASH = "the likely cause is a crash in compiled code that the dataset calls; run it with no workers to find where"


class Process(Protocol):
    pid: int

    def ended(self, seconds: float) -> int | None:
        """Return its exit status, or minus a signal, if it ends within so long."""

    def kill(self) -> None: ...


@dataclass(slots=True)
class Ticket:
    answer: Callable[[Any], Any] | None
    outcome: Message | None = None


class Worker:
    """Does its jobs in the order they were given. Thread-safe."""

    def __init__(self, process: Process, channel: Channel, look: Callable[[], None]) -> None:
        self.process, self.channel, self._look = process, channel, look
        self._tickets: deque[Ticket] = deque()
        self._giving, self._turn = threading.Lock(), threading.Condition()
        self._reading = False

    def give(self, job: Any, answer: Callable[[Any], Any] | None = None) -> Ticket:
        """`answer` serves the job's questions. The result need not be collected."""
        pickled, ticket = self.channel.values.dumps(job), Ticket(answer)
        # If it has died, that is found when the result is wanted.
        with self._giving, suppress(OSError):
            self._tickets.append(ticket)
            self.channel.send_pickled(JOB, *pickled)
        return ticket

    def result(self, ticket: Ticket) -> Any:
        """Wait for a job's result. One of the threads that wait reads for all."""
        while True:
            with self._turn:
                self._turn.wait_for(lambda: ticket.outcome is not None or not self._reading)
                if (outcome := ticket.outcome) is not None:
                    break
                self._reading = True
            try:
                self._read()
            finally:
                with self._turn:
                    self._reading = False
                    self._turn.notify_all()
        ticket.outcome = None
        if outcome.kind == ERROR:
            raise self.channel.open(outcome)
        return self.channel.open(outcome)

    def _read(self) -> None:
        try:
            message = self.channel.receive(self._look)
            if message.kind == QUESTION:
                self.channel.send_pickled(*self._reply(message))
            else:
                self._tickets.popleft().outcome = message
        except (EOFError, OSError):
            raise self.death(self.process.ended(_LEAVING_SECONDS)) from None

    def _reply(self, question: Message) -> tuple[str, bytes, list[Any]]:
        answer, values = self._tickets[0].answer, self.channel.values
        assert answer is not None
        try:
            return VALUE, *values.dumps(answer(self.channel.open(question)))
        except Exception as error:
            return ERROR, *values.dumps(values.portable(error, "in the loader's process"))

    def death(self, status: int | None) -> WorkerError:
        who = f"worker process {self.process.pid}"
        if status is None or status >= 0:
            how = "closed its connection" if status is None else f"exited with status {status}"
            return WorkerError(f"{who} {how}; see what it printed, and look for a call of os._exit or exit")
        name = next((known.name for known in signal.Signals if known == -status), f"signal {-status}")
        return WorkerError(f"{who} was killed by {name}; {_CAUSES.get(name, _CRASH)}")


class ProcessPool:
    """`launch` starts worker number n, which is to serve on the socket that it is given."""

    def __init__(self, count: int, launch: Callable[[int, socket.socket], Process], values: Values) -> None:
        self.workers: list[Worker] = []
        self._pid = os.getpid()
        try:
            for number in range(count):
                ours, theirs = socket.socketpair()
                with theirs:
                    ours.setblocking(True)
                    ours.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, _LOOK_EVERY)
                    try:
                        process = launch(number, theirs)
                    except BaseException:
                        ours.close()
                        raise
                    self.workers.append(Worker(process, Channel.offer(ours, values), self._look))
        except BaseException:
            self.close()
            raise

    def _look(self) -> None:
        """Look for results and for dead workers. A slow worker does not hide the death of another."""
        for worker in self.workers:
            if (status := worker.process.ended(0)) is not None:
                raise worker.death(status)

    def close(self, then: Callable[[], None] = lambda: None) -> None:
        """End the processes. `then` is to end the threads that wait on them. Repeatable."""
        if self._pid != os.getpid():
            return
        workers, self.workers = self.workers, []
        for worker in workers:
            worker.channel.hang_up()
        deadline = monotonic() + _LEAVING_SECONDS
        try:
            for worker in workers:
                worker.process.ended(max(deadline - monotonic(), 0))
        finally:
            for worker in workers:
                if worker.process.ended(0) is None:
                    worker.process.kill()
                    worker.process.ended(_LEAVING_SECONDS)
        then()
        for worker in workers:
            worker.channel.close()
