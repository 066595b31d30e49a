"""Rows of a delimited file through Arrow's parser."""

from codecs import BOM_UTF8
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from pyarrow import compute, csv

from stoker.columns.arrays import Indices
from stoker.columns.schema import Batch, Field
from stoker.messages import counted
from stoker.sources.arrow.convert import ArrowArray, ArrowType, pa
from stoker.sources.text.csv_cells import FALSE, TRUE, Reading, arrow_type, convert, describe, has_infinity
from stoker.sources.text.csv_options import Options
from stoker.sources.text.csv_quotes import rows_of_several_lines
from stoker.sources.text.csv_rows import QUOTE_ADVICE, Dialect
from stoker.sources.text.index import Seen, Survey
from stoker.sources.text.parsers import column_of, reader_of, whole
from stoker.sources.text.plain import Misread

# The note of a file that has "" for a cell. Its writer tells an empty text from a missing one.
QUOTED_EMPTY = "quoted empty"
# With a column's position after them, the notes that it has a cell which may stand for a null, or an escape in one.
GAP, ESCAPE = "gap in", "escape in"


@dataclass
class Parser:
    dialect: Dialect
    names: Sequence[str]
    options: Options
    # The cells that are a missing text where they have no quotes.
    bare_nulls: Sequence[str] = ()

    def survey(self, data: bytes, starts: Indices, ends: Indices) -> Survey:
        missing = self.options.missing
        arrays = self._arrays(data, len(starts), dict.fromkeys(self.names, pa.string()), ".", missing, (starts, ends))
        survey = Survey(np.zeros(len(starts), np.int64), {}, {}, {})
        for name, cells in arrays.items():
            survey.kinds[name], weights, lengths = describe(cells, missing, self.dialect.spaced)
            survey.sizes[name] = slice(None), lengths
            np.add(survey.weights, weights, out=survey.weights)
        nulls = any(cells.null_count for cells in arrays.values())
        if nulls and self.dialect.has_quoted_empty(data, starts, ends):
            survey.notes[QUOTED_EMPTY] = Seen()
        escapes = self.dialect.escaped and b"\\" in data
        for position, (name, cells) in enumerate(arrays.items()):
            if cells.null_count or "spaced gap" in survey.kinds[name]:
                survey.notes[f"{GAP} {position}"] = Seen()
            if escapes and compute.match_substring_regex(cells, r'[\\"]').true_count:
                survey.notes[f"{ESCAPE} {position}"] = Seen()
        if not self.options.quote_given:
            typed = {
                at: [cell for cell in missing if cell or arrays[name].null_count]
                for at, (name, kinds) in enumerate(survey.kinds.items())
                if "text" not in kinds and kinds.keys() - {"rough"}
            }
            survey.notes.update(rows_of_several_lines(self.dialect, data, starts, ends, typed))
        return survey

    def decode(
        self, readings: Mapping[str, Reading], data: bytes, count: int, columns: Sequence[str], coded: frozenset[str]
    ) -> Batch:
        """A column that this file lacks is null."""
        own = set(self.names)
        stored = {name: readings[name] for name in columns if name in own}
        arrays = self._values(stored, data, count) if stored else {}
        arrays |= self._with_nulls({name: arrays[name] for name in stored if stored[name].dtype.hasobject}, data, count)
        absent = pa.nulls(count)
        return {
            name: column_of(arrays.get(name, absent), Field(readings[name].dtype), name in coded) for name in columns
        }

    def _values(self, readings: Mapping[str, Reading], data: bytes, count: int) -> dict[str, ArrowArray]:
        missing = self.options.missing
        decimal = next((reading.decimal for reading in readings.values() if reading.dtype.kind == "f"), ".")
        direct = {
            name: reading.direct and (reading.dtype.kind != "f" or reading.decimal == decimal)
            for name, reading in readings.items()
        }
        types = {name: arrow_type(readings[name].dtype) if direct[name] else pa.string() for name in readings}
        narrow = [name for name in readings if direct[name] and readings[name].dtype.char == "f"]
        arrays = None
        with suppress(pa.ArrowInvalid):
            arrays = self._arrays(data, count, types, decimal, None)
        # A cell may not fit the type that the user gave, and `convert` will say which.
        if arrays is None or any(has_infinity(arrays[name]) for name in narrow):
            direct = {name: reading.dtype.hasobject for name, reading in readings.items()}
            arrays = self._arrays(data, count, dict.fromkeys(readings, pa.string()), decimal, None)
        return {
            name: array if direct[name] else convert(name, array, readings[name], missing)
            for name, array in arrays.items()
        }

    def _with_nulls(self, texts: Mapping[str, ArrowArray], data: bytes, count: int) -> dict[str, ArrowArray]:
        """Return those columns of text that have missing cells, with nulls for them."""
        given = self.options.null_values
        if not texts or not (nulls := self.bare_nulls if given is None else given):
            return {}
        marks = pa.array(nulls, pa.string())
        found = {name: compute.is_in(array, marks) for name, array in texts.items()}
        found = {name: absent for name, absent in found.items() if absent.true_count}
        if given is None and found:  # Only the parser knows which cells had quotes.
            return self._arrays(data, count, dict.fromkeys(found, pa.string()), ".", nulls)
        return {name: compute.if_else(found[name], pa.nulls(count, pa.string()), texts[name]) for name in found}

    def _arrays(
        self,
        data: bytes,
        count: int,
        types: Mapping[str, ArrowType],
        decimal: str,
        text_nulls: Sequence[str] | None,
        rows: tuple[Indices, Indices] | None = None,
    ) -> dict[str, ArrowArray]:
        """Most bytes need no tidying, so Arrow is given them as they are first. `rows` are given by the first pass."""
        converting = csv.ConvertOptions(
            check_utf8=False,
            column_types=types,
            include_columns=list(types),
            null_values=text_nulls or self.options.missing,
            strings_can_be_null=text_nulls is not None,
            quoted_strings_can_be_null=text_nulls is None or rows is not None,
            true_values=TRUE,
            false_values=FALSE,
            decimal_point=decimal,
        )
        # The first pass measures backslashes as they are written, so that blocks do not depend on what those mean.
        parse = partial(self._parse, converting, rows is None)
        table = None
        with suppress(pa.ArrowInvalid):
            table = parse(data)
        if table is None or table.num_rows != count:
            starts, ends = rows or self.dialect.split(data, True)[:2]
            if rows:
                self._check_widths(data, starts, ends)
            table = parse(self.dialect.tidy(data, starts, ends))
        arrays = dict(zip(types, map(whole, table.columns), strict=True))
        if self.dialect.spaced:
            arrays |= {name: compute.ascii_trim(arrays[name], " ") for name in types if types[name] == pa.string()}
        return arrays

    def _parse(self, converting: Any, backslashes: bool, data: bytes) -> Any:
        dialect = self.dialect
        data = dialect.unspaced(dialect.unescaped(data, backslashes))
        if data.startswith(BOM_UTF8):  # Arrow would drop the mark.
            data = BOM_UTF8 + data
        reading = csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=self.names)
        parsing = csv.ParseOptions(
            delimiter=dialect.delimiter,
            quote_char=dialect.quote or False,
            newlines_in_values=True,
            ignore_empty_lines=not dialect.keeps_empty_lines,
        )
        return csv.read_csv(reader_of(data), reading, parsing, converting)

    def _check_widths(self, data: bytes, starts: Indices, ends: Indices) -> None:
        dialect, widths = self.dialect, self.dialect.widths(data, starts, ends)
        odd = np.flatnonzero(widths > dialect.width if dialect.fill_rows else widths != dialect.width)
        if len(odd):
            start, width = int(starts[odd[0]]), int(widths[odd[0]])
            shown = data[start : min(ends[odd[0]], start + 60)].decode(errors="replace")
            fix = (
                f"put quotes around a cell that holds {dialect.delimiter!r}, pass delimiter= if that is another, or "
                "pass skip_rows= if the table begins here"
            )
            if width < dialect.width:
                fix = (
                    "mend it if it is cut short, pass skip_footer= if it is a note below the table, or pass "
                    "fill_rows=True if empty cells are left off the ends of rows"
                )
            if len(data[start : ends[odd[0]]].splitlines()) > 1:
                fix = f"it spans lines, so if a quote in it is stray, {QUOTE_ADVICE}; otherwise {fix}"
            raise Misread(start, f"has {counted(width, 'cell')}, and the table has {dialect.width}: {shown!r}; {fix}")
