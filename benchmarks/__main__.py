"""`python -m benchmarks [WORKLOAD ...]` prints each figure beside its target, and saves them as JSON."""

import json
import sys
import warnings
from dataclasses import asdict
from importlib import import_module
from pathlib import Path

WORKLOADS = [
    "rows",
    "cold",
    "tokens",
    "ragged",
    "step",
    "startup",
    "memory",
    "hdf5",
    "zarr",
    "parquet",
    "sqlite",
    "postgres",
    "tfrecord",
    "tables",
    "images",
    "cloud",
    "tokenize",
    "lengths",
    "dropin",
    "mindspore",
    "dlio",
    "trainers",
    "ray",
    "scale",
    "gpu",
    "mixing",
    "stores",
]


def number(value):
    for suffix, scale in (("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if abs(value) >= 10 * scale or (scale > 1e3 and abs(value) >= scale):
            return f"{value / scale:.3g}{suffix}"
    return f"{value:,.0f}" if abs(value) >= 999 else f"{value:.3g}"


def main(names):
    if unknown := set(names) - set(WORKLOADS):
        sys.exit(f"there is no workload {min(unknown)!r}; choose from {', '.join(WORKLOADS)}")
    warnings.simplefilter("ignore")
    results = {}
    for name in names or WORKLOADS:
        print(f"\n{name}", flush=True)
        results[name] = import_module(f"benchmarks.{name}").run()
        for figure in results[name]:
            bounds = [
                f"{word} {bound:g}" for word, bound in (("≥", figure.least), ("≤", figure.most)) if bound is not None
            ]
            verdict = f"target {bounds[0]}: {'met' if figure.met else 'MISSED'}" if bounds else ""
            print(f"  {figure.name:<52}{number(figure.value):>9} {figure.unit:<9}{verdict}", flush=True)
    saved = {name: list(map(asdict, figures)) for name, figures in results.items()}
    Path(__file__).with_name("results.json").write_text(json.dumps(saved, indent=1))


if __name__ == "__main__":
    main(sys.argv[1:])
