"""Too many open files is named as that, and is never taken for damage, a missing file or a bad cache folder."""

import pytest

from tests.images.support import write_tar
from tests.support import run_python

# `attempt(work)` does the work with 0, 1, 2... descriptors to spare, and prints what came of each try.
PRELUDE = """
import contextlib, os, resource, sys, tempfile, stoker
resource.setrlimit(resource.RLIMIT_NOFILE, (100, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))

def attempt(work):
    expected = work()
    for spare in range(10):
        os.environ["STOKER_CACHE"] = tempfile.mkdtemp(dir=sys.argv[1])
        held = []
        with contextlib.suppress(OSError):
            while True:
                held.append(os.open(os.devnull, os.O_RDONLY))
        for _ in range(spare):
            os.close(held.pop())
        try:
            print("same" if work() == expected else "wrong")
        except Exception as error:
            print("named" if "Too many open files" in str(error) and "ulimit -n" in str(error) else repr(error))
        for descriptor in held:
            os.close(descriptor)
"""


@pytest.fixture
def folder(tmp_path):
    for name in ("images/a", "images/b", "many"):
        (tmp_path / name).mkdir(parents=True)
    for name in ("images/a/1.jpg", "images/b/2.jpg"):
        (tmp_path / name).write_bytes(name.encode())
    (tmp_path / "images/metadata.csv").write_text("file_name,caption\na/1.jpg,one\nb/2.jpg,two\n")
    for name, mode in (("a.tar", "w"), ("a.tgz", "w:gz")):
        write_tar(tmp_path / name, [("a.txt", b"one"), ("b.txt", b"two")], mode)
    return tmp_path


def test_opening_and_reading_work_or_name_the_limit(folder):
    code = """
import numpy as np
from stoker.storage import heads
os.chdir(sys.argv[1])
heads._SETTLED_SECONDS = 0
for number in range(64):
    np.save(f"many/{number}.npy", [number])
np.savez_compressed("a.npz", x=np.arange(9))
for path in ("images", "images/*/*.jpg", "a.tar", "a.tgz", "a.npz", "many"):
    attempt(lambda: repr(stoker.open(path)[:]))
    attempt(lambda data=stoker.open(path): repr(data[:]))
"""
    assert set(run_python(PRELUDE + code, folder).splitlines()) == {"same", "named"}


def test_no_row_is_skipped_for_it():
    import stoker
    from stoker.storage.descriptors import too_many_open_files

    def read(row):
        raise too_many_open_files("a.jpg")

    with pytest.raises(OSError, match="ulimit -n") as caught:
        list(stoker.Loader(stoker.from_arrays([1, 2]).map_rows(read), 2, skip_errors=9))
    assert caught.value.filename == "a.jpg"
