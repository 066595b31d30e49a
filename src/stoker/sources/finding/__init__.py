"""Which files make a dataset: splits, missing shards, tables with a log, and files side by side."""
