"""Progress on standard error: a bar in a terminal, and otherwise a line every few seconds."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import click

_LINE_INTERVAL_SECONDS = 10


@contextmanager
def show_progress(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yield a function that adds its argument to the number of completed units, out of `total`."""
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.markup import escape
        from rich.progress import Progress

        with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
            task = bar.add_task(escape(label), total=total)
            yield lambda count: bar.advance(task, count)
        return
    completed = 0
    last_line_time = time.monotonic()

    def advance_progress(count: int) -> None:
        nonlocal completed, last_line_time
        completed += count
        if time.monotonic() - last_line_time > _LINE_INTERVAL_SECONDS:
            click.echo(f"{label}: {completed / total:.0%}", err=True)
            last_line_time = time.monotonic()

    yield advance_progress
