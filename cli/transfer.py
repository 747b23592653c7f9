"""`explorank import` and `explorank export`."""

import gc
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from explorank.cli.options import add_log_options, build_reader_arguments, users_option
from explorank.cli.progress import show_progress
from explorank.cli.store_options import STORE_OPTIONS, add_store_options, env_option, open_service

if TYPE_CHECKING:
    from explorank.data.diagnostics import Diagnostic
    from explorank.service.transfer.log_import import ImportSummary
    from explorank.service.transfer.restore import RestoreSummary

_GC_THRESHOLD = 200_000  # more containers than a batch has, so that collections find none of them


@click.command("import")
@add_log_options
@users_option
@env_option(
    "--rating-range", type=(float, float), metavar="LOW HIGH", help="Reject other ratings, now and later."
)
@add_store_options
def import_(rating_range: tuple[float, float] | None, **options: Any) -> None:
    """Store a log and its items in bulk, or restore an export.

    EVENTS is a log file, or a directory that `export` wrote; --items and --users work without it. The
    service may be running. Stored events are skipped, so run it again after a failure or with more events.
    """
    from explorank.data.export.manifest import is_export

    store_options = {name: options.pop(name) for name in STORE_OPTIONS}
    events = options["events"]
    if events is None and options["items"] is None and options["users"] is None:
        raise click.UsageError("Pass a file of events, --items or --users.")
    if events is not None and is_export(events):
        from explorank.service.transfer.restore import restore_export

        if sum(map(bool, options.values())) > 1 or options["missing_rating"] is not None:
            raise click.UsageError("An export is restored unchanged; omit the options for reading files.")
        with _run_in_bulk(), open_service(store_options, for_writing=True) as service:
            _print_restore_summary(restore_export(service, Path(events), show_progress))
    else:
        from explorank.service.transfer.log_import import import_log

        arguments = build_reader_arguments(**options)
        with _run_in_bulk(), open_service(store_options, for_writing=True) as service:
            _print_import_summary(
                import_log(service, rating_range=rating_range, progress=show_progress, **arguments)
            )


import_.params[0].required = False  # EVENTS
# The --rating-range above, which is also stored and has an environment variable, replaces the reader's.
import_.params.remove(next(parameter for parameter in import_.params if parameter.name == "rating_range"))


@click.command()
@click.option(
    "-o",
    "--output",
    required=True,
    type=click.Path(file_okay=False, path_type=Path),
    help="A new or empty directory.",
)
@add_store_options
def export(output: Path, **store_options: Any) -> None:
    """Export the whole store, for evaluate, fit, offpolicy and import."""
    from explorank.service.transfer.export import export_store

    data_directory = store_options["data_dir"]
    if not store_options["redis_url"] and not data_directory.is_dir():
        raise click.UsageError(f"There is no store in {data_directory}; pass --data-dir or --redis-url.")
    with _run_in_bulk(), open_service(store_options) as service:
        summary = export_store(service, output, show_progress)
    _print_warnings(summary.warnings)
    click.echo(
        f"Wrote {summary.event_count:,} events and {summary.decision_count:,} decisions of "
        f"{summary.user_count:,} users, and {summary.item_version_count:,} item versions, to {output}"
    )


@contextmanager
def _run_in_bulk() -> Iterator[None]:
    """Makes SIGTERM remove the temporary files, as Ctrl-C does, and garbage collections rare."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            stack.callback(
                signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler)
            )
        stack.callback(gc.set_threshold, *gc.get_threshold())
        gc.set_threshold(_GC_THRESHOLD)
        yield


def _print_restore_summary(summary: RestoreSummary) -> None:
    _print_warnings(summary.warnings)
    click.echo(
        f"Restored {summary.item_version_count:,} item versions, {summary.decision_count:,} decisions and "
        f"{summary.entry_count:,} entries of users' logs "
        f"({summary.entry_count - summary.new_entry_count:,} were already stored)."
    )


def _print_import_summary(summary: ImportSummary) -> None:
    from explorank.cli.printing import print_features

    _print_warnings(summary.warnings)
    if summary.item_count:
        click.echo(
            f"Items: {summary.item_count:,} read, {summary.item_version_count:,} versions stored, "
            f"{summary.available_item_count:,} available."
        )
    if summary.item_count or summary.feature_names:
        print_features(summary.feature_names)
    if summary.changed_user_count:
        click.echo(f"Features of {summary.changed_user_count:,} users stored.")
    if summary.user_count:
        other_counts = {
            "late ratings": summary.late_rating_count,
            "already stored": summary.repeat_count,
            "in conflict": summary.conflict_count,
        }
        details = "".join(f", {count:,} {label}" for label, count in other_counts.items() if count)
        click.echo(f"Events of {summary.user_count:,} users: {summary.new_event_count:,} stored{details}.")


def _print_warnings(warnings: list[Diagnostic]) -> None:
    for warning in warnings:
        click.echo(str(warning), err=True)
