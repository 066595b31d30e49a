"""Decoding images in the loader's threads. Needs the extra `images`."""

from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any, Literal

import numpy as np

from stoker import arguments, messages
from stoker.columns.pixels.colours import Channels, Jitter, Normalization
from stoker.columns.pixels.decoder import Decoder
from stoker.columns.pixels.opening import libraries
from stoker.dataset.dataset import Dataset, view_of
from stoker.sources.image_folder import Images
from stoker.views.decode import Decoded
from stoker.views.layout import leaves
from stoker.views.user_code import Step
from stoker.views.view import View

__all__ = ["Decode", "classes"]


class Decode(Step):
    """Given to `Dataset.map`, turns a column of encoded images into upright RGB: uint8, batch × height × width × 3.

        pairs = stoker.open({"image": "images", "mask": "masks"})
        data = pairs.map(Decode(masks=["mask"], size=512, crop="random", flip=True, mean=0.5, std=0.25, layout="NCHW"))

    `size` is a side, or (height, width). `crop` is how an image comes to that size:

    - "center" resizes it to cover `size`, or its shorter side to `resize`, and keeps the middle.
    - "random" resizes a random box: `scale` bounds its share of the area, and `ratio` its width over its height.
    - None stretches the whole image.

    Without `size` each image keeps its shape, and a `Loader` pads them. `resize` and `max_size` then bound its shorter
    and its longer side. `multiple_of` pads both sides to a multiple, and adds `<column>_mask`, which is true for real
    pixels. `flip` mirrors half of the images, at random.

    `masks` names columns of class numbers, which become int64, and `boxes` a column of `x0, y0, x1, y1` in pixels,
    which become float32. They get their image's crop and flip.

    `jitter` changes colours at random, as torchvision's `ColorJitter` does. It is one strength, or (brightness,
    contrast, saturation), with a hue or without. `mean` and `std` are on a scale of 0 to 1, and give float32.
    `layout="NCHW"` puts channels first. An image of more than `max_pixels` is a `DataError`.

    `upright=False` ignores EXIF's orientation, and `upright=True` says that masks and boxes were drawn on the upright
    image. With neither, images are turned, and a mask or boxes that could be meant either way are a `DataError`.
    """

    def __init__(
        self,
        column: str = "image",
        *,
        masks: str | Iterable[str] | None = None,
        boxes: str | None = None,
        size: int | Sequence[int] | None = None,
        crop: Literal["center", "random"] | None = "center",
        flip: bool = False,
        resize: int | None = None,
        max_size: int | None = None,
        multiple_of: int | None = None,
        scale: tuple[float, float] | None = None,
        ratio: tuple[float, float] | None = None,
        jitter: float | Sequence[float] | None = None,
        mean: float | Sequence[float] | None = None,
        std: float | Sequence[float] | None = None,
        layout: Literal["NHWC", "NCHW"] = "NHWC",
        upright: bool | None = None,
        max_pixels: int = 80_000_000,
    ) -> None:
        arguments.column_names("column", [column])
        if not isinstance(boxes, str | None):
            raise TypeError(f'boxes must be the name of one column, as in boxes="boxes", not {boxes!r}')
        arguments.one_of("crop", crop, ("center", "random", None))
        arguments.one_of("flip", flip, (False, True))
        arguments.one_of("layout", layout, ("NHWC", "NCHW"))
        arguments.one_of("upright", upright, (None, False, True))
        sides = None if size is None else _sides(size)
        if sides is None and crop == "random":
            raise ValueError("a random crop needs a size, such as size=224")
        for name, value, kind in (("resize", resize, "center"), ("scale", scale, "random"), ("ratio", ratio, "random")):
            if value is not None and crop != kind and (name != "resize" or sides is not None):
                raise ValueError(f"{name} is for crop={kind!r}, and crop is {crop!r}; change one or the other")
        if max_size is not None and (resize is None or sides is not None):
            raise ValueError("max_size goes with resize and without size, as in Decode(resize=800, max_size=1333)")
        self._decoder = Decoder(
            column,
            sides,
            crop,
            bool(flip),
            None if resize is None else arguments.integer("resize", resize, max(sides or [1])),
            (0.08, 1.0) if scale is None else _bounds("scale", scale, 1),
            (3 / 4, 4 / 3) if ratio is None else _bounds("ratio", ratio, 1000),
            arguments.integer("max_pixels", max_pixels, 1),
            masks=() if masks is None else arguments.column_names("masks", masks),
            boxes=boxes,
            jitter=_jitter(jitter),
            normalization=_normalization(mean, std),
            layout=layout,
            max_size=None if max_size is None else arguments.integer("max_size", max_size, resize),
            multiple_of=None if multiple_of is None else arguments.integer("multiple_of", multiple_of, 1),
            upright=None if upright is None else bool(upright),
        )
        if twice := arguments.repeats(self._decoder.inputs):
            raise ValueError(f"column {twice[0]!r} is named twice among the image, masks and boxes; name it once")
        libraries()

    def after(self, child: View) -> View:
        return Decoded(child, self._decoder)

    def __repr__(self) -> str:
        given = self._decoder
        masks = f", masks={list(given.masks)}" if given.masks else ""
        boxes = f", boxes={given.boxes!r}" if given.boxes else ""
        return f"Decode({given.column!r}{masks}{boxes}, size={given.size}, crop={given.crop!r}, flip={given.flip})"


