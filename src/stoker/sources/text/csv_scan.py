"""The first pass over a delimited file."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict

from stoker.columns.convert import position_name
from stoker.errors import DataError
from stoker.messages import counted, size_text
from stoker.sources.text.csv_options import Options
from stoker.sources.text.csv_parser import Parser
from stoker.sources.text.csv_rows import QUOTE_ADVICE, Dialect
from stoker.sources.text.csv_sample import sample
from stoker.sources.text.csv_top import read_top
from stoker.sources.text.index import Scan
from stoker.sources.text.limits import LONGEST_ROW
from stoker.sources.text.plain import Plain

_HEAD_BYTES, _TAIL_BYTES, _TOTAL_BYTES = 128 << 10, 1 << 20, 4096
_TOTAL = re.compile(r"(?:grand )?(?:totals?|sum|summe|gesamt|totale|totaal):?", re.IGNORECASE)


def begin(options: Options, plain: Plain) -> Scan:
    path, start, size, stop = plain.file.path, plain.start, _HEAD_BYTES, _stop(plain, options.skip_footer or 0)
    while True:
        head = plain.read(start, max(min(size, stop - start), 0))
        if top := read_top(path, head, start + size >= stop or size > LONGEST_ROW, options):
            break
        size = min(8 * size, LONGEST_ROW + 1)
    if start + size < stop and top.start == len(head):
        raise DataError(
            f"{path} begins with a row of over {size_text(LONGEST_ROW)}, which is the limit; check the format"
        )
    plain.require_utf8(head[: top.start], start)
    if options.skip_footer is None:
        _refuse_total(plain, start + top.start, stop, top.dialect)
    written = top.names
    if options.names is not None:
        if len(options.names) != len(written):
            raise ValueError(f"names has {counted(len(options.names), 'name')}, and {path} has {len(written)} columns")
        written = list(options.names)
    names = _distinct(written)
    unnamed = [name for name, given in zip(names, written, strict=True) if not given]
    facts: dict[str, object] = {"dialect": asdict(top.dialect), "names": names, "unnamed": unnamed}
    facts |= {"header": top.header, "assumed": top.assumed, "first": top.first}
    # Each column of a chunk or a block costs some calls, so those of a wide table are larger.
    chunk, block = min(max(len(names) << 14, 2 << 20), 16 << 20), min(max(len(names) << 12, 512 << 10), 4 << 20)
    survey = Parser(top.dialect, names, options).survey
    return Scan(plain, start + top.start, stop, top.dialect.split, survey, facts, chunk, block, QUOTE_ADVICE)


def _stop(plain: Plain, footer: int) -> int:
    """Return where the rows end: before the footer, and before the Ctrl-Z that DOS programs end a file with."""
    start = max(plain.size - (_TAIL_BYTES if footer else 16), 0)
    tail = re.sub(rb"\x1a[\r\n]*\Z", b"", plain.read(start, _TAIL_BYTES))
    if not footer:
        return start + len(tail)
    lines = tail.rstrip(b"\r\n ,;\t").splitlines(keepends=True)
    if start and len(lines) <= footer:
        raise ValueError(f"skip_footer={footer} is over the last {size_text(_TAIL_BYTES)} of {plain.file.path}")
    return start + sum(map(len, lines[:-footer]))


def _refuse_total(plain: Plain, start: int, stop: int, dialect: Dialect) -> None:
    """A row of sums would be read as one more row, and nothing would show it."""
    start = max(start, stop - _TOTAL_BYTES)
    lines = plain.read(start, stop - start).rstrip(f" \r\n{dialect.delimiter}".encode()).splitlines()
    rows = sample(b"\n".join(lines[-3:]).decode("latin-1"), 0, True, dialect.delimiter, dialect.quote)
    totals = [bool(_TOTAL.fullmatch(row.cells[0])) and 0 < row.values == row.filled - 1 for row in rows]
    if totals[-1:] == [True] and 1 == sum(totals) < len(totals):
        raise DataError(
            f"the last row of {plain.file.path} begins with {rows[-1].cells[0]!r}, and may be the sum of the others; "
            "pass skip_footer=1 to leave it out, or skip_footer=0 to keep it"
        )


def _distinct(written: Sequence[str]) -> list[str]:
    names: list[str] = []
    taken, uses = set(written), Counter[str]()
    for position, given in enumerate(written):
        name = base = given or position_name(position)
        while name in taken and (uses[base] or not given):
            uses[base] = max(uses[base], 1) + 1
            name = f"{base}_{uses[base]}"
        uses[base] = max(uses[base], 1)
        taken.add(name)
        names.append(name)
    return names
