"""From a plan to finished batches: the tasks that the engine runs for a `Loader`."""
