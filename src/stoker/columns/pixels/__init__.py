"""From an encoded image to uint8 RGB pixels: decoding, choosing a crop, and resampling it."""
