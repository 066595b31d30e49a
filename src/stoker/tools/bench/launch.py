"""Starting the ranks of a run, or finding those that torchrun, mpirun or srun has started."""

import json
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from hashlib import blake2b
from time import monotonic, sleep

from stoker.storage import locks
from stoker.support import launchers
from stoker.tools.bench.ranks import OverFiles, OverSockets, RankError, Ranks, late

_LAUNCHERS = (*launchers.VARIABLES, ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE"))
# These tell one launch from another.
_LAUNCH = (
    *("MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"),
    *("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "SLURM_JOB_ID", "SLURM_STEP_ID"),
)
_JOIN_SECONDS = 120.0
_BOOT = (
    "import signal, sys; signal.signal(signal.SIGINT, signal.SIG_IGN); sys.path[:] = sys.argv[4:];"
    "from stoker.tools.bench.run import follow; follow(*sys.argv[1:4])"
)


@dataclass(frozen=True)
class Command:
    arguments: list[str]
    config_dir: str | None = None
    ranks: int | None = None
    scale: float = 1.0
    cold: bool = False
    timeout: float = 600.0
    meet: str | None = None
    steps: int | None = None


@contextmanager
def started(command: Command) -> Iterator[Ranks]:
    """Give this process's rank, joined to the others."""
    rank, size, together = _launched()
    if size > 1 and command.ranks not in (None, size):
        raise ValueError(f"--ranks is {command.ranks}, but a launcher has started {size} ranks; leave --ranks out")
    with ExitStack() as stack:
        if size > 1:
            ranks = _joined(command, rank, size, together)
        else:
            ranks = Ranks() if (command.ranks or 1) == 1 else stack.enter_context(_spawned(command))
        with closing(ranks):
            yield ranks


@contextmanager
def closing(ranks: Ranks) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        words = "\n".join([str(error) or type(error).__name__, *getattr(error, "__notes__", ())])
        ranks.close(words if isinstance(error, RankError) else f"rank {ranks.rank} has failed: {words}")
        raise
    ranks.close(None)


def _launched() -> tuple[int, int, bool]:
    """Return the rank, the ranks, and whether all are on this machine."""
    for names in _LAUNCHERS:
        rank, size, local = (os.environ.get(name, "") for name in names)
        if rank and size:
            if not (rank.isdecimal() and size.isdecimal() and int(rank) < int(size)):
                raise ValueError(f"the environment has {names[0]}={rank} and {names[1]}={size}; unset or correct them")
            return int(rank), int(size), local in ("", size)
    return 0, 1, True


@contextmanager
def _spawned(command: Command) -> Iterator[Ranks]:
    assert command.ranks is not None
    links, children = list[socket.socket](), list[subprocess.Popen[bytes]]()
    try:
        for rank in range(1, command.ranks):
            ours, theirs = socket.socketpair()
            links.append(ours)
            with theirs:
                words = json.dumps(asdict(command)), str(rank), str(theirs.fileno()), *sys.path
                line = [sys.executable, "-P", "-c", _BOOT, *words]
                children.append(subprocess.Popen(line, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()]))
        yield OverSockets(0, command.ranks, links, command.timeout)
    except BaseException:
        for child in children:
            child.terminate()
        raise
    finally:
        deadline = monotonic() + 5
        for child in children:
            with suppress(subprocess.TimeoutExpired):
                child.wait(max(deadline - monotonic(), 0))
            child.kill()
            child.wait()


def _joined(command: Command, rank: int, size: int, together: bool) -> Ranks:
    launch = [*map(os.environ.get, _LAUNCH), size, os.getcwd(), command.arguments, command.config_dir]
    name, patience = blake2b(ascii(launch).encode(), digest_size=8).hexdigest(), min(command.timeout, _JOIN_SECONDS)
    if command.meet or not together:
        folder = os.path.abspath(os.path.join(command.meet or ".", f".stoker-ranks-{name}"))
        return OverFiles(rank, size, folder, command.timeout, patience)
    # The path of a socket must be short.
    folder = os.path.join(min(tempfile.gettempdir(), "/tmp", key=lambda path: len(path) > 60), f"stoker-{os.getuid()}")
    os.makedirs(folder, 0o700, exist_ok=True)
    if os.lstat(folder).st_uid != os.getuid():
        raise PermissionError(f"{folder} belongs to another user; set TMPDIR to a folder of your own")
    path = os.path.join(folder, name)
    links = [_connect(path, rank, patience)] if rank else _accept(path, size, patience)
    return OverSockets(rank, size, links, command.timeout)


def _connect(path: str, rank: int, patience: float) -> socket.socket:
    deadline = monotonic() + patience
    while monotonic() < deadline:
        link = socket.socket(socket.AF_UNIX)
        link.settimeout(patience)
        if not link.connect_ex(path):
            link.sendall(rank.to_bytes(4))
            return link
        link.close()
        sleep(0.01)
    raise _absent([0], patience)


def _accept(path: str, size: int, patience: float) -> list[socket.socket]:
    links, deadline = dict[int, socket.socket](), monotonic() + patience
    with open(f"{path}.lock", "wb") as lock, socket.socket(socket.AF_UNIX) as listener, ExitStack() as cleanup:
        if locks.take(lock.fileno()) is False:
            raise RankError("another launch of this command is starting in this folder; run one at a time")
        cleanup.callback(os.unlink, lock.name)
        with suppress(FileNotFoundError):
            os.unlink(path)
        listener.bind(path)
        cleanup.callback(os.unlink, path)
        listener.listen(size)
        try:
            while missing := [rank for rank in range(1, size) if rank not in links]:
                listener.settimeout(max(deadline - monotonic(), 0.001))
                link, _ = listener.accept()
                link.settimeout(patience)
                links[int.from_bytes(link.recv(4, socket.MSG_WAITALL))] = link
        except TimeoutError:
            error = _absent(missing, patience)
            OverSockets(0, size, list(links.values()), patience).close(str(error))
            raise error from None
    return [links[rank] for rank in range(1, size)]


def _absent(ranks: list[int], patience: float) -> RankError:
    error = late(ranks, patience)
    error.add_note("Every rank needs the same command and folder. On several machines, pass --meet FOLDER.")
    return error
