"""`Dataset`, and the tree of lazy views behind it."""
