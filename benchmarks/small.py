"""The files of `rows`, fully shuffled in batches of 32."""

from benchmarks import rows
from benchmarks.harness import Figure, speeds_as_figures


def run():
    speeds = rows.measure(32, rounds=5)
    ratio = speeds["Stoker"] / speeds["PyTorch per row"]
    return [*speeds_as_figures(speeds), Figure("Stoker / PyTorch per row", ratio, "×", least=10)]
