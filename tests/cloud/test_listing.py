"""Listings that fail on the way, and names that look like patterns."""

import random
from urllib.parse import parse_qsl, urlsplit

import numpy as np
import pytest

from stoker.storage.remote import listing
from stoker.storage.remote.urls import opening, parsed
from tests.cloud.mocks import bucket, values
from tests.proxy import Loopback, refusal


@pytest.mark.parametrize("fails", ["once", "at every page"])
def test_a_retried_listing_loses_nothing_when_the_store_lists_in_no_order(fails):
    keys = [f"d/a/{number}.npy" for number in random.Random(0).sample(range(3500), 3500)]

    def answer(asked):
        query = dict(parse_qsl(urlsplit(asked.target).query))
        at, rest = int(query.get("continuation-token", 0)), [key for key in keys if key > query.get("start-after", "")]
        item = "<Contents><Key>{}</Key><Size>1</Size><LastModified>2026-01-01T00:00:00Z</LastModified></Contents>"
        more = f"<NextContinuationToken>{at + 1000}</NextContinuationToken>" if rest[at + 1000 :] else ""
        page = "".join(map(item.format, rest[at : at + 1000]))
        return 200, {}, f"<ListBucketResult>{page}{more}</ListBucketResult>".encode()

    def fault(asked):
        number = len(server.asked)
        return refusal(503, "SlowDown") if (number == 2 if fails == "once" else number % 2 == 0) else None

    with Loopback(answer) as server, opening({"endpoint": server.url, "anonymous": True}):
        server.fault = fault
        found = listing.matches(parsed("s3://data/d/*/*.npy"), lambda path: False)
    assert sorted(url.key for url in found) == sorted(keys)


@pytest.mark.parametrize(
    ("tail", "expected"),
    [
        ("[raw] v2", [1, 2]),
        ("[raw] v2/*.npy", [1, 2]),
        ("[raw] v2/[2].npy", [2]),
        ("[raw] v2/1.npy", [1]),
        ("*/[raw]/*.npy", [4]),
        ("[rx] v2/*.npy", [3]),
    ],
)
def test_a_name_that_exists_is_no_pattern(folder, tail, expected):
    for number, name in enumerate(["[raw] v2", "[raw] v2", "r v2", "deep/[raw]", "deep/r"], 1):
        (folder / name).mkdir(parents=True, exist_ok=True)
        np.save(folder / name / f"{number}.npy", [number])
    with bucket(folder) as server:
        assert values(f"s3://data/{tail}", endpoint=server.url, anonymous=True) == expected
