"""From an encoded image, its masks and its boxes to arrays: decoding, choosing a crop, and resampling it."""
