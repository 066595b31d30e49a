"""What `stoker profile` and `stoker bench` write about a run: a page of plots, and a trace."""

from stoker.tools.report.page import write_report
from stoker.tools.report.record import Bars, Run, Steps
from stoker.tools.report.trace import write_trace

__all__ = ["Bars", "Run", "Steps", "write_report", "write_trace"]
