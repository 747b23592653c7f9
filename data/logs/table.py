"""Reads the columns of a user-supplied table as numbers, times and booleans, with checked casts."""

import re
from collections.abc import Collection
from datetime import tzinfo
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from duckdb.func import PythonUDFType

from explorank.data.database import quote_string
from explorank.data.logs import value_formats as formats
from explorank.data.logs.text_table import SAMPLE_ROW_COUNT, TextTable
from explorank.data.logs.time_units import build_interval_sql, find_time_units
from explorank.data.logs.time_zones import convert_to_utc, parse_time_zone, resolve_time_zones
from explorank.models.arrays import Floats, Mask
from explorank.models.fields import MAX_MAGNITUDE

_NUMERIC_TYPE = re.compile(r"U?(TINY|SMALL|BIG|HUGE)?INT(EGER)?|FLOAT|DOUBLE|DECIMAL\(.*\)|BOOLEAN")


class SourceTable(TextTable):
    """A table whose columns are parsed on request. Each column has one format."""

    def read_numbers(self, name: str) -> Floats:
        """Return the cells as finite numbers, with NaN for an empty cell."""
        numbers = self.fetch_floats(self._build_unchecked_number_sql(name))
        if (np.abs(numbers) > MAX_MAGNITUDE).any():
            self.build_number_sql(name)  # raises
        return numbers

    def build_number_sql(self, name: str) -> str:
        """Return the expression of `read_numbers`, with null for NaN."""
        value = f"nullif({self._build_unchecked_number_sql(name)}, 'nan'::DOUBLE)"
        problem = f"is too large; expected a magnitude of at most {MAX_MAGNITUDE:g}"
        self.reject_cells(name, f"abs({value}) > {MAX_MAGNITUDE}", problem)
        return value

    def read_times(self, name: str) -> tuple[Floats, bool]:
        """Return the times, NaN for an empty cell, and whether they are dates (as seconds since 1970)."""
        time, is_date = self.build_time_sql(name)
        return self.fetch_floats(time), is_date

    def build_time_sql(self, name: str) -> tuple[str, bool]:
        """Return the expression of `read_times`, with null for NaN, and whether the times are dates."""
        zone = parse_time_zone(self._spelling.timezone or "")
        column_type = self._get_type(name)
        if column_type.startswith(("TIMESTAMP", "DATE")):
            seconds = f"(epoch_us(c{self._get_index(name)}) / 1e6)"
            if zone and "ZONE" not in column_type:
                seconds = self._apply_time_zones(name, seconds, "NULL::VARCHAR", zone)
            return seconds, True
        cell = self.build_text_sql(name)
        # A dotted date, such as 13.03.2024, also resembles a number.
        is_number = rf"{formats.resembles_number('cell')} AND NOT regexp_matches(cell, '\d[.]\d\d?[.]\d')"
        is_date = f"NOT ({is_number}) OR {formats.parse_digit_date('cell')} IS NOT NULL"
        if not self._matches_most_cells(name, is_date) or (
            self._matches_most_cells(name, is_number)
            and len(self._find_time_units(f"try_cast({cell} AS DOUBLE)")) > 1
        ):
            return self._build_numeric_time_sql(name), False
        is_present = f"NOT {formats.is_missing(cell)}"
        if not zone:
            seconds = self._store_column(formats.parse_iso_date(cell), "DOUBLE")
            if not self.fetch_scalar(
                f"count(*) FILTER ({is_present})", f"FROM cells WHERE {seconds} IS NULL"
            ):
                return seconds, True
        local_time, zone_name = (
            self._store_column(part, "VARCHAR") for part in formats.split_time_zone(cell)
        )
        seconds = self._select_parser(
            name,
            [
                self._store_column(formats.parse_date(local_time, order), "DOUBLE")
                for order in self._date_orders
            ],
            if_invalid="is not a date; write it like 2024-03-01T18:30:00Z",
            if_ambiguous="may have its day or its month first; pass --dates day-first or --dates month-first",
        )
        return self._apply_time_zones(name, seconds, zone_name, zone), True

    def list_time_unit_rows(self, time: str) -> list[tuple[int, float]]:
        """Return the rows, with their values of the expression `time`, that decide `find_time_units`."""
        first_row = f"min(rowid) AS r, arg_min({time}, rowid) AS t"
        first_rows = f"SELECT {first_row} FROM cells GROUP BY {build_interval_sql(time)}"
        return list(
            self.fetch_scalar("list((r, t) ORDER BY r)", f"FROM ({first_rows}) WHERE t NOT NULL") or ()
        )

    def read_booleans(self, name: str) -> Mask:
        """Return the cells as booleans. An empty cell is false."""
        return np.asarray(self._fetch_column(self.build_boolean_sql(name)))

    def build_boolean_sql(self, name: str) -> str:
        """Return the expression of `read_booleans`."""
        cell = self.build_text_sql(name)
        value = self._store_column(formats.parse_boolean(cell), "BOOLEAN")
        self.reject_cells(
            name, f"{value} IS NULL AND NOT {formats.is_missing(cell)}", "is neither true nor false"
        )
        return f"coalesce({value}, false)"

    def read_frame(self, text: Collection[str] = ()) -> pd.DataFrame:
        """Return all columns: numeric ones as numbers unless named in `text`, and the others as strings."""
        text_names = {self.find_column(name): name for name in text}
        return pd.DataFrame(
            {
                text_names.get(name, name): self.read_numbers(name)
                if name not in text_names and self.is_numeric(name)
                else self.read_text(name)
                for name in self.column_names
            }
        )

    def is_numeric(self, name: str) -> bool:
        """Whether most non-empty cells resemble numbers, so that a typo in one is an error, not a label."""
        cell = self.build_text_sql(name)
        if self._has_numeric_type(name):
            return bool(self.fetch_scalar(f"count({cell})"))
        if self._is_plain_number_column(name):
            return True
        present = f"FILTER (NOT {formats.is_missing(cell)})"
        return bool(self.fetch_scalar(f"avg({formats.resembles_number(cell)}::INT) {present} >= 0.5"))

    def has_units(self, name: str) -> bool:
        """Whether most non-empty cells are numbers with a unit."""
        return not self._has_numeric_type(name) and self._matches_most_cells(name, formats.has_unit("cell"))

    def list_date_parsers(self, name: str) -> list[str]:
        """Return a date column's expression under each best-fitting day order, or else an empty list."""
        if self._has_numeric_type(name):
            return []
        local_time = formats.split_time_zone("cell")[0]
        is_date = " OR ".join(
            f"{formats.parse_date(local_time, order)} IS NOT NULL" for order in self._date_orders
        )
        if not self._matches_most_cells(name, is_date):
            return []
        cell = formats.split_time_zone(self.build_text_sql(name))[0]
        parsers = [
            self._store_column(formats.parse_date(cell, order), "DOUBLE") for order in self._date_orders
        ]
        counts = {parser: self.fetch_scalar(f"count({parser})") for parser in parsers}
        return [parser for parser, count in counts.items() if count == max(counts.values())]

    def _store_column(self, expression: str, sql_type: str) -> str:
        """Evaluate a slow `expression` once, and return the name of the column of `cells` that holds it."""
        if expression not in self._results:
            column = f"parsed{len(self._results)}"
            self.database.execute(
                f"""ALTER TABLE cells ADD COLUMN {column} {sql_type};
                ALTER TABLE cells ALTER {column} TYPE {sql_type} USING {expression}"""
            )
            self._results[expression] = column
        return str(self._results[expression])

    def _find_time_units(self, time: str) -> list[tuple[str, int, float]]:
        """Return each unit of the expression `time`, with its first row and that row's value."""
        rows = self.list_time_unit_rows(time)
        units = find_time_units(np.array([value for _, value in rows], np.float64))
        return [(unit, *rows[index]) for unit, index in units.items()]

    def _build_numeric_time_sql(self, name: str) -> str:
        is_rounded = r"regexp_full_match({}, '\d[.,]\d{{1,5}}E\+[1-9]\d')"
        if self._matches_most_cells(name, is_rounded.format("cell")):
            problem = "has lost digits, because a spreadsheet rounded it; export the times again in full"
            self.reject_cells(name, is_rounded.format(self.build_text_sql(name)), problem)
        time = self.build_number_sql(name)
        if len(units := self._find_time_units(time)) > 1:
            (first_unit, first_row, first_value), (unit, row, value) = units[:2]
            problem = (
                f"{value:.0f} is {unit}, and {first_value:.0f} in "
                f"{self._source.locate_row(first_row)} is {first_unit}; write all times in one unit"
            )
            raise self.create_cell_error(row, name, problem)
        return time

    def _apply_time_zones(self, name: str, local_time: str, label: str, default: tzinfo | None) -> str:
        """Return the expression that converts each time from its zone in `label`, or else from `default`."""
        labels = self.fetch_scalar(f"list(DISTINCT {label} ORDER BY {label}) FILTER ({label} NOT NULL)") or []
        if not (labels or default):
            return local_time
        days = self.fetch_scalar(f"list(DISTINCT floor({local_time} / 86400) * 86400)")
        zones = resolve_time_zones(labels, np.array(days or (), np.float64), default)
        if unknown := [quote_string(each) for each in labels if each not in zones]:
            self.reject_cells(
                name,
                f"{label} IN ({', '.join(unknown)})",
                "has an unknown or ambiguous time zone; pass the region that uses it, as in "
                "--timezone America/Chicago, or write offsets such as -05:00",
            )

        def convert_times(local_times: Any, zone_names: Any) -> Any:
            times: Floats = local_times.to_numpy().copy()
            names = pd.Series(zone_names.to_pylist(), dtype=object).fillna("")
            for zone_name, rows in names.groupby(names).indices.items():
                if zone := zones.get(str(zone_name), default):
                    times[rows] = convert_to_utc(times[rows], zone)
            return times

        function = f"to_utc_{self._get_index(name)}"
        if function not in self._results:
            self.database.create_function(
                function, convert_times, ["DOUBLE", "VARCHAR"], "DOUBLE", type=PythonUDFType.ARROW
            )
            self._results[function] = None
        return self._store_column(f"{function}({local_time}, coalesce({label}, ''))", "DOUBLE")

    @property
    def _date_orders(self) -> list[str]:
        return [self._spelling.dates] if self._spelling.dates else ["day-first", "month-first"]

    @cached_property
    def _has_decimal_points(self) -> bool:
        """Whether `1.234` is a fraction: it is ambiguous in a file that has a decimal comma anywhere."""
        if self._spelling.decimal or self._source.delimiter in (None, ","):
            return self._spelling.decimal != ","
        cells = (
            "(SELECT unnest(list_value(*COLUMNS('^c[0-9]+$'))) AS cell FROM cells) WHERE contains(cell, ',')"
        )
        query = f"SELECT 1 FROM {cells} AND {formats.requires_decimal_comma('cell')} LIMIT 1"
        return self.database.execute(query).fetchone() is None

    def _is_plain_number_column(self, name: str) -> bool:
        """Whether the column has numbers, and a cast reads all of its cells."""
        cell = self.build_text_sql(name)
        return bool(
            self.fetch_scalar(
                f"{formats.are_castable(cell)} AND bool_or(isfinite(try_cast({cell} AS DOUBLE)))"
            )
        )

    def _has_numeric_type(self, name: str) -> bool:
        return bool(_NUMERIC_TYPE.fullmatch(self._get_type(name)))

    def _matches_most_cells(self, name: str, condition: str) -> bool:
        """Whether the SQL `condition` on `cell` holds for at least half of the first non-empty cells."""
        cell = self.build_text_sql(name)
        sample = (
            f"SELECT {cell} AS cell FROM cells WHERE NOT {formats.is_missing(cell)} LIMIT {SAMPLE_ROW_COUNT}"
        )
        return bool(self.fetch_scalar(f"avg(({condition})::INT) >= 0.5", f"FROM ({sample})"))

    def _build_unchecked_number_sql(self, name: str) -> str:
        if self._has_numeric_type(name):
            return f"c{self._get_index(name)}::DOUBLE"
        cell = self.build_text_sql(name)
        if self._is_plain_number_column(name) and self._has_decimal_points:
            return f"{cell}::DOUBLE"
        symbol = formats.extract_unit_symbol(cell)
        if not self._matches_most_cells(name, f"{formats.extract_unit_symbol('cell')} != ''"):
            return self._build_plain_number_sql(name, cell)
        first = self.fetch_scalar(symbol, f"FROM cells WHERE {symbol} != '' LIMIT 1")
        problem = f"lacks the symbol {first} of the other cells; write the whole column in one unit"
        differs = f"NOT {formats.is_missing(cell)} AND {cell} != '0' AND {symbol} != '{first}'"
        self.reject_cells(name, differs, problem)
        number = self._build_plain_number_sql(name, formats.remove_unit_symbol(cell))
        return f"({number}) / 100" if first == "%" else number

    def _build_plain_number_sql(self, name: str, cell: str) -> str:
        missing = formats.is_missing(cell)
        cast = f"try_cast({cell} AS DOUBLE)"
        decimal = self._spelling.decimal
        all_castable = self.fetch_scalar(formats.are_castable(cell))
        if all_castable and self._has_decimal_points:
            return cast
        if self.fetch_scalar(f"bool_and({missing} OR lower({cell}) IN {formats.BOOLEAN_WORDS})"):
            return f"({formats.parse_boolean(cell)})::DOUBLE"
        if decimal is None and not all_castable and self._source.delimiter == ";":
            comma_parser = formats.parse_number(cell, ",")
            all_parsed = f"bool_and({missing} OR {comma_parser} IS NOT NULL)"
            if self.fetch_scalar(f"{all_parsed} AND bool_or(contains({cell}, ','))"):
                return comma_parser
        return self._select_parser(
            name,
            [formats.parse_number(cell, separator) for separator in decimal or ".,"],
            if_invalid="is not a number; correct it, or leave it empty",
            if_ambiguous="may have decimals or thousands; pass --decimal . or --decimal ,",
        )

    def _select_parser(self, name: str, parsers: list[str], *, if_invalid: str, if_ambiguous: str) -> str:
        """Return the SQL parser that accepts every non-empty cell. If two do, their values must agree."""
        present = f"NOT {formats.is_missing(self.build_text_sql(name))}"
        failure_counts = {
            parser: self.fetch_scalar(f"count(*) FILTER ({present} AND {parser} IS NULL)")
            for parser in parsers
        }
        best = min(parsers, key=failure_counts.__getitem__)
        if failure_counts[best]:
            self.reject_cells(name, f"{present} AND {best} IS NULL", if_invalid)
        for parser in parsers:
            if parser != best and not failure_counts[parser]:
                self.reject_cells(name, f"{best} != {parser}", if_ambiguous)
        return best

    def fetch_floats(self, expression: str) -> Floats:
        """Return the values of an expression, with NaN for null."""
        return np.asarray(self._fetch_column(f"coalesce({expression}, 'nan'::DOUBLE)"), np.float64)
