"""Recognises columns of identifiers, which are no features, and ids that a conversion to floats changed."""

import re
from collections.abc import Container, Iterable

import numpy as np
import pandas as pd

from explorank.data.database import split_column_name
from explorank.data.logs.table import SourceTable

_IDENTIFIER_NAME = re.compile(
    r"(.* )?(u?u?ids?|guid|identifier|(zip|post|bar|stock|product|item)?code|zip)( \d+)?|id .*"
    r"|(.* )?(isbn|issn|ean|upc|gtin|sku|asin)( .*)?"
    r"|(item|product|article|part|serial|model|invoice|order|row|record|catalog(ue)?) ?(no|nr|num|number|key)"
)
_INDEX_NAME = re.compile(r"index|idx|level 0|row ?(names?|index)|no|nr|pk|key|\d*")
_WORD_ENDING_IN_ID = re.compile(
    r"(.* )?((max|min)?bid|grid|mid|void)"
    r"|.*(paid|acid|valid|[ql]uid|solid|humid|lipid|(centr|ster|thyr|n)oid)"
)


def is_identifier(table: SourceTable, name: str) -> bool:
    """Whether a column's name or its first values mark it as other ids, or as a saved row index."""
    words = " ".join(split_column_name(name))
    if _IDENTIFIER_NAME.fullmatch(words):
        return True
    cells = [cell for cell in table.read_sample(name).tolist() if isinstance(cell, str)]
    if not cells or not all(map(str.isdecimal, cells)):
        return False
    if any(len(cell) > 4 and cell[0] == "0" for cell in cells) or all(map(_is_barcode, cells)):
        return True
    if len(set(cells)) < len(cells):
        return False
    if (words.endswith("id") and not _WORD_ENDING_IN_ID.fullmatch(words)) or (
        _INDEX_NAME.fullmatch(words) and not name.isdigit()
    ):
        return True
    if name == "_c0":  # Spark's name for the unnamed index of a data frame
        return True
    # A saved index is the first column. Elsewhere, 0, 1, 2, … may be the positions of a bandit's arms.
    numbers = np.array(list(map(float, cells)))
    is_row_number = len(numbers) > 2 and float(numbers[0]) <= 1 and bool((np.diff(numbers) == 1).all())
    return is_row_number and name == table.column_names[0]


def find_float_id(ids: Iterable[str], known_ids: Container[str]) -> tuple[str, str] | None:
    """Return one of `ids` that is not in `known_ids`, and a known id that differs only by `.0`, if any."""
    for unknown_id in ids:
        if unknown_id not in known_ids:
            integer = re.sub(r"[.,]0+$", "", unknown_id)
            for known_id in (integer, f"{integer}.0"):
                if known_id in known_ids and integer.removeprefix("-").isdigit():
                    return unknown_id, known_id
    return None


def describe_float_id(unknown_id: str, known_id: str, known_label: str) -> str:
    """Return the problem and the hint for a result of `find_float_id`."""
    return (
        f"{unknown_id!r} is written {known_id!r} in {known_label}, so a spreadsheet or a data frame turned "
        "the ids into floats; save them as text or as integers"
    )


def reject_float_ids(
    table: SourceTable, name: str, ids: pd.Index, *, known_ids: pd.Index, label: str
) -> None:
    """Reject the column `name` if one of its `ids` matches an id of the table `label` only as a number."""
    if len(known_ids) and (pair := find_float_id(ids[~ids.isin(known_ids)], known_ids)):
        cells = pd.Series(table.read_text(name))
        has_id = cells.str.contains(rf"(?:^|[\[\s,\"']){re.escape(pair[0])}(?:$|[\]\s,\"'])", na=False)
        raise table.create_cell_error(has_id.argmax(), name, describe_float_id(*pair, label))


def _is_barcode(digits: str) -> bool:
    """Whether `digits` is an EAN-13, such as an ISBN, or a UPC with a valid check digit."""
    checksum = sum(int(digit) * (1 + 2 * (index % 2)) for index, digit in enumerate(reversed(digits)))
    return len(digits) in (12, 13) and checksum % 10 == 0 and not digits.endswith("000")
