"""Why a request failed, in our own words. A client's message holds the whole URL, and a server's may hold a key.

obstore's own retries and exception types are not used. It gives an expired token, a refused range and a busy store one
type, gives up on the first, ignores `Retry-After`, and cannot be interrupted while a blocking call waits to try again.
"""

import errno
import os
import random
import re
from http import HTTPStatus
from typing import NamedTuple

from stoker.errors import DataError
from stoker.messages import counted
from stoker.storage.descriptors import too_many_open_files

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.1, 15.0
# The first pattern that a client's message matches gives the cause, and says whether to try again.
_CAUSES = (
    (r"OfflineMode", "HF_HUB_OFFLINE is set; unset it, or open a local copy", False),
    (r"(?i)certificate", "the server's certificate is not trusted", False),
    (r"TooManyRedirects", "it was redirected too often", False),
    (r"BadScheme", "plain HTTP is not allowed here", False),
    (r"(?i)redirect without LOCATION", 'the bucket is in another region; give storage_options={"region": ...}', False),
    (r"InvalidPath|EmptySegment|BadSegment", "a name there has an empty part or a control character", False),
    (r"(?i)timed ?out", "it stalled", True),
    (r"(?i)connection ?refused|All connection attempts failed", "the connection was refused", True),
    (r"(?i)dns error|not known|name resolution", "the host's name was not found", True),
    (r"(?i)incomplete|complete message|end of file|UnexpectedEof|body error", "the answer was cut short", True),
)
_CREDENTIAL_SERVICES = (
    r"NoCredentialsError|/latest/api/token|/latest/meta-data|computeMetadata|TokenRequest|/oauth2/(v2.0/)?token"
)


class Fault(NamedTuple):
    """Why one attempt failed. A fault is `transient` if another attempt may succeed."""

    cause: str
    status: int = 0
    transient: bool = False
    denied: bool = False
    # Whether the answer may be legal, though obstore cannot read it.
    unusual: bool = False
    # The seconds that the store asks to be left alone for.
    wait: float = 0

    @staticmethod
    def of_status(status: int, code: str = "") -> "Fault":
        phrase = next((f" {known.phrase}" for known in HTTPStatus if known == status), "")
        cause = f"the store answered {status}{phrase}" + (f" ({code})" if code else "")
        denied = status in (401, 403) or "Token" in code
        transient = status in (408, 429) or status >= 500 or code == "RequestTimeout"
        return Fault(cause, status, transient, denied, unusual=status in (301, 302, 303, 307, 308))

    @staticmethod
    def of(error: Exception) -> "Fault":
        if isinstance(error, Failed):
            return error.fault
        text = str(error)
        # Names and addresses may hold any words.
        words = re.sub(r"https?://\S+|path: \".*\"|(?:location|path) .*?(?=: Error)", "", text)
        if os.strerror(errno.EMFILE) in words:
            return NO_DESCRIPTORS
        if re.search(_CREDENTIAL_SERVICES, text):
            return Fault("no credentials were given, and the machine's own could not be had", 0, True, True)
        if "PyErr" in words:
            kind = re.search(r"<class '(?:[\w.]+\.)?(\w+)'>", words)
            cause = "the AWS profile or the credential_provider failed" + (f" with {kind[1]}" if kind else "")
            return Fault(cause, 0, True, True)
        if re.search(r"NotPartial|non-partial|Range request not supported", words):
            return NO_RANGES
        if "MissingContentLength" in words:
            return Fault("the store's answer does not state its length", unusual=True)
        if status := re.search(r"non-2xx status code: (\d+)", words):
            code = re.search(r"<Code>([A-Za-z]{1,60})</Code>", words)
            return Fault.of_status(int(status[1]), code[1] if code else "")
        for pattern, cause, transient in _CAUSES:
            if re.search(pattern, words):
                return Fault(cause, 0, transient)
        return Fault("the connection failed", 0, True)

    def error(self, url: str, tries: int) -> OSError:
        if self == NO_DESCRIPTORS:
            return too_many_open_files(url)
        if self.status == 404:
            return FileNotFoundError(errno.ENOENT, f"No such object, as {self.cause}; check the address", url)
        if self.denied:
            advice = 'check the credentials, or for public data pass storage_options={"anonymous": True}'
            return PermissionError(errno.EACCES, f"Access failed, as {self.cause}; {advice}", url)
        if self.transient:
            advice = 'check the network and the endpoint, or raise storage_options={"retries": ...}'
            problem = f"Gave up after {counted(tries, 'attempt')}, as {self.cause}; {advice}"
            return ConnectionError(errno.EIO, problem, url)
        advice = "" if ";" in self.cause else "; check the address and storage_options=, or download the data"
        return OSError(errno.EIO, f"The request failed, as {self.cause}{advice}", url)


NO_RANGES = Fault("the server does not serve ranges of a file", unusual=True)
# Another request may soon be done with its connection.
NO_DESCRIPTORS = Fault("there are too many open files", transient=True)


class Failed(Exception):
    """Raised to end one attempt at a request, when its fault is already known."""

    def __init__(self, fault: Fault) -> None:
        super().__init__(fault.cause)
        self.fault = fault


def replaced(url: str) -> DataError:
    return DataError(f"{url} was replaced after it was opened; open it again")


def pause(tries: int) -> float:
    """Return the seconds before the next attempt. They vary, so that a job's ranks do not all come back at once."""
    return min(_FIRST_PAUSE_SECONDS * 2.0 ** min(tries - 1, 20), _LONGEST_PAUSE_SECONDS) * _jitter.uniform(0.5, 1)


# The user's own generator is left as it is.
_jitter = random.SystemRandom()
