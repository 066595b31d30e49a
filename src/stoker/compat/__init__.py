"""The interfaces of other loaders, as thin layers on the same engine."""
