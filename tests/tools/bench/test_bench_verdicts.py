"""The judgement, on measurements that are written down or simulated, so that no clock takes part."""

import heapq
import re
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stoker.tools.bench.advice import wants_a_lone_read
from stoker.tools.bench.feeds import Fetched
from stoker.tools.bench.measurement import Meter, Setup, measured
from stoker.tools.bench.usage import Ticks, Usage
from stoker.tools.bench.verdict import judge

MIB = 1 << 20
SETUP = Setup(
    target=0.9,
    ranks=1,
    batch_size=1,
    steps=240,
    read_threads=1,
    ahead=2,
    cpus=8,
    reader="plugin",
    format="npy",
    samples_per_file=1,
    sample_bytes=MIB,
    size_spread=0,
    due_bytes=MIB,
    cacheable=False,
)


def simulate(latency, step=0.05, readers=1, cpu=0.0, queued=0.0, read=MIB, overhead=0.0, **setup):
    """Run an epoch in which each batch takes `latency`, which may be a function of the step, as may `read`."""
    setup = replace(SETUP, **{"read_threads": readers, "ahead": max(readers, 2)} | setup)
    meter, free, ready, now, late = Meter(setup.steps, setup.ahead), [0.0] * readers, [], 0.0, 0.0

    def ask():
        if len(ready) < setup.steps:
            seconds = latency(len(ready)) if callable(latency) else latency
            ready.append((end := max(heapq.heappop(free), now) + seconds, seconds))
            heapq.heappush(free, end)

    for _ in range(setup.ahead):
        ask()
    for number in range(setup.steps):
        (end, seconds), size = ready[number], read(number) if callable(read) else read
        now += (wait := max(end - now, 0))
        ask()
        now += step + overhead
        late += (wait + step + overhead) * bool(number)
        fetched = Fetched(None, size, {"read": seconds}, 1, Usage(cpu, queued, size, size))
        meter.add_step(number + 1, fetched, step, wait, wait + step + overhead)
    return setup, measured(setup, [meter.sums], setup.steps, step * (setup.steps - 1) / late if late else 0, MIB)


def said(setup, run):
    verdict = judge(setup, run)
    return verdict.outcome, " ".join(verdict.advice)


def threads_in(advice):
    return int(re.search(r"read_threads=(\d+)", advice)[1])


def test_a_pass_gives_the_measured_and_the_needed_rate():
    verdict = judge(*simulate(0.01))
    assert verdict.outcome == "pass" and not verdict.advice
    assert "20.0 samples/s and 20.00 MiB/s, which meets" in verdict.sentence and "18.00 MiB/s" in verdict.sentence


def test_reading_that_hides_in_the_first_step_gets_no_pass():
    setup, run = simulate(2, readers=16, steps=16)
    outcome, advice = said(setup, run)
    assert run.au == pytest.approx(1) and outcome == "inconclusive"
    assert "dataset.num_files_train=48" in advice and "only 40.0% busy" in advice
    assert said(setup, replace(run, au=0.8))[0] == "inconclusive"
    assert said(*simulate(2, steps=4))[0] == "miss"  # one reader can hide nothing
    setup, run = simulate(2, readers=16, steps=48)
    assert said(setup, run)[0] == "miss" and run.steady_au == pytest.approx(0.4)


@given(st.floats(0.001, 3), st.integers(1, 32), st.integers(2, 200))
def test_a_pass_or_a_miss_is_true_of_an_endless_epoch(latency, readers, steps):
    lasting = min(readers * 0.05 / latency, 1)
    outcome, _ = said(*simulate(latency, readers=readers, steps=steps))
    if abs(lasting - 0.9) > 1e-6:
        right = "pass" if lasting > 0.9 else "miss"
        assert outcome == right or (outcome == "inconclusive" and steps < max(3 * readers, 8))


@given(st.floats(0.06, 2), st.integers(1, 8))
def test_following_the_advice_on_latency_gives_a_pass(latency, readers):
    setup, run = simulate(latency, readers=readers)
    outcome, advice = said(setup, replace(run, latency_alone=latency))
    if outcome == "miss":
        assert "faster storage" not in advice
        assert said(*simulate(latency, readers=threads_in(advice)))[0] == "pass"


