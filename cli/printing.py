"""Prints results as JSON or as tables. Text from input files is printed literally, never as markup."""

import re
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import click
import msgspec
import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from explorank.data.diagnostics import Diagnostic

if TYPE_CHECKING:
    from explorank.evaluation.comparison.results import Interval

_ALTERNATIVES_LABELS = {
    "all": "all (every available item in the market)",
    "unrated": "unrated (every available item that the user has not chosen before)",
    "logged": "logged (each event's choice_set)",
    "average": "average (one item with the market's mean features)",
}
_MAX_FEATURES_SHOWN = 30


def encode_json(content: Any) -> bytes:
    """Return indented JSON. NumPy values become plain ones, and NaN and infinity become null."""
    return msgspec.json.format(msgspec.json.encode(content, enc_hook=_convert_numpy_value), indent=2)


def print_json(content: Any) -> None:
    """Print `encode_json(content)`."""
    click.echo(encode_json(content))


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], left: int = 1) -> None:
    """Print a table with its first `left` columns left-aligned. Cells are never truncated or wrapped."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, padding=(0, 1, 0, 0))
    for index, name in enumerate(header):
        table.add_column(Text(name), justify="left" if index < left else "right", no_wrap=True)
    for row in rows:
        table.add_row(*(Text(replace_unprintable(cell)) for cell in row))
    click.echo()
    Console(file=sys.stdout, width=1000, highlight=False).print(table)


def print_warnings(warnings: Iterable[Diagnostic | str]) -> None:
    """Print each warning on its own line."""
    if lines := [f"Note: {replace_unprintable(str(warning))}" for warning in warnings]:
        click.echo("\n" + "\n".join(lines))


def print_features(names: Sequence[str]) -> None:
    """Print the features in use. Those that encode one column, such as `genre=Drama`, are counted."""
    counts = Counter(re.split("[=:]", name)[0] for name in names)
    columns = [column if count == 1 else f"{column} ({count:,})" for column, count in counts.items()]
    features = ", ".join(columns[:_MAX_FEATURES_SHOWN]) or "none"
    if len(columns) > _MAX_FEATURES_SHOWN:
        features += f" and {len(columns) - _MAX_FEATURES_SHOWN:,} more"
    click.echo(replace_unprintable(f"Features: {features}."))


def _convert_numpy_value(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    raise NotImplementedError(f"cannot encode a {type(value).__name__} as JSON")


def print_alternatives(alternatives: str | int) -> None:
    """Print the candidates against which each choice was scored."""
    pool = "other available items"
    if isinstance(alternatives, str):
        pool = "available items, without those that the user has chosen before"
    sampled = f"{alternatives} (sampled uniformly from the {pool})"
    click.echo(f"Alternatives: {_ALTERNATIVES_LABELS.get(str(alternatives), sampled)}.")


def print_rating_range(bounds: Interval | None) -> None:
    """Print the lowest and the highest rating."""
    click.echo("Ratings: none." if bounds is None else f"Ratings: from {bounds[0]:g} to {bounds[1]:g}.")


def format_number(value: float | None, format_spec: str = "z.4f") -> str:
    """Format `value`, or return an empty string for None."""
    return "" if value is None else format(value, format_spec)


def format_interval(interval: Interval | None, format_spec: str = "z.4f") -> str:
    """Format both ends of `interval`, or return an empty string for None."""
    return "" if interval is None else " to ".join(format(end, format_spec) for end in interval)


def replace_unprintable(text: str) -> str:
    """Keep input text from sending escape sequences to the terminal."""
    return "".join(character if character.isprintable() else "?" for character in text)
