"""`python -m benchmarks [WORKLOAD ...]` prints each figure beside its target, and saves it in `results.json`.

Each run also writes those figures into docs/performance.md.
"""

import json
import subprocess
import sys
import warnings
from dataclasses import asdict
from importlib import import_module
from pathlib import Path

from benchmarks import page

# `scale` has a page of its own, and `gpu` gives no figures on most machines.
WORKLOADS = [*page.SHOWN, "scale", "gpu"]
RESULTS = Path(__file__).with_name("results.json")


def measure(name):
    print(f"\n{name}", flush=True)
    warnings.simplefilter("ignore")
    module, figures = import_module(f"benchmarks.{name}"), []
    for figure in module.run():
        verdict = f"target {figure.target}: {'met' if figure.met else 'MISSED'}" if figure.target else ""
        print(f"  {figure.name:<56}{figure.text:>18}  {verdict}", flush=True)
        figures.append(asdict(figure))
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    results[name] = {"about": module.__doc__.partition("\n")[0], "figures": figures}
    RESULTS.write_text(json.dumps(results, indent=1))
    page.write(results)


def main(names):
    if unknown := set(names) - set(WORKLOADS):
        sys.exit(f"there is no workload {min(unknown)!r}; choose from {', '.join(WORKLOADS)}")
    if len(names) == 1:
        measure(*names)
    # In a new process, no workload finds another's threads, imports or memory.
    elif failed := [name for name in names or WORKLOADS if subprocess.call([sys.executable, "-m", "benchmarks", name])]:
        sys.exit(f"these did not finish: {', '.join(failed)}")


if __name__ == "__main__":
    main(sys.argv[1:])
