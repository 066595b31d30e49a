"""Writes the figures of docs/performance.md, and draws its chart."""

import re
from pathlib import Path

from benchmarks.harness import Figure, number

DOCS = Path(__file__).parent.parent / "docs"
MARK = "<!-- `make bench` writes all that follows. -->"
CHARTED = ["rows", "small", "cold", "tokens", "ragged", "hdf5", "zarr", "parquet", "sqlite", "tfrecord"]
SHOWN = [
    *CHARTED,
    *("wide", "categories", "packed", "sorted", "prepare", "on_the_fly", "lance", "plugin", "plumbing"),
    *("map", "mix", "postgres", "tables", "images", "cloud", "stores", "tokenize", "lengths", "mixing", "step"),
    *("startup", "memory", "defaults", "dropin", "mindspore", "dlio", "trainers", "ray"),
]


def line(figure):
    measured = figure.text if figure.met else f"**{figure.text}, missed**"
    aim = "" if figure.aim is None else figure.with_unit(figure.aim)
    return f"| {figure.name} | {measured} | {figure.target} | {aim} |\n"


def section(name, about, figures):
    head = "| | Measured | Must reach | Aim |\n|---|--:|--:|--:|\n"
    return f"\n### {name}\n\n{about}\n\n{head}{''.join(map(line, figures))}"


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
    """Rewrite the sections of the workloads that have results, and the chart once all of its own have."""
    figures = {name: [Figure(**fields) for fields in result["figures"]] for name, result in results.items()}
    if figures.keys() >= set(CHARTED):
        draw(figures)
    page = DOCS / "performance.md"
    head, _, rest = page.read_text().partition(MARK)
    chart, *old = re.split(r"(?=\n### )", rest)
    sections = {text.split()[1]: text for text in old}
    sections |= {name: section(name, results[name]["about"], figures[name]) for name in results}
    page.write_text(head + MARK + chart + "".join(sections.get(name, "") for name in SHOWN))
