"""From a plan to batches: jobs, executors, windows and buffers."""
