"""Tables and lines in text files."""
