"""The pipeline and the planner that suit a loader's options."""

from stoker.engine.options import Options
from stoker.engine.pipeline import Pipeline
from stoker.engine.planner import Planner
from stoker.order.cursor import Cursor
from stoker.views.flows import flow_in
from stoker.views.stream import stream_in


def pipeline_for(options: Options, cursor: Cursor) -> Pipeline:
    root = options.builder.root
    if flow_in(root) is not None or (stream_in(root) is not None and options.fitting is not None):
        from stoker.engine.flows.pipeline import FlowPipeline

        return FlowPipeline(options, cursor)
    if stream_in(root) is not None:
        from stoker.engine.stream_jobs import StreamPipeline, StreamPlanner

        return StreamPipeline(options, StreamPlanner(options), cursor)
    if options.fitting is None:
        return Pipeline(options, Planner(options), cursor)
    from stoker.engine.group_planner import GroupPlanner

    return Pipeline(options, GroupPlanner(options), cursor)
