"""The settings of a decoding, and the one draw that a row's image, masks and boxes share."""

from dataclasses import MISSING, dataclass, fields
from typing import Any

import numpy as np

from stoker.columns.pixels import colours, crops
from stoker.columns.pixels.colours import Change, Jitter, Normalization
from stoker.columns.pixels.crops import Crop, Size
from stoker.columns.pixels.opening import require_within


@dataclass(frozen=True)
class Decoder:
    """The arguments of `stoker.images.Decode`, checked."""

    column: str
    size: Size | None
    crop: str | None
    flip: bool
    resize: int | None
    scale: tuple[float, float]
    ratio: tuple[float, float]
    max_pixels: int
    masks: tuple[str, ...] = ()
    boxes: str | None = None
    jitter: Jitter | None = None
    normalization: Normalization | None = None
    layout: str = "NHWC"
    max_size: int | None = None
    multiple_of: int | None = None
    upright: bool | None = None

    def __repr__(self) -> str:
        """Return what caches are named by. Defaults are left out, so that a new setting renames none."""
        values = ((field, getattr(self, field.name)) for field in fields(self))
        shown = (f"{one.name}={value!r}" for one, value in values if one.default is MISSING or value != one.default)
        return f"Decoder({', '.join(shown)})"

    @property
    def is_random(self) -> bool:
        return self.flip or self.crop == "random" or self.jitter is not None

    @property
    def inputs(self) -> list[str]:
        """The columns that it replaces."""
        return [self.column, *self.masks, *([] if self.boxes is None else [self.boxes])]

    @property
    def real_pixels(self) -> str | None:
        """The column that it adds to tell images from their padding, if it pads them."""
        return None if self.multiple_of is None else f"{self.column}_mask"

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(np.uint8 if self.normalization is None else np.float32)

    def image_shape(self, size: Size) -> tuple[int, int, int]:
        return (3, *size) if self.layout == "NCHW" else (*size, 3)

    def padded(self, size: Size) -> Size:
        multiple = self.multiple_of or 1
        return size[0] + -size[0] % multiple, size[1] + -size[1] % multiple

    def __call__(self, image: Size, generator: "np.random.Generator | None") -> tuple[Crop, list[Change]]:
        """Return one row's crop and its changes of colour. Those are drawn last, so that they never move the crop."""
        coin, *draws = [1.0] if generator is None else generator.random(1 + crops.DRAWS).tolist()
        crop = self._crop(image, draws, self.flip and coin < 0.5)
        if self.jitter is None or generator is None:
            return crop, []
        return crop, self.jitter.changes(generator.random(colours.DRAWS).tolist())

    def _crop(self, image: Size, draws: list[float], flip: bool) -> Crop:
        if self.size is None:
            size = image if self.resize is None else crops.resized(image, self.resize, self.max_size)
            require_within(size, self.max_pixels, "would be resized to")
            return Crop(crops.whole(image), size, flip)
        if self.crop == "random":
            return Crop(crops.random_crop(image, self.scale, self.ratio, draws), self.size, flip, cut_first=True)
        box = crops.whole(image) if self.crop is None else crops.center_crop(image, self.size, self.resize)
        return Crop(box, self.size, flip)
