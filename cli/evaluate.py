"""`explorank evaluate`."""

from pathlib import Path
from typing import Any

import click

from explorank.cli import options


def _parse_folds(context: click.Context, parameter: click.Parameter, value: str | None) -> int | str | None:
    return int(value) if value and value.isdecimal() else value


@click.command()
@options.add_log_options
@click.option(
    "--model",
    "models",
    metavar="NAME|FILE",
    multiple=True,
    help="A name is fitted to the training data; a file is scored as written, or fitted with --free. "
    "Repeatable.  [default: depends on --split]",
)
@click.option(
    "--split",
    type=click.Choice(["users", "time"]),
    default="users",
    help="Cross-validate over users, or fit to the first 80% of events and measure ranking on later ones.",
)
@click.option(
    "--order-by",
    type=click.Choice(["probability", "value", "score"]),
    help="The order of the rankings, with --split time.  [default: probability]",
)
@click.option("--preset", type=click.Choice(["schulz2019", "gong2024"]), help="A published comparison.")
@options.alternatives_option
@click.option(
    "--fit",
    type=click.Choice(["pooled", "per-user"]),
    default="pooled",
    help="Fit one set of parameters for all users, or one for each user.",
)
@click.option(
    "--folds",
    metavar="N|episode",
    callback=_parse_folds,
    help="Folds of users, or of each user's choices with --fit per-user; 1 is in sample.  [default: 5]",
)
@options.shrink_option
@options.fix_option
@options.free_option
@options.users_option
@options.target_event_option
@click.option("--by", metavar="COLUMN", help="Split the results by a column of the events or of the users.")
@click.option(
    "--trials", type=options.OUTPUT_PATH, help="Write one row for each choice and model, as CSV or .parquet."
)
@options.seed_option
@options.jobs_option
@options.scheduler_option
@options.json_option
def evaluate(
    *,
    models: tuple[str, ...],
    split: Any,
    order_by: Any,
    preset: str | None,
    alternatives: str | None,
    fit: Any,
    folds: Any,
    shrink: bool,
    fix: dict[str, float | None],
    free: list[str],
    by: str | None,
    trials: Path | None,
    seed: int,
    jobs: int | None,
    as_json: bool,
    **reader_options: Any,
) -> None:
    """Compare how well models predict the choices in a log, each from earlier events only."""
    from explorank.cli.evaluation_output import print_evaluation
    from explorank.cli.printing import print_json
    from explorank.data.logs.writer import write_table
    from explorank.evaluation.comparison import compare
    from explorank.training.registry import list_model_features

    options.validate_output_path(trials, [reader_options[name] for name in ("events", "items", "users")])
    with options.open_local_or_distributed_log(
        also_features=list_model_features(models), keep=[by] if by else [], **reader_options
    ) as log:
        result = compare.evaluate(
            log,
            models,
            split=split,
            order_by=order_by,
            preset=preset,
            alternatives=alternatives,
            fit=fit,
            folds=folds,
            shrink=shrink,
            fix=fix,
            free=free,
            by=by,
            trials=trials is not None,
            seed=seed,
            workers=options.create_workers(jobs),
        )
    if trials and result.trials is not None:
        write_table(result.trials, trials)
    if as_json:
        print_json(result.to_json())
    else:
        print_evaluation(result)