def classes(dataset: Dataset) -> list[str]:
    """The names of the classes in a dataset that was made from folders of images. A label is a position among them."""
    sources = (leaf.source for leaf in leaves(view_of(dataset)))
    found = list(dict.fromkeys(source.classes for source in sources if isinstance(source, Images) and source.classes))
    if not found:
        raise ValueError("the dataset has no classes; they come from stoker.open on a folder with a folder for each")
    if len(found) > 1:
        raise ValueError(
            f"one part of the dataset has the classes {messages.listing(found[0])} and another has "
            f"{messages.listing(found[1])}, so their labels disagree; open them with the same classes=[...]"
        )
    return list(found[0])


def _sides(size: Any) -> tuple[int, int]:
    if not isinstance(size, tuple | list):
        size = size, size
    if len(size) != 2:
        raise ValueError(f"size must be one side or (height, width), not {size!r}")
    return arguments.integer("size", size[0], 1), arguments.integer("size", size[1], 1)


def _bounds(name: str, value: Any, most: float) -> tuple[float, float]:
    if not isinstance(value, tuple | list) or len(value) != 2 or not all(isinstance(end, Real) for end in value):
        raise TypeError(f"{name} must be two numbers, the least and the most, not {value!r}")
    low, high = map(float, value)
    if not 0 < low <= high <= most:
        raise ValueError(f"{name} must be (least, most) with 0 < least <= most <= {most}, not {value!r}")
    return low, high


def _numbers(name: str, value: Any, counts: tuple[int, ...], form: str) -> tuple[float, ...]:
    """Return several numbers, from a list or an array of them. One alone stands for three."""
    given = value.tolist() if hasattr(value, "tolist") else value
    items = list(given) if isinstance(given, tuple | list) else [given]
    items = items * 3 if len(items) == 1 else items
    if len(items) not in counts or not all(isinstance(item, Real) and not isinstance(item, bool) for item in items):
        raise TypeError(f"{name} must be {form}, not {value!r}")
    return tuple(map(float, items))


def _jitter(value: Any) -> Jitter | None:
    if value is None:
        return None
    jitter = Jitter(*_numbers("jitter", value, (3, 4), "a number, or (brightness, contrast, saturation[, hue])"))
    if not all(0 <= strength <= 255 for strength in jitter) or jitter.hue > 0.5:
        raise ValueError(f"jitter must have strengths from 0 to 255, and a hue from 0 to 0.5, not {value!r}")
    return jitter if any(jitter) else None


def _normalization(mean: Any, std: Any) -> Normalization | None:
    if mean is None and std is None:
        return None
    centres, spreads = _channels("mean", 0 if mean is None else mean), _channels("std", 1 if std is None else std)
    if min(spreads) < np.finfo(np.float32).tiny:
        raise ValueError(f"std must be above 0, not {std!r}")
    return Normalization.of(centres, spreads)


def _channels(name: str, value: Any) -> Channels:
    channels = _numbers(name, value, (3,), "a number, or one each for red, green and blue")
    if not all(0 <= level <= 1 for level in channels):
        raise ValueError(f"{name} is on a scale of 0 to 1, and got {value!r}; divide levels of 0 to 255 by 255")
    return channels
