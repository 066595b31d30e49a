"""One HTML file, with no script and nothing to fetch."""

import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from stoker.messages import counted
from stoker.tools.report import plots
from stoker.tools.report.record import Bars, Run
from stoker.tools.report.words import duration, number, text

_MOST_RANKS = 16
_STYLE = """
:root{color-scheme:light dark;--page:#fff;--ink:#1c2128;--soft:#59636e;--rule:#d9dee4;--panel:#f4f6f8;
--wait:#e08214;--compute:#2f6fb7;--bar:#8a97a6;--good:#1a7f37;--bad:#cf222e}
@media(prefers-color-scheme:dark){:root{--page:#14171c;--ink:#e6e9ed;--soft:#9aa4b0;--rule:#333b45;--panel:#1e232a;
--wait:#f0a04b;--compute:#5a9be0;--bar:#6b7785;--good:#3fb950;--bad:#f85149}}
body{margin:0 auto;padding:28px 20px 48px;max-width:880px;background:var(--page);color:var(--ink);
font:15px/1.5 system-ui,sans-serif;overflow-wrap:anywhere}
h1{font-size:22px;margin:0 0 14px}h2{font-size:16px;margin:30px 0 2px}
.note{color:var(--soft);margin:0 0 8px;font-size:14px}
.verdict,.warning,.advice{background:var(--panel);border-left:4px solid var(--compute);padding:12px 16px;
margin:0 0 10px}
.verdict{font-size:17px}.passed{border-color:var(--good)}.failed{border-color:var(--bad)}
.warning,.inconclusive{border-color:var(--wait)}.warning,.advice{padding:8px 16px}
.advice{border-color:var(--rule)}
table{border-collapse:collapse;width:100%}th{text-align:left;font-weight:400;vertical-align:top;width:28%}
th,td{padding:3px 12px 3px 0}.facts th{color:var(--soft)}.facts td{white-space:pre-wrap}
.facts tr+tr{border-top:1px solid var(--rule)}
.bars td:last-child{text-align:right;white-space:nowrap;width:16%;padding-right:0;font-variant-numeric:tabular-nums}
.bars div{height:14px;background:var(--bar)}.marked div{background:var(--compute)}.marked>*{font-weight:600}
.plot{overflow-x:auto}svg{display:block;width:100%;min-width:560px}text{fill:var(--soft);font-size:12px}
.wait{--mark:var(--wait)}.compute{--mark:var(--compute)}.longest{--mark:var(--wait);opacity:.3}
.area{fill:var(--mark)}.line{fill:none;stroke:var(--mark);stroke-width:1.8}.grid{stroke:var(--rule)}
.tip{fill:transparent}.tip:hover{fill:var(--ink);opacity:.15}
i{display:inline-block;width:11px;height:11px;margin:0 5px 0 14px;background:var(--mark)}i:first-child{margin-left:0}
"""


def write_report(run: Run, path: str | os.PathLike[str]) -> None:
    Path(path).write_text("\n".join(_page(run)) + "\n", encoding="utf-8")


def _page(run: Run) -> Iterator[str]:
    yield '<!doctype html><html lang="en"><head><meta charset="utf-8">'
    yield """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
    yield '<meta name="viewport" content="width=device-width,initial-scale=1">'
    yield f"<title>{text(run.title)}</title><style>{_STYLE}</style></head><body><h1>{text(run.title)}</h1>"
    mood = " inconclusive" if run.inconclusive else "" if run.passed is None else " passed" if run.passed else " failed"
    yield f'<p class="verdict{mood}">{text(run.verdict)}</p>'
    yield from (f'<p class="advice">{text(advice)}</p>' for advice in run.advice)
    yield from (f'<p class="warning">{text(warning)}</p>' for warning in run.warnings)
    for chart in run.key_charts:
        yield from _bars(chart)
    yield from _table("What was measured", run.figures)
    yield from _over_time(run)
    if any(run.stages.values()):
        slowest = max(run.stages, key=run.stages.__getitem__)
        yield from _bars(Bars("Stages", "s", run.stages, slowest, "The time in each, summed over all workers."))
    if len(run.ranks) > 1:
        yield from _bars(_by_rank(run))
    for chart in run.charts:
        yield from _bars(chart)
    yield from _table("The run", run.facts)
    yield "</body></html>"


def _table(title: str, facts: Mapping[str, str]) -> Iterator[str]:
    if facts:
        yield f'<h2>{title}</h2><table class="facts">'
        yield from (f"<tr><th>{text(name)}</th><td>{text(fact)}</td></tr>" for name, fact in facts.items())
        yield "</table>"


def _over_time(run: Run) -> Iterator[str]:
    yield "<h2>Wait and compute over time</h2>"
    first, last = run.span()
    if last - first < 1e-9:
        yield '<p class="note">No steps were timed.</p>'
        return
    ranks = f", as a mean over {len(run.ranks):,} ranks" * (len(run.ranks) > 1)
    yield f'<p class="note">{counted(sum(map(len, run.ranks)), "step")} in {duration(last - first)}{ranks}.</p>'
    yield _legend(wait="waiting for a batch", compute="computing")
    yield plots.time_shares(run)
    longest = max(steps.wait.max(initial=0) for steps in run.ranks)
    yield f'<h2>Time of a step</h2><p class="note">The longest wait of all took {duration(longest)}.</p>'
    yield _legend(wait="mean wait", longest="longest wait, up to the top of the plot", compute="mean compute")
    yield plots.step_times(run)


def _legend(**marks: str) -> str:
    return '<p class="note">' + "".join(f'<i class="{kind}"></i>{name}' for kind, name in marks.items()) + "</p>"


def _by_rank(run: Run) -> Bars:
    waits = [float(steps.wait.sum()) for steps in run.ranks]
    worst = sorted(range(len(waits)), key=waits.__getitem__, reverse=True)[:_MOST_RANKS]
    note = f"The {_MOST_RANKS} of {len(waits):,} that waited longest." * (len(waits) > _MOST_RANKS)
    return Bars("Wait by rank", "s", {f"rank {rank}": waits[rank] for rank in sorted(worst)}, f"rank {worst[0]}", note)


def _bars(chart: Bars) -> Iterator[str]:
    yield f"<h2>{text(chart.title)}</h2>" + f'<p class="note">{text(chart.note)}</p>' * bool(chart.note)
    yield '<table class="bars">'
    most = max(filter(math.isfinite, [*chart.values.values(), 100 * (chart.unit == "%")]))
    for name, value in chart.values.items():
        share = value / most if 0 < value <= most else 0
        amount = duration(value) if chart.unit == "s" else f"{number(value)} {chart.unit}"
        row = '<tr class="marked">' if name == chart.marked else "<tr>"
        yield f'{row}<th>{text(name)}</th><td><div style="width:{share:.1%}"></div></td><td>{text(amount)}</td></tr>'
    yield "</table>"
