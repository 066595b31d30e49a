"""Database addresses. No message here repeats one, as it may hold a password."""

import errno
import os
import re
from dataclasses import dataclass, field
from urllib.parse import quote, unquote

_FORMS = "sqlite:///file, duckdb:///file or postgresql://user:password@host:port/database"
_ESCAPE = "write special characters in a password as urllib.parse.quote does, or set PGPASSWORD"
_SCHEMES = {"sqlite": "sqlite", "duckdb": "duckdb", "postgresql": "postgresql", "postgres": "postgresql"}
_DEFAULTS = {"connect_timeout": "10", "fallback_application_name": "stoker"}


@dataclass(frozen=True)
class Server:
    name: str
    uri: str = field(repr=False)
    secrets: tuple[str, ...] = field(repr=False)

    def hide(self, message: str) -> str:
        for secret in sorted(self.secrets, key=len, reverse=True):
            message = message.replace(secret, "***")
        return message


def split(url: str) -> tuple[str, str]:
    """Return the kind of database, and what follows `://`.

    A driver's name, as in `postgresql+psycopg://`, is ignored.
    """
    if not isinstance(url, str):
        raise TypeError(f"url must be a string, not {type(url).__name__}: {_FORMS}; for a path use stoker.open")
    found = re.match(r"\s*([A-Za-z]\w*)(?:\+\w+)?://", url)
    if not found or found[1].lower() not in _SCHEMES:
        what = f"{found[1]}:// cannot be read" if found else "url names no kind of database"
        raise ValueError(f"{what}; give {_FORMS}, or pass a file's path to stoker.open")
    return _SCHEMES[found[1].lower()], url[found.end() :].rstrip("\r\n")


def path(scheme: str, rest: str) -> str:
    """As in SQLAlchemy, three slashes start a relative path and four an absolute one."""
    forms = f"{scheme}:///relative/file or {scheme}:////absolute/file"
    given = os.path.expanduser(rest[1:])
    if not rest.startswith("/") or given in ("", ":memory:"):
        raise ValueError(f"url must name a file, as in {forms}; for data in memory use from_arrays")
    if not os.path.exists(given):
        given = re.sub(r"\?\w+=.*", "", given, flags=re.DOTALL)
    if not os.path.exists(given):
        raise FileNotFoundError(
            errno.ENOENT, f"No such database; check the path, which is written {forms}", os.path.abspath(given)
        )
    return os.path.abspath(given)


def server(rest: str) -> Server:
    """Escape the password afresh. libpq would take part of one with a bare `@` or `/` for the host, and print it."""
    head, *tail = re.split(r"\?(?=\w+=|$)", rest, maxsplit=1)
    login, _, place = head.rpartition("@")
    user, _, password = login.partition(":")
    hosts = r"(?:\[[^\]]*\]|[^:,/]*)(?::\d*)?"
    if not re.fullmatch(rf"{hosts}(?:,{hosts})*(?:/[^?]*)?", place):
        raise ValueError(f"url must have the form postgresql://user:password@host:port/database; {_ESCAPE}")
    pairs = [pair.partition("=") for pair in "".join(tail).split("&") if pair]
    if not all(equals and re.fullmatch(r"\w+", name) for name, equals, _ in pairs):
        raise ValueError(f"what follows ? in url must be name=value pairs joined by &; {_ESCAPE}")
    options = {name: value for name, _, value in pairs}
    given = [password, *(value for name, _, value in pairs if "password" in name.lower() or "secret" in name)]
    secrets = {form for secret in given if secret for form in (secret, unquote(secret), _escaped(secret))}
    defaults = {name: value for name, value in _DEFAULTS.items() if f"PG{name.upper()}" not in os.environ}
    query = "&".join(f"{name}={_escaped(value)}" for name, value in (defaults | options).items())
    login = f"{_escaped(user)}{':' * bool(password)}{_escaped(password)}@" if login else ""
    return Server(f"postgresql://{place}", f"postgresql://{login}{place}?{query}", tuple(secrets))


def _escaped(value: str) -> str:
    return quote(unquote(value, errors="surrogateescape"), safe="", errors="surrogateescape")
