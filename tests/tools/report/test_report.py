import json
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stoker.tools.report import Bars, Run, Steps, write_report, write_trace
from stoker.tools.report.plots import shares

NASTY = "</title><script>document.title='run'</script><img src=x> \"&amp;\udcff\x1b"


def steps(wait, compute, gap=0.0, zero=1000.0):
    wait, compute = np.broadcast_arrays(np.asarray(wait, float), compute)
    return Steps(zero + np.cumsum(wait + compute + gap) - wait - compute, wait, compute)


def run_of(*ranks, name="name"):
    charts = [Bars(name, name, {name: 3.0, "other": float("nan")}, name, name)]
    return Run(name, name, {name: name}, ranks, {name: 2.0, "collate": 0.5}, charts, [name])


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.attributes, self.words = [], set(), []
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.words.append(data)


def report(run, folder):
    write_report(run, folder / "report.html")
    return (folder / "report.html").read_text("utf-8")


def slices(run, folder):
    write_trace(run, folder / "trace.json")
    return [event for event in json.loads((folder / "trace.json").read_text())["traceEvents"] if event["ph"] == "X"]


def test_names_stay_text_and_nothing_is_fetched(tmp_path):
    ranks = [steps([0.1] * 9, 0.2)] * 2
    harmless, page = (
        Page(report(run_of(*ranks), tmp_path)),
        Page(source := report(run_of(*ranks, name=NASTY), tmp_path)),
    )
    assert page.tags == harmless.tags and page.tags.count("svg") == 2 and "script" not in page.tags
    assert page.words.count(NASTY[:-2] + "\\udcff\\x1b") == harmless.words.count("name") == 10
    assert not page.attributes & {"src", "href"} and not re.search(r"url\(|@import|https?:", source)


@given(st.lists(st.lists(st.tuples(*[st.integers(0, 5)] * 3), max_size=12), min_size=1, max_size=3))
def test_the_plotted_shares_are_those_of_a_tick_by_tick_count(ranks):
    counted, made = np.zeros((3, 180)), []
    for rank in ranks:
        kinds = [kind for step in rank for kind, ticks in enumerate(step) for _ in range(ticks)]
        counted[kinds, range(len(kinds))] += 1
        times = np.array(rank, float).reshape(-1, 3)
        made.append(Steps(times.sum(1).cumsum() - times.sum(1), times[:, 0], times[:, 1]))
    expected = counted[:2].reshape(2, -1, 4).mean(2) / len(ranks)
    np.testing.assert_allclose(shares(made, np.arange(0.0, 181, 4)), expected, atol=1e-9)


@pytest.mark.parametrize(
    "ranks",
    [[], [steps([], 0)], [steps([0], 0)], [steps([1e-7], 0)], [steps([0, 0], 1), steps([], 0)], [steps([9e5], 1)] * 99],
    ids=["no ranks", "no steps", "no time", "a moment", "no wait", "days"],
)
def test_any_run_can_be_shown(tmp_path, ranks):
    assert not re.search(
        r"nan|inf", " ".join(re.findall(r' (?:d|x|y|style)="[^"]*"', report(run_of(*ranks), tmp_path)))
    )
    assert all(event["dur"] > 0 for event in slices(run_of(*ranks), tmp_path))


def test_a_trace_has_each_wait_and_compute_in_microseconds(tmp_path):
    events = slices(run_of(steps([0.004, 0], 0.002, gap=0.001), steps([0.003], 0, zero=1000.002)), tmp_path)
    assert [(event["pid"], event["name"], event["ts"], event["dur"], event["args"]["step"]) for event in events] == [
        (1, "wait", 0, 4000, 0),
        (1, "compute", 4000, 2000, 0),
        (1, "compute", 7000, 2000, 1),
        (2, "wait", 1000, 3000, 0),
    ]


def test_a_million_steps_give_small_files_that_keep_the_totals_and_the_stall(tmp_path):
    waits = np.random.default_rng(0).exponential(1e-3, 1_000_000)
    waits[654_321] = 30
    run = run_of(steps(waits, 2e-3))
    assert len(page := report(run, tmp_path)) < 100_000 and "longest wait of all took 30 s" in page
    events = slices(run, tmp_path)
    assert (tmp_path / "trace.json").stat().st_size < 10 << 20
    assert all(one["ts"] + one["dur"] <= other["ts"] for one, other in pairwise(events))
    alone = {event["args"]["step"]: event["dur"] / 1e6 for event in events if event["name"] == "wait"}
    grouped = sum(event["args"].get("wait_seconds", 0) for event in events)
    assert alone[654_321] == pytest.approx(30) and grouped + sum(alone.values()) == pytest.approx(waits.sum())


@pytest.mark.parametrize(
    "times", [([0], [1, 2], [1]), ([0], [-1], [0]), ([0], [0], [np.nan]), ([1, 0], [0, 0], [0, 0])]
)
def test_impossible_steps_are_refused(times):
    with pytest.raises(ValueError, match="step"):
        Steps(*times)


@pytest.mark.skipif(not shutil.which("chromium"), reason="it needs Chromium")
def test_a_browser_shows_names_as_text(tmp_path):
    report(run_of(steps([0.1] * 9, 0.2), name=NASTY), tmp_path)
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags = [*flags.split(), "disable-sync", "host-resolver-rules=MAP * ~NOTFOUND", f"user-data-dir={tmp_path / 'own'}"]
    flags += ["dump-dom", *["no-sandbox"] * (os.geteuid() == 0)]
    command = ["chromium", *(f"--{flag}" for flag in flags), (tmp_path / "report.html").as_uri()]
    page = Page(subprocess.run(command, capture_output=True, text=True, check=True, timeout=90).stdout)
    assert page.tags.count("svg") == 2 and not {"script", "img"} & set(page.tags)
    assert sum("<script>" in words for words in page.words) >= 10


def test_a_full_bar_is_the_largest_value_or_a_hundred_per_cent(tmp_path):
    charts = [Bars("busy", "%", {"1": 48.0, "2": 12.0}), Bars("speed", "rows/s", {"1": 48.0, "2": 12.0})]
    page = report(Run("title", "verdict", {}, [], {}, charts), tmp_path)
    assert re.findall(r'<div style="width:([\d.]+)%', page) == ["48.0", "12.0", "100.0", "25.0"]
