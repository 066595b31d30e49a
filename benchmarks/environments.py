"""Peers that cannot be installed beside Stoker's tests, each in an environment of its own."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from benchmarks.harness import DATA


def python_from(version):
    """A Python of at least that version: this one, one on the PATH, or conda-forge's, if there is any."""
    if sys.version_info >= tuple(map(int, version.split("."))):
        return sys.executable
    folder = (DATA / f"python-{version}").absolute()
    if not (folder / "bin/python").exists() and shutil.which("micromamba"):
        words = ["micromamba", "create", "--yes", "--quiet", "-p", folder, "-c", "conda-forge", f"python={version}"]
        subprocess.run(words, check=True, stdout=sys.stderr)
    return shutil.which("python", path=folder / "bin") or shutil.which(f"python{version}")


def environment(name, *installs, python=sys.executable):
    """The folder in STOKER_BENCH_<NAME>, or one that is made on first use by `pip install` of each of `installs`."""
    if given := os.environ.get(f"STOKER_BENCH_{name.upper()}"):
        return Path(given).absolute()
    folder = (DATA / f"{name}-environment").absolute()
    if not (folder / "ready").exists():
        subprocess.run([python, "-m", "venv", "--clear", folder], check=True)
        for words in installs:
            subprocess.run([folder / "bin/pip", "install", "--quiet", *words.split()], check=True, stdout=sys.stderr)
        (folder / "ready").touch()
    return folder


def command(folder, script, *arguments):
    # -P keeps this folder, whose modules have the names of libraries, off the peer's path.
    return [folder / "bin/python", "-P", Path(__file__).with_name(script), *map(str, arguments)]


@contextmanager
def conversation(words, **variables):
    """Gives a function that sends the process a line, and returns the line that it answers."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(words, env=os.environ | variables, **pipes) as peer:

        def ask(line):
            print(line, file=peer.stdin, flush=True)
            return peer.stdout.readline().strip()

        yield ask
