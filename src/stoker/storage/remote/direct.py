"""Requests through httpx, for the answers that obstore cannot read and the headers that it does not show.

obstore fetches all other bytes, since it does so without the GIL.
"""

import logging
import re
import ssl
import threading
from collections.abc import Mapping
from contextlib import aclosing, suppress
from email.utils import parsedate_to_datetime
from time import time
from typing import Any

from stoker.arguments import need
from stoker.storage.descriptors import lacks_descriptors
from stoker.storage.remote import loop
from stoker.storage.remote.failures import NO_DESCRIPTORS, NO_RANGES, Failed, Fault
from stoker.storage.remote.options import Options
from stoker.storage.remote.store import Entry


def session(options: Options) -> Any:
    """Return a client with the same proxy and trust as obstore's."""
    httpx, given = need("httpx2", "cloud", "httpx2"), options.client
    verify: Any = str(given.get("allow_invalid_certificates")).lower() != "true"
    if verify and (pem := given.get("root_certificate")):
        verify = ssl.create_default_context()
        verify.load_verify_locations(cadata=pem if isinstance(pem, str) else pem.decode())
    return httpx.AsyncClient(verify=verify, proxy=given.get("proxy_url"), follow_redirects=True)


async def read_range(answer: Any, start: int, stop: int) -> tuple[Entry, bytes | None]:
    """Return the file's version, and the range's bytes, or None if the server has sent others."""
    headers = answer.headers
    modified = _time_of(headers.get("Last-Modified", ""))
    if answer.status_code == 206:
        if not (span := re.fullmatch(r"bytes (\d+)-(\d+)/(\d+)", headers.get("Content-Range", ""))):
            raise Failed(NO_RANGES)
        size, sent = int(span[3]), (int(span[1]), int(span[2]) + 1)
        data = await _body(answer, stop - start) if sent == (start, min(stop, size)) else None
    elif "Content-Length" in headers:
        size = int(headers["Content-Length"])
        data = await _body(answer, size) if start == 0 and size <= stop else None
    elif start == 0 and (data := await _body(answer, stop)) is not None:
        size = len(data)
    else:
        raise Failed(NO_RANGES)
    return Entry.tagged(size, headers.get("ETag"), modified), data


async def _body(answer: Any, most: int) -> bytes | None:
    """Return the body, or None as soon as it proves longer than `most`, for it may be all of a huge file."""
    parts, size = [], 0
    async with aclosing(answer.aiter_raw()) as stream:
        async for part in stream:
            parts.append(part)
            if (size := size + len(part)) > most:
                return None
    return b"".join(parts)


def retry_after(headers: Mapping[str, str]) -> float:
    """Return the seconds that a server asks a client to wait, or 0."""
    value = headers.get("Retry-After", "").strip()
    return int(value) if value.isdecimal() else max(_time_of(value) - time(), 0)


def fault_of(error: Exception) -> Fault:
    """Return the fault of one of httpx's errors, which say little beyond their class."""
    cause: BaseException | None = error
    while cause is not None:
        if lacks_descriptors(cause):
            return NO_DESCRIPTORS
        cause = cause.exceptions[0] if isinstance(cause, ExceptionGroup) else cause.__cause__ or cause.__context__
    return Fault.of(Exception(f"{type(error).__name__} {error}"))


def _time_of(text: str) -> float:
    with suppress(ValueError):
        return parsedate_to_datetime(text).timestamp()
    return 0.0


def _is_not_ours(record: logging.LogRecord) -> bool:
    return threading.current_thread().name != loop.THREAD_NAME and not loop.is_blocking()


# They log whole addresses, with any signature. huggingface_hub uses httpx before its version 2.
for _name in ("httpx", "httpx2", "httpcore.http11", "httpcore2.http11", "huggingface_hub.utils._http"):
    logging.getLogger(_name).addFilter(_is_not_ours)
