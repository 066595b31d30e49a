"""Writing objects and deleting them, with the credentials, retries and messages of reading."""

from collections.abc import Callable, Iterable
from typing import Any

from stoker.storage.remote import loop
from stoker.storage.remote.runtime import obstore
from stoker.storage.remote.store import Entry, Store

# S3 takes at most 10,000 parts for an object.
_PART_BYTES, _MOST_PARTS, _PARTS_AT_ONCE = 16 << 20, 9000, 8
_DELETES_AT_ONCE = 1024


class WritableStore(Store):
    """A bucket that can be changed. What it has already listed stays as it was, so read back through another."""

    def put(self, key: str, content: Callable[[], Any], size: int) -> Entry:
        """Write an object of `size` bytes, which appears only once it is whole, and return its version.

        `content` is called for each attempt. It returns a `Path`, or an iterator of bytes.
        """
        part = max(_PART_BYTES, -(-size // _MOST_PARTS))

        async def ask(client: Any, path: str) -> Any:
            options = {"use_multipart": size > part, "chunk_size": part, "max_concurrency": _PARTS_AT_ONCE}
            source = content()
            # obstore sends an iterator in parts however small it is, which takes three requests.
            if size <= part and isinstance(source, Iterable):
                source = b"".join(source)
            return await obstore().put_async(client, path, source, **options)

        answer: Any = loop.wait(loop.submit(self._request(key, ask)))
        return Entry.tagged(size, answer["e_tag"], 0)

    def delete(self, keys: list[str]) -> None:
        """Delete objects. One that has gone already is no error."""
        for first in range(0, len(keys), _DELETES_AT_ONCE):
            some = keys[first : first + _DELETES_AT_ONCE]
            futures = [loop.submit(self._request(key, obstore().delete_async, 404)) for key in some]
            try:
                for future in futures:
                    loop.wait(future)
            finally:
                loop.cancel(futures)
