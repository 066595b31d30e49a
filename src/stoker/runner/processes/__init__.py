"""Worker processes: starting them, talking to them, and the memory that they share with the loader."""
