"""A real PostgreSQL server of our own, for the tests and the benchmark. Run as a script, it prints where one is."""

import glob
import os
import pwd
import re
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# Where scripts/ensure-postgres puts conda-forge's build.
_CACHE = "/opt" if os.geteuid() == 0 else os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
INSTALLED = Path(_CACHE, "stoker-dev", "postgres", "bin")
_PATTERNS = ("/usr/lib/postgresql/*/bin", "/usr/pgsql-*/bin", "/opt/homebrew/opt/postgresql*/bin")


def find_programs():
    """The folder with the server's programs, or None."""
    packaged = [folder for pattern in _PATTERNS for folder in glob.glob(pattern)]
    packaged.sort(key=lambda folder: [int(number) for number in re.findall(r"\d+", folder)], reverse=True)
    on_path = shutil.which("initdb")
    for folder in (os.environ.get("POSTGRES_BIN"), *packaged, on_path and Path(on_path).resolve().parent, INSTALLED):
        if folder and all(os.access(Path(folder, name), os.X_OK) for name in ("initdb", "postgres")):
            return Path(folder)
    return None


class Server:
    """On loopback, on a free port, with a password, in a temporary folder that goes when it does."""

    user = "stoker"

    def __init__(self):
        self.programs = find_programs()
        if self.programs is None:
            raise RuntimeError(
                "no PostgreSQL server is installed; run scripts/ensure-postgres (or apt-get install postgresql), "
                "or set POSTGRES_BIN to the folder that holds initdb"
            )
        self.password = f"secret{secrets.token_hex(8)}"
        self._process = None

    def __enter__(self):
        self._folder = Path(tempfile.mkdtemp(prefix="stoker-postgres-"))
        try:
            self._create()
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", 0))
                self.port = probe.getsockname()[1]
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self._folder)

    def _create(self):
        (self._folder / "password").write_text(self.password)
        self._as_owner = {"cwd": self._folder}
        if os.geteuid() == 0:  # the server refuses to run as root
            nobody = pwd.getpwnam("nobody")
            self._as_owner |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            for path in (self._folder, self._folder / "password"):
                os.chown(path, nobody.pw_uid, nobody.pw_gid)
        options = ["-U", self.user, "--pwfile=password", "-A", "scram-sha-256", "-E", "UTF8", "--locale=C", "--no-sync"]
        done = subprocess.run([self.programs / "initdb", "-D", "data", *options], capture_output=True, **self._as_owner)
        if done.returncode:
            raise RuntimeError(f"initdb failed: {done.stderr.decode()}")

    def start(self):
        settings = ("listen_addresses=127.0.0.1", f"port={self.port}", "unix_socket_directories=", "fsync=off")
        command = [self.programs / "postgres", "-D", "data", *(f"--{setting}" for setting in settings)]
        with open(self._folder / "log", "ab") as log:
            self._process = subprocess.Popen(command, stdout=log, stderr=log, **self._as_owner)
        # Its own word that it is ready, and not an answer on the port, which might be another program's.
        status, deadline = self._folder / "data" / "postmaster.pid", time.monotonic() + 60
        while not (status.exists() and "ready" in status.read_text().split()):
            if self._process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"PostgreSQL did not start: {(self._folder / 'log').read_text()}")
            time.sleep(0.02)

    def stop(self):
        if self._process is not None:
            self._process.send_signal(signal.SIGINT)
            self._process.wait(60)
            self._process = None

    def url(self, database="postgres"):
        return f"postgresql://{self.user}:{self.password}@127.0.0.1:{self.port}/{database}"

    def connect(self, database="postgres"):
        import adbc_driver_postgresql.dbapi

        return adbc_driver_postgresql.dbapi.connect(self.url(database), autocommit=True)

    def run(self, *statements, database="postgres"):
        """Runs statements that give no rows."""
        with self.connect(database) as connection, connection.cursor() as cursor:
            for statement in statements:
                cursor.executescript(statement)

    def rows(self, query, database="postgres"):
        with self.connect(database) as connection, connection.cursor() as cursor:
            cursor.execute(query)
            return cursor.fetchall()


if __name__ == "__main__":
    if (found := find_programs()) is None:
        sys.exit(1)
    print(found)
