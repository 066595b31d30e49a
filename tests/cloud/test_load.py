"""`Dataset.load` from stores and web sites on loopback."""

import pickle
import threading
from urllib.parse import quote

import pytest

import stoker
from stoker import DataError, Loader
from tests.cloud.mocks import SECRET, chunked, hub, served, site
from tests.proxy import Loopback

NAMES = ["a b.bin", "é+%20.bin", "deep/c.bin", "empty.bin"]
CONTENTS = [b"one", b"two", b"three" * 9999, b""]


@pytest.fixture
def files(tmp_path):
    (tmp_path / "top" / "clips" / "deep").mkdir(parents=True)
    for name, content in zip(NAMES, CONTENTS, strict=True):
        (tmp_path / "top" / "clips" / name).write_bytes(content)
    (tmp_path / "top" / "clips2").write_text("outside")
    return tmp_path / "top"


def load(names, root, **options):
    return stoker.from_arrays({"file": names}).load("file", root=root, **options)


def test_a_manifest_in_a_bucket_lends_its_credentials(s3, files):
    (files / "manifest.csv").write_text("file,x\n" + "".join(f"{name},1\n" for name in NAMES))
    s3.put(files)
    data = s3.open(f"{s3.url}/top/manifest.csv").load("file", root=f"{s3.url}/top/clips")
    assert data[:]["file"] == CONTENTS == pickle.loads(pickle.dumps(data))[:]["file"]
    urls = [f"{s3.url}/top/clips/{name}" for name in NAMES]
    assert load(urls, s3.url, storage_options=s3.options)[:]["file"] == CONTENTS


def test_the_disk_cache_keeps_the_files(s3, files):
    s3.put(files)
    data = load(NAMES, f"{s3.url}/top/clips", storage_options=s3.options | {"disk_cache": "16MiB"})
    assert data[:]["file"] == CONTENTS
    s3.proxy.fault = lambda asked: (404, {}, b"")
    assert data[:]["file"] == CONTENTS


def test_a_site_is_asked_once_for_each_file_by_name_or_by_address(files):
    with site(files) as server:
        root = f"{server.url}/clips/"
        data = load(NAMES, root)
        assert data[:]["file"] == CONTENTS and len(server.asked) == len(NAMES)
        assert not data._view._loading.root.path.store.known
        assert load([f"{root}{quote(name)}?sig=1" for name in NAMES], root)[:]["file"] == CONTENTS
        assert server.asked[-1].target.endswith("?sig=1")


def test_answers_of_no_stated_length_and_passing_failures(files):
    failures = [503, 429]

    def answer(asked):
        return (failures.pop(), {}, b"") if failures else chunked(*served(files / asked.target[1:], asked))

    with Loopback(answer) as server:
        assert load(["clips/deep/c.bin"], server.url)[0]["file"] == CONTENTS[2]


def test_the_hub(files):
    with site(files) as elsewhere, hub(files, elsewhere) as server:
        options = {"endpoint": server.url, "token": SECRET}
        names = [*NAMES[:3], "hf://datasets/me/set/clips/empty.bin"]
        assert load(names, "hf://datasets/me/set/clips", storage_options=options)[:]["file"] == CONTENTS


def test_a_batchs_requests_are_in_flight_together():
    everyone = threading.Barrier(4)

    def answer(asked):
        everyone.wait(60)
        return 200, {}, b"x"

    with Loopback(answer) as server:
        assert load(list("abcd"), server.url)[:]["file"] == [b"x"] * 4


def test_nothing_outside_the_root_is_requested(files):
    with site(files) as server, site(files) as other:
        root = f"{server.url}/clips"
        tails = ("2", "/../clips2", "/%2e%2e/clips2", "/..%5Cclips2", "/..\\clips2")
        for name in (*(root + tail for tail in tails), f"{other.url}/clips/empty.bin", "../clips2", "/clips2"):
            with pytest.raises(DataError, match=r"row 1 .* outside the root"):
                load([NAMES[0], name], root)[:]
        for local in (None, files):
            with pytest.raises(DataError, match="is a URL.*pass root=") as caught:
                load([f"{root}/empty.bin?sig={SECRET}"], local)[0]
            assert SECRET not in str(caught.value)
        assert not server.asked and not other.asked


def test_a_missing_object_can_be_skipped_and_a_store_that_is_down_cannot(files):
    with site(files) as server:
        data = load([NAMES[0], "gone", NAMES[1]], f"{server.url}/clips", storage_options={"retries": 1})
        with pytest.raises(FileNotFoundError, match=r"row 1 .*clips/gone"):
            data[:]
        assert [batch["file"] for batch in Loader(data, 3, skip_errors=1)] == [CONTENTS[:2]]
        server.fault = lambda asked: (503, {}, b"")
        with pytest.raises(ConnectionError):
            list(Loader(data, 3, skip_errors=9))


def test_an_object_over_the_limit_is_refused(files, monkeypatch):
    monkeypatch.setattr("stoker.storage.roots.MOST_BYTES", 100)
    with site(files) as server, pytest.raises(DataError, match=r"row 2 .*over the limit"):
        load(NAMES, f"{server.url}/clips")[:]


@pytest.mark.parametrize("control", "\r\n\t\x7f")
def test_a_control_character_is_a_bad_path_that_is_never_requested(files, control):
    with site(files) as server:
        root = f"{server.url}/clips/"
        for name in (NAMES[0] + control, f"{root}empty.bin{control}"):
            with pytest.raises(DataError, match="row 1 .*control character"):
                load([NAMES[0], name], root)[:]
        assert not server.asked
        assert len(list(Loader(load([NAMES[0], NAMES[0] + control], root), 2, skip_errors=1))) == 1
