"""What a process and its descendants hold, as Linux tells it, and whether that has grown."""

import os
from contextlib import suppress
from pathlib import Path
from statistics import median

# How far a median may rise from a soak's second quarter to its last. The first is for warming up.
SLACK = {"private MiB": 24, "threads": 6, "descriptors": 4, "shared MiB": 4, "mappings": 60, "processes": 0.5}
# obstore starts about one of each for a request in flight, and keeps it a while, so their number follows the timing.
SLACK |= {"store threads": 64, "sockets": 24}
SLACK["objects, 1000s"] = 20  # of Python's, which only the process itself can count


def status(pid):
    """Empty for a process that has ended."""
    with suppress(OSError):
        lines = (line.partition(":") for line in Path(f"/proc/{pid}/status").read_text().splitlines())
        fields = {name: value.split() for name, _, value in lines}
        if fields["State"][0] not in "ZX" and "RssAnon" in fields:
            return fields
    return {}


def family(pid):
    """The process, and then its living descendants."""
    parents = {int(name): status(name).get("PPid") for name in os.listdir("/proc") if name.isdigit()}
    found = [pid]
    for member in found:
        found += [child for child, parent in parents.items() if parent == [str(member)]]
    return found


def measure(pid):
    totals, shared = dict.fromkeys(SLACK, 0), {}
    for member in family(pid):
        with suppress(OSError, KeyError):  # it may end meanwhile
            fields, descriptors = status(member), list(Path(f"/proc/{member}/fd").iterdir())
            totals["private MiB"] += int(fields["RssAnon"][0]) / 1024
            for thread in Path(f"/proc/{member}/task").iterdir():
                with suppress(OSError):
                    totals["store threads" if (thread / "comm").read_text().startswith("tokio") else "threads"] += 1
            totals["mappings"] += Path(f"/proc/{member}/maps").read_text().count("\n")
            totals["processes"] += 1
            for path in descriptors:
                with suppress(OSError):
                    target = os.readlink(path)
                    totals["sockets" if target.startswith("socket:") else "descriptors"] += 1
                    if target.startswith(("/memfd:", "/dev/shm/")):
                        shared[path.stat().st_ino] = path.stat().st_blocks / 2048
    return totals | {"shared MiB": sum(shared.values())}


def trend(samples):
    """For each measure, its medians in the four quarters of the samples."""
    quarters = [samples[len(samples) * part // 4 : len(samples) * (part + 1) // 4] for part in range(4)]
    return {name: [median(sample[name] for sample in quarter) for quarter in quarters] for name in SLACK}


def grown(samples):
    return [name for name, medians in trend(samples).items() if medians[3] - medians[1] > SLACK[name]]
