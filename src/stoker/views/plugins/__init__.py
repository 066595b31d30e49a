"""Datasets that are read by a `FormatReader` of the user's."""
