"""A real S3 server of our own, for the tests and the benchmark. Run as a script, it prints where one is."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path

# Where scripts/ensure-seaweedfs puts conda-forge's build.
INSTALLED = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "stoker-dev", "seaweedfs", "bin")
_PORTS = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]


def find_program():
    """The server's program, or None."""
    on_path = shutil.which("weed")
    for folder in (os.environ.get("SEAWEEDFS_BIN"), on_path and Path(on_path).parent, INSTALLED):
        if folder and os.access(Path(folder, "weed"), os.X_OK):
            return Path(folder, "weed")
    return None


class Server:
    """On loopback, on free ports, with keys of its own, in a temporary folder that goes when it does."""

    bucket = "data"

    def __init__(self):
        self.program = find_program()
        if self.program is None:
            raise RuntimeError(
                "no SeaweedFS server is installed; run scripts/ensure-seaweedfs, "
                "or set SEAWEEDFS_BIN to the folder that holds weed"
            )
        # Two pairs, so that one can take over when the other is made to expire.
        self.keys = [(f"KEY{secrets.token_hex(8)}", f"secret{secrets.token_hex(12)}") for _ in range(2)]
        self._process = None

    def __enter__(self):
        self._folder = Path(tempfile.mkdtemp(prefix="stoker-s3-"))
        try:
            self._start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        if self._process is not None:
            self._process.kill()
            self._process.wait(60)
            for port in self._ports:  # it has no setting for where these go
                for leftover in Path("/tmp").glob(f"seaweedfs-*-grpc-{port}.sock"):
                    leftover.unlink()
        shutil.rmtree(self._folder)

    def _start(self):
        with ExitStack() as stack:
            ports = [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in _PORTS]
        self.port, self._ports = ports[0], ports
        credentials = [{"accessKey": key, "secretKey": secret} for key, secret in self.keys]
        identity = {"name": "stoker", "credentials": credentials, "actions": ["Admin", "Read", "List", "Write"]}
        (self._folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        settings = {
            **dict(zip(_PORTS, ports, strict=True)),
            **dict.fromkeys(("ip", "ip.bind", "s3.ip.bind"), "127.0.0.1"),
            **{f"{part}.localSocket": self._folder / f"{part}.sock" for part in ("s3", "filer")},
            "dir": self._folder,
            "s3.config": self._folder / "s3.json",
            "s3.port.iceberg": 0,
            "master.telemetry": "false",
            "master.peers": "none",
            "volume.minFreeSpace": "1MiB",
        }
        command = [self.program, "server", "-s3", *(f"-{name}={value}" for name, value in settings.items())]
        # One volume will do. Even so, the second object waits some 13 s for the master to warm up.
        (self._folder / "master.toml").write_text("[master.volume_growth]\ncopy_1 = 1\n")
        environment = {"HOME": str(self._folder)}
        with open(self._folder / "log", "ab") as log:
            self._process = subprocess.Popen(command, stdout=log, stderr=log, cwd=self._folder, env=environment)
        deadline = time.monotonic() + 60
        while not self._takes_objects():
            if self._process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"SeaweedFS did not start: {(self._folder / 'log').read_text()[-4000:]}")
            time.sleep(0.05)

    def _takes_objects(self):
        from obstore.exceptions import BaseError
        from obstore.store import S3Store

        key, secret = self.keys[0]
        self.store = S3Store(
            self.bucket,
            endpoint=f"http://127.0.0.1:{self.port}",
            access_key_id=key,
            secret_access_key=secret,
            region="us-east-1",
            client_options={"allow_http": True, "timeout": timedelta(seconds=60)},
            retry_config={"max_retries": 0},
        )
        try:
            self.store.put("ready", b"ready")  # an administrator's first object makes the bucket
        except (BaseError, FileNotFoundError):
            return False
        return True

    def upload(self, path, key):
        """Copies a file, or a folder and all below it. Gives its URL."""
        path = Path(path)
        for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
            if file.is_file():
                self.store.put(f"{key}/{file.relative_to(path)}" if path.is_dir() else key, file, use_multipart=False)
        return f"s3://{self.bucket}/{key}"


if __name__ == "__main__":
    if (found := find_program()) is None:
        sys.exit(1)
    print(found)
