"""Reading the whole files that a table names, from inside one folder or prefix."""

import errno
import os
import posixpath
import re
import stat
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import chain, islice

from stoker.messages import size_text
from stoker.storage.descriptors import lacks_descriptors, open_descriptor
from stoker.storage.remote.urls import Url, is_url, shown

MOST_BYTES = 1 << 30
# The kernel is asked for so many local files at once. Each holds a descriptor meanwhile, in each thread.
_IN_FLIGHT = 16
# The search for a missing file's near match ends after so many of a folder's names.
_COMPARED_NAMES = 10_000
_DRIVE = re.compile(r"[A-Za-z]:[\\/]")
_TOO_LARGE = f"is over the limit of {size_text(MOST_BYTES)} for one row; cut it into smaller files"


class BadPath(Exception):
    """The path at `place` cannot be read. `problem` ends a sentence about it, and `code` is the system's, if any."""

    def __init__(self, place: int, path: str, problem: str, code: int | None = None) -> None:
        super().__init__(place, path, problem, code)
        self.place, self.path, self.problem, self.code = place, shown(path), problem, code


@dataclass(frozen=True)
class Folder:
    """Relative paths start from `path`. If it is `confined`, none may lead out of it, even through a link."""

    path: str
    confined: bool

    def read(self, names: Sequence[str], check: Callable[[], None]) -> list[bytes]:
        """Return each file's bytes. `check` is called now and then, and may raise to stop."""
        contents, resolve = list[bytes](), cache(partial(os.path.realpath, strict=True))
        for first in range(0, len(names), _IN_FLIGHT):
            check()
            with ExitStack() as closing:
                opened = []
                for place, name in enumerate(names[first : first + _IN_FLIGHT], first):
                    descriptor, path = self._open(place, name, resolve)
                    closing.callback(os.close, descriptor)
                    opened.append((place, path, descriptor, _announce(place, path, descriptor)))
                contents += [_read(*file) for file in opened]
        return contents

    def _open(self, place: int, name: str, resolve: Callable[[str], str]) -> tuple[int, str]:
        if is_url(name):
            advice = "pass root= with the start of the addresses that may be fetched"
            raise BadPath(place, name, f"is a URL, and only those under root are fetched; {advice}")
        path = os.path.join(self.path, name)
        if "\\" in name and not os.path.lexists(path):  # The table was written on Windows.
            path = os.path.join(self.path, name.replace("\\", "/"))
        # Without O_NONBLOCK, opening a named pipe would wait for a writer.
        real, flags = path, os.O_RDONLY | os.O_NONBLOCK
        try:
            if self.confined:
                # Resolving must be strict, or else it gives up at a loop and leaves the later links unresolved.
                folder, last = os.path.split(path)
                real = os.path.normpath(os.path.join(resolve(folder), last))
                real, flags = resolve(real) if os.path.islink(real) else real, flags | os.O_NOFOLLOW
                self._require_inside(place, name, real, resolve)
            return open_descriptor(real, flags), path
        except OSError as error:
            if lacks_descriptors(error):
                raise
            if self.confined:
                self._require_inside(place, name, os.path.realpath(path), os.path.realpath)
            problem = f"cannot be opened ({error.strerror})"
            if error.errno == errno.ENOENT:
                problem = self._absence(name, path)
            raise BadPath(place, path, problem, error.errno) from None

    def _holds(self, real: str, resolve: Callable[[str], str] = os.path.realpath) -> bool:
        return f"{real}/".startswith(f"{resolve(self.path).rstrip('/')}/")

    def _require_inside(self, place: int, name: str, real: str, resolve: Callable[[str], str]) -> None:
        if not self._holds(real, resolve):
            problem = f"leads to {real}, outside the root {self.path}; mend it, or pass a root that holds both"
            raise BadPath(place, name, problem) from None

    def _absence(self, name: str, path: str) -> str:
        """Say why a file is not there, if its name shows it."""
        if _DRIVE.match(name):
            return _on_a_drive(name)
        with suppress(OSError):
            if (near := _near_match(path)) and (not self.confined or self._holds(os.path.realpath(near, strict=True))):
                return f"does not exist, but {near!r} does, which differs in letter case or spaces; mend the path"
        return "does not exist; restore it, or pass root= with the folder that the paths start from"


