"""Running jobs ahead of the training loop, and returning their results in order."""
