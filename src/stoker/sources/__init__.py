"""Bytes to columns: a module for each format, and detection."""
