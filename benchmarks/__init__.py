"""Stoker beside its peers, on the same files in the same run. See docs/performance.md."""
