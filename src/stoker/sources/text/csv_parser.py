"""Rows of a delimited file through Arrow's parser."""

from codecs import BOM_UTF8
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from pyarrow import compute, csv

from stoker.columns.arrays import Indices
from stoker.columns.schema import Batch, Field
from stoker.messages import counted
from stoker.sources.arrow.convert import ArrowArray, ArrowType, pa, to_column
from stoker.sources.text.csv_cells import FALSE, TRUE, Reading, arrow_type, convert, describe, has_infinity
from stoker.sources.text.csv_options import Options
from stoker.sources.text.csv_quotes import rows_of_several_lines
from stoker.sources.text.csv_rows import QUOTE_ADVICE, Dialect
from stoker.sources.text.index import Survey
from stoker.sources.text.parsers import reader_of, whole
from stoker.sources.text.plain import Misread


@dataclass
class Parser:
    dialect: Dialect
    names: Sequence[str]
    options: Options

    def survey(self, data: bytes, starts: Indices, ends: Indices) -> Survey:
        arrays = self._arrays(data, len(starts), dict.fromkeys(self.names, pa.string()), ".", True, (starts, ends))
        survey = Survey(np.zeros(len(starts), np.int64), {}, {}, {})
        for name, cells in arrays.items():
            survey.kinds[name], weights, lengths = describe(cells, self.options.missing)
            survey.sizes[name] = slice(None), lengths
            np.add(survey.weights, weights, out=survey.weights)
        if not self.options.quote_given:
            typed = {
                at: [cell for cell in self.options.missing if cell or arrays[name].null_count]
                for at, (name, kinds) in enumerate(survey.kinds.items())
                if "text" not in kinds and kinds.keys() - {"rough"}
            }
            survey.notes.update(rows_of_several_lines(self.dialect, data, starts, ends, typed))
        return survey

    def decode(self, readings: Mapping[str, Reading], data: bytes, count: int, columns: Sequence[str]) -> Batch:
        floats = [readings[name].decimal for name in columns if readings[name].dtype.kind == "f"]
        decimal = floats[0] if floats else "."
        direct = {
            name: reading.direct and (reading.dtype.kind != "f" or reading.decimal == decimal)
            for name, reading in ((name, readings[name]) for name in columns)
        }
        types = {name: arrow_type(readings[name].dtype) if direct[name] else pa.string() for name in columns}
        nulls = self.options.null_values is not None
        arrays = None
        with suppress(pa.ArrowInvalid):
            arrays = self._arrays(data, count, types, decimal, False)
        # A cell may not fit the type that the user gave, and `convert` will say which.
        if arrays is None or any(array.type == pa.float32() and has_infinity(array) for array in arrays.values()):
            direct = {name: readings[name].dtype.hasobject for name in columns}
            arrays = self._arrays(data, count, dict.fromkeys(columns, pa.string()), decimal, False)
        batch: Batch = {}
        for name, array in arrays.items():
            if not direct[name]:
                array = convert(name, array, readings[name], self.options.missing)
            elif nulls and readings[name].dtype.hasobject:
                absent = compute.is_in(array, pa.array(self.options.null_values, pa.string()))
                array = compute.if_else(absent, pa.nulls(len(array), array.type), array)
            batch[name] = to_column(array, Field(readings[name].dtype))
        return batch

    def _arrays(
        self,
        data: bytes,
        count: int,
        types: Mapping[str, ArrowType],
        decimal: str,
        nulls: bool,
        rows: tuple[Indices, Indices] | None = None,
    ) -> dict[str, ArrowArray]:
        """Most bytes need no tidying, so Arrow is given them as they are first."""
        table = None
        with suppress(pa.ArrowInvalid):
            table = self._parse(data, types, decimal, nulls)
        if table is None or table.num_rows != count:
            starts, ends = rows or self.dialect.split(data, True)[:2]
            if rows:
                self._check_widths(data, starts, ends)
            table = self._parse(self.dialect.tidy(data, starts, ends), types, decimal, nulls)
        arrays = dict(zip(types, map(whole, table.columns), strict=True))
        if self.dialect.spaced:
            arrays |= {name: compute.ascii_trim(arrays[name], " ") for name in types if types[name] == pa.string()}
        return arrays

    def _parse(self, data: bytes, types: Mapping[str, ArrowType], decimal: str, nulls: bool) -> Any:
        dialect = self.dialect
        data = dialect.unspaced(b"\n" + data if data.startswith(BOM_UTF8) else data)  # Arrow would drop the mark
        reading = csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=self.names)
        parsing = csv.ParseOptions(
            delimiter=dialect.delimiter, quote_char=dialect.quote or False, newlines_in_values=True
        )
        converting = csv.ConvertOptions(
            check_utf8=False,
            column_types=types,
            include_columns=list(types),
            null_values=self.options.missing,
            strings_can_be_null=nulls,
            true_values=TRUE,
            false_values=FALSE,
            decimal_point=decimal,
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
