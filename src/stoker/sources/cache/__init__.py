"""The files of `Dataset.cache`: NPY arrays and a manifest. docs/cache.md gives the format."""
