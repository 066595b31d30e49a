"""Random changes of colour, by the rules of torchvision's ColorJitter, and normalization."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

# The place of a change in `Jitter`, and its factor.
Change: TypeAlias = tuple[int, float]
Channels: TypeAlias = tuple[float, ...]
# How many numbers `Jitter.changes` is given.
DRAWS = 8


class Jitter(NamedTuple):
    """How far each factor may lie from 1, and the hue's shift from 0. They are in the order of csrc/colours.h."""

    brightness: float
    contrast: float
    saturation: float
    hue: float = 0.0

    def changes(self, draws: Sequence[float]) -> list[Change]:
        """Return a factor for each that is not 0, in a random order. `draws` are uniform from 0 to 1."""
        bounds = [*((max(1 - reach, 0), 1 + reach) for reach in self[:3]), (-self.hue, self.hue)]
        factors = [low + (high - low) * draw for (low, high), draw in zip(bounds, draws[:4], strict=True)]
        return [(kind, factors[kind]) for kind in sorted(range(4), key=draws[4:].__getitem__) if self[kind]]


class Normalization(NamedTuple):
    """Each channel's level, from 0 to 255, is multiplied by its `scale`, and then its `shift` is added."""

    scale: Channels
    shift: Channels

    @staticmethod
    def of(mean: Channels, std: Channels) -> "Normalization":
        shift = tuple(-centre / spread for centre, spread in zip(mean, std, strict=True))
        return Normalization(tuple(1 / (255 * spread) for spread in std), shift)
