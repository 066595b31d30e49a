"""Small tables as text for a terminal, and as HTML for a notebook. The user's text is only ever text in both."""

import html
import shutil
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

_WIDEST_CELL, _MOST_ITEMS, _DEEPEST = 40, 6, 3
_GAP = "  "


class Grid(NamedTuple):
    """Lines of cells, all printable. If it is `labelled`, the first cell of each line names it."""

    headings: list[list[str]]
    lines: list[list[str]]
    note: str = ""
    labelled: bool = False


class Printable:
    def _grid(self) -> Grid:
        raise NotImplementedError

    def __repr__(self) -> str:
        grid = self._grid()
        return "\n\n".join([*_blocks(grid, shutil.get_terminal_size().columns), *filter(None, [grid.note])])

    def _repr_html_(self) -> str:
        grid = self._grid()
        head, body = (_html_lines(lines, tag) for lines, tag in ((grid.headings, "th"), (grid.lines, "td")))
        note = f"<p>{html.escape(grid.note)}</p>" if grid.note else ""
        # The classes keep Jupyter from typesetting what stands between two dollar signs.
        table = f'<table class="dataframe"><thead>{head}</thead><tbody>{body}</tbody></table>'
        return f'<div class="tex2jax_ignore mathjax_ignore">{table}{note}</div>'


def _html_lines(lines: list[list[str]], tag: str) -> str:
    return "".join(f"<tr>{''.join(f'<{tag}>{html.escape(text)}</{tag}>' for text in line)}</tr>" for line in lines)


def _blocks(grid: Grid, room: int) -> Iterator[str]:
    """Yield the columns, as many side by side as fit. A labelled grid stays in one piece."""
    from rich.cells import cell_len

    block: list[list[str]] = []
    used = 0
    for place, texts in enumerate(zip(*grid.headings, *grid.lines, strict=True)):
        width = max(map(cell_len, texts))
        if block and used + width > room and not grid.labelled:
            yield _side_by_side(block)
            block, used = [], 0
        pads = [" " * (width - cell_len(text)) for text in texts]
        is_left = (grid.labelled and not place) or any(text[:1] in "'\"[{b" for text in filter(None, texts[2:]))
        block.append([text + pad if is_left else pad + text for text, pad in zip(texts, pads, strict=True)])
        used += width + len(_GAP)
    yield _side_by_side(block)


def _side_by_side(columns: list[list[str]]) -> str:
    return "\n".join(_GAP.join(line).rstrip() for line in zip(*columns, strict=True))


def heading(name: str) -> str:
    return _printable(name)


def cell(value: Any) -> str:
    """Return a value in a few characters. Text has quotes, which tell it from a null and from a number."""
    text = _printable(_spelt(value, _DEEPEST))
    return text if len(text) <= _WIDEST_CELL else f"{text[: _WIDEST_CELL - 3]}..."


def _printable(text: str) -> str:
    """Spell out what a terminal would act on, such as escapes, line ends and changes of direction."""
    return text if text.isprintable() else "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _spelt(value: Any, depth: int) -> str:
    if value is None or value is np.ma.masked:
        return "null"
    if isinstance(value, str | bytes):
        return repr(value[:_WIDEST_CELL])
    if isinstance(value, float | np.floating):
        return "null" if value != value else format(value, ".0f" if 1e6 <= abs(float(value)) < 1e15 else ".6g")
    if isinstance(value, np.datetime64 | np.timedelta64) and np.isnat(value):
        return "null"
    if isinstance(value, Mapping):
        return f"{{{_listed((f'{key}: {_spelt(item, depth - 1)}' for key, item in value.items()), len(value), depth)}}}"
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim):
        return f"[{_listed((_spelt(item, depth - 1) for item in value), len(value), depth)}]"
    return str(value)


def _listed(items: Iterable[str], count: int, depth: int) -> str:
    shown = list(islice(items, _MOST_ITEMS if depth else 0))
    return ", ".join(shown + ["..."] * (count > len(shown)))
