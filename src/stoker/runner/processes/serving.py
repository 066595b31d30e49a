"""A worker process's side: it does jobs in turn, and may ask the loader for what a job needs."""

import os
import signal
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from stoker.runner.processes.channel import Channel, Message

JOB, QUESTION, VALUE, ERROR = "job", "question", "value", "error"


class _HungUp(BaseException):
    """The user's code does not catch it."""


class Server:
    def __init__(self, link: socket.socket, parent: int) -> None:
        # Ctrl-C goes to the whole process group, and it is for the loader to end its workers.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        threading.Thread(target=_outlive_nobody, args=[parent], name="stoker-watch", daemon=True).start()
        self.channel = Channel.accept(link)
        self._jobs: deque[Message] = deque()

    def serve(self, prepare: Callable[[], Callable[[Any], Any]]) -> None:
        """`prepare` gives the function that does a job. If it fails, so does each job."""
        failure = None
        try:
            work = prepare()
        except Exception as error:
            failure = self.portable(error)
        with suppress(_HungUp, EOFError, ConnectionError):
            while True:
                job = self._jobs.popleft() if self._jobs else self.channel.receive()
                self.channel.send_pickled(*(self._outcome(work, job) if failure is None else self._failed(failure)))
                del job

    def _outcome(self, work: Callable[[Any], Any], job: Message) -> tuple[str, bytes, list[Any]]:
        try:
            value = work(self.channel.open(job))
            try:
                return VALUE, *self.channel.values.dumps(value)
            except Exception as error:
                error.add_note("a batch must be picklable to leave a worker process; return arrays and plain values")
                raise
        except _HungUp:
            raise
        except BaseException as error:
            return self._failed(self.portable(error))

    def _failed(self, error: BaseException) -> tuple[str, bytes, list[Any]]:
        return ERROR, *self.channel.values.dumps(error)

    def portable(self, error: BaseException) -> BaseException:
        return self.channel.values.portable(error, f"in worker process {os.getpid()}")

    def ask(self, question: Any) -> Any:
        try:
            self.channel.send(QUESTION, question)
            while (message := self.channel.receive()).kind == JOB:
                self._jobs.append(message)
        except (EOFError, ConnectionError):
            raise _HungUp from None
        if message.kind == ERROR:
            raise self.channel.open(message)
        return self.channel.open(message)


def _outlive_nobody(loader: int) -> None:
    """End this process when the loader's ends. The parent may be a fork server, and not the loader's process."""
    parent = os.getppid()
    with suppress(ProcessLookupError):
        while os.getppid() == parent:
            os.kill(loader, 0)
            time.sleep(0.5)
    os._exit(1)
