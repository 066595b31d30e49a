"""The program ends cleanly, wherever a thread is at that moment."""

import duckdb
import h5py
import numpy as np

from tests.support import run_python


def test_a_kernel_that_waits_for_the_gil_as_shutdown_begins():
    code = """
        import atexit
        atexit.register(sum, range(3_000_000))  # the last handler, which holds the GIL while the kernel ends
        import sys, threading, time, numpy as np
        from stoker import _kernels

        def gather(x=np.ones((64, 1 << 14)), rows=np.arange(64), out=np.ones((64, 1 << 14))):
            while True:
                _kernels.gather(x, rows, out)

        sys.setswitchinterval(0.5)
        threading.Thread(target=gather, daemon=True).start()
        time.sleep(0.05)

        class SlowShutdown:
            def __del__(self, sleep=time.sleep):
                sleep(0.7)

        sys.last = SlowShutdown()
        print("ended")
    """
    assert run_python(code) == "ended\n"


def test_a_worker_that_is_left_behind_in_h5py(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file["x"] = np.array(["a", "b"] * 50, h5py.string_dtype())
    code = """
        import faulthandler, sys, threading, time, h5py, stoker
        from stoker.sources.hdf5.access import OnDisk

        def on_a_slow_disk(self):
            with h5py._objects.phil:
                inside.set()
                time.sleep(2)
            time.sleep(999)

        data, inside = stoker.open(sys.argv[1]), threading.Event()
        OnDisk.reach = on_a_slow_disk
        faulthandler.dump_traceback_later(20, exit=True)
        loader = stoker.Loader(data, 10, timeout=0.1, workers=1)
        try:
            next(iter(loader))
        except TimeoutError:
            print(inside.wait())
    """
    assert run_python(code, tmp_path / "x.h5") == "True\n"


def test_a_worker_that_is_left_behind_in_duckdb(tmp_path):
    """It must be out of its query before the interpreter shuts down, and begin no other."""
    with duckdb.connect(tmp_path / "x.duckdb") as connection:
        connection.execute("CREATE TABLE t AS SELECT range AS id FROM range(100)")
    code = """
        import atexit
        atexit.register(lambda: time.sleep(0.2) or print(0 < len(begun) == len(ended)))
        import sys, time, stoker
        from stoker.sources.sql.duckdb import _Connection

        def endless(self, sql, rows):
            begun.append(sql)
            try:
                yield from stream(self, "SELECT sum(hash(range)) FROM range(10000000000000)", rows)
            finally:
                ended.append(sql)

        data, stream, begun, ended = stoker.sql(f"duckdb:///{sys.argv[1]}", "t"), _Connection.stream, [], []
        _Connection.stream = endless
        loader = stoker.Loader(data, 100, timeout=0.1, workers=1)
        try:
            next(iter(loader))
        except TimeoutError:
            while not begun:
                time.sleep(0.01)
    """
    assert run_python(code, tmp_path / "x.duckdb") == "True\n"
