"""Decoding images in the loader's threads. Needs the extra `images`."""

from collections.abc import Sequence
from numbers import Real
from typing import Any, Literal

from stoker import arguments, messages
from stoker.columns.pixels.picture import libraries
from stoker.dataset.dataset import Dataset, view_of
from stoker.sources.image_folder import Images
from stoker.views.decode import Decoded, Decoder
from stoker.views.layout import leaves
from stoker.views.user_code import Step
from stoker.views.view import View

__all__ = ["Decode", "classes"]


class Decode(Step):
    """Given to `Dataset.map`, turns a column of encoded images into upright RGB: uint8, batch × height × width × 3.

    `size` is a side, or (height, width). Without it each image keeps its own, and a `Loader` pads them.
    `crop` is how an image comes to that size:

    - "center" resizes it to cover `size`, or its shorter side to `resize`, and keeps the middle.
    - "random" resizes a random box: `scale` bounds its share of the area, and `ratio` its width over its height.
    - None stretches the whole image.

    `flip` mirrors half of the images, at random. An image of more than `max_pixels` is a `DataError`.
    """

    def __init__(
        self,
        column: str = "image",
        *,
        size: int | Sequence[int] | None = None,
        crop: Literal["center", "random"] | None = "center",
        flip: bool = False,
        resize: int | None = None,
        scale: tuple[float, float] | None = None,
        ratio: tuple[float, float] | None = None,
        max_pixels: int = 80_000_000,
    ) -> None:
        arguments.column_names("column", [column])
        arguments.one_of("crop", crop, ("center", "random", None))
        arguments.one_of("flip", flip, (False, True))
        sides = None if size is None else _sides(size)
        if sides is None and (crop == "random" or resize is not None):
            raise ValueError(f"{'resize' if resize is not None else 'a random crop'} needs a size, such as size=224")
        for name, value, kind in (("resize", resize, "center"), ("scale", scale, "random"), ("ratio", ratio, "random")):
            if value is not None and crop != kind:
                raise ValueError(f"{name} is for crop={kind!r}, and crop is {crop!r}; change one or the other")
        self._decoder = Decoder(
            column,
            sides,
            crop,
            bool(flip),
            None if resize is None or sides is None else arguments.integer("resize", resize, max(sides)),
            (0.08, 1.0) if scale is None else _bounds("scale", scale, 1),
            (3 / 4, 4 / 3) if ratio is None else _bounds("ratio", ratio, 1000),
            arguments.integer("max_pixels", max_pixels, 1),
        )
        libraries()

    def after(self, child: View) -> View:
        return Decoded(child, self._decoder)

    def __repr__(self) -> str:
        given = self._decoder
        return f"Decode({given.column!r}, size={given.size}, crop={given.crop!r}, flip={given.flip})"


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
