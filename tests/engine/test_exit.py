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
    """The program's own exit handlers can still use h5py, from any thread."""
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file["x"] = np.array(["a", "b"] * 50, h5py.string_dtype())
    code = """
        import atexit
        atexit.register(lambda: (writing.set(), writer.join(), inside.clear(), inside.wait()))
        import faulthandler, sys, threading, time, h5py, stoker
        from stoker.sources.hdf5.access import OnDisk

        def on_a_slow_disk(self):
            while True:
                with h5py._objects.phil:
                    inside.set()
                    time.sleep(0.3)
                time.sleep(0.02)

        def write():
            writing.wait()
            h5py.File(f"{sys.argv[1]}.log", "w").close()

        data, inside, writing = stoker.open(sys.argv[1]), threading.Event(), threading.Event()
        (writer := threading.Thread(target=write, daemon=True)).start()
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
        import os, sys, time, stoker
        from stoker.sources.sql.duckdb import _Connection

        def endless(self, sql, rows):
            begun.append(sql)
            try:
                yield from stream(self, "SELECT sum(hash(range)) FROM range(10000000000000)", rows)
            finally:
                ended.append(sql)

        data, stream, begun, ended = stoker.sql(f"duckdb:///{sys.argv[1]}", "t"), _Connection.stream, [], []
        _Connection.stream = endless

        class AtShutdown:
            def __del__(self, begun=begun, ended=ended, write=os.write, len=len):
                write(1, b"out" if 0 < len(begun) == len(ended) else b"in")

        sys.last = AtShutdown()
        loader = stoker.Loader(data, 100, timeout=0.1, workers=1)
        try:
            next(iter(loader))
        except TimeoutError:
            while not begun:
                time.sleep(0.01)
    """
    assert run_python(code, tmp_path / "x.duckdb") == "out"


def test_a_thread_that_is_still_iterating_does_not_start_the_closed_loader_again():
    code = """
        import atexit
        atexit.register(lambda: (closed.set(), user.join(20), print(*[one.name for one in threading.enumerate()])))
        import threading, numpy as np, stoker

        def feed():
            try:
                for _ in stoker.Loader({"x": np.arange(999)}, 9, epochs=None):
                    begun.set(), closed.wait()
            except RuntimeError as error:
                print(error)

        begun, closed = threading.Event(), threading.Event()
        (user := threading.Thread(target=feed, daemon=True)).start()
        begun.wait()
    """
    assert run_python(code).splitlines() == [
        "the loader was closed during its loop, by another thread or at exit",
        "MainThread",
    ]
