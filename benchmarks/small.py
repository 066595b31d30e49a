"""The files of `rows`, fully shuffled in batches of 32."""

from benchmarks import rows
from benchmarks.harness import Figure, speeds_as_figures


def run():
    speeds = rows.measure(32, rounds=5)
    return [
        *speeds_as_figures(speeds),
        Figure("Stoker / PyTorch per row", speeds["Stoker"] / speeds["PyTorch per row"], "×", least=10),
        Figure("Stoker / hand loop", speeds["Stoker"] / speeds["hand loop (take)"], "×", least=0.9, aim=1.5),
    ]