def _on_a_drive(name: str) -> str:
    return (
        f"does not exist, as its path begins with the Windows drive {name[:2]}; cut the paths' common start off with "
        "map, and pass root= with the place that stands for it here"
    )


def _near_match(path: str) -> str | None:
    """Return an existing path that differs from this one only in letter case, or in white space around its names."""
    found = "/"
    for name in filter(None, path.split("/")):
        if not os.path.exists(os.path.join(found, name)):
            stem, extension = os.path.splitext(name := name.strip())
            usual = (name, stem + extension.lower(), stem + extension.upper())
            with os.scandir(found) as entries:
                listed = (entry.name for entry in islice(entries, _COMPARED_NAMES))
                alike = chain(usual, (other for other in listed if other.casefold() == name.casefold()))
                if not (name := next((other for other in alike if os.path.exists(os.path.join(found, other))), "")):
                    return None
        found = os.path.join(found, name)
    return found


def _announce(place: int, path: str, descriptor: int) -> int:
    """Return a file's size, and have the kernel begin to read it."""
    status = os.fstat(descriptor)
    if not stat.S_ISREG(status.st_mode):
        raise BadPath(
            place, path, f"is {'a folder' if stat.S_ISDIR(status.st_mode) else 'no regular file'}; name a file"
        )
    if status.st_size > MOST_BYTES:
        raise BadPath(place, path, _TOO_LARGE)
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_WILLNEED)
    return status.st_size


def _read(place: int, path: str, descriptor: int, size: int) -> bytes:
    try:
        data = os.read(descriptor, size)
        while len(data) < size and (more := os.read(descriptor, size - len(data))):
            data += more
    except OSError as error:
        raise BadPath(place, path, f"cannot be read ({error.strerror})", error.errno) from None
    if len(data) < size:
        raise BadPath(place, path, "was cut short while it was read; wait until it has been written")
    return data


@dataclass(frozen=True)
class Prefix:
    """Relative paths start from `path`, in a store or on a web server, and nothing outside it is requested."""

    path: Url
    # The same address in another store, as at another endpoint, has other files.
    place: str = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "place", self.path.store._place)

    def read(self, names: Sequence[str], check: Callable[[], None]) -> list[bytes]:
        from stoker.storage.remote.whole import Missing, read_whole

        check()
        keys, contents = [self._key(place, name) for place, name in enumerate(names)], list[bytes]()
        for place, found in enumerate(read_whole(self.path.store, keys, MOST_BYTES)):
            if isinstance(found, Missing):
                address = self.path.store.address(keys[place])
                if found.too_large:
                    raise BadPath(place, address, _TOO_LARGE)
                name, problem = names[place], "does not exist; restore it, or check root= and the letter case"
                raise BadPath(place, address, _on_a_drive(name) if _DRIVE.match(name) else problem, errno.ENOENT)
            contents.append(found)
        return contents

    def _key(self, place: int, name: str) -> str:
        from stoker.storage.remote.whole import key_below

        if control := re.search(r"[\x00-\x1f\x7f]", name):
            raise BadPath(place, name, f"holds the control character {control[0]!r}; take it out, as with str.strip")
        if is_url(name):
            key = key_below(self.path, name)
        else:
            relative = posixpath.normpath(name.replace("\\", "/"))
            key = None if relative.partition("/")[0] in ("", ".", "..") else self.path.child(relative).key
        if not key:
            raise BadPath(place, name, f"is outside the root {self.path}; mend it, or pass a root that holds it")
        return key