def test_only_reads_that_queue_are_blamed_on_the_storage():
    setup, run = simulate(0.8, readers=8)
    assert wants_a_lone_read(setup, run) and (run.latency, round(run.depth)) == (pytest.approx(0.8), 8)
    outcome, advice = said(setup, replace(run, latency_alone=0.1))
    assert outcome == "miss" and "faster storage, which gives 18.00 MiB/s" in advice and "read_threads" not in advice
    assert not wants_a_lone_read(*simulate(0.8))


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ({"latency": 0.1, "cpu": 0.1}, "Set reader.read_threads=3"),
        ({"latency": 0.5, "cpu": 0.5, "cpus": 4}, "Set reader.read_threads=4 to use them all"),
        ({"latency": 0.2, "cpu": 0.2, "readers": 2, "cpus": 2}, "needs 4 cores for that, and has 2. Add cores"),
        # With more readers than cores, or beside other programs, most of a reader's time is a wait, but not for reads.
        ({"latency": 0.8, "cpu": 0.2, "queued": 0.6, "readers": 8, "cpus": 2}, "Add cores"),
        ({"latency": 0.8, "cpu": 0.2, "queued": 0.6, "readers": 2, "cpus": 2}, "Add cores"),
    ],
)
def test_a_reader_that_only_computes_is_not_blamed_on_the_storage(case, words):
    setup, run = simulate(**case)
    outcome, advice = said(setup, run)
    assert outcome == "miss" and "not the storage" in advice and words in advice and not wants_a_lone_read(setup, run)


@given(st.floats(0.1, 2), st.floats(0, 1), st.integers(1, 8), st.booleans())
def test_the_storage_is_never_blamed_while_the_cpus_are_saturated(latency, computing, readers, timed):
    setup, run = simulate(latency, cpu=computing * latency, readers=readers)
    run = replace(run, machine_busy=0.99, latency_alone=latency / 10, latency=run.latency if timed else None)
    advice = said(setup, run)[1]
    assert "faster storage" not in advice and "storage is at its limit" not in advice


def test_waits_that_linux_forgot_do_not_hide_a_reader_that_computes():
    for cpu, words in ((0.2, "The reader is the limit"), (0.14, "CPUs were 99% busy")):
        setup, run = simulate(0.8, cpu=cpu, readers=2, cpus=2)
        assert words in said(setup, replace(run, machine_busy=0.99, latency_alone=0.1))[1]


def test_the_busiest_machine_counts():
    meters = Meter(8, 2), Meter(8, 2), Meter(8, 2)
    meters[0].add_machine(Ticks(50, 100), Ticks(60, 200))
    meters[1].add_machine(Ticks(50, 100), Ticks(145, 200))
    assert measured(SETUP, [meter.sums for meter in meters], 8, 0, MIB).machine_busy == 0.95


def test_threads_that_share_pythons_lock_are_not_blamed_on_the_storage():
    small = {"read": 4096, "sample_bytes": 4096, "reader": "own"}
    assert "mostly Python" in said(*simulate(0.8, cpu=0.1, readers=8, **small))[1]


def test_late_batches_call_for_more_prefetch():
    outcome, advice = said(*simulate(lambda step: 0.001 if step % 12 else 0.4, readers=2))
    assert outcome == "miss" and "prefetch_size=8" in advice
    assert said(*simulate(lambda step: 0.001 if step % 12 else 0.4, readers=2, ahead=8))[0] == "pass"


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ({"read": MIB // 50}, "read 20.48 KiB for each sample of 1 MiB"),
        ({"read": 0, "remote": True}, "get_sample returns"),
        ({"read": lambda step: 0 if step else 240 * MIB}, "as an epoch started"),
        ({"latency": lambda step: 0.001 if step else 30}, "while the loop started or paused"),
        ({"sample_bytes": 1.5 * MIB}, "the workload was not measured"),
        ({"reader": "synthetic", "read": 0}, "nothing was read"),
        ({"steps": 4}, "num_files_train=8"),
        ({"steps": 4, "scaled": True, "ranks": 2}, "--steps 16"),
        ({"steps": 4, "capped": True}, "total_training_steps=8"),
        ({"overhead": 0.01}, "lost to the loop itself"),
        ({"latency": 0.2, "cpu": 0.01, "queued": 0.18}, "on an idle machine"),
    ],
)
def test_what_proves_nothing_is_inconclusive(case, words):
    outcome, advice = said(*simulate(**{"latency": 0.01} | case))
    assert outcome == "inconclusive" and words in advice


def test_the_page_cache_spoils_a_pass_but_not_a_miss():
    for latency, expected in ((0.01, "inconclusive"), (0.2, "miss")):
        setup, run = simulate(latency, cacheable=True)
        assert said(setup, replace(run, fetched_bytes=0))[0] == expected
    assert said(*simulate(0.01, cacheable=True))[0] == "pass"


def test_a_plugin_that_runs_dry_or_reads_too_much_is_told():
    setup, run = simulate(0.01)
    assert said(setup, replace(run, steps=100)) == (
        "inconclusive",
        "The plugin gave 100 of an epoch's 240 batches. Make it yield them all.",
    )
    assert "read only the sample" in said(*simulate(0.2, read=10 * MIB))[1]


def test_a_run_without_compute_is_only_measured():
    assert said(*simulate(0.01, step=0))[0] == "measured"
