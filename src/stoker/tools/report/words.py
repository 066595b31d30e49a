"""Numbers and names as a report shows them."""

import html
import math
import re

_UNSHOWABLE = re.compile("[\0-\x08\x0b-\x1f\x7f\ud800-\udfff]")


def plain(words: object) -> str:
    """Spell out control characters, and the bytes of a file's name that are not UTF-8."""
    return _UNSHOWABLE.sub(lambda match: ascii(match[0])[1:-1], str(words))


def text(words: object) -> str:
    return html.escape(plain(words))


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:.3g}"


def duration(seconds: float) -> str:
    unit, scale = time_unit(seconds)
    return f"{number(seconds / scale)} {unit}"


def time_unit(seconds: float) -> tuple[str, float]:
    units = ("h", 3600.0, 3 * 3600), ("min", 60.0, 600), ("s", 1.0, 1), ("ms", 1e-3, 1e-3), ("µs", 1e-6, 1e-300)
    return next(((unit, scale) for unit, scale, least in units if seconds >= least), ("s", 1.0))


def time_ticks(most: float, count: int) -> list[tuple[float, str]]:
    """Return about so many round times, from 0 to at least `most`, and their labels."""
    unit, scale = time_unit(most)
    rough = most / scale / count
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    return [(at * step * scale, f"{at * step:g} {unit}") for at in range(math.ceil(most / scale / step - 1e-9) + 1)]
