"""Loading datasets of unknown length: filtering, mixing and packing on the fly.

`supply` reads and transforms each part a chunk at a time, `pools` makes batches of the chunks, and `state` says
what a rank has left. `pipeline` and `planner` give those to a loader.
"""
