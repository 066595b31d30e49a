"""Plots as inline SVG. Steps are summed into a fixed number of columns, so a plot's size does not follow the run's."""

from collections.abc import Iterable, Sequence

import numpy as np

from stoker.tools.report.record import Run, Seconds, Steps
from stoker.tools.report.words import duration, text, time_ticks

_WIDTH, _HEIGHT = 880, 220
_LEFT, _RIGHT, _TOP, _BOTTOM = 62, 856, 10, 194
_MOST_COLUMNS = 200


def shares(ranks: Sequence[Steps], edges: Seconds) -> tuple[Seconds, Seconds]:
    """Return the share of each stretch between edges that was wait and compute, as a mean over the ranks."""
    spent = np.zeros((2, len(edges) - 1))
    for steps in filter(len, ranks):
        began, fetched, ended = steps.edges()
        for total, starts, stops in ((spent[0], began, fetched), (spent[1], fetched, ended)):
            so_far = np.cumsum(stops - starts)
            times = np.column_stack([starts, stops]).ravel()
            total += np.diff(np.interp(edges, times, np.column_stack([so_far - (stops - starts), so_far]).ravel()))
    wait, compute = (spent / np.diff(edges) / max(len(ranks), 1)).clip(0, 1)
    return wait, compute


def _edges(run: Run) -> Seconds:
    """Return the columns' edges, from 0.

    A column spans a few steps, or it would show only where in a step it happened to fall.
    """
    first, last = run.span()
    most = max(map(len, run.ranks))
    return np.linspace(0, last - first, (_MOST_COLUMNS if most < 30 else min(max(most // 4, 30), _MOST_COLUMNS)) + 1)


def _from_zero(run: Run) -> list[Steps]:
    first = run.span()[0]
    return [Steps(steps.start - first, steps.wait, steps.compute) for steps in run.ranks]


def time_shares(run: Run) -> str:
    edges = _edges(run)
    wait, compute = shares(_from_zero(run), edges)
    areas = _area("wait", edges, np.minimum(wait + compute, 1)) + _area("compute", edges, compute)
    tips = (f"{one:.0%} waiting, {other:.0%} computing" for one, other in zip(wait, compute, strict=True))
    levels = [(at / 4, f"{at / 4:.0%}") for at in range(5)]
    return _frame("The share of time spent waiting and computing", edges, levels, areas, tips)


def step_times(run: Run) -> str:
    edges = _edges(run)
    counts, waits, computes, longest = np.zeros((4, len(edges) - 1))
    for steps in _from_zero(run):
        columns = np.minimum(edges.searchsorted(steps.start, "right") - 1, len(counts) - 1)
        for total, weights in ((counts, None), (waits, steps.wait), (computes, steps.compute)):
            total += np.bincount(columns, weights, len(total))
        np.maximum.at(longest, columns, steps.wait)
    # A column in which no step began shows the step that was going on.
    latest = np.maximum.accumulate(np.where(counts > 0, np.arange(len(counts)), 0))
    waits, computes, longest = (waits[latest] / counts[latest], computes[latest] / counts[latest], longest[latest])
    # A few long waits, as the first often is, would flatten the rest.
    usual = float(np.quantile(np.maximum(waits, computes), 0.9)) or float(longest.max())
    ticks = time_ticks(max(min(max(longest.max(), computes.max()), 4 * usual), 1e-6), 4)
    top = ticks[-1][0]
    lines = _area("longest", edges, longest / top) + _line("compute", edges, computes / top) * bool(computes.any())
    tips = (
        f"mean wait {duration(wait)}, longest {duration(most)}, mean compute {duration(compute)}"
        for wait, most, compute in zip(waits, longest, computes, strict=True)
    )
    levels = [(value / top, label) for value, label in ticks]
    return _frame("The time that a step takes", edges, levels, lines + _line("wait", edges, waits / top), tips)


def _x(times: Seconds, end: float) -> Seconds:
    return _LEFT + times / end * (_RIGHT - _LEFT)


def _y(share: float) -> float:
    return _BOTTOM - min(share, 1) * (_BOTTOM - _TOP)


def _stairs(edges: Seconds, heights: Seconds) -> str:
    return "".join(f"V{_y(height):.1f}H{x:.1f}" for height, x in zip(heights, _x(edges[1:], edges[-1]), strict=True))


def _area(kind: str, edges: Seconds, heights: Seconds) -> str:
    return f'<path class="area {kind}" d="M{_LEFT},{_BOTTOM}{_stairs(edges, heights)}V{_BOTTOM}Z"/>'


def _line(kind: str, edges: Seconds, heights: Seconds) -> str:
    return f'<path class="line {kind}" d="M{_LEFT},{_y(heights[0]):.1f}{_stairs(edges, heights)}"/>'


def _frame(label: str, edges: Seconds, levels: Sequence[tuple[float, str]], marks: str, tips: Iterable[str]) -> str:
    end, parts = float(edges[-1]), list[str]()
    for share, name in levels:
        parts.append(f'<path class="grid" d="M{_LEFT},{_y(share):.1f}H{_RIGHT}"/>')
        parts.append(f'<text x="{_LEFT - 8}" y="{_y(share) + 4:.1f}" text-anchor="end">{text(name)}</text>')
    for time, name in time_ticks(end, 8):
        if time <= end * (1 + 1e-9):
            x = float(_x(np.array(time), end))
            parts.append(f'<path class="grid" d="M{x:.1f},{_BOTTOM}v5"/>')
            parts.append(f'<text x="{x:.1f}" y="{_BOTTOM + 20}" text-anchor="middle">{text(name)}</text>')
    parts.append(marks)
    width = (_RIGHT - _LEFT) / (len(edges) - 1)
    for x, time, tip in zip(_x(edges, end), edges, tips, strict=False):
        box = f'x="{x:.1f}" y="{_TOP}" width="{width:.1f}" height="{_BOTTOM - _TOP}"'
        parts.append(f'<rect class="tip" {box}><title>At {duration(time)}: {text(tip)}</title></rect>')
    svg = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{label}">{"".join(parts)}</svg>'
    return f'<div class="plot">{svg}</div>'
