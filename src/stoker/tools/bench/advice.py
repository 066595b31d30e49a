"""What to change after a miss. CPU use, read latency and depth tell a slow reader from slow storage."""

import math
from dataclasses import replace

from stoker.messages import size_text
from stoker.tools.bench.measurement import (
    SATURATED,
    Measurement,
    Setup,
    capacity,
    cores_needed,
    needed_rate,
    on_an_idle_machine,
    steps_needed,
)
from stoker.tools.report.words import duration

_MOST_READERS = 1024
# More readers are asked for than the arithmetic gives, since reads vary.
_MARGIN = 1.25
# Reads under this size are mostly Python, of which a process runs one thread at a time.
_SMALL_READ_BYTES = 128 << 10


def for_miss(setup: Setup, run: Measurement) -> list[str]:
    advice = [_main_cause(setup, run)]
    if setup.reader != "own" and run.late_read_bytes > 3 * run.stored_bytes > 0:
        advice.append(
            f"The plugin read {size_text(run.late_read_bytes)} for each sample of {size_text(run.stored_bytes)}. "
            "Make it read only the sample that it is asked for."
        )
    return advice


def wants_a_lone_read(setup: Setup, run: Measurement) -> bool:
    """Return whether the advice depends on how long a read takes when no other is in flight."""
    return _cause(setup, run) == "waiting" and run.latency is not None and setup.ranks * run.depth > 1.5


def more_steps(setup: Setup, steps: int) -> str:
    """Return the change that gives each rank so many steps in an epoch."""
    if setup.capped:
        return f"set train.total_training_steps={steps}, with files enough for that"
    if setup.scaled:
        return f"pass --steps {steps * setup.ranks}, and generate the data again"
    files = math.ceil(steps * setup.ranks * setup.batch_size / setup.samples_per_file)
    return f"set dataset.num_files_{setup.split}={files}, and add the files or generate the data again"


def _cause(setup: Setup, run: Measurement) -> str:
    if capacity(setup, run) > _MARGIN:
        return "uneven"
    run = on_an_idle_machine(setup, run)
    if run.preprocess_time > run.batch_time / 2:
        return "preprocess"
    is_python = (
        setup.format == "csv" or run.stored_bytes * min(setup.batch_size, setup.samples_per_file) < _SMALL_READ_BYTES
    )
    if setup.reader == "own" and setup.read_threads > 1 and is_python and run.cores > 0.75:
        return "python"
    computes = run.cpu_time + run.queued_time > (run.batch_time - run.preprocess_time) / 2
    # Threads and processes that have ended take their waits for a CPU with them, so on saturated CPUs those are not
    # known. It is then enough that the computing is a fair part of the time, and alone would miss.
    if run.machine_busy > SATURATED and run.cpu_time > run.batch_time / 5:
        computes |= capacity(setup, replace(run, batch_time=run.cpu_time)) < setup.target
    if computes or run.cores > SATURATED * setup.cpus:
        return "cpu"
    return "waiting"


def _main_cause(setup: Setup, run: Measurement) -> str:
    cause = _cause(setup, run)
    if cause == "uneven":
        return (
            f"The readers are fast enough on average, but some batches came late. To ride those out, set "
            f"reader.prefetch_size={4 * setup.ahead}{_room_for(setup, 4 * setup.ahead)}."
        )
    if cause == "preprocess":
        return f"The readers spent most of their time in reader.preprocess_time. {_more_readers(setup, run)}"
    if cause == "python":
        return (
            "The readers are the limit, not the storage: this reading is mostly Python, so a rank's threads share one "
            "core. Use larger samples or more in a file, or share the load among more --ranks with smaller batches."
        )
    return _for_cpu(setup, run) if cause == "cpu" else _for_waiting(setup, run)


def _for_cpu(setup: Setup, run: Measurement) -> str:
    cores = cores_needed(run)
    found = (
        f"The reader is the limit, not the storage: a batch takes {duration(run.cpu_time)} of CPU time and "
        f"at least {duration(run.queued_time)} of waiting for a CPU, out of {duration(run.batch_time)}. Each "
        f"accelerator needs {cores:.2g} cores for that, and has {setup.cpus:.2g}."
    )
    cheaper = "make the reader cheaper"
    if run.collate_time > run.batch_time / 2:
        cheaper = "make the batches smaller with dataset.record_length_bytes_resize"
    if cores * setup.target <= setup.cpus:
        return f"{found} {_more_readers(setup, run)}"
    if setup.read_threads < (useful := math.ceil(setup.cpus)):
        return f"{found} Set reader.read_threads={useful} to use them all, and then add cores or {cheaper}."
    return f"{found} Add cores, or {cheaper}."


def _for_waiting(setup: Setup, run: Measurement) -> str:
    found = f"The readers compute for {run.cpu_time / run.batch_time:.0%} of their time, and mostly wait"
    doubt = (
        f"The machine's CPUs were {run.machine_busy:.0%} busy, so the readers may have waited for a CPU, and the "
        "storage cannot be judged. Run it again on an idle machine, or with more cores."
    ) * (run.machine_busy > SATURATED)
    if run.latency is None:
        otherwise = doubt or "If the rate then stays as it is, the storage is at its limit."
        return f"{found}. {_more_readers(setup, run)} {otherwise}"
    depth = setup.ranks * run.depth
    found += f": a read takes {duration(run.latency)} with {depth:.1f} in flight"
    if run.latency_alone is None:
        return f"{found}. More at once may hide that latency. {_more_readers(setup, run)}"
    found += f", and {duration(run.latency_alone)} alone"
    if run.latency < min(max(0.75 * depth, 1.4), 2) * run.latency_alone:
        return f"{found}. So the storage has room for more reads at once. {_more_readers(setup, run)}"
    if doubt:
        return f"{found}. {doubt}"
    return (
        f"{found}. So reads queue at the storage or on the way to it, and more readers will gain little. This needs "
        f"faster storage, which gives {needed_rate(setup, run).mib:,.2f} MiB/s."
    )


def _more_readers(setup: Setup, run: Measurement) -> str:
    if setup.read_threads >= _MOST_READERS:
        return "No more readers are possible on a rank; share the load among more --ranks with smaller batches."
    count = min(max(math.ceil(_MARGIN * run.batch_time / run.step_time), setup.read_threads + 1), _MOST_READERS)
    return f"Set reader.read_threads={count}{_room_for(setup, count)}."


def _room_for(setup: Setup, ahead: int) -> str:
    """Return the further change that keeps the next run conclusive, if it needs one."""
    steps = steps_needed(ahead)
    return f"; for a steady state with that many, also {more_steps(setup, steps)}" if steps > setup.steps else ""
