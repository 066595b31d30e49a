"""Text to shards of tokens, for `stoker tokenize`."""
