"""Bounding boxes, as `x0, y0, x1, y1` in pixels, and where a crop takes them."""

from typing import Any

import numpy as np

from stoker.columns.arrays import Array
from stoker.columns.pixels.crops import Crop
from stoker.columns.pixels.opening import BadImage


def read_boxes(value: Any) -> Array:
    """Return one row's boxes as n × 4. They may come as that, or one after another on one axis."""
    if value is None or np.ma.is_masked(value):
        raise BadImage("is null; for an image without boxes, give an empty list, as fill_null can")
    try:
        boxes = np.asarray(list(value) if getattr(value, "dtype", None) == np.dtype(object) else value)
    except ValueError:  # the boxes differ in length
        boxes = np.array(None)
    is_shaped = boxes.shape[1:] == (4,) or (boxes.ndim == 1 and len(boxes) % 4 == 0)
    if boxes.size and (boxes.dtype.kind not in "iuf" or not is_shaped):
        raise BadImage(f"is {value!r:.200}; it must be a list of boxes, each of four numbers: x0, y0, x1, y1")
    boxes = boxes.astype(np.float64).reshape(-1, 4)
    is_sound = np.isfinite(boxes).all(axis=1) & (boxes[:, 2:] >= boxes[:, :2]).all(axis=1)
    if not is_sound.all():
        raise BadImage(
            f"has the box {boxes[~is_sound][0].tolist()}, which is not x0, y0, x1, y1 with x0 <= x1 and y0 <= y1; "
            "if it is x, y, width, height, as COCO's are, add x and y to the last two in a map"
        )
    return boxes


def moved_boxes(boxes: Array, crop: Crop) -> Array:
    """Return the boxes in the result's pixels. They are clipped, so one that lies outside it has no area."""
    (rows, columns), (height, width) = crop.box, crop.size
    corners = (boxes.reshape(-1, 2, 2) - (columns.start, rows.start)) * (width / columns.length, height / rows.length)
    corners = np.minimum(np.maximum(corners, 0), (width, height))
    if crop.flip:
        corners[:, :, 0] = width - corners[:, ::-1, 0]
    return corners.reshape(-1, 4).astype(np.float32)
