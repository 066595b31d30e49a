"""Mocks of a web site, the three clouds and the Hub, which serve a folder on loopback."""

import json
import re
import time
from urllib.parse import parse_qsl, quote, unquote, urlsplit
from zlib import crc32

import stoker
from tests.proxy import Loopback

SECRET = "hush" * 4
_DATE = "Thu, 01 Jan 2026 00:00:00 GMT"


def values(url, **storage):
    return stoker.open(url, storage_options=storage)[:]["data"].tolist()


def soon(condition):
    deadline = time.monotonic() + 5
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


def served(path, asked):
    if not path.is_file():
        return 404, {}, b""
    content = path.read_bytes()
    headers = {"ETag": f'"{crc32(content)}"', "Last-Modified": _DATE}
    if not (span := re.fullmatch(r"bytes=(\d+)-(\d+)", asked.headers.get("Range", ""))):
        return 200, headers, content
    if not (part := content[int(span[1]) : int(span[2]) + 1]):
        return 416, {}, b""
    return 206, headers | {"Content-Range": f"bytes {span[1]}-{int(span[1]) + len(part) - 1}/{len(content)}"}, part


def chunked(status, headers, body):
    return status, headers | {"Transfer-Encoding": "chunked"}, body


def site(folder):
    return Loopback(lambda asked: served(folder / unquote(urlsplit(asked.target).path[1:]), asked))


def listed(folder, prefix, deep):
    """The objects, as key, size and tag, and the prefixes."""
    paths = {str(path.relative_to(folder)): path for path in sorted((folder / prefix).glob("**/*" if deep else "*"))}
    objects = [(key, path.stat().st_size, crc32(path.read_bytes())) for key, path in paths.items() if path.is_file()]
    return objects, [key for key, path in paths.items() if path.is_dir() and not deep]


def bucket(folder):
    """S3's XML interface, which Google Cloud Storage has too, and Azure's."""

    def answer(asked):
        address = urlsplit(asked.target)
        query = dict(parse_qsl(address.query))
        if not ("list-type" in query or "comp" in query):
            return served(folder / unquote(address.path).removeprefix("/data/"), asked)
        objects, prefixes = listed(folder, query.get("prefix", ""), "delimiter" not in query)
        if "comp" in query:
            blob = (
                f"<Blob><Name>{{}}</Name><Properties><Last-Modified>{_DATE}</Last-Modified><Content-Length>{{}}"
                "</Content-Length><Etag>{}</Etag><Content-Type>a/b</Content-Type></Properties></Blob>"
            )
            parts = [blob.format(*one) for one in objects]
            parts += [f"<BlobPrefix><Name>{prefix}/</Name></BlobPrefix>" for prefix in prefixes]
            return 200, {}, f"<EnumerationResults><Blobs>{''.join(parts)}</Blobs></EnumerationResults>".encode()
        item = (
            '<Contents><Key>{}</Key><Size>{}</Size><ETag>"{}"</ETag><LastModified>2026-01-01T00:00:00Z</LastModified>'
        )
        parts = [item.format(*one) + "</Contents>" for one in objects]
        parts += [f"<CommonPrefixes><Prefix>{prefix}/</Prefix></CommonPrefixes>" for prefix in prefixes]
        return 200, {}, f"<ListBucketResult>{''.join(parts)}</ListBucketResult>".encode()

    return Loopback(answer)


def hub(folder, files):
    """Serves the private dataset me/set, once me/old, in pages. Its files lie at the site `files`."""

    def answer(asked):
        address = urlsplit(asked.target)
        query, path = dict(parse_qsl(address.query)), unquote(address.path)
        if asked.headers["Authorization"] != f"Bearer {SECRET}":
            return 401, {}, b""
        if "/me/old/" in path:
            return 307, {"Location": asked.target.replace("/me/old/", "/me/set/")}, b""
        if path in ("/api/datasets/me/set/revision/main", "/api/datasets/me/set/revision/refs/convert/parquet"):
            return 200, {}, b'{"id": "me/set", "sha": "abc"}'
        if path.startswith("/datasets/me/set/resolve/abc/"):
            return 302, {"Location": f"{files.url}/{quote(path.partition('/abc/')[2])}?sig={SECRET}"}, b""
        if not path.startswith("/api/datasets/me/set/tree/abc") or not (folder / path.partition("/abc/")[2]).is_dir():
            return 404, {}, b""
        objects, prefixes = listed(folder, path.partition("/abc/")[2], query["recursive"] == "true")
        entries = [{"type": "file", "path": key, "size": size, "oid": f"oid{tag}"} for key, size, tag in objects]
        entries += [{"type": "directory", "path": prefix, "oid": "oid"} for prefix in prefixes]
        more = {} if "cursor" in query else {"Link": f'<{server.url}{asked.target}&cursor=1>; rel="next"'}
        return 200, more, json.dumps(entries[:1] if more else entries[1:]).encode()

    return (server := Loopback(answer))
