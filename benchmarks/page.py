"""Writes results into docs/performance.md with its chart, benchmarks/targets.md and the README."""

import re
from pathlib import Path

from benchmarks import headlines
from benchmarks.harness import Figure, number

ROOT = Path(__file__).parent.parent
DOCS = ROOT / "docs"
MARK = "<!-- `make bench` writes all that follows. -->"
CHARTED = ["rows", "small", "cold", "tokens", "ragged", "hdf5", "zarr", "parquet", "sqlite", "tfrecord"]
SHOWN = [
    *CHARTED,
    *("images", "segmentation", "audio", "patches", "episodes", "cells"),
    *("wide", "categories", "packed", "sorted", "prepare", "on_the_fly", "lance", "plugin", "plumbing"),
    *("map", "mix", "postgres", "tables", "cloud", "stores", "tokenize", "lengths", "mixing", "step"),
    *("startup", "memory", "scale", "defaults", "dropin", "mindspore", "dlio", "trainers", "ray"),
]


def measured(about, figures):
    lines = (f"| {figure.name} | {figure.text} |\n" for figure in figures)
    return f"{about}\n\n| | Measured |\n|---|--:|\n{''.join(lines)}"


def judged(figures):
    """Return a table of the figures that have a target or an aim."""
    lines = []
    for figure in figures:
        if figure.target or figure.aim is not None:
            text = figure.text if figure.met else f"**{figure.text}, missed**"
            aim = "" if figure.aim is None else figure.with_unit(figure.aim)
            lines.append(f"| {figure.name} | {text} | {figure.target} | {aim} |\n")
    return f"| | Measured | Must reach | Aim |\n|---|--:|--:|--:|\n{''.join(lines)}" if lines else "It has no target.\n"


def replace_sections(page, texts):
    """Give these workloads new sections below the page's mark, and keep those of the others."""
    head, _, rest = page.read_text().partition(MARK)
    preface, *old = re.split(r"(?=\n### )", rest)
    sections = {text.split()[1]: text for text in old}
    unmeasured = {name: "This has not been measured yet.\n" for name in SHOWN if name not in sections}
    sections |= {name: f"\n### {name}\n\n{text}" for name, text in (unmeasured | texts).items()}
    page.write_text(head + MARK + preface + "".join(sections[name] for name in SHOWN))


def save(plot, name):
    """The same figures give the same file."""
    import matplotlib

    with matplotlib.rc_context({"svg.hashsalt": "", "svg.fonttype": "none"}):
        plot.savefig(DOCS / name, metadata={"Date": None, "Creator": None})


def colour(name):
    return "#e8590c" if "Stoker" in name or "TokenReader" in name else "#ced4da" if "limit" in name else "#5c7080"


def draw(figures):
    from matplotlib.figure import Figure as Plot

    speeds = {name: [one for one in figures[name] if one.unit.endswith("/s")] for name in CHARTED}
    heights = [len(some) + 1 for some in speeds.values()]
    plot = Plot(figsize=(8, 0.19 * sum(heights) + 1.5), layout="constrained")
    for axes, (name, some) in zip(plot.subplots(len(speeds), height_ratios=heights), speeds.items(), strict=True):
        some.sort(key=lambda one: one.value)
        names, values = [one.name for one in some], [one.value for one in some]
        axes.bar_label(axes.barh(names, values, color=list(map(colour, names))), map(number, values), padding=3, size=8)
        axes.set_title(f"{name}, {some[0].unit}", loc="left", size=9, weight="bold")
        axes.set(xticks=[], xlim=(0, 1.1 * values[-1]), frame_on=False)
        axes.tick_params(length=0, labelsize=8)
    save(plot, "performance.svg")


def write(results):
    """Rewrite the sections of the workloads that have results, and the chart and the README once all of theirs have."""
    figures = {name: [Figure(**fields) for fields in result["figures"]] for name, result in results.items()}
    tables = {name: measured(results[name]["about"], some) for name, some in figures.items()}
    replace_sections(DOCS / "performance.md", tables)
    replace_sections(ROOT / "benchmarks" / "targets.md", {name: judged(some) for name, some in figures.items()})
    if figures.keys() >= set(CHARTED):
        draw(figures)
    if figures.keys() >= headlines.QUOTED:
        headlines.write(ROOT / "README.md", figures)
