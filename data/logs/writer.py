"""Writes data frames as CSV or Parquet, and model files as JSON."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import duckdb
import pandas as pd

from explorank.data.database import connect_duckdb, quote_identifier
from explorank.models.errors import InputError

_SPREADSHEET_FORMULA = r"^([=@\t\r]|[+-].*[^\d.])"


def write_table(frame: pd.DataFrame, path: str | os.PathLike[str]) -> None:
    """Write Parquet if `path` ends in `.parquet`, and otherwise CSV with spreadsheet formulas escaped."""
    database = connect_duckdb()
    table = database.from_df(frame)
    target = str(Path(path).absolute())
    try:
        if target.lower().endswith(".parquet"):
            table.write_parquet(target)
        else:
            columns = map(_build_csv_column_sql, table.columns, map(str, table.types), strict=True)
            table.select(", ".join(columns)).write_csv(target)
    except duckdb.IOException as error:
        raise InputError(f"cannot write {path}: {error}") from None


def write_model_file(file: Mapping[str, Any], path: str | os.PathLike[str]) -> None:
    """Write a model file with one top-level entry on each line."""
    lines = (f" {json.dumps(name)}: {json.dumps(value, ensure_ascii=False)}" for name, value in file.items())
    Path(path).write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


def _build_csv_column_sql(name: str, sql_type: str) -> str:
    column = quote_identifier(name)
    if sql_type.endswith("]"):
        return f"to_json({column}) AS {column}"
    if sql_type.startswith("TIMESTAMP"):
        return f"replace(strftime({column}, '%Y-%m-%dT%H:%M:%S.%fZ'), '.000000', '') AS {column}"
    if sql_type == "VARCHAR" or sql_type.startswith("ENUM"):
        return rf"regexp_replace({column}::VARCHAR, '{_SPREADSHEET_FORMULA}', '''\1') AS {column}"
    return column
