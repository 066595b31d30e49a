"""The bytes that a plugin has read, by the kernel's count. What it says of itself is not asked."""

import glob
from contextlib import suppress


class Counter:
    """Of this process, and with `descendants` of those that it starts from now on."""

    def __init__(self, descendants: bool = False) -> None:
        self._others = set(_children("self")) if descendants else None
        self._own = 0

    def read(self) -> tuple[int, int]:
        """Return the bytes read by calls such as read, and from block devices, which takes in memory maps."""
        processes = ["self"]
        if self._others is not None:
            for process in processes:
                processes += [child for child in _children(process) if child not in self._others]
        called, stored = -self._own, 0
        for process in processes:
            with suppress(OSError), open(f"/proc/{process}/io", "rb", buffering=0) as file:
                words = (text := file.read(1024)).split()
                called, stored, self._own = called + int(words[1]), stored + int(words[9]), self._own + len(text)
        return called, stored

    def since(self, before: tuple[int, int]) -> int:
        return max(0, *(now - then for now, then in zip(self.read(), before, strict=True)))


def _children(process: str) -> list[str]:
    found = []
    for path in glob.glob(f"/proc/{process}/task/*/children"):
        with suppress(OSError), open(path) as file:
            found += file.read().split()
    return found
