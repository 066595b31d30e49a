"""The soak. A trainer that lasts takes turns with one that is killed and resumed, beside a store that fails."""

import argparse
import json
import os
import random
import re
import select
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

from tests.proxy import Loopback, refusal
from tests.soak import data
from tests.soak.usage import SLACK, family, grown, measure, status, trend

LEAST_ROUNDS, ROUNDS_A_KILL, HANG_SECONDS = 8, 3, 300
MUST_HAPPEN = ("epochs", "failed reads", "skipped rows", "store faults", "killed workers", "killed trainers")


def failing_store(path, totals):
    content = path.read_bytes()

    def answer(asked):
        first, last = re.fullmatch(r"bytes=(\d*)-(\d*)", asked.headers.get("Range", "bytes=0-")).groups()
        start = int(first) if first else max(len(content) - int(last), 0)
        body = content[start : int(last) + 1 if first and last else None]
        span = f"bytes {start}-{start + len(body) - 1}/{len(content)}"
        return 206 if "Range" in asked.headers else 200, {"ETag": '"1"', "Content-Range": span}, body

    def fault(_):
        (chosen,) = random.choices([None, refusal(503, "SlowDown"), "cut", "stall"], [980, 10, 9, 1])
        totals["store faults"] += chosen is not None
        return chosen

    store = Loopback(answer)
    store.fault = fault
    return store


@contextmanager
def trainer(role, folder, url):
    """On the way out it is killed, and nothing that it started may outlast it by five seconds."""
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    # Else glibc keeps the free top of each thread's heap, even from malloc_trim, and that looks like a slow leak.
    environment["MALLOC_TRIM_THRESHOLD_"] = str(128 << 10)
    command = [sys.executable, "-m", "tests.soak.trainer", role, folder, url, str(random.random())]
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen(command, env=environment | {"STOKER_CACHE": f"{folder}/cache"}, **options) as process:
        try:
            yield process
            require(process.poll() is None, "a trainer ended by itself")
        finally:
            started = family(process.pid)
            process.kill()
    deadline = time.monotonic() + 5
    while left := list(filter(status, started)):
        require(time.monotonic() < deadline, f"the processes {left} outlasted their trainer")
        time.sleep(0.02)


def totals_of(process):
    require(select.select([process.stdout], [], [], HANG_SECONDS)[0], f"a trainer hung for {HANG_SECONDS} s")
    line = process.stdout.readline()
    require(line, "a trainer failed")
    return Counter(json.loads(line))


def require(holds, failure):
    if not holds:
        raise SystemExit(f"FAILED: {failure}")


def soak(folder, seconds):
    """The totals, and what the persistent trainer held after each round."""
    ours, resumed, samples = Counter(), Counter(), []
    data.write(folder)
    with failing_store(folder / "rows.parquet", ours) as store, trainer("steady", folder, store.url) as steady:
        began = time.monotonic()
        while time.monotonic() - began < seconds or len(samples) < LEAST_ROUNDS:
            steady.stdin.write(b"\n")
            persistent = totals_of(steady)
            samples.append(measure(steady.pid) | {"objects, 1000s": persistent.pop("objects") / 1000})
            store.reset()
            if len(samples) % ROUNDS_A_KILL == 0:
                with trainer("doomed", folder, store.url) as doomed:
                    for _ in range(random.randint(1, 10)):
                        resumed = totals_of(doomed)
                    time.sleep(random.random() / 10)
                ours["killed trainers"] += 1
                held = ", ".join(f"{value:.0f} {name}" for name, value in samples[-1].items())
                print(f"{time.monotonic() - began:5.0f} s: {(persistent + resumed)['rows']:,} rows; {held}", flush=True)
    return persistent + resumed + ours, samples


def main():
    parser = argparse.ArgumentParser("scripts/soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="of the faults, but not their timing")
    arguments = parser.parse_args()
    print(f"soaking for {arguments.minutes:g} minutes with the seed {arguments.seed}", flush=True)
    random.seed(arguments.seed)
    with tempfile.TemporaryDirectory(prefix="stoker-soak-") as folder:
        totals, samples = soak(Path(folder), 60 * arguments.minutes)
    print(f"\n{len(samples)} rounds: " + ", ".join(f"{count:,} {name}" for name, count in totals.items()))
    print(f"\n{'Median in each quarter':>50}{'Peak':>9}{'May rise':>10}")
    for name, medians in trend(samples).items():
        figures = "".join(f"{value:9.1f}" for value in [*medians, max(sample[name] for sample in samples)])
        print(f"{name:14}{figures}{SLACK[name]:10}")
    require(not grown(samples), f"these have grown: {', '.join(grown(samples))}")
    missing = [name for name in MUST_HAPPEN if not totals[name]]
    require(not missing, f"there were no {', '.join(missing)}; soak for longer")
    print("\nPASSED")


if __name__ == "__main__":
    main()
