"""Columns, and operations on batches of them."""
