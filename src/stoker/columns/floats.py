"""Telling ordinary rounding to float32 from the loss of a value."""

import numpy as np

from stoker.columns.arrays import Array

# From here on, float32 cannot tell every whole number from the next.
WHOLE_IN_FLOAT32 = 2**24


def lost_values(exact: Array, narrow: Array) -> Array:
    """Mark the times and counts that have collapsed in `narrow`, and the values that have become 0."""
    lost: Array = (narrow != exact) & ((np.abs(exact) >= WHOLE_IN_FLOAT32) | (narrow == 0))
    return lost
