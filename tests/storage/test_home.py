import errno
import os
import pickle
import shutil

import numpy as np
import pytest

import stoker
from stoker.storage import atomic, heads, home
from tests.storage.formats import numbers, opened, write
from tests.support import run_python

KINDS = ["csv", "csv.gz", "wide.csv", "jsonl", "json", "tfrecord", "tfrecord.gz", "tar", "tar.gz", "sqlite"]
VALUES = np.arange(20)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """The cache folder, under a umask that hides nothing."""
    monkeypatch.setenv("STOKER_CACHE", str(tmp_path / "home" / "cache"))
    monkeypatch.setattr("stoker.sources.sql.sqlite._LEAST_REMEMBERED_BYTES", 0)
    monkeypatch.setattr(home, "_TEMPORARY", ())
    umask = os.umask(0)
    yield tmp_path / "home" / "cache"
    os.umask(umask)


@pytest.fixture(autouse=True)
def stand_in(tmp_path, monkeypatch):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    return tmp_path / "tmp" / f"stoker-{os.geteuid()}"


def files_in(folder):
    return {path for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock"}


def public(folder):
    """The files that another user could read."""
    ways = {path: [path, *(up for up in path.parents if folder in up.parents)] for path in files_in(folder)}
    return [path for path, way in ways.items() if all(step.stat().st_mode & 0o055 for step in way)]


@pytest.mark.parametrize("kind", KINDS)
def test_no_other_user_can_read_an_entry(tmp_path, cache, kind):
    assert numbers(opened(kind, write(tmp_path, kind, VALUES))[:]) == VALUES.tolist()
    assert files_in(cache) and not public(cache)
    for folder in cache.iterdir():
        folder.chmod(0o755)
    assert not public(cache)


def test_no_other_user_can_read_a_record_of_heads(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(heads, "_SETTLED_SECONDS", 0)
    stoker.open([write(tmp_path, "npy", VALUES, number) for number in range(64)])
    (cache / "heads").chmod(0o755)
    assert files_in(cache) and not public(cache)


def test_the_folders_that_an_old_release_left_open_are_closed(tmp_path, cache):
    for kind in ("unpacked", "downloads", "heads", "notes"):
        (cache / kind / "entry").mkdir(parents=True)
        (cache / kind / "entry" / "data").write_text("secret")
    stoker.open(write(tmp_path, "csv", VALUES))
    assert public(cache) == [cache / "notes" / "entry" / "data"]
    assert cache.stat().st_mode & 0o777 == 0o777


@pytest.mark.parametrize("kind", KINDS)
def test_files_open_when_the_folder_cannot_be_written(tmp_path, cache, stand_in, kind):
    cache.parent.touch()
    data = opened(kind, write(tmp_path, kind, VALUES))
    assert numbers(data[:]) == VALUES.tolist()
    assert files_in(stand_in) and not public(stand_in.parent)
    shutil.rmtree(stand_in)
    assert numbers(pickle.loads(pickle.dumps(data))[:]) == numbers(data[:]) == VALUES.tolist()


def test_another_process_uses_the_same_stand_in(tmp_path, cache, stand_in):
    cache.parent.touch()
    datasets = [opened(kind, write(tmp_path, kind, VALUES)) for kind in ("csv.gz", "tfrecord.gz", "tar.gz")]
    (tmp_path / "pickle").write_bytes(pickle.dumps(datasets))
    made = files_in(stand_in)
    code = """
        import pickle, sys
        from tests.storage.formats import numbers
        print([sum(numbers(data[:])) for data in pickle.load(open(sys.argv[1], "rb"))])
    """
    assert run_python(code, tmp_path / "pickle") == "[190, 190, 190]\n" and files_in(stand_in) == made


def test_an_entry_is_used_where_it_lies_in_a_folder_that_has_become_read_only(tmp_path, stand_in, monkeypatch):
    stoker.open(path := write(tmp_path, "csv.gz", VALUES))
    monkeypatch.setattr(os, "access", lambda *_: False)
    assert numbers(stoker.open(path)[:]) == VALUES.tolist() and not stand_in.exists()


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder away")
def test_a_folder_of_another_user_is_left_alone(tmp_path, cache):
    (cache / "text").mkdir(parents=True)
    os.chown(cache / "text", 12345, 12345)
    assert len(stoker.open(write(tmp_path, "csv", VALUES))) == 20
    assert not files_in(cache / "text") and files_in(cache / "stoker-0") and not public(cache)


def test_a_full_folder_passes_an_index_on_and_never_leaves_half_a_copy(tmp_path, cache, stand_in, monkeypatch):
    def flush(path):
        if path.startswith(str(cache)):
            raise OSError(errno.EDQUOT, "Disk quota exceeded")

    monkeypatch.setattr(atomic, "flush", flush)
    assert numbers(stoker.open(write(tmp_path, "csv", VALUES))[:]) == VALUES.tolist() and files_in(stand_in)
    with pytest.raises(stoker.DataError, match=r"a\.tar\.gz must be unpacked.*STOKER_CACHE"):
        stoker.open(write(tmp_path, "tar.gz", VALUES))
    assert not list(tmp_path.rglob("data"))


def test_a_link_is_no_stand_in_and_the_error_names_the_variable(tmp_path, cache, stand_in):
    cache.parent.touch()
    (tmp_path / "elsewhere").mkdir()
    stand_in.symlink_to(tmp_path / "elsewhere")
    with pytest.raises(OSError, match="set STOKER_CACHE"):
        stoker.open(write(tmp_path, "csv", VALUES))
    assert not list((tmp_path / "elsewhere").iterdir())
