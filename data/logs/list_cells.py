"""Splits the cells of a column that holds several values in each, such as genres or tags."""

import ast
import json
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

_BRACKETED = re.compile(r"\s*(\[.*\]|\{.*\})\s*", re.DOTALL)
# An element as Python, NumPy, R, Spark or PostgreSQL prints it: in single quotes, in double quotes, or bare.
_ELEMENT = re.compile(r"""'((?:[^'\\]|\\.)*)'|"((?:[^"\\]|\\.)*)"|([^,\s][^,]*)""")
_ESCAPE = re.compile(r"\\(['\"\\])")
_HTML_ENTITY = re.compile(r"&#?\w+;")


def split_cells(cells: Sequence[str]) -> list[list[str]]:
    """Return the values in each of a column's distinct `cells`.

    The spellings are lists in brackets, and values between `|` or `;`. A line break, a comma or a slash is a
    separator only if the column shows that the parts are values of one kind: `Acme, Inc.` stays one value.
    """
    if any(cell.startswith('c("') and cell.endswith(")") for cell in cells):
        return [_parse_r_vector(cell) for cell in cells]
    if 2 * sum(bool(_BRACKETED.fullmatch(cell)) for cell in cells) >= len(cells):
        return [_parse_list(cell.strip()) if _BRACKETED.fullmatch(cell) else [cell] for cell in cells]
    for separator in "|;\n,/":
        if any(separator in _HTML_ENTITY.sub("", cell) for cell in cells if separator in cell):
            lists = [[part.strip() for part in cell.split(separator) if part.strip()] for cell in cells]
            if separator in "|;" or _has_interchangeable_parts(lists):
                return lists
    return [[cell] for cell in cells]


def detect_lists(cells: Sequence[str]) -> list[list[str]] | None:
    """Return the result of `split_cells`, or None if the distinct `cells` are single values, such as titles.

    Without brackets, at least half of the cells must consist of values that other cells have too.
    """
    lists = split_cells(cells)
    if all(map(_BRACKETED.fullmatch, cells)):
        return lists
    counts = Counter(value for values in lists for value in set(values))
    shared_count = sum(all(counts[value] > 1 for value in values) for values in lists)
    return lists if 2 * shared_count >= len(cells) else None


def _parse_list(cell: str) -> list[str]:
    # `literal_eval` would concatenate the elements of ['a' 'b'], so it only reads lists of records.
    for parse in (json.loads, ast.literal_eval) if cell.startswith("[{") else (json.loads,):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            if isinstance(elements := parse(cell), list):
                return [_format_element(element) for element in elements if element is not None]
    values = (
        _ESCAPE.sub(r"\1", single or double) or bare.strip()
        for single, double, bare in _ELEMENT.findall(cell[1:-1])
    )
    return [value for value in values if value]


def _parse_r_vector(cell: str) -> list[str]:
    """R writes a vector of one element without `c()`, and an empty one as `character(0)`."""
    if cell.startswith("c("):
        return _parse_list(f"[{cell[2:-1]}]")
    return [] if cell == "character(0)" else [cell.strip('"')]


def _format_element(element: Any) -> str:
    return str(element.get("name", element) if isinstance(element, dict) else element)


def _has_interchangeable_parts(lists: Sequence[list[str]]) -> bool:
    """Return whether a part occurs both first and later, or both alone and in a list, or parts recombine."""
    positions: dict[str, set[int]] = defaultdict(set)
    for parts in lists:
        for index, part in enumerate(parts):
            positions[part].add(index if len(parts) > 1 else -1)
    return len(positions) < len(lists) or any(len(indices) > 1 for indices in positions.values())
