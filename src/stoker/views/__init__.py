"""The lazy tree of a dataset. A view describes rows and reads those it is asked for."""
