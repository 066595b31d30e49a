"""Everyday table work: a look at the first rows, statistics of columns, and splits by class or by group."""
