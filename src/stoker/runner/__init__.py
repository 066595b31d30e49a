"""The one runner: it runs jobs ahead, here or in other processes, and returns them in order."""
