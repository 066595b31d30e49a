"""What no text file may exceed."""

LONGEST_ROW = 64 << 20
MOST_COLUMNS = 100_000
# Levels of lists and objects in a row of JSON.
DEEPEST = 64
