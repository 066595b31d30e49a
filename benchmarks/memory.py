"""Peak private memory over a shuffled epoch, at one size of data and at ten times it."""

from benchmarks import cold
from benchmarks.harness import Figure, in_new_process, made, warm

ROWS = "stoker.open(path, format='raw', dtype='int32', shape=64)"
CASES = {
    "rows, full shuffle": f"{ROWS}, stoker.Shuffle(mode='full')",
    "rows, 64 MiB windows": f"{ROWS}, stoker.Shuffle('64MiB', mode='blocks')",
    "tokens": "stoker.tokens(path, 1024, dtype='uint32', check_width=False), True, 128",
}


def compare(name, arguments, small, large):
    code = f"from benchmarks.probes import *; import sys; path = sys.argv[1]; peak_memory({arguments})"
    peaks = [in_new_process(code, path) for path in (small, large)]
    return [
        Figure(f"{name}, small data", peaks[0], "MB"),
        Figure(f"{name}, ten times the data", peaks[1], "MB", most=round(1.15 * peaks[0] + 10)),
    ]


def run():
    small, large = made("memory.raw", lambda path: cold.write(path, 400_000_000 // 256)), cold.file()
    warm(small, large)
    return [figure for name, arguments in CASES.items() for figure in compare(name, arguments, small, large)]
