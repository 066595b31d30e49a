"""A fixture is a ZIP file of some data, of what one release of Stoker stored for it, and of the values to expect."""

import json
import os
import zipfile
from collections.abc import Callable
from contextlib import chdir, contextmanager
from pathlib import Path
from typing import NamedTuple
from unittest import mock

FROZEN = Path(__file__).parent / "frozen"
# The names of Stoker's entries are digests of each file's absolute path and times. Under this path, and inside
# `working_in`, those are the same on every machine.
HERE = Path("/proc/self/cwd")
THEN = 1_700_000_000


class Case(NamedTuple):
    """Each function runs in the fixture's folder."""

    prepare: Callable  # writes the user's data
    write: Callable  # has Stoker store something, and returns the values that must follow from it
    read: Callable  # returns those values, by way of what was stored
    needs: tuple = ()  # modules beyond the core's
    in_place: bool = True  # whether reading must leave every file as it is, and add none
    slow: bool = False


def save(name, value):
    Path(name).write_text(json.dumps(value) + "\n")


def load(name):
    return json.loads(Path(name).read_text())


def files():
    """Locks are empty, and mean nothing once their holder has gone."""
    return sorted(path for path in Path().rglob("*") if path.is_file() and path.suffix != ".lock")


def backdate():
    for path in Path().rglob("*"):
        os.utime(path, (THEN, THEN))


@contextmanager
def working_in(folder):
    """No call sets a file's ctime, so it is reported as the time of modification."""
    stat = os.stat

    def steady(*arguments, **options):
        fields, named = (status := stat(*arguments, **options)).__reduce__()[1]
        return os.stat_result(fields, named | {"st_ctime": status.st_mtime, "st_ctime_ns": status.st_mtime_ns})

    with chdir(folder), mock.patch("os.stat", steady), mock.patch.dict(os.environ, STOKER_CACHE=str(HERE / "home")):
        yield


def pack(archive):
    archive.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(archive, "x") as out:
        for path in files():
            out.writestr(zipfile.ZipInfo(str(path)), path.read_bytes(), zipfile.ZIP_DEFLATED, 9)


def unpack(archive):
    with zipfile.ZipFile(archive) as stored:
        stored.extractall()
    backdate()
