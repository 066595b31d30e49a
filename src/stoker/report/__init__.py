"""What `stoker profile` and `stoker bench` write about a run: a page of plots, and a trace."""

from stoker.report.page import write_report
from stoker.report.record import Bars, Run, Steps
from stoker.report.trace import write_trace

__all__ = ["Bars", "Run", "Steps", "write_report", "write_trace"]
