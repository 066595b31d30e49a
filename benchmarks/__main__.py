"""`python -m benchmarks [WORKLOAD ...]` prints each figure beside its target, and saves it in `results.json`.

Each run also writes its figures into docs/performance.md and benchmarks/targets.md. With no names it runs every
workload and keeps no earlier result, so that the README's figures come from one run.
"""

import json
import subprocess
import sys
import warnings
from dataclasses import asdict
from importlib import import_module
from pathlib import Path
from time import perf_counter

from benchmarks import page

# `gpu` gives no figures on most machines, so no page shows it.
WORKLOADS = [*page.SHOWN, "gpu"]
RESULTS = Path(__file__).with_name("results.json")


def measure(name):
    print(f"\n{name}", flush=True)
    warnings.simplefilter("ignore")
    began = perf_counter()
    module, figures = import_module(f"benchmarks.{name}"), []
    for figure in module.run():
        verdict = f"target {figure.target}: {'met' if figure.met else 'MISSED'}" if figure.target else ""
        print(f"  {figure.name:<56}{figure.text:>18}  {verdict}", flush=True)
        figures.append(asdict(figure))
    print(f"  {name} took {perf_counter() - began:,.0f} s", flush=True)
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    results[name] = {"about": module.__doc__.partition("\n")[0], "figures": figures}
    RESULTS.write_text(json.dumps(results, indent=1))
    page.write(results)


def main(names):
    if unknown := set(names) - set(WORKLOADS):
        sys.exit(f"there is no workload {min(unknown)!r}; choose from {', '.join(WORKLOADS)}")
    if len(names) == 1:
        measure(*names)
        return
    if not names:
        RESULTS.unlink(missing_ok=True)
    began = perf_counter()
    # In a new process, no workload finds another's threads, imports or memory.
    failed = [name for name in names or WORKLOADS if subprocess.call([sys.executable, "-m", "benchmarks", name])]
    print(f"\nThe run took {(perf_counter() - began) / 60:,.1f} minutes.")
    if failed:
        sys.exit(f"these did not finish: {', '.join(failed)}")


if __name__ == "__main__":
    main(sys.argv[1:])
