"""The cost of importing Stoker, and of the first batch of 10^10 virtual rows."""

import compileall
import statistics
from pathlib import Path

import stoker
from benchmarks.harness import Figure, in_new_process

IMPORT = """
import time, numpy
began = time.perf_counter()
import stoker
print(time.perf_counter() - began)
"""


def run():
    compileall.compile_dir(Path(stoker.__file__).parent, quiet=1)  # as installing does
    figures = [
        Figure(
            "import, beyond NumPy's", 1000 * statistics.median(in_new_process(IMPORT) for _ in range(9)), "ms", most=100
        )
    ]
    for name, resumed in (("first batch", False), ("first batch after a resume", True)):
        runs = [in_new_process(f"from benchmarks.probes import *; first_batch({resumed})") for _ in range(5)]
        seconds, megabytes = map(statistics.median, zip(*runs, strict=True))
        figures += [Figure(name, 1000 * seconds, "ms", most=200), Figure(f"{name}, memory", megabytes, "MB", most=50)]
    return figures
